#include "coordinator/core/retention.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/reports.h"
#include "coordinator/core/views.h"

namespace muster::coordinator {
namespace {

Job FromStored(StoredJob stored) {
  Job job;
  job.record = std::move(stored.record);
  job.attempt.ranks.resize(job.world_size());
  job.rows = std::move(stored.rows);
  for (CheckpointRecord& record : stored.checkpoints) {
    if (record.withdrawn()) continue;
    const v1::SavePoint point = PointOf(record.checkpoint());
    job.checkpoints[point] = std::move(record);
  }
  if (stored.last_row.step() > job.status().step()) ShowRow(job, stored.last_row);
  return job;
}

void ArchiveEndedJobs(State& state) {
  if (state.jobs.size() - state.active.size() <= state.retention.ended_jobs) return;
  std::vector<Job*> ended;
  for (auto& [id, job] : state.jobs) {
    // A paused job may keep another job's checkpoint from being removed.
    if (!state.active.contains(&job) && job.status().state() != v1::JOB_STATE_PAUSED) ended.push_back(&job);
  }
  std::ranges::stable_sort(ended, {}, [](const Job* job) { return -job->status().end_time(); });
  for (size_t i = state.retention.ended_jobs; i < ended.size(); ++i) {
    state.index.Archive(*ended[i]);
    state.Unload(*ended[i]);
  }
}

// Those that some job refers to.
std::set<const Node*> NodesInUse(State& state) {
  std::set<const Node*> used;
  for (const auto& [id, job] : state.jobs) {
    used.insert(job.directive.nodes.begin(), job.directive.nodes.end());
    used.insert(job.tasks.node);
    for (const auto& [node, access] : job.output.access) used.insert(node);
    for (const auto& [key, task] : job.tasks.listed) used.insert(task.node);
    for (const auto& [node, ranks] : job.ranks_on) used.insert(node);
    for (const auto& [node, buddy] : job.replication.buddies) used.insert({node, buddy});
    for (const auto& [node, held] : job.replication.snapshots) used.insert(node);
    for (const auto& [node, generation] : job.recovery.suspicion.joined) used.insert(node);
    const auto add_ends = [&](const Link& link) {
      used.insert({state.FindNode(link.from()), state.FindNode(link.to())});
    };
    std::ranges::for_each(job.record.broken_links(), add_ends);
    if (!job.attempt.probe) continue;
    std::ranges::for_each(job.attempt.probe->broken, add_ends);
    for (const auto& [node, targets] : job.attempt.probe->unanswered) {
      used.insert(node);
      used.insert(targets.begin(), targets.end());
    }
  }
  return used;
}

void ForgetLostNodes(State& state) {
  std::vector<Node*> lost;
  for (auto& [name, node] : state.nodes) {
    // These must still hold if the node comes back.
    const bool restricted = node.record.drained() || node.record.cordoned() || node.suspect() ||
                            node.record.catches() > 0 || state.Quarantined(node);
    if (node.lost() && node.stream == 0 && !restricted) lost.push_back(&node);
  }
  if (lost.size() <= state.retention.lost_nodes) return;
  const std::set<const Node*> used = NodesInUse(state);
  // A restart forgets when each was last heard, and then the start of its worker decides.
  std::ranges::stable_sort(
      lost, {}, [](const Node* node) { return std::pair(-node->last_heard_time, -node->record.info().incarnation()); });
  for (size_t i = state.retention.lost_nodes; i < lost.size(); ++i) {
    Node* node = lost[i];
    if (used.contains(node)) continue;
    state.to_update.erase(node);
    state.unsaved_nodes.erase(node);
    state.nodes.erase(state.decision.forgotten_nodes.emplace_back(node->name()));
  }
}

}  // namespace

Job& LoadJob(State& state, StoredJob stored) {
  const std::string id = stored.record.status().id();
  Job& job = state.jobs[id] = FromStored(std::move(stored));
  ResetAttempt(state, job);
  state.index.Add(job);
  job.fencing.doubt_until = state.grace_until;
  if (!job.live()) return job;
  state.active.insert(&job);
  state.AssignRanks(job, {job.generation().seats().begin(), job.generation().seats().end()});
  // Survivors must not lose their place to an outage of the storage.
  for (const auto& [node, ranks] : job.ranks_on) {
    if (job.record.state_in_memory())
      job.output.access[node] = {.verified = true, .seen_by = node->record.info().incarnation()};
  }
  if (job.generation_open()) state.decision.open_generations[job.id()] = job.generation().number();
  return job;
}

absl::StatusOr<Job*> RecallJob(State& state, const std::string& id) {
  if (Job* job = state.FindJob(id)) return job;
  ASSIGN_OR_RETURN(StoredJob stored, state.read_job(id, /*with_rows=*/true));
  return &LoadJob(state, std::move(stored));
}

absl::Status RecallReportedJobs(State& state, const v1::NodeReport& report) {
  absl::Status status;
  const auto recall = [&](const v1::GenerationId& id, bool only_if_newer) {
    const JobIndex::Entry* entry = state.jobs.contains(id.job_id()) ? nullptr : state.index.WithId(id.job_id());
    if (entry == nullptr || (only_if_newer && id.generation() <= entry->generation())) return;
    status.Update(RecallJob(state, id.job_id()).status());
  };
  for (const v1::GenerationId& id : report.generations()) recall(id, /*only_if_newer=*/true);
  for (const v1::RankReport& rank : report.ranks()) recall(rank.generation(), /*only_if_newer=*/false);
  for (const v1::StepRow& row : report.rows()) recall(row.generation(), /*only_if_newer=*/false);
  return status;
}

absl::StatusOr<Job> ReadArchivedJob(const JobReader& read_job, const std::string& id) {
  ASSIGN_OR_RETURN(StoredJob stored, read_job(id, /*with_rows=*/false));
  return FromStored(std::move(stored));
}

absl::Status FillArchivedJobs(const JobReader& read_job, v1::ListJobsResponse& page) {
  const auto unfilled = [](const v1::Job& listed) { return listed.state() == v1::JOB_STATE_UNSPECIFIED; };
  // The summary of an ended job depends on neither the time nor the nodes.
  const State none;
  auto& jobs = *page.mutable_jobs();
  for (v1::Job& listed : jobs) {
    if (!unfilled(listed)) continue;
    const absl::StatusOr<Job> job = ReadArchivedJob(read_job, listed.id());
    if (absl::IsNotFound(job.status())) continue;
    RETURN_IF_ERROR(job.status());
    listed = Summarize(none, *job);
  }
  jobs.erase(std::remove_if(jobs.begin(), jobs.end(), unfilled), jobs.end());
  return absl::OkStatus();
}

void EnforceRetention(State& state) {
  ArchiveEndedJobs(state);
  ForgetLostNodes(state);
}

}  // namespace muster::coordinator
