#include "coordinator/core/generations.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/views.h"
#include "proto/layout.h"

namespace muster::coordinator {
namespace {

std::string DescribeNodes(const Job& job) {
  constexpr size_t kMostNames = 6;
  if (job.ranks_on.size() > kMostNames) return Count(static_cast<int64_t>(job.ranks_on.size()), "node");
  return absl::StrJoin(job.ranks_on, ", ", [](std::string* out, const auto& entry) { *out += entry.first->name(); });
}

void ReplaceGeneration(State& state, Job& job, GenerationRecord next, const std::vector<Seat>& seats) {
  state.SetSeats(job, seats);
  next.mutable_seats()->Swap(job.generation().mutable_seats());
  job.generation() = std::move(next);
  ResetAttempt(state, job);
  state.decision.changes.push_back({job.id(), IssueGeneration{job.generation().number()}});
}

}  // namespace

v1::JobSpec SpecOfGeneration(const Job& job) {
  v1::JobSpec spec = job.record.spec();
  *spec.mutable_parallel() = job.generation().layout();
  return spec;
}

void StartGeneration(State& state, Job& job, const Placement& placement, bool rescue) {
  GenerationRecord next;
  next.set_number(job.generation().number() + 1);
  *next.mutable_layout() = placement.layout;
  next.set_command(rescue ? v1::COMMAND_STOP_TO_CHECKPOINT : v1::COMMAND_RUN);
  next.set_start_time(state.time);
  next.set_rescue(rescue);
  ReplaceGeneration(state, job, std::move(next), placement.seats);
  job.record.set_device(placement.device);
  job.vouched = true;
  state.decision.open_generations[job.id()] = job.generation().number();

  std::string what = absl::StrCat("generation ", job.generation().number(), " with ", DescribeLayout(placement.layout),
                                  " on ", DescribeNodes(job));
  if (rescue) {
    absl::StrAppend(&what, ", to save what the survivors hold");
  } else if (WorldSize(placement.layout) < WorldSize(job.record.spec().parallel())) {
    absl::StrAppend(&what, ", until there are slots for ", DescribeLayout(job.record.spec().parallel()));
  }
  const v1::JobState before = job.status().state();
  const bool first = before == v1::JOB_STATE_PENDING || before == v1::JOB_STATE_STARTING;
  state.SetState(job, first ? v1::JOB_STATE_STARTING : v1::JOB_STATE_RECOVERING, absl::StrCat("starting ", what));
  state.Tell(job, v1::SEVERITY_INFO, absl::StrCat("Starting ", what));
}

void ResetAttempt(const State& state, Job& job) {
  job.attempt = {};
  job.attempt.ranks.resize(job.generation().seats_size());
  job.attempt.in_phase[v1::PHASE_UNSPECIFIED] = job.generation().seats_size();
  job.attempt.last_progress = state.now;
  job.probe.reset();
}

void NoteRestore(State& state, Job& job, v1::RestoredFrom from, int64_t step) {
  job.generation().set_restored_from(from);
  job.generation().set_restored_step(step);
  state.Save(job);
  const bool from_memory = from == v1::RESTORED_FROM_REPLICA || from == v1::RESTORED_FROM_SNAPSHOT;
  // A rescue that found nothing takes no step, so the rows that led up to the failure stay to be read.
  if (job.generation().rescue() && !from_memory && step < job.status().step()) return;
  if (from == v1::RESTORED_FROM_CHECKPOINT) NoteOrigin(state, job, step);
  const v1::SavePoint restore = v1::MakeSavePoint(job.generation().number(), step);
  AddRestore(job.record, restore);
  job.rows.RollBack(restore);
  job.record.set_state_in_memory(true);
  job.status().set_step(step);
  // Steps that came with the state are not this attempt's progress.
  Budgets& budgets = *job.record.mutable_budgets();
  if (budgets.failures_in_a_row() == 0) budgets.set_best_step(step);
  state.decision.changes.push_back({job.id(), RollBackRows{restore}});
}

void EndGeneration(State& state, Job& job) {
  if (!job.generation_open()) return;
  job.generation().set_command(v1::COMMAND_ABORT);
  job.attempt.pending.clear();
  job.attempt.slow_warnings.clear();
  job.probe.reset();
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
  job.vouched = false;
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
  if (goal != v1::JOB_STATE_COMPLETED && job.status().step() > saved) {
    absl::StrAppend(&reason, "; steps ", saved + 1, " to ", job.status().step(), " could not be saved");
  } else if (goal != v1::JOB_STATE_COMPLETED && saved > 0) {
    absl::StrAppend(&reason, "; step ", saved, " is saved");
  }
  if (goal == v1::JOB_STATE_COMPLETED) {
    for (const v1::Rank& rank : *RankList(job)) *job.status().add_ranks() = rank;
  }
  EndGeneration(state, job);
  state.SetSeats(job, {});
  ResetAttempt(state, job);
  state.SetState(job, goal, reason);
  job.status().set_end_time(state.time);
  job.record.clear_closing();
  job.record.clear_state_in_memory();
  job.record.clear_open_incidents();
  job.record.clear_broken_links();
  const char* word = goal == v1::JOB_STATE_COMPLETED ? "Completed"
                     : goal == v1::JOB_STATE_FAILED  ? "Failed"
                     : goal == v1::JOB_STATE_PAUSED  ? "Paused"
                                                     : "Cancelled";
  state.Tell(job, goal == v1::JOB_STATE_FAILED ? v1::SEVERITY_ERROR : v1::SEVERITY_INFO,
             absl::StrCat(word, ": ", reason));
}

}  // namespace muster::coordinator
