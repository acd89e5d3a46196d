#include "worker/agent/jobs/row_queue.h"

#include <algorithm>
#include <utility>

#include "common/formats/step_values.h"
#include "spdlog/spdlog.h"

namespace muster::agent {

bool FillWithRows(google::protobuf::RepeatedPtrField<v1::StepRow>& into, std::vector<v1::StepRow> rows) {
  // Well below the largest message. A row grows with the number of experts.
  constexpr size_t kMaxBytes = size_t{4} << 20;
  size_t bytes = 0;
  for (v1::StepRow& row : rows) {
    bytes += row.ByteSizeLong();
    into.Add(std::move(row));
    if (into.size() >= kMaxRowsInMessage || bytes >= kMaxBytes) return true;
  }
  return false;
}

std::deque<v1::StepRow>::const_iterator RowQueue::Job::FirstAfter(int64_t sequence) const {
  return std::ranges::upper_bound(rows, sequence, {}, &v1::StepRow::sequence);
}

void RowQueue::Add(const v1::StepRow& row) {
  const absl::MutexLock lock(mutex_);
  Job& job = jobs_[row.generation().job_id()];
  int64_t& last_step = job.last_step[row.generation().generation()];
  const std::tuple further{row.generation().generation(), row.metrics().step(), CountFurtherValues(row.metrics())};
  const bool adds = std::get<int>(further) > 0 && further > job.last_further;
  if (row.metrics().step() <= last_step && !adds) return;
  if (adds) job.last_further = further;
  last_step = std::max(last_step, row.metrics().step());
  job.rows.emplace_back(row).set_sequence(++last_sequence_);
  if (job.rows.size() <= kMaxRowsOfAJob) return;
  if (job.rows.front().sequence() > acknowledged_ && !std::exchange(job.said_dropping, true)) {
    spdlog::warn("job {}: {} rows of metrics wait for the coordinator, so the oldest are dropped",
                 row.generation().job_id(), kMaxRowsOfAJob);
  }
  job.rows.pop_front();
}

int64_t RowQueue::AddFromFile(const std::string& job_id, const std::vector<v1::StepMetrics>& rows) {
  const absl::MutexLock lock(mutex_);
  for (const v1::StepMetrics& metrics : rows) {
    v1::StepRow& row = jobs_[job_id].rows.emplace_back();
    row.set_sequence(++last_sequence_);
    row.mutable_generation()->set_job_id(job_id);
    *row.mutable_metrics() = metrics;
  }
  return last_sequence_;
}

int64_t RowQueue::acknowledged() const {
  const absl::MutexLock lock(mutex_);
  return acknowledged_;
}

void RowQueue::Acknowledge(int64_t sequence) {
  const absl::MutexLock lock(mutex_);
  acknowledged_ = std::clamp(sequence, acknowledged_, last_sequence_);
  DropAcknowledged();
}

void RowQueue::ForgetJob(const std::string& job_id) {
  const absl::MutexLock lock(mutex_);
  jobs_[job_id].last_step.clear();
  DropAcknowledged();
}

void RowQueue::DropAcknowledged() {
  for (auto& [id, job] : jobs_) {
    const size_t acknowledged = job.FirstAfter(acknowledged_) - job.rows.cbegin();
    const size_t kept = job.last_step.empty() ? 0 : std::min(acknowledged, kAcknowledgedRowsKept);
    job.rows.erase(job.rows.begin(), job.rows.begin() + (acknowledged - kept));
  }
  std::erase_if(jobs_, [](const auto& job) { return job.second.rows.empty() && job.second.last_step.empty(); });
}

std::vector<v1::StepRow> RowQueue::After(int64_t sequence, size_t most) const {
  const absl::MutexLock lock(mutex_);
  std::vector<v1::StepRow> rows;
  for (const auto& [id, job] : jobs_) {
    const auto first = job.FirstAfter(sequence);
    rows.insert(rows.end(), first, first + std::min<size_t>(job.rows.end() - first, most));
  }
  std::ranges::sort(rows, {}, &v1::StepRow::sequence);
  if (rows.size() > most) rows.resize(most);
  return rows;
}

std::vector<v1::StepRow> RowQueue::UnacknowledgedAfter(int64_t sequence, const std::string& job_id) const {
  const absl::MutexLock lock(mutex_);
  const auto job = jobs_.find(job_id);
  if (job == jobs_.end()) return {};
  return {job->second.FirstAfter(std::max(sequence, acknowledged_)), job->second.rows.end()};
}

std::optional<std::vector<v1::StepMetrics>> RowQueue::Following(const v1::GenerationId& generation,
                                                                int64_t step) const {
  const absl::MutexLock lock(mutex_);
  const auto job = jobs_.find(generation.job_id());
  if (job == jobs_.end() || !job->second.last_step.contains(generation.generation())) return std::nullopt;
  std::vector<v1::StepMetrics> rows;
  for (const v1::StepRow& row : job->second.rows) {
    const bool next = row.metrics().step() == step + 1 + std::ssize(rows);
    if (next && row.generation().generation() == generation.generation()) rows.push_back(row.metrics());
  }
  if (rows.empty() && job->second.last_step.at(generation.generation()) > step) return std::nullopt;
  return rows;
}

bool RowQueue::all_acknowledged() const {
  const absl::MutexLock lock(mutex_);
  return acknowledged_ == last_sequence_;
}

}  // namespace muster::agent
