#include "worker/agent/snapshot/snapshot_sinks.h"

#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <map>
#include <utility>

#include "common/base/locks.h"
#include "common/base/status.h"
#include "common/formats/save_point.h"
#include "spdlog/spdlog.h"
#include "worker/agent/process/confinement.h"
#include "worker/agent/snapshot/cpu_meter.h"
#include "worker/agent/storage/claims.h"
#include "worker/agent/storage/object_files.h"
#include "worker/agent/storage/shard.h"

namespace muster::agent {

struct BuddySender::State {
  struct Rank {
    std::weak_ptr<const StoredSnapshot> newest;
    bool sent = false;
    std::optional<Held> held;
  };

  // The one that has waited longest, so that no rank starves.
  SnapshotPtr NextToSend() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    SnapshotPtr next;
    for (const auto& [number, rank] : ranks) {
      const SnapshotPtr snapshot = rank.sent ? nullptr : rank.newest.lock();
      if (snapshot && (!next || snapshot->description.point() < next->description.point())) next = snapshot;
    }
    return next;
  }

  void MarkSent(const SnapshotPtr& snapshot, double cost_seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Rank& rank = ranks[snapshot->description.rank()];
    // One that was overtaken may be freed already.
    if (rank.newest.lock() != snapshot) return;
    rank.sent = true;
    rank.held = Held{.point = snapshot->description.point(), .cost_seconds = cost_seconds};
  }

  void Run(const std::stop_token& stop) {
    Backoff backoff(Seconds(0.02), Seconds(2));
    int failures = 0;
    UniqueLock lock(mutex);
    while (changed.wait(lock, stop, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return NextToSend() != nullptr; }) &&
           !stop.stop_requested()) {
      SnapshotPtr snapshot = NextToSend();
      if (snapshot == nullptr) continue;
      const std::string to = address;
      std::stop_source this_attempt = attempt = std::stop_source();
      v1::SnapshotPiece first;
      *first.mutable_secured() = secured;
      int64_t last_row = last_row_sent;
      lock.unlock();

      const std::stop_callback end_attempt(stop, [&] { this_attempt.request_stop(); });
      // The rest of a long backlog goes with the snapshots that follow.
      FillWithRows(*first.mutable_rows(), rows.UnacknowledgedAfter(last_row, snapshot->description.job_id()));
      if (!first.rows().empty()) last_row = first.rows().rbegin()->sequence();
      absl::StatusOr<double> cost = peers.Put(to, snapshot, std::move(first), timeout, this_attempt.get_token());
      if (absl::IsDataLoss(cost.status())) {
        spdlog::warn("a snapshot reached the buddy damaged: {}", cost.status().message());
        // Sending it again cannot mend one that is damaged here, and would hold up the next.
        if (!storage::CheckSnapshotBytes(snapshot->description, snapshot->bytes()).ok()) cost = 0.0;
      }
      if (cost.ok()) {
        backoff.Reset();
        failures = 0;
      } else if (!this_attempt.stop_requested()) {
        // The first failures are usual, while the buddy's own directive is on its way.
        if (++failures == 5) spdlog::warn("cannot copy a snapshot to the buddy: {}", cost.status().message());
        snapshot.reset();
        SleepFor(backoff.Next(), this_attempt.get_token());
      }
      lock.lock();
      if (!cost.ok() || this_attempt.stop_requested()) continue;
      last_row_sent = last_row;
      MarkSent(snapshot, *cost);
      on_held();
    }
  }

  PeerClient& peers;
  const RowQueue& rows;
  const Seconds timeout;
  const std::function<void()> on_held;

  absl::Mutex mutex;
  std::condition_variable_any changed;
  std::string address ABSL_GUARDED_BY(mutex);
  v1::SavePoint secured ABSL_GUARDED_BY(mutex);
  std::map<int, Rank> ranks ABSL_GUARDED_BY(mutex);
  int64_t last_row_sent ABSL_GUARDED_BY(mutex) = 0;
  std::stop_source attempt ABSL_GUARDED_BY(mutex);
};

BuddySender::BuddySender(TaskGroup& tasks, PeerClient& peers, const RowQueue& rows, Seconds timeout,
                         std::function<void()> on_held)
    : state_(new State{.peers = peers, .rows = rows, .timeout = timeout, .on_held = std::move(on_held)}),
      task_(tasks.Start(std::bind_front(&State::Run, state_))) {}

void BuddySender::SetBuddy(const std::string& address) {
  const absl::MutexLock lock(state_->mutex);
  if (state_->address == address) return;
  state_->address = address;
  state_->last_row_sent = 0;
  state_->attempt.request_stop();
  for (auto& [number, rank] : state_->ranks) {
    rank = {.newest = rank.newest};
    if (const SnapshotPtr snapshot = rank.newest.lock(); snapshot && address.empty()) state_->MarkSent(snapshot, 0);
  }
  state_->changed.notify_all();
}

void BuddySender::SetSecured(const v1::SavePoint& point) {
  const absl::MutexLock lock(state_->mutex);
  if (state_->secured < point) state_->secured = point;
}

void BuddySender::Offer(const SnapshotPtr& snapshot) {
  const absl::MutexLock lock(state_->mutex);
  State::Rank& rank = state_->ranks[snapshot->description.rank()];
  rank.newest = snapshot;
  rank.sent = false;
  if (state_->address.empty()) return state_->MarkSent(snapshot, 0);
  state_->changed.notify_all();
}

std::optional<BuddySender::Held> BuddySender::HeldOf(int rank) const {
  const absl::MutexLock lock(state_->mutex);
  const auto found = state_->ranks.find(rank);
  return found == state_->ranks.end() ? std::nullopt : found->second.held;
}

struct ShardQueue::State {
  struct Entry {
    // Null once it is written.
    SnapshotPtr snapshot;
    v1::ShardReport report;
    std::stop_source abandon;
  };

  std::optional<Entry> NextToWrite() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    for (const auto& [step, entry] : by_step) {
      if (entry.snapshot != nullptr) return entry;
    }
    return std::nullopt;
  }

  void Record(const v1::ShardReport& shard, const absl::Status& status) {
    UniqueLock lock(mutex);
    const auto found = by_step.find(shard.point().step());
    if (found == by_step.end()) return;
    Entry& entry = found->second;
    if (!status.ok() && entry.report.error().empty()) {
      spdlog::error("job {}: the shard of rank {} at step {} is not written, and is tried again: {}", shard.job_id(),
                    shard.rank(), shard.point().step(), status.message());
    }
    entry.report.set_written(status.ok());
    entry.report.set_error(status.message());
    if (status.ok()) {
      entry.snapshot.reset();
      finished_step = std::max(finished_step, found->first);
    }
    lock.unlock();
    on_change();
  }

  absl::Status TryWrite(const StoredSnapshot& snapshot, const std::stop_token& abandoned) {
    const std::filesystem::path output_dir = writer.spec().output_dir();
    ASSIGN_OR_RETURN(const auto rights, OwnerRights::Take(owner, output_dir));
    storage::FileSystem& there = storage::FilesAt(output_dir, files);
    // So that nothing goes below a mount point whose storage is away, or into a folder that another job has now.
    ASSIGN_OR_RETURN(const v1::Claim claim, storage::CheckHolder(there, output_dir, snapshot.description.job_id()));
    if (claim.generation() > snapshot.description.point().generation())
      return absl::AbortedError("its generation is over");
    const auto on_progress = [&](int64_t progress) {
      const absl::MutexLock lock(mutex);
      const auto found = by_step.find(snapshot.description.point().step());
      // A try that fails where the last one did is no progress.
      if (found != by_step.end())
        found->second.report.set_progress(std::max(found->second.report.progress(), progress));
    };
    return storage::WriteShard(there, output_dir, snapshot.description, snapshot.bytes(), writer, abandoned,
                               on_progress);
  }

  void Write(Entry entry, const std::stop_token& stop) {
    const std::stop_callback abandon_on_stop(stop, [&] { entry.abandon.request_stop(); });
    const std::stop_token abandoned = entry.abandon.get_token();
    for (Backoff backoff(Seconds(0.2), Seconds(10)); !abandoned.stop_requested(); SleepFor(backoff.Next(), abandoned)) {
      const absl::Status status = TryWrite(*entry.snapshot, abandoned);
      if (abandoned.stop_requested()) return;
      if (absl::IsDataLoss(status)) {
        // No other try can help. The keeper finds the set incomplete, and the checkpoint is given up.
        spdlog::error("job {}: the shard of rank {} is dropped: {}", entry.report.job_id(), entry.report.rank(),
                      status.message());
        return Record(entry.report, absl::OkStatus());
      }
      Record(entry.report, status);
      if (status.ok()) return;
    }
  }

  void Run(const std::stop_token& stop) {
    const Unmetered not_part_of_any_transfer;
    while (!stop.stop_requested()) {
      UniqueLock lock(mutex);
      std::optional<Entry> next;
      if (!changed.wait(lock, stop,
                        [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return (next = NextToWrite()).has_value(); }))
        return;
      lock.unlock();
      Write(*std::move(next), stop);
    }
  }

  storage::FileSystem& files;
  const v1::Manifest writer;
  const v1::JobOwner owner;
  const std::function<void()> on_change;

  absl::Mutex mutex;
  std::condition_variable_any changed;
  std::map<int64_t, Entry> by_step ABSL_GUARDED_BY(mutex);
  int64_t finished_step ABSL_GUARDED_BY(mutex) = 0;
};

ShardQueue::ShardQueue(TaskGroup& tasks, storage::FileSystem& files, v1::Manifest writer, v1::JobOwner owner,
                       std::function<void()> on_change)
    : state_(new State{
          .files = files, .writer = std::move(writer), .owner = std::move(owner), .on_change = std::move(on_change)}),
      task_(tasks.Start(std::bind_front(&State::Run, state_))) {}

void ShardQueue::Add(const SnapshotPtr& snapshot) {
  const v1::Snapshot& description = snapshot->description;
  State::Entry entry{.snapshot = snapshot};
  entry.report.set_job_id(description.job_id());
  *entry.report.mutable_point() = description.point();
  entry.report.set_rank(description.rank());
  const absl::MutexLock lock(state_->mutex);
  state_->by_step.emplace(description.point().step(), std::move(entry));
  state_->changed.notify_all();
}

void ShardQueue::Settle(int64_t step) {
  // A directive says 0 until something is settled, and a job that stops at once has a checkpoint of step 0.
  if (step == 0) return;
  const absl::MutexLock lock(state_->mutex);
  auto& by_step = state_->by_step;
  for (auto entry = by_step.begin(); entry != by_step.end() && entry->first <= step; entry = by_step.erase(entry)) {
    entry->second.abandon.request_stop();
    state_->finished_step = std::max(state_->finished_step, entry->first);
  }
}

std::vector<v1::ShardReport> ShardQueue::Reports() const {
  const absl::MutexLock lock(state_->mutex);
  std::vector<v1::ShardReport> reports;
  for (const auto& [step, entry] : state_->by_step) reports.push_back(entry.report);
  return reports;
}

int64_t ShardQueue::finished_step() const {
  const absl::MutexLock lock(state_->mutex);
  return state_->finished_step;
}

}  // namespace muster::agent
