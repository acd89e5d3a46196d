#include "coordinator/core/views.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/job/rank_place.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/corruption.h"
#include "coordinator/core/detection.h"
#include "coordinator/core/measures.h"
#include "coordinator/core/node_tasks.h"
#include "coordinator/core/output_folder.h"

namespace muster::coordinator {
namespace {

void AddWarnings(const State& state, const Job& job, v1::Job& view) {
  for (const std::string& error : StorageErrors(job)) view.add_warnings(error);
  for (const std::string& warning : FolderWarnings(state, job)) view.add_warnings(warning);
  ShowCheckpoints(job, view);
  if (!job.record.platform_warning().empty()) view.add_warnings(job.record.platform_warning());
  for (const std::string& warning : job.attempt.slow_warnings) view.add_warnings(warning);
  for (const std::string& warning : job.attempt.rank_warnings) view.add_warnings(warning);
  for (const Link& link : job.record.broken_links()) {
    view.add_warnings(absl::StrCat("Node ", link.from(), " cannot reach node ", link.to()));
  }
}

std::pair<v1::NodeState, std::string> StateOfNode(const State& state, const Node& node, bool busy) {
  if (node.lost()) return {v1::NODE_STATE_LOST, node.record.lost_reason()};
  if (node.suspect()) {
    const bool stays_out = node.record.drained() || !node.record.has_selftest();
    return {busy        ? v1::NODE_STATE_DRAINING
            : stays_out ? v1::NODE_STATE_DRAINED
                        : v1::NODE_STATE_QUARANTINED,
            "it " + DescribeSuspicion(node)};
  }
  if (node.departing()) {
    return {busy ? v1::NODE_STATE_DRAINING : v1::NODE_STATE_DRAINED,
            node.leaving ? "its worker is shutting down" : "drained on request"};
  }
  if (state.Quarantined(node)) {
    return {v1::NODE_STATE_QUARANTINED, absl::StrCat("it failed ", Count(node.record.failure_times_size(), "time"))};
  }
  if (node.stream == 0 || node.overdue) return {v1::NODE_STATE_READY, "waiting for it to reconnect"};
  return {v1::NODE_STATE_READY, node.record.cordoned() ? "cordoned: it gets no new ranks" : ""};
}

v1::RankHealth HealthOf(const Job& job, const RankAssignment& assignment, const RankState& rank) {
  const v1::Phase phase = rank.report.phase();
  const bool culprit = phase == v1::PHASE_FAILED && rank.report.failure().kind() != v1::FAILURE_KIND_COLLECTIVE;
  if (culprit || assignment.stateless()) return v1::RANK_HEALTH_LOST;
  if (phase > v1::PHASE_STEPPING || !job.generation_open()) return v1::RANK_HEALTH_STOPPED;
  if (phase < v1::PHASE_STEPPING) return v1::RANK_HEALTH_STARTING;
  return IsSlow(rank) ? v1::RANK_HEALTH_SLOW : v1::RANK_HEALTH_OK;
}

}  // namespace

std::shared_ptr<const std::vector<v1::Rank>> RankList(const Job& job) {
  // A completed job shows where it finished.
  std::vector<v1::Rank> ranks(job.status().ranks().begin(), job.status().ranks().end());
  if (job.live()) ranks.reserve(job.world_size());
  for (int number = 0; job.live() && number < job.world_size(); ++number) {
    const RankAssignment& assignment = job.assignment(number);
    if (assignment.node().empty()) continue;
    const RankPlace place = PlaceOf(job.generation().layout(), number);
    v1::Rank& rank = ranks.emplace_back();
    rank.set_rank(number);
    rank.set_node(assignment.node());
    rank.set_slot(assignment.slot());
    const RankState& known = job.attempt.ranks[number];
    rank.set_pid(known.report.pid() == 0 && job.generation().reached_running() ? assignment.pid() : known.report.pid());
    rank.set_health(HealthOf(job, assignment, known));
    rank.set_memory_bytes(known.report.memory_bytes());
    rank.set_peak_memory_bytes(known.report.peak_memory_bytes());
    rank.set_busy_step_seconds(known.busy_step_seconds);
    rank.set_stage(place.stage);
    rank.set_dp(place.dp);
    rank.set_tp(place.tp);
    rank.set_cp(place.cp);
  }
  return std::make_shared<const std::vector<v1::Rank>>(std::move(ranks));
}

v1::Job Summarize(const State& state, const Job& job) {
  v1::Job view = job.status();
  view.clear_ranks();
  view.set_generation(job.generation().number());
  *view.mutable_parallel() = job.generation().layout();
  view.set_last_checkpoint_step(LastCheckpointStep(job));
  if (view.state() != v1::JOB_STATE_COMPLETED) view.clear_weights_digest();
  AddWarnings(state, job, view);
  AddMeasures(state, job, view);
  if (!job.live()) return view;
  if (InKeptHistory(job.record, job.replication.secured)) view.set_last_snapshot_step(job.replication.secured.step());
  for (const auto& [node, held] : job.replication.snapshots) {
    for (const v1::HeldSnapshot& snapshot : held) view.set_snapshot_bytes(view.snapshot_bytes() + snapshot.bytes());
  }
  return view;
}

v1::Node Summarize(const State& state, const Node& node) {
  const v1::NodeInfo& info = node.record.info();
  v1::Node view;
  view.set_name(info.name());
  view.set_address(info.address());
  view.set_device(info.device());
  view.set_slots(info.slots());
  view.set_pid(info.pid());
  view.set_memory_bytes(info.memory_bytes());
  view.set_gpu_memory_bytes(info.gpu_memory_bytes());
  *view.mutable_platform() = info.platform();
  *view.mutable_labels() = info.labels();
  view.set_unconfined_reason(info.unconfined_reason());
  view.set_cordoned(node.record.cordoned());
  view.set_last_heartbeat_time(node.last_heard_time);
  JobSet jobs;
  for (Job* owner : node.owners) {
    if (owner != nullptr) jobs.insert(owner);
  }
  for (const Job* job : jobs) view.add_jobs(job->id());
  const auto [node_state, reason] = StateOfNode(state, node, !jobs.empty());
  view.set_state(node_state);
  view.set_reason(reason);
  if (node.lost()) return view;
  view.set_free_slots(static_cast<int>(std::ranges::count(node.owners, nullptr)));
  view.set_snapshot_bytes(node.snapshot_bytes);
  view.set_standby_engines(node.standby_engines);
  return view;
}

absl::StatusOr<v1::Sources> ListSources(const Job& job) {
  std::map<std::pair<v1::SavePoint, int>, std::vector<const Node*>> holders;
  for (const auto& [node, ranks] : job.ranks_on) {
    // An answer without its snapshots could cost steps.
    if (!node->seen) return absl::UnavailableError(absl::StrCat("node ", node->name(), " has not reported yet"));
  }
  for (const auto& [node, held] : job.replication.snapshots) {
    for (const v1::HeldSnapshot& snapshot : held) {
      if (snapshot.point().generation() >= job.record.oldest_snapshot_generation() &&
          InKeptHistory(job.record, snapshot.point())) {
        holders[{snapshot.point(), snapshot.rank()}].push_back(node);
      }
    }
  }
  v1::Sources sources;
  for (auto& [key, nodes] : holders) {
    v1::SnapshotSource& source = *sources.add_snapshots();
    *source.mutable_point() = key.first;
    source.set_rank(key.second);
    std::ranges::stable_partition(nodes, &Node::reachable);
    for (const Node* node : nodes) source.add_holders(node->record.info().address());
  }
  const std::vector<v1::Checkpoint> checkpoints = UsableCheckpoints(job);
  sources.mutable_checkpoints()->Add(checkpoints.rbegin(), checkpoints.rend());
  sources.set_may_start_fresh(!job.record.has_committed());
  sources.set_verified_step(job.record.rollbacks().verified_step());
  sources.set_listed(!job.attempt.listing.empty());
  return sources;
}

}  // namespace muster::coordinator
