#include "coordinator/core/incidents.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/corruption.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/kills.h"
#include "coordinator/core/loss_spikes.h"
#include "coordinator/core/output_folder.h"
#include "coordinator/core/transitions.h"

namespace muster::coordinator {
namespace {

constexpr int kMaxFruitlessAttempts = 3;
constexpr double kSoundRunSeconds = 60;
constexpr double kFirstBackoffSeconds = 0.1;
constexpr int kFailuresToQuarantine = 3;
// Both the time within which those failures must fall, and the time that the quarantine lasts.
constexpr double kQuarantineSeconds = 600;

bool IsProgramError(v1::Cause cause) {
  return cause == v1::CAUSE_ENGINE_CRASHED || cause == v1::CAUSE_ENGINE_ERROR || cause == v1::CAUSE_HANG ||
         cause == v1::CAUSE_OUT_OF_MEMORY;
}

void ChargeNode(State& state, Job& job, Node& node) {
  auto& times = *node.record.mutable_failure_times();
  times.erase(times.begin(), std::ranges::upper_bound(times, state.time - kQuarantineSeconds));
  // One failure may strike several jobs.
  if (times.empty() || *times.rbegin() < state.time) times.Add(state.time);
  state.Save(node);
  if (times.size() < kFailuresToQuarantine) return;
  if (!state.Quarantined(node)) {
    state.Tell(job, v1::SEVERITY_WARNING,
               absl::StrFormat("Node %s is quarantined after %d failures: for %g minutes it gets new ranks only if "
                               "no other node can take them",
                               node.name(), times.size(), kQuarantineSeconds / 60));
  }
  node.record.set_quarantined_until(state.time + kQuarantineSeconds);
}

// The job fails, and its nodes are forgiven the kills that began the streak.
void BlameMemory(State& state, Job& job, v1::Incident& incident) {
  incident.set_cause(v1::CAUSE_OUT_OF_MEMORY);
  incident.set_detail(absl::StrCat(kKillsThatFollowAJob,
                                   " attempts in a row were killed at the same point, so the job is taken to be out of "
                                   "memory; in the last, ",
                                   incident.detail()));
  const KillStreak& streak = job.record.budgets().kills();
  for (const std::string& name : streak.nodes()) {
    Node* node = state.FindNode(name);
    if (node == nullptr) continue;
    auto& times = *node->record.mutable_failure_times();
    const auto first = std::ranges::lower_bound(times, streak.first_time());
    if (first == times.end()) continue;
    times.erase(first, times.end());
    if (times.size() < kFailuresToQuarantine) node->record.clear_quarantined_until();
    state.Save(*node);
  }
}

// A script that reports no steps can show only that it outlived its start.
bool MadeProgress(const State& state, const Job& job, const v1::Incident& incident) {
  if (job.keeps_state() || job.rows.last_step() > 0) return incident.step() > job.record.budgets().best_step();
  return job.generation().reached_running() && state.time - job.generation().running_time() >= kSoundRunSeconds;
}

// Returns why the job may not try again, or nothing.
std::string ChargeJob(const State& state, Job& job, const v1::Incident& incident, bool ends_attempt) {
  Budgets& budgets = *job.record.mutable_budgets();
  const v1::RecoverySpec& limits = job.record.spec().recovery();
  const bool program_error = IsProgramError(incident.cause());
  // It has a budget of its own.
  if (incident.cause() == v1::CAUSE_LOSS_SPIKE) return "";
  const bool unexplained = incident.cause() == v1::CAUSE_COLLECTIVE_FAILED ||
                           (incident.cause() == v1::CAUSE_CORRUPTION && incident.node().empty());
  if (ends_attempt) {
    if (MadeProgress(state, job, incident)) {
      budgets.set_best_step(incident.step());
      budgets.clear_failures_in_a_row();
      budgets.clear_fruitless_attempts();
    } else if (program_error || unexplained) {
      budgets.set_fruitless_attempts(budgets.fruitless_attempts() + 1);
    }
    const int earlier = budgets.failures_in_a_row();
    budgets.set_failures_in_a_row(earlier + 1);
    const double backoff = earlier == 0 ? 0 : std::ldexp(kFirstBackoffSeconds, std::min(earlier - 1, 20));
    job.recovery.backoff_until = state.now + std::min(backoff, job.timeout());
  }
  if (program_error) {
    budgets.set_program_errors(budgets.program_errors() + 1);
  } else {
    budgets.set_machine_losses(budgets.machine_losses() + 1);
  }
  if (budgets.program_errors() > limits.max_program_errors()) {
    return absl::StrCat("more program errors than recovery.max_program_errors (", limits.max_program_errors(), ")");
  }
  if (budgets.machine_losses() > limits.max_machine_losses()) {
    return absl::StrCat("more machine losses than recovery.max_machine_losses (", limits.max_machine_losses(), ")");
  }
  if (budgets.fruitless_attempts() >= kMaxFruitlessAttempts) {
    return absl::StrCat(kMaxFruitlessAttempts, " attempts in a row ",
                        job.runs_command() && job.rows.last_step() == 0 ? "ended within a minute" : "made no new step");
  }
  return "";
}

// A second process that was killed before its worker heard of the first failure.
bool IsUncountedKill(const Job& job, const v1::RankReport& report) {
  const auto& open = job.record.open_incidents();
  const int64_t generation = report.generation().generation();
  return report.failure().kind() == v1::FAILURE_KIND_KILLED && !open.empty() &&
         generation >= open[0].incident().generation() && std::ranges::none_of(open, [&](const IncidentRecord& known) {
           return known.incident().generation() == generation && known.incident().rank() == report.rank();
         });
}

std::pair<v1::Cause, const char*> Classify(v1::FailureKind kind) {
  switch (kind) {
    case v1::FAILURE_KIND_KILLED:
      return {v1::CAUSE_ENGINE_KILLED, "was killed"};
    case v1::FAILURE_KIND_OUT_OF_MEMORY:
      return {v1::CAUSE_OUT_OF_MEMORY, "ran out of memory"};
    case v1::FAILURE_KIND_EXITED:
      return {v1::CAUSE_ENGINE_CRASHED, "crashed"};
    default:
      return {v1::CAUSE_ENGINE_ERROR, "failed"};
  }
}

// Once every rank has stopped, the workers hold the state, and after the commit nothing is needed of them either.
bool NeedsNodes(const Job& job) {
  const GenerationRecord& generation = job.generation();
  return !job.record.closing() &&
         !(generation.has_stopped_step() && generation.stopped_step() == LastCheckpointStep(job));
}

}  // namespace

v1::Incident MakeIncident(const Job& job, v1::Cause cause, int rank, std::string_view detail) {
  v1::Incident incident;
  incident.set_cause(cause);
  incident.set_rank(rank);
  if (rank >= 0 && rank < job.world_size()) incident.set_node(job.assignment(rank).node());
  incident.set_detail(detail);
  incident.set_generation(job.generation().number());
  incident.set_step(job.status().step());
  return incident;
}

void OpenIncident(State& state, Job& job, v1::Incident incident, bool fatal) {
  const bool ends_attempt = job.generation_open() && incident.generation() == job.generation().number();
  incident.set_time(state.time);
  if (ends_attempt) TrackKills(state, job, incident);
  const int kills = job.record.budgets().kills().count();
  if (ends_attempt && kills >= kKillsThatFollowAJob) {
    BlameMemory(state, job, incident);
    fatal = true;
  }
  const bool out_of_memory = incident.cause() == v1::CAUSE_OUT_OF_MEMORY;
  if (out_of_memory) incident.set_detail(absl::StrCat(incident.detail(), ". ", MemoryAdvice(job)));
  const bool jobs_own = fatal || out_of_memory || (kills > 1 && incident.cause() == v1::CAUSE_ENGINE_KILLED);
  state.Announce(job, "incident", v1::SEVERITY_WARNING,
                 absl::StrCat("Failure after step ", incident.step(), ": ", incident.detail()));
  const std::string spent = ChargeJob(state, job, incident, ends_attempt);
  if (!job.has_goal() && (fatal || !spent.empty())) {
    SetGoal(state, job, v1::JOB_STATE_FAILED,
            fatal ? incident.detail() : absl::StrCat(spent, "; the last failure: ", incident.detail()));
  }
  if (Node* node = state.FindNode(incident.node()); node != nullptr && !jobs_own && !node->overdue)
    ChargeNode(state, job, *node);
  if (ends_attempt) {
    // A save that only lost a machine may still succeed on those that are left.
    const bool machine_loss = !IsProgramError(incident.cause()) && incident.cause() != v1::CAUSE_COLLECTIVE_FAILED;
    if (machine_loss && spent.empty()) job.record.clear_rescue_tried();
    EndGeneration(state, job);
    Transition(state, job, JobEvent::kIncident, incident.detail());
  }
  IncidentRecord& record = *job.record.add_open_incidents();
  record.set_index(job.record.incident_count());
  *record.mutable_incident() = std::move(incident);
  job.record.set_incident_count(record.index() + 1);
  state.decision.changes.push_back({job.id(), record});
  state.Save(job);
}

void CloseIncidents(State& state, Job& job) {
  const GenerationRecord& generation = job.generation();
  for (IncidentRecord& record : *job.record.mutable_open_incidents()) {
    v1::Incident& incident = *record.mutable_incident();
    const double placed = std::max(incident.time(), generation.start_time());
    const double connected = std::max(placed, job.attempt.connected_time.value_or(state.time));
    v1::IncidentPhases& phases = *incident.mutable_phases();
    phases.set_place_ms((placed - incident.time()) * 1000);
    phases.set_connect_ms((connected - placed) * 1000);
    phases.set_restore_ms(std::max(0.0, state.time - connected) * 1000);
    incident.set_recovery_ms(phases.place_ms() + phases.connect_ms() + phases.restore_ms());
    incident.set_restored_from(generation.restored_from());
    if (!job.runs_command())
      incident.set_steps_lost(std::max<int64_t>(0, incident.step() - generation.restored_step()));
    state.decision.changes.push_back({job.id(), record});
    if (job.record.rollbacks().has_replayed() && job.record.rollbacks().incident().index() == record.index()) {
      *job.record.mutable_rollbacks()->mutable_incident() = record;
    }
  }
  if (job.runs_command()) {
    *job.record.mutable_unmeasured_incidents() = job.record.open_incidents();
    MeasureLostSteps(state, job);
  }
  job.record.clear_open_incidents();
}

void MeasureLostSteps(State& state, Job& job) {
  const auto& restores = job.record.restores();
  if (restores.empty() || restores.rbegin()->generation() != job.generation().number()) return;
  for (IncidentRecord& record : *job.record.mutable_unmeasured_incidents()) {
    record.mutable_incident()->set_steps_lost(
        std::max<int64_t>(0, record.incident().step() - restores.rbegin()->step()));
    record.mutable_incident()->set_restored_from(job.generation().restored_from());
    state.decision.changes.push_back({job.id(), record});
  }
}

void NoteRankFailure(State& state, Job& job, const Node& node, const v1::RankReport& report) {
  const v1::Failure& failure = report.failure();
  const bool latest = report.generation().generation() == job.generation().number();
  const bool current = latest && job.generation_open();
  if (job.record.closing() || (current && job.generation().has_stopped_step())) return;
  if (failure.kind() == v1::FAILURE_KIND_COLLECTIVE) {
    if (!current && job.record.open_incidents().empty()) return;
    if (report.generation().generation() > job.recovery.suspicion.generation) {
      job.recovery.suspicion.generation = report.generation().generation();
      state.to_advance.insert(&job);
    }
    if (current && !job.attempt.victim) {
      job.attempt.victim = report;
      job.attempt.victim_time = state.now;
    }
    return;
  }
  if (failure.kind() == v1::FAILURE_KIND_CORRUPTION) {
    // Corruption that has spread must be undone even if another failure came first.
    const bool unheeded =
        latest && failure.has_trusted_step() && job.record.oldest_usable_generation() <= job.generation().number();
    if (current || unheeded) UndoCorruption(state, job, failure);
    return;
  }
  if (!current && !IsUncountedKill(job, report)) return;
  if (failure.kind() == v1::FAILURE_KIND_LOSS_SPIKE) return GoBackForSpike(state, job, failure);

  const auto [cause, verb] = Classify(failure.kind());
  v1::Incident incident = MakeIncident(job, cause, report.rank(),
                                       absl::StrCat("rank ", report.rank(), " on node ", node.name(), " ", verb,
                                                    failure.message().empty() ? "" : ": ", failure.message()));
  incident.set_generation(report.generation().generation());
  incident.set_node(node.name());
  *incident.mutable_log_tail() = report.log_tail();
  // An engine outlives an allocation that fails.
  const bool oom_killed = cause == v1::CAUSE_OUT_OF_MEMORY && failure.exit_status() != 0;
  if (latest && (cause == v1::CAUSE_ENGINE_KILLED || cause == v1::CAUSE_ENGINE_CRASHED || oom_killed)) {
    job.assignment(report.rank()).set_stateless(true);
  }
  if (failure.kind() == v1::FAILURE_KIND_STORAGE) DoubtNode(state, job, node, failure.message());
  OpenIncident(state, job, std::move(incident), failure.kind() == v1::FAILURE_KIND_FATAL);
}

void LoseNode(State& state, Node& node, v1::Cause cause, std::string_view what) {
  const std::string detail = absl::StrCat("node ", node.name(), " ", what);
  state.decision.notes.push_back(detail);
  node.record.set_lost_reason(absl::StrCat("it ", what));
  node.held = node.overdue = false;
  state.Save(node);
  for (Job* job : state.active) {
    if (const auto placed = job->ranks_on.find(&node); placed != job->ranks_on.end() && NeedsNodes(*job)) {
      v1::Incident incident = MakeIncident(*job, cause, placed->second.front(), detail);
      incident.mutable_phases()->set_detect_ms((state.now - node.last_heard) * 1000);
      OpenIncident(state, *job, std::move(incident));
    }
    state.Vacate(*job, node);
  }
  DropSnapshots(node);
  state.ClusterChanged();
}

}  // namespace muster::coordinator
