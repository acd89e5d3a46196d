#include "coordinator/core/generations.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/check.h"
#include "common/job/rank_place.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/measures.h"
#include "coordinator/core/platforms.h"
#include "coordinator/core/transitions.h"
#include "coordinator/core/views.h"

namespace muster::coordinator {
namespace {

std::string DescribeNodes(const Job& job) {
  constexpr size_t kMaxNames = 6;
  if (job.ranks_on.size() > kMaxNames) return Count(static_cast<int64_t>(job.ranks_on.size()), "node");
  return absl::StrJoin(job.ranks_on, ", ", [](std::string* out, const auto& entry) { *out += entry.first->name(); });
}

void ReplaceGeneration(State& state, Job& job, GenerationRecord next, const std::vector<RankAssignment>& assignments) {
  state.AssignRanks(job, assignments);
  next.mutable_seats()->Swap(job.generation().mutable_seats());
  job.generation() = std::move(next);
  ResetAttempt(state, job);
  state.decision.changes.push_back({job.id(), IssueGeneration{job.generation().number()}});
}

std::pair<JobEvent, const char*> EndingIn(v1::JobState goal) {
  switch (goal) {
    case v1::JOB_STATE_COMPLETED:
      return {JobEvent::kComplete, "Completed"};
    case v1::JOB_STATE_FAILED:
      return {JobEvent::kFail, "Failed"};
    case v1::JOB_STATE_PAUSED:
      return {JobEvent::kPause, "Paused"};
    default:
      return {JobEvent::kCancel, "Cancelled"};
  }
}

}  // namespace

v1::JobSpec SpecOfGeneration(const Job& job) {
  v1::JobSpec spec = job.record.spec();
  *spec.mutable_parallel() = job.generation().layout();
  // The rank assignments say the same in a size that does not grow with the job, and a rescue follows no pins.
  if (spec.has_resources()) spec.mutable_resources()->clear_pins();
  return spec;
}

void StartGeneration(State& state, Job& job, const Placement& placement, bool rescue) {
  GenerationRecord next;
  next.set_number(job.generation().number() + 1);
  *next.mutable_layout() = placement.layout;
  next.set_command(rescue ? v1::COMMAND_STOP_TO_CHECKPOINT : v1::COMMAND_RUN);
  next.set_start_time(state.time);
  next.set_rescue(rescue);
  next.set_restart_count(job.record.generations_run());
  job.record.set_generations_run(next.restart_count() + 1);
  for (const RankAssignment& assignment : placement.assignments) {
    Node* node = state.FindNode(assignment.node());
    if (node == nullptr || job.ranks_on.contains(node)) continue;
    job.recovery.suspicion.joined[node] = next.number();
    if (const auto access = job.output.access.find(node); access != job.output.access.end()) {
      access->second = {.seen_by = access->second.seen_by};
    }
  }
  ReplaceGeneration(state, job, std::move(next), placement.assignments);
  job.record.set_device(placement.device);
  if (!rescue) PinPlatform(state, job);
  SettlePrecision(job.record.mutable_spec(), PrecisionOn(job.record.spec(), placement.device == v1::DEVICE_CUDA));
  job.record.clear_unmeasured_incidents();
  job.fencing.confirmed = true;
  state.decision.open_generations[job.id()] = job.generation().number();

  std::string what =
      absl::StrCat("generation ", job.generation().number(), " with ", DescribeSize(job), " on ", DescribeNodes(job));
  if (rescue) {
    absl::StrAppend(&what, ", to save what the survivors hold");
  } else if (WorldSize(placement.layout) < WorldSize(job.record.spec().parallel())) {
    absl::StrAppend(&what, ", until there are slots for ", DescribeLayout(job.record.spec().parallel()));
  }
  Transition(state, job, JobEvent::kStartGeneration, absl::StrCat("starting ", what));
  state.Tell(job, v1::SEVERITY_INFO, absl::StrCat("Starting ", what));
}

void ResetAttempt(const State& state, Job& job) {
  job.attempt = {};
  job.attempt.ranks.resize(job.world_size());
  job.attempt.in_phase[v1::PHASE_UNSPECIFIED] = job.world_size();
  job.attempt.last_progress = state.now;
}

void GoBackTo(State& state, Job& job, const v1::SavePoint& restore) {
  AddRestore(job.record, restore);
  job.rows.RollBack(restore);
  job.status().set_step(restore.step());
  if (job.status().eval_step() > restore.step()) {
    job.status().clear_eval_loss();
    job.status().clear_eval_step();
  }
  UncountStepsAfter(job, restore.step());
  state.decision.changes.push_back({job.id(), RollBackRows{restore}});
  state.Save(job);
}

void NoteRestore(State& state, Job& job, v1::RestoredFrom from, int64_t step) {
  job.generation().set_restored_from(from);
  job.generation().set_restored_step(step);
  state.Save(job);
  const bool from_memory = from == v1::RESTORED_FROM_REPLICA || from == v1::RESTORED_FROM_SNAPSHOT;
  // A rescue that found nothing takes no step, so the rows that led up to the failure stay to be read.
  if (job.generation().rescue() && !from_memory && step < job.status().step()) return;
  if (from == v1::RESTORED_FROM_CHECKPOINT) NoteOrigin(state, job, step);
  GoBackTo(state, job, v1::MakeSavePoint(job.generation().number(), step));
  job.record.set_state_in_memory(true);
  if (job.record.rollbacks().verified_step() > step) job.record.mutable_rollbacks()->set_verified_step(step);
  // Steps that came with the state are not this attempt's progress.
  Budgets& budgets = *job.record.mutable_budgets();
  if (budgets.failures_in_a_row() == 0) budgets.set_best_step(step);
}

void EndGeneration(State& state, Job& job) {
  if (!job.generation_open()) return;
  job.generation().set_command(v1::COMMAND_ABORT);
  job.attempt.pending.clear();
  job.attempt.slow_warnings.clear();
  job.attempt.probe.reset();
  state.decision.open_generations[job.id()] = 0;
  state.Save(job);
}

void YieldTo(State& state, Job& job, int64_t generation) {
  if (job.generation_open()) {
    state.Tell(job, v1::SEVERITY_WARNING,
               absl::StrCat("Found generation ", generation, ", though the database ends at ",
                            job.generation().number(), "; it may be an old copy. The job goes on above it"));
  }
  EndGeneration(state, job);
  GenerationRecord next;
  next.set_number(generation);
  *next.mutable_layout() = job.generation().layout();
  next.set_command(v1::COMMAND_ABORT);
  next.set_foreign(true);
  ReplaceGeneration(state, job, std::move(next), {});
  job.fencing.confirmed = false;
}

void OrderStop(State& state, Job& job, v1::Command command, const std::string& why) {
  job.generation().set_command(command);
  state.SetReason(job, absl::StrCat("stopping ", why));
  state.Tell(job, v1::SEVERITY_INFO,
             absl::StrCat(job.keeps_state() ? "Stopping at the next step boundary " : "Stopping ", why));
  state.Save(job);
}

void Wait(State& state, Job& job, const std::string& reason, bool worth_an_event) {
  if (job.status().reason() == reason) return;
  Transition(state, job, JobEvent::kWait, reason);
  if (worth_an_event) state.Tell(job, v1::SEVERITY_INFO, absl::StrCat("The job is ", reason));
}

bool HasUnsavedSteps(const Job& job) {
  return job.record.state_in_memory() && job.status().step() > LastCheckpointStep(job);
}

void DisownMemory(Job& job) {
  job.record.set_oldest_usable_generation(job.generation().number() + 1);
  job.record.set_oldest_snapshot_generation(job.generation().number() + 1);
  job.record.clear_state_in_memory();
}

void SetGoal(State& state, Job& job, v1::JobState goal, std::string_view reason) {
  job.record.set_goal(goal);
  job.record.set_goal_reason(reason);
  state.Save(job);
}

void EndJob(State& state, Job& job) {
  const v1::JobState goal = job.record.goal();
  const int64_t saved = LastCheckpointStep(job);
  std::string reason = job.record.goal_reason();
  if (goal != v1::JOB_STATE_COMPLETED && job.keeps_state() && job.status().step() > saved) {
    absl::StrAppend(&reason, "; steps ", saved + 1, " to ", job.status().step(), " could not be saved");
  } else if (goal != v1::JOB_STATE_COMPLETED && saved > 0) {
    absl::StrAppend(&reason, "; step ", saved, " is saved");
  }
  if (goal == v1::JOB_STATE_COMPLETED) {
    const auto ranks = RankList(job);
    job.status().mutable_ranks()->Add(ranks->begin(), ranks->end());
  }
  EndGeneration(state, job);
  state.AssignRanks(job, {});
  ResetAttempt(state, job);
  const auto [event, word] = EndingIn(goal);
  Transition(state, job, event, reason);
  job.record.clear_closing();
  job.record.clear_state_in_memory();
  job.record.clear_holds_folder();
  job.output = {};
  job.record.clear_open_incidents();
  job.record.clear_broken_links();
  job.record.clear_turn();
  job.queue.ready = false;
  job.recovery.suspicion = {};
  StopClock(state, job);
  if (job.record.has_profile_request()) {
    v1::Profile& profile = *job.status().mutable_profile() = v1::Profile();
    profile.set_id(job.record.profile_request().id());
    profile.set_error("the job ended before those steps were traced");
    job.record.clear_profile_request();
  }
  const std::string message = absl::StrCat(word, ": ", reason);
  if (goal == v1::JOB_STATE_FAILED) return state.Announce(job, "failed", v1::SEVERITY_ERROR, message);
  if (goal == v1::JOB_STATE_COMPLETED) return state.Announce(job, "completed", v1::SEVERITY_INFO, message);
  state.Tell(job, v1::SEVERITY_INFO, message);
}

}  // namespace muster::coordinator
