#include "coordinator/store/metric_series.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <optional>

#include "SQLiteCpp/Column.h"
#include "common/base/locks.h"
#include "common/base/status.h"
#include "common/formats/step_values.h"
#include "coordinator/store/database.h"
#include "muster/v1/state.pb.h"

namespace muster::coordinator {

// All the rows after the step `after`, up to and including the bucket's last. Blocks follow each other with no gap.
struct RowBlock {
  int64_t after = 0;
  // A row is only ever replaced by one of a later generation, so this changes with any row of the block.
  int64_t generation_sum = 0;
  // 0 if its rows are of several.
  int64_t generation = 0;
  SeriesBucket bucket;
};
using RowBlocks = std::deque<RowBlock>;

namespace {

constexpr int64_t kBlockRows = 64;
constexpr int64_t kNoLastStep = std::numeric_limits<int64_t>::max();

SeriesBucket BucketOfRow(const v1::StepMetrics& row) {
  const auto when = [](bool present, double value) { return present ? std::optional(value) : std::nullopt; };
  const std::array<std::optional<double>, kSeriesNames.size()> values = {
      when(row.has_loss(), row.loss()),
      when(row.has_eval_loss(), row.eval_loss()),
      row.loss_scale(),
      row.grad_norm(),
      row.lr(),
      row.tokens_per_second(),
      row.step_seconds(),
      when(row.has_reward_margin(), row.reward_margin()),
      when(row.has_reward_accuracy(), row.reward_accuracy())};
  SeriesBucket bucket{.first_step = row.step(), .last_step = row.step()};
  const auto summary_of = [&](double value) {
    return std::isfinite(value)
               ? ValueSummary{.count = 1, .sum = value, .min = value, .max = value, .max_step = row.step()}
               : ValueSummary{.not_finite = 1};
  };
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i]) bucket.values[i] = summary_of(*values[i]);
  }
  for (const auto& [name, value] : ExtraValues(row)) {
    if (std::ranges::count(kSeriesNames, name) == 0) bucket.extra[name] = summary_of(value);
  }
  return bucket;
}

void ExtendSummary(ValueSummary& all, const ValueSummary& more) {
  all.count += more.count;
  all.not_finite += more.not_finite;
  all.sum += more.sum;
  all.min = std::min(all.min, more.min);
  if (more.max > all.max) {
    all.max = more.max;
    all.max_step = more.max_step;
  }
}

void ExtendBucket(SeriesBucket& bucket, const SeriesBucket& later) {
  bucket.last_step = later.last_step;
  for (size_t i = 0; i < bucket.values.size(); ++i) ExtendSummary(bucket.values[i], later.values[i]);
  for (const auto& [name, more] : later.extra) {
    if (bucket.extra.size() < kMaxChartedExtras || bucket.extra.contains(name)) ExtendSummary(bucket.extra[name], more);
  }
}

// Calls `visit` with each row's bucket and generation.
template <typename Visit>
void ScanRows(Connection& db, const std::string& job, int64_t after, int64_t last, const Visit& visit) {
  if (after >= last) return;
  v1::StepMetrics metrics;
  auto& row = db.Query("SELECT record, generation FROM metrics WHERE job = ? AND step > ? AND step <= ? ORDER BY step",
                       job, after, last);
  while (row.executeStep()) {
    ParseColumn(row, 0, metrics);
    visit(BucketOfRow(metrics), row.getColumn(1).getInt64());
  }
}

bool BlocksMatchRows(Connection& db, const std::string& job, const RowBlocks& blocks, size_t begin, size_t end) {
  int64_t generation_sum = 0;
  for (size_t i = begin; i < end; ++i) generation_sum += blocks[i].generation_sum;
  auto& row = db.Query("SELECT count(*), sum(generation) FROM metrics WHERE job = ? AND step > ? AND step <= ?", job,
                       blocks[begin].after, blocks[end - 1].bucket.last_step);
  return row.executeStep() && row.getColumn(0).getInt64() == kBlockRows * static_cast<int64_t>(end - begin) &&
         row.getColumn(1).getInt64() == generation_sum;
}

// A late row can only fill a hole, and a rollback takes a generation's rows from their end. So the only blocks to look
// at are those with a hole, those in which a generation ends, and the one before a block that has changed.
void DropChangedBlocks(Connection& db, const std::string& job, RowBlocks& blocks) {
  const auto may_change = [&](size_t i) {
    const RowBlock& block = blocks[i];
    return i + 1 == blocks.size() || block.bucket.last_step - block.after != kBlockRows || block.generation == 0 ||
           block.generation != blocks[i + 1].generation;
  };
  for (size_t end = blocks.size(); end > 0;) {
    size_t begin = end - 1;
    if (may_change(begin)) {
      while (begin > 0 && may_change(begin - 1)) --begin;
      if (!BlocksMatchRows(db, job, blocks, begin, end)) blocks.resize(begin);
    }
    end = begin;
  }
}

void CatchUpBlocks(Connection& db, const std::string& job, RowBlocks& blocks) {
  // One committed state for this and all later queries.
  db.Run("BEGIN");
  DropChangedBlocks(db, job, blocks);
  RowBlock next{.after = blocks.empty() ? 0 : blocks.back().bucket.last_step};
  int64_t rows = 0;
  ScanRows(db, job, next.after, kNoLastStep, [&](const SeriesBucket& row, int64_t generation) {
    if (rows == 0) {
      next.bucket = row;
      next.generation = generation;
    } else {
      ExtendBucket(next.bucket, row);
      if (generation != next.generation) next.generation = 0;
    }
    next.generation_sum += generation;
    if (++rows < kBlockRows) return;
    blocks.push_back(next);
    next = {.after = row.last_step};
    rows = 0;
  });
  // A program may yet add to its newest row.
  if (rows == 0 && !blocks.empty()) blocks.pop_back();
}

ReducedSeries ReduceRows(Connection& db, const std::string& job, const RowBlocks& blocks, int64_t first, int64_t last,
                         int points) {
  ReducedSeries series;
  first = db.Number("SELECT min(step) FROM metrics WHERE job = ? AND step >= ?", job, std::max<int64_t>(first, 1));
  last = db.Number("SELECT max(step) FROM metrics WHERE job = ? AND step <= ?", job, last);
  if (first == 0 || last < first) return series;
  const uint64_t least_width = static_cast<uint64_t>(last - first) / points + 1;
  series.width = static_cast<int64_t>(std::min(std::bit_ceil(least_width), uint64_t{1} << 62));

  const auto add = [&](const SeriesBucket& part, int64_t /*generation*/ = 0) {
    const auto place = [&](const SeriesBucket& bucket) { return (bucket.first_step - 1) / series.width; };
    if (!series.buckets.empty() && place(series.buckets.back()) == place(part)) {
      ExtendBucket(series.buckets.back(), part);
    } else {
      series.buckets.push_back(part);
    }
  };
  int64_t done = first - 1;
  for (const RowBlock& block : blocks) {
    const SeriesBucket& bucket = block.bucket;
    if (bucket.last_step > last) break;
    if (bucket.first_step < first || bucket.last_step - bucket.first_step >= series.width) continue;
    ScanRows(db, job, done, block.after, add);
    add(bucket);
    done = bucket.last_step;
  }
  ScanRows(db, job, done, last, add);
  return series;
}

}  // namespace

struct MetricSeries::Summaries {
  absl::Mutex mutex;
  RowBlocks blocks ABSL_GUARDED_BY(mutex);
};

std::shared_ptr<MetricSeries::Summaries> MetricSeries::SummariesOf(const std::string& job_id) {
  const absl::MutexLock lock(mutex_);
  std::shared_ptr<Summaries>& summaries = jobs_[job_id];
  if (!summaries) summaries = std::make_shared<Summaries>();
  return summaries;
}

absl::StatusOr<ReducedSeries> MetricSeries::Reduce(const std::string& job_id, int64_t first_step, int64_t last_step,
                                                   int points) {
  const std::shared_ptr<Summaries> summaries = SummariesOf(job_id);
  const absl::MutexLock lock(summaries->mutex);
  ReducedSeries series;
  RETURN_IF_ERROR(database_.Read([&](Connection& db) ABSL_EXCLUSIVE_LOCKS_REQUIRED(summaries->mutex) {
    CatchUpBlocks(db, job_id, summaries->blocks);
    series = ReduceRows(db, job_id, summaries->blocks, first_step, last_step, points);
  }));
  return series;
}

absl::Status MetricSeries::Prepare(const std::string& job_id) {
  const std::shared_ptr<Summaries> summaries = SummariesOf(job_id);
  const absl::MutexLock lock(summaries->mutex);
  return database_.Read([&](Connection& db) ABSL_EXCLUSIVE_LOCKS_REQUIRED(summaries->mutex) {
    CatchUpBlocks(db, job_id, summaries->blocks);
  });
}

std::vector<std::string> MetricSeries::JobIds() {
  const absl::MutexLock lock(mutex_);
  std::vector<std::string> ids;
  ids.reserve(jobs_.size());
  for (const auto& [id, summaries] : jobs_) ids.push_back(id);
  return ids;
}

void MetricSeries::Forget(const std::string& job_id) {
  const absl::MutexLock lock(mutex_);
  jobs_.erase(job_id);
}

}  // namespace muster::coordinator
