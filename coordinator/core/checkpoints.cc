#include "coordinator/core/checkpoints.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/formats/retention.h"
#include "common/job/run_values.h"
#include "coordinator/core/rollbacks.h"

namespace muster::coordinator {
namespace {

void SaveCheckpoint(State& state, Job& job, const CheckpointRecord& record) {
  state.decision.changes.push_back({job.id(), PutCheckpoint{record}});
  state.to_advance.insert(&job);
}

std::string DescribeDamage(const CheckpointRecord& record, std::string_view consequence = "") {
  return absl::StrCat("The checkpoint of step ", record.checkpoint().step(), " is ",
                      record.incomplete() ? "incomplete" : "damaged", consequence, ": ", record.damage());
}

std::string DescribeLastGood(const v1::Checkpoint& checkpoint) {
  return absl::StrCat("The loss is far above its best. The last good checkpoint, of step ", checkpoint.step(),
                      ", stays until the run recovers: ", checkpoint.path());
}

void NoteForRollbacks(const v1::Checkpoint& checkpoint, Rollbacks& rollbacks) {
  const int64_t step = checkpoint.step();
  if (checkpoint.verified()) rollbacks.set_verified_step(std::max(rollbacks.verified_step(), step));
  if (rollbacks.first_checkpoint_step() == 0 || step < rollbacks.first_checkpoint_step())
    rollbacks.set_first_checkpoint_step(step);
}

// The current generation's shards up to this step are no longer awaited.
void Settle(State& state, Job& job, int64_t step) {
  if (!job.generation_open() || step <= job.generation().settled_step()) return;
  job.generation().set_settled_step(step);
  job.attempt.pending.erase(job.attempt.pending.begin(), job.attempt.pending.upper_bound(step));
  state.Save(job);
}

}  // namespace

// A fork that was paused before its first checkpoint will need its parent's again. A run with frozen weights is of no
// use without them, however it ended.
bool IsStartOfAnotherJob(const State& state, const v1::Checkpoint& checkpoint) {
  return std::ranges::any_of(state.index.StartingFrom(checkpoint.path()), [](const Job* job) {
    if (job->live()) return true;
    return job->record.has_committed() ? NeedsFirstWeights(job->record.spec())
                                       : job->status().state() == v1::JOB_STATE_PAUSED;
  });
}

std::vector<v1::Checkpoint> UsableCheckpoints(const Job& job) {
  std::vector<v1::Checkpoint> usable;
  for (const auto& [point, record] : job.checkpoints) {
    if (record.damage().empty()) usable.push_back(record.checkpoint());
  }
  return usable;
}

int64_t LastCheckpointStep(const Job& job) {
  for (auto entry = job.checkpoints.rbegin(); entry != job.checkpoints.rend(); ++entry) {
    if (entry->second.damage().empty()) return entry->first.step();
  }
  return 0;
}

void NoteShard(State& state, Job& job, const v1::ShardReport& shard) {
  const int64_t step = shard.point().step();
  if (step <= job.generation().settled_step()) return;
  if (job.attempt.pending.empty()) job.output.last_progress = state.now;
  PendingCheckpoint& pending = job.attempt.pending[step];
  const auto [progress, is_new] = pending.progress.try_emplace(shard.rank(), 0);
  if (std::exchange(progress->second, shard.progress()) < shard.progress()) {
    job.output.last_progress = state.now;
    job.output.failing_since.reset();
  }
  if (shard.written()) {
    const bool fixed = pending.errors.erase(shard.rank()) > 0;
    const bool last = pending.written.insert(shard.rank()).second && pending.written.size() == job.attempt.ranks.size();
    if (fixed || last) state.to_advance.insert(&job);
  } else if (!shard.error().empty() && !pending.written.contains(shard.rank())) {
    if (pending.errors.empty()) {
      state.Tell(job, v1::SEVERITY_WARNING,
                 absl::StrCat("Rank ", shard.rank(), " cannot write the checkpoint of step ", step,
                              ", and keeps trying: ", shard.error()));
      state.to_advance.insert(&job);
    }
    pending.errors[shard.rank()] = shard.error();
  }
}

void NoteDamage(State& state, Job& job, const v1::DamagedCheckpoint& damaged) {
  const auto found = job.checkpoints.find(damaged.point());
  if (found == job.checkpoints.end() || !found->second.damage().empty()) return;
  found->second.set_damage(damaged.message().empty() ? "it cannot be read" : damaged.message());
  found->second.set_incomplete(damaged.incomplete());
  SaveCheckpoint(state, job, found->second);
  state.Tell(job, v1::SEVERITY_WARNING, DescribeDamage(found->second, " and will not be used"));
}

void ForgetDamage(State& state, Job& job) {
  for (auto& [point, record] : job.checkpoints) {
    if (record.damage().empty()) continue;
    record.clear_damage();
    SaveCheckpoint(state, job, record);
  }
}

void NoteOrigin(State& state, Job& job, int64_t step) {
  for (auto& [point, record] : job.checkpoints) {
    if (point.step() != step || !record.adopted() || record.origin()) continue;
    record.set_origin(true);
    SaveCheckpoint(state, job, record);
  }
}

void AdoptCheckpoints(State& state, Job& job, const NodeTaskResult& listing) {
  const v1::SavePoint newest_known = job.checkpoints.empty() ? v1::SavePoint() : job.checkpoints.rbegin()->first;
  std::set<v1::SavePoint> found;
  int adopted = 0;
  for (const v1::Checkpoint& checkpoint : listing.checkpoints()) {
    if (IsRolledBack(job.record.rollbacks().points(), PointOf(checkpoint))) continue;
    const v1::SavePoint& point = *found.insert(PointOf(checkpoint)).first;
    if (point.generation() == job.generation().number()) Settle(state, job, point.step());
    const auto [entry, is_new] = job.checkpoints.try_emplace(point);
    CheckpointRecord& record = entry->second;
    if (record.checkpoint().SerializeAsString() == checkpoint.SerializeAsString()) continue;
    if (is_new && point.generation() > job.generation().number()) {
      record.set_adopted(true);
      ++adopted;
    } else if (point > newest_known) {
      job.record.mutable_budgets()->clear_failed_saves();
      state.Tell(job, v1::SEVERITY_INFO, absl::StrCat("Committed the checkpoint of step ", point.step()));
    }
    if (checkpoint.last_good() && !record.checkpoint().last_good()) {
      state.Tell(job, v1::SEVERITY_WARNING, DescribeLastGood(checkpoint));
    }
    *record.mutable_checkpoint() = checkpoint;
    job.record.set_has_committed(true);
    NoteForRollbacks(checkpoint, *job.record.mutable_rollbacks());
    state.Save(job);
    SaveCheckpoint(state, job, record);
  }
  std::erase_if(job.checkpoints, [&](const auto& entry) {
    const v1::SavePoint& point = entry.first;
    if (found.contains(point)) return false;
    // Retention removes only what something newer has replaced.
    if (found.empty() || point > *found.rbegin()) {
      state.Tell(job, v1::SEVERITY_WARNING,
                 absl::StrCat("The checkpoint of step ", point.step(), " is no longer in ", job.status().output_dir()));
    }
    state.decision.changes.push_back({job.id(), ForgetCheckpoint{point}});
    return true;
  });
  state.to_advance.insert(&job);
  if (adopted == 0) return;
  // Now rather than at the restore, of which the coordinator may hear only after the first pruning.
  NoteOrigin(state, job, LastCheckpointStep(job));
  StartHistoryAnew(job);
  state.Tell(job, v1::SEVERITY_INFO,
             absl::StrCat("Found ", Count(adopted, "checkpoint"), " in ", job.status().output_dir(),
                          ", the newest of step ", LastCheckpointStep(job)));
}

v1::KeepCheckpoints DescribeKeeping(const State& state, const Job& job) {
  v1::KeepCheckpoints task;
  task.set_generation(job.generation().number());
  *task.mutable_policy() = job.record.spec().checkpoint();
  task.set_known_listing(job.attempt.listing);
  task.set_last(job.record.closing());
  task.set_restored(job.generation().reached_running() && !job.checkpoints.empty() &&
                    !job.checkpoints.rbegin()->second.adopted());
  const auto& rollbacks = *task.mutable_rollbacks() = job.record.rollbacks().points();
  const auto& restores = job.record.restores();
  // One that fails may have found its older checkpoint damaged, and then the later ones are all that it has.
  const bool gives_up = job.record.closing() && job.record.goal() != v1::JOB_STATE_FAILED;
  task.set_went_back(!rollbacks.empty() && (gives_up || (!restores.empty() && restores.rbegin()->generation() >
                                                                                  rollbacks.rbegin()->generation())));
  *task.mutable_in_use() = job.record.rollbacks().spared();
  // One at a time, since settling a step settles all before it.
  const auto written = std::ranges::find_if(
      job.attempt.pending, [&](const auto& entry) { return entry.second.written.size() == job.attempt.ranks.size(); });
  if (written != job.attempt.pending.end()) task.set_written_step(written->first);
  for (const auto& [point, record] : job.checkpoints) {
    if (!record.damage().empty()) *task.add_damaged() = point;
    if (record.checkpoint().milestone()) continue;
    if (record.origin() || IsStartOfAnotherJob(state, record.checkpoint())) *task.add_in_use() = point;
  }
  return task;
}

void NoteKeeping(State& state, Job& job, const v1::KeepCheckpoints& task, const NodeTaskResult& result) {
  if (result.listing().empty() || task.generation() != job.generation().number()) return;
  if (result.listing() != task.known_listing() && result.listing() != job.attempt.listing) {
    job.attempt.listing = result.listing();
    AdoptCheckpoints(state, job, result);
  }
  if (result.lost_reason().empty() || !job.attempt.pending.contains(task.written_step())) return;
  Settle(state, job, task.written_step());
  state.Tell(job, v1::SEVERITY_WARNING,
             absl::StrCat("Gave up the checkpoint of step ", task.written_step(), ": ", result.lost_reason()));
}

void ShowCheckpoints(const Job& job, v1::Job& view) {
  for (const auto& [point, record] : job.checkpoints) {
    if (!record.damage().empty()) view.add_warnings(DescribeDamage(record));
    if (!record.checkpoint().last_good()) continue;
    view.set_last_good_checkpoint(record.checkpoint().path());
    view.add_warnings(DescribeLastGood(record.checkpoint()));
  }
}

}  // namespace muster::coordinator
