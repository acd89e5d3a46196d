#include "coordinator/core/lifecycle.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/command_jobs.h"
#include "coordinator/core/detection.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/incidents.h"
#include "coordinator/core/loss_spikes.h"
#include "coordinator/core/measures.h"
#include "coordinator/core/node_tasks.h"
#include "coordinator/core/output_folder.h"
#include "coordinator/core/placement.h"
#include "coordinator/core/scheduler.h"
#include "coordinator/core/transitions.h"

namespace muster::coordinator {
namespace {

constexpr int kMaxFailedSaves = 3;

int RanksBetween(const Job& job, v1::Phase first, v1::Phase last) {
  int count = 0;
  for (int phase = first; phase <= last; ++phase) count += job.attempt.in_phase[phase];
  return count;
}

Node* DepartingNode(const Job& job) {
  const auto found = std::ranges::find_if(job.ranks_on, [](const auto& entry) { return entry.first->departing(); });
  return found == job.ranks_on.end() ? nullptr : found->first;
}

bool StorageKeepsFailing(const State& state, const Job& job) {
  return job.output.failing_since && state.now - *job.output.failing_since > job.timeout();
}

std::string DescribeRestore(const GenerationRecord& generation) {
  const int64_t step = generation.restored_step();
  switch (generation.restored_from()) {
    case v1::RESTORED_FROM_REPLICA:
      return absl::StrCat("step ", step, " in the live memory of its ranks");
    case v1::RESTORED_FROM_SNAPSHOT:
      return absl::StrCat("the memory snapshots of step ", step);
    case v1::RESTORED_FROM_CHECKPOINT:
      return absl::StrCat("the checkpoint of step ", step);
    default:
      return step > 0 ? absl::StrCat("step ", step, " of the run that it was forked from") : "the start";
  }
}

std::string DescribeRunning(const State& state, const Job& job) {
  const GenerationRecord& generation = job.generation();
  if (job.record.open_incidents().empty()) {
    if (job.runs_command() && generation.restored_step() == 0) return "Every rank has started";
    return absl::StrCat(generation.rescue() ? "Restored from " : "Running from ", DescribeRestore(generation));
  }
  const v1::Incident& first = job.record.open_incidents(0).incident();
  const double ms = (state.time - first.time()) * 1000;
  if (job.runs_command() && generation.restored_from() == v1::RESTORED_FROM_UNSPECIFIED)
    return absl::StrFormat("Restarted every rank in %.0f ms", ms);
  return absl::StrFormat("Recovered in %.0f ms from %s; %s lost", ms, DescribeRestore(generation),
                         Count(std::max<int64_t>(0, first.step() - generation.restored_step()), "step"));
}

// The lost rank may have seen the result of a step's all-reduce, and reported that step, while no survivor did. The
// step was then still under way, as it is when nobody saw the result.
void DiscountUnwitnessedStep(Job& job) {
  const GenerationRecord& generation = job.generation();
  if (generation.restored_from() != v1::RESTORED_FROM_REPLICA || job.record.open_incidents_size() != 1) return;
  v1::Incident& incident = *job.record.mutable_open_incidents(0)->mutable_incident();
  if (incident.step() == generation.restored_step() + 1) incident.set_step(generation.restored_step());
}

void BecomeRunning(State& state, Job& job) {
  DiscountUnwitnessedStep(job);
  GenerationRecord& generation = job.generation();
  generation.set_reached_running(true);
  generation.set_running_time(state.time);
  for (int rank = 0; rank < job.world_size(); ++rank) {
    job.assignment(rank).clear_kill_pid();
    job.assignment(rank).set_pid(job.attempt.ranks[rank].report.pid());
  }
  job.record.set_oldest_usable_generation(generation.number());
  job.recovery.suspicion = {};
  job.attempt.window_step = generation.restored_step();
  job.attempt.window_start = state.now;
  StartClock(state, job);
  state.schedule_stale = true;
  state.Tell(job, v1::SEVERITY_INFO, DescribeRunning(state, job));
  CloseIncidents(state, job);
  if (!generation.rescue()) {
    job.record.clear_rescue_tried();
    Transition(state, job, JobEvent::kRun, generation.command() == v1::COMMAND_RUN ? "" : job.status().reason());
  }
  state.Save(job);
}

void NoteStop(State& state, Job& job) {
  const v1::RankReport& report = job.attempt.ranks[0].report;
  job.generation().set_stopped_step(report.step());
  job.generation().set_finished(report.phase() == v1::PHASE_FINISHED);
  job.attempt.last_progress = state.now;
  if (job.generation().finished()) {
    job.status().set_weights_digest(report.weights_digest());
    state.SetReason(job, "saving the last checkpoint");
  }
  state.Save(job);
}

void FollowPhases(State& state, Job& job) {
  const int world = job.world_size();
  if (!job.attempt.connected_time && RanksBetween(job, v1::PHASE_RESTORING, v1::PHASE_FINISHED) == world) {
    job.attempt.connected_time = state.time;
  }
  if (!job.generation().reached_running() && RanksBetween(job, v1::PHASE_STEPPING, v1::PHASE_FINISHED) == world) {
    BecomeRunning(state, job);
  }
  if (job.runs_command() || job.generation().has_stopped_step()) return;
  if (RanksBetween(job, v1::PHASE_STOPPED, v1::PHASE_FINISHED) == world) NoteStop(state, job);
}

void ChooseCommand(State& state, Job& job) {
  const GenerationRecord& generation = job.generation();
  // A stop to memory is never turned into a save, which would need engines that have stopped to stay alive. A rescue
  // follows it instead.
  if (generation.command() != v1::COMMAND_RUN || generation.finished()) return;
  const Node* departing = DepartingNode(job);
  if (!job.has_goal() && !job.making_way() && departing == nullptr) return;
  const std::string aim = job.has_goal()     ? ""
                          : job.making_way() ? absl::StrCat("make way for ", job.record.turn().preempted_by())
                                             : absl::StrCat("leave node ", departing->name());
  if (!job.keeps_state()) {
    return OrderStop(state, job, v1::COMMAND_STOP_TO_CHECKPOINT,
                     aim.empty() ? "its ranks" : absl::StrCat("its ranks to ", aim));
  }
  // Ranks that are still starting, and hold nothing new, need not finish starting.
  if (job.fencing.confirmed && generation.restored_from() == v1::RESTORED_FROM_UNSPECIFIED && !HasUnsavedSteps(job)) {
    return EndGeneration(state, job);
  }
  OrderStop(state, job, v1::COMMAND_STOP_TO_CHECKPOINT,
            absl::StrCat("to save a checkpoint", aim.empty() ? "" : " and ", aim));
}

void BeginClosing(State& state, Job& job) {
  job.record.set_closing(true);
  job.output.closed = {};
  state.Save(job);
}

// Whether the checkpoint that the stopped ranks stand at can no longer come.
bool SaveIsLost(const State& state, const Job& job) {
  const GenerationRecord& generation = job.generation();
  if (generation.settled_step() >= generation.stopped_step()) return true;
  // Ranks that knew of a checkpoint of the step that they restored write none, and that checkpoint has since gone.
  return generation.restored_step() == generation.stopped_step() && job.attempt.pending.empty() &&
         state.now - job.attempt.last_progress > job.timeout();
}

void RetrySave(State& state, Job& job) {
  Budgets& budgets = *job.record.mutable_budgets();
  budgets.set_failed_saves(budgets.failed_saves() + 1);
  job.status().clear_weights_digest();
  EndGeneration(state, job);
  if (budgets.failed_saves() < kMaxFailedSaves) return;
  if (!job.has_goal()) {
    SetGoal(state, job, v1::JOB_STATE_FAILED, absl::StrCat(kMaxFailedSaves, " tries to save a checkpoint failed"));
  }
  BeginClosing(state, job);
}

void FinishStop(State& state, Job& job) {
  const GenerationRecord& generation = job.generation();
  if (!generation.finished() && generation.command() == v1::COMMAND_STOP_TO_MEMORY) return EndGeneration(state, job);
  if (generation.stopped_step() != LastCheckpointStep(job) && generation.stopped_step() > 0) {
    if (SaveIsLost(state, job)) RetrySave(state, job);
    return;
  }
  // An earlier generation has saved this step. Shards that are under way all the same would be left as litter.
  if (!job.attempt.pending.empty() && !job.output.failing_since && !StorageIsStalled(state, job)) return;
  if (generation.finished()) {
    const bool took_no_step =
        !job.record.restores().empty() && job.record.restores(0).step() == generation.stopped_step();
    SetGoal(state, job, v1::JOB_STATE_COMPLETED,
            absl::StrCat(took_no_step ? "the run was already complete, after " : "trained for ",
                         Count(generation.stopped_step(), "step")));
  }
  job.has_goal() ? BeginClosing(state, job) : EndGeneration(state, job);
}

// A `command` job's generation is over once its processes are, and what they saved is committed.
void FollowExits(State& state, Job& job) {
  const int world = job.world_size();
  if (AwaitsCommit(job)) return;
  if (job.attempt.in_phase[v1::PHASE_FINISHED] == world) {
    job.generation().set_stopped_step(LastCheckpointStep(job));
    job.generation().set_finished(true);
    SetGoal(state, job, v1::JOB_STATE_COMPLETED, "every rank exited with status 0");
    BeginClosing(state, job);
  } else if (job.generation().command() != v1::COMMAND_RUN &&
             RanksBetween(job, v1::PHASE_STOPPED, v1::PHASE_FAILED) == world) {
    EndGeneration(state, job);
  }
}

void SteerGeneration(State& state, Job& job) {
  FollowPhases(state, job);
  WatchSpikeReplay(state, job);
  ChooseCommand(state, job);
  if (job.runs_command()) {
    if (job.generation_open()) FollowExits(state, job);
  } else if (job.generation_open() && job.generation().has_stopped_step()) {
    FinishStop(state, job);
  }
  // A pause promises to lose nothing, so it waits for the storage, or for a cancel.
  const bool may_give_up = job.generation().rescue() && job.record.goal() != v1::JOB_STATE_PAUSED;
  if (may_give_up && StorageKeepsFailing(state, job)) EndGeneration(state, job);
}

// A cancelled job ends, and a node that is leaving is let go, with its state in its buddy's memory.
void GiveUpOnStalledStorage(State& state, Job& job) {
  if (!StorageIsStalled(state, job)) return;
  const bool departing = DepartingNode(job) != nullptr;
  if (job.record.goal() == v1::JOB_STATE_CANCELLED || (departing && job.record.closing())) {
    state.Tell(job, v1::SEVERITY_WARNING, "Its storage does not answer, so it ends without it");
    EndJob(state, job);
  } else if (departing && (job.generation().has_stopped_step() || !job.generation().reached_running())) {
    EndGeneration(state, job);
  }
}

bool AnyNodeLives(const State& state) {
  return std::ranges::any_of(state.nodes, [](const auto& entry) { return !entry.second.lost(); });
}

// Whether the next generation's number is sure to be new. If not, the job's reason says why.
bool MayIssue(State& state, Job& job) {
  if (job.fencing.confirmed) return true;
  if (state.now < job.fencing.doubt_until) {
    Wait(state, job, "waiting for workers to report to the restarted coordinator", true);
  } else if (job.needs_survey() && !AnyNodeLives(state)) {
    Wait(state, job, absl::StrCat("waiting for a worker: it ", ExplainShortage(state, job)), true);
  } else if (job.needs_survey()) {
    const std::vector<std::string> errors = FolderWarnings(state, job);
    const std::string& holder = job.output.waiting_for;
    Wait(state, job,
         !holder.empty()   ? holder
         : !errors.empty() ? errors[0]
                           : absl::StrCat("looking for checkpoints in ", job.status().output_dir()),
         !holder.empty());
  }
  return !job.needs_survey() && state.now >= job.fencing.doubt_until;
}

// Returns false if there is nothing to save, or no way to.
bool TryRescue(State& state, Job& job) {
  const bool has_survivors = !job.ranks_on.empty() || !job.replication.snapshots.empty();
  if (job.record.rescue_tried() || !HasUnsavedSteps(job) || !has_survivors) return false;
  if (!MayIssue(state, job)) return true;
  const std::optional<Placement> placement = Place(state, job, Purpose::kRescue);
  if (!placement) return false;
  job.record.set_rescue_tried(true);
  StartGeneration(state, job, *placement, /*rescue=*/true);
  return true;
}

void FindNextGeneration(State& state, Job& job) {
  if (AwaitsExits(state, job)) return;
  if ((job.has_goal() || job.making_way() || DepartingNode(job) != nullptr) && TryRescue(state, job)) return;
  if (job.has_goal()) return BeginClosing(state, job);
  while (Node* node = DepartingNode(job)) state.Vacate(job, *node);
  if (!MayIssue(state, job) || TryAnotherFolder(state, job)) return;
  if (job.making_way()) FinishMakingWay(state, job);
  if (state.now < job.recovery.backoff_until) {
    return Wait(
        state, job,
        absl::StrCat("backing off after ", Count(job.record.budgets().failures_in_a_row(), "failure"), " in a row"),
        false);
  }
  job.queue.ready = true;
}

void Close(State& state, Job& job) {
  const bool completing = job.record.goal() == v1::JOB_STATE_COMPLETED;
  if (completing && !job.runs_command() && LastCheckpointStep(job) != job.generation().stopped_step()) {
    // The last checkpoint has gone since.
    job.record.clear_closing();
    job.record.clear_goal();
    job.output.closed = {};
    return RetrySave(state, job);
  }
  const bool never_ran = job.record.restores().empty();
  const bool stuck =
      (job.tasks.node == nullptr && state.now >= job.fencing.doubt_until) || StorageKeepsFailing(state, job);
  if (never_ran || !HasNodeTasksLeft(state, job) || (stuck && !completing)) return EndJob(state, job);
  if (job.tasks.node == nullptr) Wait(state, job, "waiting for a worker to tidy the output folder", true);
}

}  // namespace

void Advance(State& state, Job& job) {
  const bool was_queued = std::exchange(job.queue.ready, false);
  if (job.live()) GiveUpOnStalledStorage(state, job);
  if (job.live() && !job.record.closing()) {
    BlameClosedStreams(state, job);
    if (job.generation_open()) SteerGeneration(state, job);
    if (!job.generation_open() && !job.record.closing()) FindNextGeneration(state, job);
  }
  SyncNodeTasks(state, job);
  if (job.record.closing()) Close(state, job);
  state.schedule_stale |= job.queue.ready != was_queued;
}

}  // namespace muster::coordinator
