#include "coordinator/core/reports.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/job/step_samples.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/command_jobs.h"
#include "coordinator/core/corruption.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/incidents.h"
#include "coordinator/core/limits.h"
#include "coordinator/core/loss_spikes.h"
#include "coordinator/core/measures.h"
#include "coordinator/core/node_tasks.h"
#include "coordinator/core/platforms.h"
#include "coordinator/core/retention.h"

namespace muster::coordinator {
namespace {

// The weight of a new step in the running averages.
constexpr double kNewStepWeight = 0.2;

void EndStream(State& state, StreamId stream, absl::Status why) {
  state.streams.erase(stream);
  state.decision.ended_streams.emplace_back(stream, std::move(why));
}

absl::Status CheckNode(const State& state, const v1::NodeInfo& info) {
  if (info.name().empty() || info.name().size() > kMaxNameBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("its name has ", Count(info.name().size(), "byte"), "; give --name 1 to ", kMaxNameBytes));
  }
  if (info.slots() < 0 || info.slots() > kMaxSlotsOnANode) {
    return absl::InvalidArgumentError(
        absl::StrCat("it has ", info.slots(), " slots; give --slots 0 to ", kMaxSlotsOnANode));
  }
  if (info.ByteSizeLong() > kMaxNodeInfoBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("its address and labels take ", info.ByteSizeLong(), " bytes; use at most ", kMaxNodeInfoBytes));
  }
  const auto lives = [](const auto& entry) { return !entry.second.lost(); };
  if (state.nodes.size() >= kMaxLiveNodes && !state.nodes.contains(info.name()) &&
      std::ranges::count_if(state.nodes, lives) >= kMaxLiveNodes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the cluster has ", kMaxLiveNodes, " live nodes, which is all that a coordinator takes"));
  }
  return absl::OkStatus();
}

// Ties a new stream to its node. Null if the stream is refused.
Node* Admit(State& state, StreamId stream, const v1::NodeInfo& info) {
  if (absl::Status sound = CheckNode(state, info); !sound.ok()) {
    EndStream(state, stream, std::move(sound));
    return nullptr;
  }
  const auto [entry, is_new] = state.nodes.try_emplace(info.name());
  Node& node = entry->second;
  const int64_t known = node.record.info().incarnation();
  const absl::Status replaced =
      absl::AlreadyExistsError(absl::StrCat("a newer worker has taken the name ", info.name()));
  const absl::Status reconnected = absl::UnavailableError("the worker has opened a newer stream");
  // A worker that is gone does not keep its name from one whose clock is behind.
  if (!is_new && info.incarnation() < known && !node.lost()) {
    EndStream(state, stream, replaced);
    return nullptr;
  }
  const bool same = !is_new && info.incarnation() == known;
  if (same && stream < node.stream) {
    EndStream(state, stream, reconnected);
    return nullptr;
  }
  if (node.stream != 0) EndStream(state, node.stream, same ? reconnected : replaced);
  if (!same) {
    if (!is_new && !node.lost()) LoseNode(state, node, v1::CAUSE_NODE_LOST, "died and was started again");
    *node.record.mutable_info() = info;
    node.owners.assign(info.slots(), nullptr);
    node.sequence = -1;
    node.leaving = false;
    state.Save(node);
    state.decision.notes.push_back(absl::StrCat("node ", info.name(), " joined with ", Count(info.slots(), "slot")));
  }
  node.stream = stream;
  node.sent_directive.reset();
  node.acknowledged_row = 0;
  state.streams[stream] = &node;
  state.Redirect(node);
  state.ContactChanged();
  return &node;
}

// Guards against a database that is older than what the workers have seen.
void CheckGenerations(State& state, Node& node, const v1::NodeReport& report, bool first_contact) {
  std::map<Job*, int64_t> highest;
  const auto note = [&](const v1::GenerationId& id) {
    Job* job = state.FindJob(id.job_id());
    if (job != nullptr) highest[job] = std::max(highest[job], id.generation());
    return job != nullptr && id.generation() <= job->generation().number();
  };
  for (const v1::GenerationId& id : report.generations()) note(id);
  for (const v1::RankReport& rank : report.ranks()) {
    if (!note(rank.generation()) && first_contact && state.now < state.grace_until) node.held = true;
  }
  for (const auto& [job, generation] : highest) {
    if (generation <= job->generation().number()) continue;
    YieldTo(state, *job, generation);
    job->output.surveyed = false;
  }
  if (!first_contact) return;
  // A generation that this node has never heard of, or has forgotten, may have run and ended since the record was made.
  for (Job* job : node.owners) {
    if (job != nullptr && !job->fencing.confirmed && !job->record.closing() &&
        highest[job] < job->generation().number()) {
      EndGeneration(state, *job);
    }
  }
}

// Lets a survivor of a generation that the database lacked keep its slot and its state.
void AdoptRank(State& state, Job& job, Node& node, const v1::RankReport& report) {
  const int slot = report.slot();
  if (slot < 0 || slot >= node.owners.size() || node.owners[slot] != nullptr || report.rank() >= kMaxWorldSize) return;
  while (job.world_size() <= report.rank()) {
    job.generation().add_seats();
    job.attempt.ranks.emplace_back();
    ++job.attempt.in_phase[v1::PHASE_UNSPECIFIED];
  }
  RankAssignment& assignment = job.assignment(report.rank());
  if (!assignment.node().empty()) return;
  assignment.set_node(node.name());
  assignment.set_slot(slot);
  state.Occupy(job, report.rank());
  job.output.access[&node].verified = true;
}

bool Holds(const Job& job, const Node& node, int rank) {
  return rank >= 0 && rank < job.world_size() && job.assignment(rank).node() == node.name();
}

// The last step of a generation may be heard of only after its failure.
void NoteLateStep(Job& job, const v1::SavePoint& point) {
  for (IncidentRecord& record : *job.record.mutable_open_incidents()) {
    v1::Incident& incident = *record.mutable_incident();
    if (incident.generation() == point.generation()) incident.set_step(std::max(incident.step(), point.step()));
  }
}

void NoteProfile(State& state, Job& job, const v1::Profile& profile) {
  const v1::Profile& known = job.status().profile();
  // The job file's range has the id 0, whenever it comes.
  const bool is_new = profile.id() == 0 ? profile.path() != known.path() || profile.error() != known.error()
                                        : profile.id() > known.id();
  if (!is_new) return;
  *job.status().mutable_profile() = profile;
  if (profile.id() >= job.record.profile_request().id()) job.record.clear_profile_request();
  state.Save(job);
  if (profile.error().empty()) {
    state.Tell(
        job, v1::SEVERITY_INFO,
        absl::StrCat("Traced steps ", profile.first_step(), " to ", profile.last_step(), " into ", profile.path()));
  } else {
    state.Tell(job, v1::SEVERITY_WARNING, absl::StrCat("Could not trace its steps: ", profile.error()));
  }
}

// Ranks mostly say the same, but each may name a path of its own node.
void NoteWarnings(State& state, Job& job, const v1::RankReport& report) {
  constexpr size_t kMaxRankWarnings = 8;
  std::set<std::string>& known = job.attempt.rank_warnings;
  for (const std::string& warning : report.warnings()) {
    if (known.size() < kMaxRankWarnings && known.insert(warning).second) state.Tell(job, v1::SEVERITY_WARNING, warning);
  }
}

void NoteProgress(State& state, Job& job, const v1::RankReport& report) {
  Attempt& attempt = job.attempt;
  v1::RankReport& known = attempt.ranks[report.rank()].report;
  if (report.phase() != known.phase() || report.progress() != known.progress() || report.step() != known.step()) {
    if (known.progress() > 0)
      attempt.longest_silence = std::max(attempt.longest_silence, state.now - attempt.last_progress);
    attempt.last_progress = state.now;
  }
  if (report.step() != known.step()) attempt.last_step_time = state.now;
  job.recovery.state_bytes = std::max(job.recovery.state_bytes, report.state_bytes());
  if (report.phase() != known.phase()) {
    if (!job.fencing.confirmed && report.phase() == v1::PHASE_STEPPING) attempt.first_seen_step = report.step();
    ++attempt.in_phase[report.phase()];
    // Every decision waits for all ranks to have left some phase, so the others' reports need not cost a look at the
    // job.
    if (--attempt.in_phase[known.phase()] == 0) state.to_advance.insert(&job);
    if (attempt.in_phase[v1::PHASE_UNSPECIFIED] == 0 && !job.generation().foreign()) job.fencing.confirmed = true;
  }
  if (report.rank() == 0 && report.has_profile()) NoteProfile(state, job, report.profile());
  CountRankTimes(job, attempt.ranks[report.rank()], report);
  known = report;

  v1::Job& status = job.status();
  if (report.keeps_state()) NoteKeptState(state, job);
  if (report.total_steps() > 0) status.set_total_steps(report.total_steps());
  if (report.restored_from() == v1::RESTORED_FROM_UNSPECIFIED || !job.generation_open() || !job.keeps_state()) return;
  if (job.generation().restored_from() == v1::RESTORED_FROM_UNSPECIFIED) {
    NoteRestore(state, job, report.restored_from(), report.restored_step());
    if (job.runs_command()) MeasureLostSteps(state, job);
  }
  if (report.phase() >= v1::PHASE_STEPPING && report.phase() <= v1::PHASE_FINISHED && report.step() >= status.step()) {
    status.set_step(report.step());
    status.set_skipped_steps(report.skipped_steps());
    status.set_empty_steps(report.empty_steps());
  }
  for (const v1::Spike& spike : report.spikes()) NoteSpike(state, job, spike);
  if (report.secured() > job.replication.secured) {
    job.replication.secured = report.secured();
    job.directive.nodes_stale = true;
    state.to_advance.insert(&job);
  }
}

void TakeRank(State& state, Node& node, const v1::RankReport& report) {
  Job* job = state.FindJob(report.generation().job_id());
  if (job == nullptr || !job->live() || report.rank() < 0 || !v1::Phase_IsValid(report.phase())) return;
  if (report.generation().generation() != job->generation().number()) return;
  if (job->generation().foreign() && !node.departing()) AdoptRank(state, *job, node, report);
  if (!Holds(*job, node, report.rank())) return;
  for (const v1::DamagedCheckpoint& damaged : report.damaged()) NoteDamage(state, *job, damaged);
  NoteWarnings(state, *job, report);
  NoteProgress(state, *job, report);
}

void TakeFailure(State& state, Node& node, const v1::RankReport& report) {
  Job* job = state.FindJob(report.generation().job_id());
  if (job == nullptr || !job->live() || !job->ranks_on.contains(&node)) return;
  if (report.generation().generation() == job->generation().number() && !Holds(*job, node, report.rank())) return;
  if (job->runs_command()) return NoteCommandFailure(state, *job, node, report);
  NoteRankFailure(state, *job, node, report);
}

void ShowEvaluation(State& state, Job& job, const v1::StepMetrics& row) {
  if (!row.has_eval_loss() || row.step() < job.status().eval_step()) return;
  job.status().set_eval_loss(row.eval_loss());
  job.status().set_eval_step(row.step());
  state.unsaved_jobs.insert(&job);
}

// One from metrics.jsonl, of a step that an earlier job took or that this database has missed.
void TakeRowOfFile(State& state, Job& job, const v1::StepMetrics& row) {
  const auto& restores = job.record.restores();
  if (!job.keeps_state() || restores.empty() || row.step() > job.status().step()) return;
  // It ranks just below the generation that took that step, or the first one, so that a row of theirs replaces it.
  const auto later = std::ranges::lower_bound(restores, row.step(), {}, &v1::SavePoint::step);
  const int64_t generation = (later == restores.begin() ? later : later - 1)->generation() - 1;
  if (!job.rows.Add(v1::MakeSavePoint(generation, row.step()))) return;
  state.decision.changes.push_back({job.id(), PutRow{.generation = generation, .metrics = row}});
  ShowEvaluation(state, job, row);
  state.to_advance.insert(&job);
}

void TakeRow(State& state, const v1::StepRow& row) {
  Job* job = state.FindJob(row.generation().job_id());
  const v1::SavePoint point = v1::MakeSavePoint(row.generation().generation(), row.metrics().step());
  if (job == nullptr || job->status().state() == v1::JOB_STATE_COMPLETED || point.step() < 1) return;
  if (point.generation() == 0) {
    if (job->live()) TakeRowOfFile(state, *job, row.metrics());
    return;
  }
  NoteLateStep(*job, point);
  if (job->runs_command()) FollowCommandRow(state, *job, point);
  const int64_t last = job->rows.last_step();
  if (!InKeptHistory(job->record, point)) return;
  const bool is_new = job->rows.Add(point);
  if (!AddsToCommandRow(*job, point, row.metrics()) && !is_new) return;
  state.decision.changes.push_back({job->id(), PutRow{.generation = point.generation(), .metrics = row.metrics()}});
  if (!is_new) return ShowEvaluation(state, *job, row.metrics());
  if (point.step() >= last) ShowRow(*job, row.metrics());
  ShowEvaluation(state, *job, row.metrics());
  // Nothing else would save its status again before it is archived.
  if (!job->live()) state.unsaved_jobs.insert(job);
  if (job->runs_command()) return FollowCommandLoss(state, *job, row.metrics());
  // A gap opened or closed, which changes what metrics.jsonl is to keep.
  if (point.step() != last + 1 || point.step() == job->generation().restored_step()) state.to_advance.insert(job);
}

void TakeSnapshots(State& state, Node& node, const v1::NodeReport& report) {
  const JobSet before = DropSnapshots(node);
  for (const v1::HeldSnapshot& snapshot : report.snapshots()) {
    Job* job = state.FindJob(snapshot.job_id());
    if (job == nullptr || !job->live()) continue;
    job->replication.snapshots[&node].push_back(snapshot);
    if (node.snapshot_jobs.insert(job).second && !before.contains(job) && !node.listed_jobs.contains(job)) {
      job->directive.nodes_stale = true;
      state.to_advance.insert(job);
    }
  }
}

}  // namespace

void TakeReport(State& state, StreamId stream, const v1::NodeReport& report) {
  if (const absl::Status recalled = RecallReportedJobs(state, report); !recalled.ok()) {
    // The worker sends it all again on its next stream.
    CloseStream(state, stream);
    return EndStream(state, stream, absl::UnavailableError(recalled.message()));
  }
  const auto known = state.streams.find(stream);
  Node* found = known != state.streams.end() ? known->second : Admit(state, stream, report.info());
  if (found == nullptr) return;
  Node& node = *found;
  if (report.sequence() < node.sequence) return;
  node.sequence = report.sequence();
  node.last_heard = state.now;
  node.last_heard_time = state.time;
  node.snapshot_bytes = report.snapshot_bytes();
  node.standby_engines = report.standby_engines();
  if (node.lost() || node.leaving != report.leaving()) {
    node.record.clear_lost_reason();
    node.leaving = report.leaving();
    state.Save(node);
    state.ClusterChanged();
  }
  if (std::exchange(node.overdue, false)) state.ContactChanged();
  if (report.has_selftest()) NoteSelftest(state, node, report.selftest());
  if (report.info().has_platform()) NoteNodePlatform(state, node, report.info().platform());
  CheckGenerations(state, node, report, !std::exchange(node.seen, true));

  // Restores come before rows, which they may rule out, and failures last, so that they know the last step.
  for (const v1::RankReport& rank : report.ranks()) TakeRank(state, node, rank);
  for (const v1::StepRow& row : report.rows()) {
    TakeRow(state, row);
    node.acknowledged_row = std::max(node.acknowledged_row, row.sequence());
  }
  if (!report.rows().empty()) state.to_update.insert(&node);
  TakeSnapshots(state, node, report);
  for (const v1::ShardReport& shard : report.shards()) {
    Job* job = state.FindJob(shard.job_id());
    if (job != nullptr && job->generation_open() && shard.point().generation() == job->generation().number() &&
        Holds(*job, node, shard.rank())) {
      NoteShard(state, *job, shard);
    }
  }
  for (const NodeTaskResult& result : report.chores()) NoteNodeTaskResult(state, node, result);
  for (const v1::RankReport& rank : report.ranks()) {
    if (rank.phase() == v1::PHASE_FAILED) TakeFailure(state, node, rank);
  }
}

void CloseStream(State& state, StreamId stream) {
  const auto entry = state.streams.extract(stream);
  if (entry.empty()) return;
  Node& node = *entry.mapped();
  node.stream = 0;
  if (node.leaving && node.idle() && !node.lost()) LoseNode(state, node, v1::CAUSE_NODE_LOST, "was shut down");
  state.ContactChanged();
}

void ShowRow(Job& job, const v1::StepMetrics& row) {
  v1::Job& status = job.status();
  const auto blend = [](double average, double value) {
    return average == 0 ? value : average + kNewStepWeight * (value - average);
  };
  status.set_step(std::max(status.step(), row.step()));
  if (row.has_loss()) status.set_loss(row.loss());
  status.set_loss_scale(row.loss_scale());
  status.set_grad_norm(row.grad_norm());
  status.set_step_seconds(blend(status.step_seconds(), row.step_seconds()));
  status.set_tokens_per_second(blend(status.tokens_per_second(), row.tokens_per_second()));
  const double sample_tokens = static_cast<double>(row.input_tokens()) /
                               static_cast<double>(BatchSizesOf(job.record.spec()).RowsAfter(row.step() - 1));
  if (sample_tokens > 0) job.record.set_sample_tokens(blend(job.record.sample_tokens(), sample_tokens));
  CountSteps(job, row);
  job.recovery.slowest_step_seconds =
      std::max(row.step_seconds(), blend(job.recovery.slowest_step_seconds, row.step_seconds()));
}

}  // namespace muster::coordinator
