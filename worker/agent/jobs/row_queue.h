// The metrics rows that the coordinator has not stored yet, kept so that they outlive its outage or another node.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "common/base/locks.h"
#include "muster/v1/node.pb.h"

namespace muster::agent {

// Moves rows from the start of `rows` into a message, until it has as many as it may carry. Returns whether it has.
bool FillWithRows(google::protobuf::RepeatedPtrField<v1::StepRow>& into, std::vector<v1::StepRow> rows);
inline constexpr size_t kMaxRowsInMessage = 8000;

// Thread-safe.
class RowQueue {
 public:
  // Past this a job loses its oldest rows.
  static constexpr size_t kMaxRowsOfAJob = 100'000;
  // A job's newest acknowledged rows stay too, for a coordinator that comes back from a backup.
  static constexpr size_t kAcknowledgedRowsKept = 1000;

  // Numbers and keeps the row, unless that step of that generation came before with as many values. Each source gives
  // rows in order.
  void Add(const v1::StepRow& row);
  // Rows from the job's metrics.jsonl, which go as those of generation 0. Returns the number of the last.
  int64_t AddFromFile(const std::string& job_id, const std::vector<v1::StepMetrics>& rows);
  void Acknowledge(int64_t sequence);
  // Its rows stay until they are acknowledged.
  void ForgetJob(const std::string& job_id);

  // The first `most` rows with a higher number, acknowledged or not.
  std::vector<v1::StepRow> After(int64_t sequence, size_t most) const;
  std::vector<v1::StepRow> UnacknowledgedAfter(int64_t sequence, const std::string& job_id) const;
  // A generation's rows that follow `step` with no gap. Nothing if it has no row here, or the next one is missing.
  std::optional<std::vector<v1::StepMetrics>> Following(const v1::GenerationId& generation, int64_t step) const;
  bool all_acknowledged() const;
  int64_t acknowledged() const;

 private:
  struct Job {
    std::deque<v1::StepRow>::const_iterator FirstAfter(int64_t sequence) const;

    std::deque<v1::StepRow> rows;
    // By generation. Empty once the job is forgotten.
    std::map<int64_t, int64_t> last_step;
    // The generation and step of the last row that had further values, and how many.
    std::tuple<int64_t, int64_t, int> last_further;
    bool said_dropping = false;
  };

  void DropAcknowledged() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  std::map<std::string, Job> jobs_ ABSL_GUARDED_BY(mutex_);
  int64_t last_sequence_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t acknowledged_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace muster::agent
