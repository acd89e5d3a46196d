#include "worker/agent/snapshot_store.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_cat.h"

namespace muster::agent {

void SnapshotStore::ListJob(const std::string& job_id, Seconds timeout) {
  const std::lock_guard lock(mutex_);
  jobs_[job_id].timeout = timeout;
}

void SnapshotStore::ForgetJob(const std::string& job_id) {
  const std::lock_guard lock(mutex_);
  jobs_.erase(job_id);
}

absl::StatusOr<Seconds> SnapshotStore::TimeoutOf(const std::string& job_id) const {
  const std::lock_guard lock(mutex_);
  const auto job = jobs_.find(job_id);
  if (job == jobs_.end()) return absl::FailedPreconditionError(absl::StrCat("this node has no part in job ", job_id));
  return job->second.timeout;
}

void SnapshotStore::KeepFrom(const std::string& job_id, const v1::SavePoint& point) {
  const std::lock_guard lock(mutex_);
  const auto job = jobs_.find(job_id);
  if (job == jobs_.end() || point <= job->second.keep_from) return;
  job->second.keep_from = point;
  for (auto& [rank, held] : job->second.by_rank) held.erase(held.begin(), held.lower_bound(point));
}

void SnapshotStore::Add(const SnapshotPtr& snapshot) {
  const v1::Snapshot& description = snapshot->description;
  const std::lock_guard lock(mutex_);
  const auto job = jobs_.find(description.job_id());
  if (job == jobs_.end() || description.point() < job->second.keep_from) return;
  auto& held = job->second.by_rank[description.rank()];
  held.emplace(description.point(), snapshot);
  if (held.size() > 2) held.erase(std::next(held.begin()));
}

SnapshotPtr SnapshotStore::Find(const std::string& job_id, const v1::SavePoint& point, int rank) const {
  const std::lock_guard lock(mutex_);
  const auto job = jobs_.find(job_id);
  if (job == jobs_.end() || !job->second.by_rank.contains(rank)) return nullptr;
  const auto& held = job->second.by_rank.at(rank);
  return held.contains(point) ? held.at(point) : nullptr;
}

std::vector<v1::HeldSnapshot> SnapshotStore::List() const {
  const std::lock_guard lock(mutex_);
  std::vector<v1::HeldSnapshot> list;
  for (const auto& [job_id, job] : jobs_) {
    for (const auto& [rank, held] : job.by_rank) {
      for (const auto& [point, snapshot] : held) {
        v1::HeldSnapshot& entry = list.emplace_back();
        entry.set_job_id(job_id);
        *entry.mutable_point() = point;
        entry.set_rank(rank);
        entry.set_world_size(snapshot->description.world_size());
        entry.set_bytes(snapshot->description.bytes());
      }
    }
  }
  return list;
}

void RowQueue::Add(const v1::StepRow& row) {
  const std::lock_guard lock(mutex_);
  int64_t& last_step = last_step_[row.generation().job_id()][row.generation().generation()];
  if (row.metrics().step() <= last_step) return;
  last_step = row.metrics().step();
  rows_.emplace_back(row).set_sequence(++last_sequence_);
}

void RowQueue::Acknowledge(int64_t sequence) {
  const std::lock_guard lock(mutex_);
  while (!rows_.empty() && rows_.front().sequence() <= sequence) rows_.pop_front();
}

void RowQueue::ForgetJob(const std::string& job_id) {
  const std::lock_guard lock(mutex_);
  last_step_.erase(job_id);
}

std::vector<v1::StepRow> RowQueue::After(int64_t sequence) const {
  const std::lock_guard lock(mutex_);
  return {std::ranges::upper_bound(rows_, sequence, {}, &v1::StepRow::sequence), rows_.end()};
}

std::vector<v1::StepRow> RowQueue::OfJob(const std::string& job_id) const {
  const std::lock_guard lock(mutex_);
  std::vector<v1::StepRow> rows;
  for (const v1::StepRow& row : rows_) {
    if (row.generation().job_id() == job_id) rows.push_back(row);
  }
  return rows;
}

bool RowQueue::empty() const {
  const std::lock_guard lock(mutex_);
  return rows_.empty();
}

}  // namespace muster::agent
