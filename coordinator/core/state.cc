#include "coordinator/core/state.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace muster::coordinator {

bool InOrder::operator()(const Node* a, const Node* b) const { return a != b && a->name() < b->name(); }
bool InOrder::operator()(const Job* a, const Job* b) const { return a->record.order() < b->record.order(); }

v1::JobOwner Job::owner() const {
  v1::JobOwner owner;
  owner.set_name(status().owner());
  owner.set_admin(record.owned_by_admin());
  owner.set_account(record.owner_account());
  return owner;
}

Job* State::FindJob(const std::string& id) {
  const auto found = jobs.find(id);
  return found == jobs.end() ? nullptr : &found->second;
}

Node* State::FindNode(const std::string& name) {
  const auto found = nodes.find(name);
  return found == nodes.end() ? nullptr : &found->second;
}

void State::Save(Job& job) {
  unsaved_jobs.insert(&job);
  to_advance.insert(&job);
}

void State::Redirect(Node& node) {
  node.directive_stale = true;
  to_update.insert(&node);
}

void State::ClusterChanged() {
  cluster_changed = true;
  ContactChanged();
}

void State::ContactChanged() {
  contact_changed = true;
  schedule_stale = true;
}

void State::Tell(Job& job, v1::Severity severity, std::string_view message) {
  v1::Event event;
  event.set_time(time);
  event.set_severity(severity);
  event.set_message(message);
  decision.changes.push_back({job.id(), std::move(event)});
}

void State::Announce(Job& job, std::string_view kind, v1::Severity severity, std::string_view message) {
  Tell(job, severity, message);
  const v1::Job& status = job.status();
  decision.notices.push_back(
      {std::string(kind), job.id(), status.name(), status.owner(), status.step(), time, std::string(message)});
}

void State::SetReason(Job& job, std::string_view reason) {
  if (job.status().reason() == reason) return;
  job.status().set_reason(reason);
  unsaved_jobs.insert(&job);
}

void State::AssignRanks(Job& job, const std::vector<RankAssignment>& assignments) {
  while (!job.ranks_on.empty()) Vacate(job, *job.ranks_on.begin()->first);
  job.generation().mutable_seats()->Assign(assignments.begin(), assignments.end());
  for (int rank = 0; rank < assignments.size(); ++rank) Occupy(job, rank);
  job.directive.nodes_stale = true;
  schedule_stale = true;
  Save(job);
}

void State::Occupy(Job& job, int rank) {
  const RankAssignment& assignment = job.assignment(rank);
  Node* node = FindNode(assignment.node());
  if (node == nullptr) return;
  node->owners.at(assignment.slot()) = &job;
  job.ranks_on[node].push_back(rank);
  job.directive.nodes_stale = true;
  Redirect(*node);
  Save(job);
}

void State::Vacate(Job& job, Node& node) {
  const auto entry = job.ranks_on.extract(&node);
  if (entry.empty()) return;
  for (const int rank : entry.mapped()) {
    RankAssignment& assignment = job.assignment(rank);
    node.owners.at(assignment.slot()) = nullptr;
    assignment.Clear();
  }
  job.directive.nodes_stale = true;
  schedule_stale = true;
  Redirect(node);
  Save(job);
}

void State::Unload(Job& job) {
  for (const auto& [node, held] : job.replication.snapshots) node->snapshot_jobs.erase(&job);
  for (const auto& [key, task] : job.tasks.listed) {
    task.node->node_tasks.erase(task.serial);
    Redirect(*task.node);
  }
  for (Node* node : job.directive.nodes) {
    node->listed_jobs.erase(&job);
    Redirect(*node);
  }
  for (JobSet* set : {&active, &awake, &to_advance, &unsaved_jobs, &awaiting_survey}) set->erase(&job);
  surveying.erase(&job);
  jobs.erase(jobs.find(job.id()));
}

JobSet DropSnapshots(Node& node) {
  for (Job* job : node.snapshot_jobs) job->replication.snapshots.erase(&node);
  return std::exchange(node.snapshot_jobs, {});
}

std::string Count(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string DescribeLayout(const v1::ParallelSpec& layout) {
  std::vector<std::string> axes;
  if (layout.data() > 1) axes.push_back(absl::StrCat("data ", layout.data()));
  if (layout.context() > 1) axes.push_back(absl::StrCat("context ", layout.context()));
  if (layout.tensor() > 1) axes.push_back(absl::StrCat("tensor ", layout.tensor()));
  if (layout.pipeline() > 1) axes.push_back(absl::StrCat("pipeline ", layout.pipeline()));
  return axes.empty() ? "one rank" : absl::StrJoin(axes, " x ");
}

std::string DescribeSize(const Job& job) {
  const v1::ParallelSpec& layout = job.generation().layout();
  return job.runs_command() ? Count(layout.data(), "rank") : DescribeLayout(layout);
}

}  // namespace muster::coordinator
