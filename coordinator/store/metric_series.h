// A job's stored rows, reduced to as many points as a chart can show without losing a spike.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/locks.h"

namespace muster::coordinator {

class Database;

// Fields of StepMetrics.
inline constexpr std::array<std::string_view, 9> kSeriesNames = {
    "loss",         "eval_loss",     "loss_scale",     "grad_norm", "lr", "tokens_per_second",
    "step_seconds", "reward_margin", "reward_accuracy"};

// Each start of a program may bring other names.
inline constexpr size_t kMaxChartedExtras = 64;

// The values of one field over some steps. All but `not_finite` describe the finite ones.
struct ValueSummary {
  int32_t count = 0;
  int32_t not_finite = 0;
  double sum = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  int64_t max_step = 0;
};

struct SeriesBucket {
  // Of the first and last row in it.
  int64_t first_step = 0;
  int64_t last_step = 0;
  // In the order of kSeriesNames.
  std::array<ValueSummary, kSeriesNames.size()> values;
  // Of the other numbers that its rows have.
  std::map<std::string, ValueSummary> extra;
};

struct ReducedSeries {
  // Steps to a bucket, a power of two, so that buckets stay where they are while the run grows.
  int64_t width = 1;
  // In order, and none is empty.
  std::vector<SeriesBucket> buckets;
};

// Keeps a summary of each 64 rows in memory, 6 MB for a million steps. Each call first checks them against the database
// and catches up, so the writer need not tell it of anything. Safe to use from any thread.
class MetricSeries {
 public:
  // It must outlive this.
  explicit MetricSeries(Database& database) : database_(database) {}

  // The rows from `first_step` to `last_step`, in at most `points` + 1 buckets.
  absl::StatusOr<ReducedSeries> Reduce(const std::string& job_id, int64_t first_step, int64_t last_step, int points);
  // Catches up, so that the next Reduce is quick.
  absl::Status Prepare(const std::string& job_id);
  // The jobs of which it keeps summaries.
  std::vector<std::string> JobIds();
  void Forget(const std::string& job_id);

 private:
  struct Summaries;
  std::shared_ptr<Summaries> SummariesOf(const std::string& job_id);

  Database& database_;
  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Summaries>> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace muster::coordinator
