#include "coordinator/core/command_jobs.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/formats/step_values.h"
#include "common/job/command_deadlines.h"
#include "coordinator/core/detection.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/incidents.h"

namespace muster::coordinator {
namespace {

// The time that a culprit's report, or the end of its stream, may be behind those of its peers.
constexpr double kExitEchoSeconds = 0.5;

// How programs end when a collective breaks under them: an uncaught exception, an abort, or a broken pipe.
bool IsTypicalOfVictims(int exit_status) {
  return exit_status == 1 || exit_status == 128 + SIGABRT || exit_status == 128 + SIGPIPE;
}

void BlameRank(State& state, Job& job, const Node& node, const v1::RankReport& report) {
  const bool had_goal = job.has_goal();
  NoteRankFailure(state, job, node, report);
  if (!had_goal && job.has_goal()) job.status().set_exit_status(report.failure().exit_status());
}

}  // namespace

void FollowCommandRow(State& state, Job& job, const v1::SavePoint& row) {
  const v1::SavePoint restore = v1::MakeSavePoint(row.generation(), row.step() - 1);
  if (!job.record.restores().empty()) {
    const v1::SavePoint& last = *job.record.restores().rbegin();
    if (last.generation() > restore.generation() || (last.generation() == restore.generation() && last <= restore))
      return;
  }
  GoBackTo(state, job, restore);
  MeasureLostSteps(state, job);
}

bool AddsToCommandRow(Job& job, const v1::SavePoint& point, const v1::StepMetrics& row) {
  const std::tuple further{point.generation(), point.step(), CountFurtherValues(row)};
  if (!job.runs_command() || std::get<int>(further) == 0 || further <= job.last_further) return false;
  job.last_further = further;
  return true;
}

void NoteKeptState(State& state, Job& job) {
  if (job.keeps_state()) return;
  job.record.set_keeps_state(true);
  job.directive.nodes_stale = true;
  state.Save(job);
  state.to_advance.insert(&job);
}

bool AwaitsCommit(const Job& job) {
  return std::ranges::any_of(
      job.attempt.pending, [&](const auto& entry) { return entry.second.written.size() == job.attempt.ranks.size(); });
}

void NoteCommandFailure(State& state, Job& job, const Node& node, const v1::RankReport& report) {
  // Ranks that are told to stop get the signal at different times, and may fail for the loss of each other.
  if (report.generation().generation() != job.generation().number() || job.generation().command() != v1::COMMAND_RUN)
    return;
  if (report.failure().kind() != v1::FAILURE_KIND_EXITED || job.world_size() == 1) {
    return BlameRank(state, job, node, report);
  }
  Attempt& attempt = job.attempt;
  attempt.exit_order.try_emplace(report.rank(), static_cast<int>(attempt.exit_order.size()));
  if (attempt.victim) return;
  attempt.victim = report;
  attempt.victim_time = state.now;
  // A node whose stream has closed is then the culprit.
  job.recovery.suspicion.generation = job.generation().number();
  state.to_advance.insert(&job);
}

bool AwaitsExits(const State& state, const Job& job) {
  const auto& incidents = job.record.open_incidents();
  if (!job.runs_command() || incidents.empty() || job.attempt.in_phase[v1::PHASE_STEPPING] == 0) return false;
  if (state.time > incidents.rbegin()->incident().time() + StopSeconds(job.record.spec()) + job.timeout()) return false;
  return std::ranges::any_of(job.ranks_on, [&](const auto& entry) {
    return std::ranges::any_of(entry.second,
                               [&](int rank) { return job.attempt.ranks[rank].report.phase() == v1::PHASE_STEPPING; });
  });
}

void WatchExits(State& state, Job& job) {
  const Attempt& attempt = job.attempt;
  const bool all_ended =
      attempt.in_phase[v1::PHASE_FAILED] + attempt.in_phase[v1::PHASE_FINISHED] == attempt.ranks.size();
  if (!all_ended && HeardFromAllAt(job) < attempt.victim_time + kExitEchoSeconds) return;
  const int rank =
      std::ranges::min_element(attempt.exit_order, {}, [&](const auto& entry) {
        return std::pair(IsTypicalOfVictims(attempt.ranks[entry.first].report.failure().exit_status()), entry.second);
      })->first;
  BlameRank(state, job, *state.FindNode(job.assignment(rank).node()), attempt.ranks[rank].report);
}

}  // namespace muster::coordinator
