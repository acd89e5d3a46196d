#include "coordinator/core/directives.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/core/detection.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/output_folder.h"

namespace muster::coordinator {
namespace {

constexpr double kHeartbeatsPerTimeout = 10;
constexpr double kLongestHeartbeatSeconds = 1;

bool CanBeBuddies(const Job& job, const Node& node, const Node& buddy) {
  return &node != &buddy && !buddy.leaving && std::ranges::none_of(job.record.broken_links(), [&](const Link& link) {
    return std::minmax(link.from(), link.to()) == std::minmax(node.name(), buddy.name());
  });
}

// The job's next node in a ring. Failing that, an outsider: the one that it has, if that is still there.
Node* ChooseBuddy(State& state, const Job& job, Node& node) {
  auto next = job.ranks_on.find(&node);
  for (size_t tried = 1; tried < job.ranks_on.size(); ++tried) {
    if (++next == job.ranks_on.end()) next = job.ranks_on.begin();
    if (CanBeBuddies(job, node, *next->first)) return next->first;
  }
  const auto fit = [&](const Node& other) {
    return other.reachable() && !other.departing() && CanBeBuddies(job, node, other);
  };
  if (const auto had = job.replication.buddies.find(&node); had != job.replication.buddies.end() && fit(*had->second))
    return had->second;
  Node* buddy = nullptr;
  for (auto& [name, other] : state.nodes) {
    if (fit(other) && (buddy == nullptr || other.snapshot_bytes < buddy->snapshot_bytes)) buddy = &other;
  }
  return buddy;
}

void SyncBuddies(State& state, Job& job) {
  NodeMap<Node*> buddies;
  job.replication.needs_outsider = false;
  for (const auto& [node, ranks] : job.ranks_on) {
    Node* buddy = ChooseBuddy(state, job, *node);
    job.replication.needs_outsider |= buddy == nullptr || !job.ranks_on.contains(buddy);
    if (buddy != nullptr) buddies.emplace_hint(buddies.end(), node, buddy);
    const auto had = job.replication.buddies.find(node);
    // An outsider that was started again keeps its name but not its address.
    if (buddy != (had == job.replication.buddies.end() ? nullptr : had->second) ||
        (buddy != nullptr && buddy->directive_stale)) {
      state.Redirect(*node);
    }
  }
  job.replication.buddies = std::move(buddies);
}

NodeSet Members(const Job& job) {
  NodeSet members;
  if (!job.live() || job.generation().number() == 0) return members;
  for (const auto& [node, ranks] : job.ranks_on) members.insert(members.end(), node);
  for (const auto& [node, buddy] : job.replication.buddies) members.insert(buddy);
  const v1::SavePoint from = KeepSnapshotsFrom(job);
  for (const auto& [node, held] : job.replication.snapshots) {
    if (std::ranges::any_of(held, [&](const v1::HeldSnapshot& snapshot) { return snapshot.point() >= from; })) {
      members.insert(node);
    }
  }
  return members;
}

void DescribeJob(const Job& job, Node& node, v1::JobDirective& directive) {
  directive.mutable_generation()->set_job_id(job.id());
  directive.mutable_generation()->set_generation(job.directive.common.generation);
  *directive.mutable_spec() = job.directive.spec;
  *directive.mutable_owner() = job.owner();
  directive.set_restart_count(job.generation().restart_count());
  if (job.record.has_profile_request()) *directive.mutable_profile() = job.record.profile_request();
  directive.set_command(job.directive.common.command);
  directive.set_oldest_usable_generation(job.directive.common.oldest_usable_generation);
  *directive.mutable_keep_snapshots_from() = job.directive.common.keep_snapshots_from;
  directive.set_keeps_state(job.directive.common.keeps_state);
  directive.set_settled_step(job.directive.common.settled_step);
  if (const auto buddy = job.replication.buddies.find(&node); buddy != job.replication.buddies.end()) {
    directive.set_buddy_address(buddy->second->record.info().address());
  }
  const auto placed = job.ranks_on.find(&node);
  if (placed == job.ranks_on.end()) return;
  directive.set_awaits_folder(AwaitsFolderCheck(job, node));
  for (const int rank : placed->second) {
    const RankAssignment& assignment = job.assignment(rank);
    v1::RankAssignment& listed = *directive.add_ranks();
    listed.set_rank(rank);
    listed.set_slot(assignment.slot());
    if (assignment.kill_pid() != 0) directive.add_kill_pids(assignment.kill_pid());
  }
}

v1::NodeDirective DescribeNode(const State& state, Node& node) {
  v1::NodeDirective directive;
  for (const Job* job : node.listed_jobs) DescribeJob(*job, node, *directive.add_jobs());
  for (const auto& [serial, listed] : node.node_tasks)
    *directive.add_chores() = listed.job->tasks.listed.at(listed.key).task;
  directive.set_heartbeat_seconds(node.heartbeat_seconds);
  directive.set_peer_token(state.peer_token);
  directive.set_standby_bytes(state.standby_bytes);
  if (node.record.has_selftest() && node.idle()) *directive.mutable_selftest() = node.record.selftest();
  return directive;
}

}  // namespace

v1::SavePoint KeepSnapshotsFrom(const Job& job) {
  return std::max(job.replication.secured, v1::MakeSavePoint(job.record.oldest_snapshot_generation(), 0));
}

void SyncMembers(State& state, Job& job) {
  if (std::exchange(job.directive.nodes_stale, false)) {
    if (job.keeps_state()) SyncBuddies(state, job);
    NodeSet members = Members(job);
    for (Node* node : job.directive.nodes) {
      if (members.contains(node)) continue;
      node->listed_jobs.erase(&job);
      state.Redirect(*node);
    }
    for (Node* node : members) {
      if (node->listed_jobs.insert(&job).second) state.Redirect(*node);
    }
    job.directive.nodes = std::move(members);
  }
  const CommonDirective common{.generation = job.generation().number(),
                               .command = job.generation().command(),
                               .oldest_usable_generation = job.record.oldest_usable_generation(),
                               .settled_step = job.generation().settled_step(),
                               .keep_snapshots_from = KeepSnapshotsFrom(job),
                               .profile_id = job.record.profile_request().id(),
                               .keeps_state = job.record.keeps_state()};
  if (common == job.directive.common) return;
  if (common.generation != job.directive.common.generation) job.directive.spec = SpecOfGeneration(job);
  job.directive.common = common;
  for (Node* node : job.directive.nodes) state.Redirect(*node);
}

void SyncStandbys(State& state) {
  int64_t bytes = 0;
  for (const Job* job : state.awake) {
    // A lone rank keeps no others waiting.
    if (job->world_size() > 1) bytes = std::max(bytes, job->recovery.state_bytes);
  }
  if (std::exchange(state.standby_bytes, bytes) == bytes) return;
  for (auto& [name, node] : state.nodes) state.Redirect(node);
}

void UpdateNode(State& state, Node& node) {
  const double heartbeat = std::min(kLongestHeartbeatSeconds, SilenceLimit(node) / kHeartbeatsPerTimeout);
  if (heartbeat < std::exchange(node.heartbeat_seconds, heartbeat)) node.hurried_at = state.now;
  const bool stale = std::exchange(node.directive_stale, false);
  if (node.stream == 0 || node.held) return;
  v1::NodeUpdate update;
  update.set_acknowledged_row(node.acknowledged_row);
  if (stale) {
    v1::NodeDirective directive = DescribeNode(state, node);
    if (std::string bytes = directive.SerializeAsString(); bytes != node.sent_directive) {
      node.sent_directive = std::move(bytes);
      *update.mutable_directive() = std::move(directive);
    }
  }
  state.decision.updates.emplace_back(node.stream, std::move(update));
}

}  // namespace muster::coordinator
