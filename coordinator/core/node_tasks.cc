#include "coordinator/core/node_tasks.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/output_folder.h"

namespace muster::coordinator {
namespace {

// A restart surveys the folders of all live jobs, and each survey takes one of a worker's threads.
constexpr size_t kMaxSurveysAtOnce = 64;
// One that takes longer may never end, and no longer keeps others waiting.
constexpr double kQuickSurveySeconds = 5;
// While every node fails, the job's tasks move on to the next after this long.
constexpr double kTurnSeconds = 1;

struct WantedNodeTask {
  // Names the work, which is described only if it is not listed yet.
  std::string key;
  std::function<void(NodeTask&)> describe;
  // Null: any node.
  Node* node = nullptr;
};

// One that is only queued has nothing to lose, and lets its claim run out.
bool KeepsFolder(const Job& job) {
  return job.record.holds_folder() && (!job.ranks_on.empty() || job.record.state_in_memory() || job.record.closing());
}

void WantHold(const Job& job, bool release, std::vector<WantedNodeTask>& wanted) {
  if (!KeepsFolder(job) || job.output.closed.released) return;
  const int64_t generation = job.generation().number();
  wanted.push_back({absl::StrCat(release ? "release " : "hold ", generation), [generation, release](NodeTask& task) {
                      task.mutable_hold_folder()->set_generation(generation);
                      task.mutable_hold_folder()->set_release(release);
                    }});
}

void WantKeeping(const State& state, const Job& job, std::vector<WantedNodeTask>& wanted) {
  if (!KeepsFolder(job) || job.output.closed.pruned) return;
  const v1::KeepCheckpoints keeping = DescribeKeeping(state, job);
  wanted.push_back({absl::StrCat("keep ", keeping.SerializeAsString()),
                    [keeping](NodeTask& task) { *task.mutable_keep_checkpoints() = keeping; }});
}

void WantSurvey(const State& state, const Job& job, std::vector<WantedNodeTask>& wanted) {
  // A job that this database lacks may hold the folder until its nodes are told to end it.
  if (!job.record.holds_folder() && state.now < state.grace_until &&
      std::ranges::any_of(state.nodes, [](const auto& entry) { return entry.second.held; })) {
    return;
  }
  wanted.push_back({IsLookingForRun(state, job) ? "look"
                    : job.output.may_create     ? "create"
                                                : "survey",
                    [&state, &job](NodeTask& task) {
                      *task.mutable_survey() = DescribeSurvey(state, job);
                      task.set_timeout_seconds(std::ldexp(job.timeout(), std::min(job.output.silent_surveys, 10)));
                    }});
}

void WantMetrics(const Job& job, std::vector<WantedNodeTask>& wanted) {
  const bool follow = !job.record.closing();
  if (job.record.restores().empty() || job.output.closed.metrics) return;
  const v1::SavePoint& restore = *job.record.restores().rbegin();
  // Until it is known where the ranks stand, it is not known which rows are to stay.
  if (follow && (!job.fencing.confirmed || job.ranks_on.empty() || restore.generation() != job.generation().number()))
    return;
  // The file alone has the rows that the database lacks: an earlier job's, or those since a backup was made.
  const int64_t known = std::max(restore.step(), job.attempt.first_seen_step);
  // A script need not report every step, so a gap in its rows is no sign of a loss.
  const int64_t keep = job.runs_command()             ? job.record.restores(0).step()
                       : job.rows.last_step() < known ? known
                                                      : job.rows.LastMissingStep();
  wanted.push_back({absl::StrCat(follow ? "follow " : "metrics ", restore.generation(), " ", restore.step(), " ", keep),
                    [follow, keep](NodeTask& task) {
                      task.mutable_copy_metrics()->set_keep_through_step(keep);
                      task.mutable_copy_metrics()->set_follow(follow);
                    }});
}

void WantProbes(const Job& job, std::vector<WantedNodeTask>& wanted) {
  if (!job.attempt.probe) return;
  for (const auto& [node, targets] : job.attempt.probe->unanswered) {
    wanted.push_back({absl::StrCat("probe ", job.attempt.probe->round, " ", node->name()),
                      [&job, &targets](NodeTask& task) {
                        v1::ProbeLinks& probe = *task.mutable_probe_links();
                        for (const Node* target : targets) probe.add_addresses(target->record.info().address());
                        probe.set_timeout_seconds(std::clamp(job.timeout() / 2, 0.5, 5.0));
                      },
                      node});
  }
}

std::vector<WantedNodeTask> WantedNodeTasks(const State& state, const Job& job) {
  std::vector<WantedNodeTask> wanted;
  if (!job.live()) return wanted;
  if (job.needs_survey()) {
    WantSurvey(state, job, wanted);
  } else {
    WantKeeping(state, job, wanted);
    WantMetrics(job, wanted);
  }
  WantHold(job, /*release=*/job.record.closing() && !job.needs_survey() && wanted.empty(), wanted);
  WantProbes(job, wanted);
  for (Node* node : NodesToCheck(job)) {
    wanted.push_back({"check " + node->name(), [](NodeTask& task) { task.mutable_check_folder(); }, node});
  }
  return wanted;
}

bool AwaitsOtherSurveys(State& state, Job& job) {
  if (!job.dormant() || !job.needs_survey() || state.surveying.size() < kMaxSurveysAtOnce) return false;
  state.awaiting_survey.insert(&job);
  return true;
}

// One node does all of a job's tasks, so they are done in order. One with ranks is watched closely, is trusted to come
// back from a closed stream, and goes on with the tasks for as long as training does.
Node* ChooseTaskNode(State& state, Job& job) {
  Node* const current = job.tasks.node;
  const auto fit = [&](Node* node) {
    return job.ranks_on.contains(node) || (node->reachable() && (!node->leaving || node == current));
  };
  const auto cost = [&](Node* node) {
    const FolderAccess& access = AccessOf(job, *node);
    const bool failing = !access.error.empty();
    const bool had_turn = node != current || state.now > access.error_time + kTurnSeconds;
    return std::tuple(node->leaving, failing, failing && had_turn ? access.error_time : 0, access.looked,
                      node->record.drained(), !job.ranks_on.empty() && !job.ranks_on.contains(node), node != current);
  };
  if (current != nullptr && fit(current) && cost(current) == decltype(cost(current))()) return current;
  // The last nodes look, so that the first, which is the likeliest to get a rank, makes the folder.
  const bool looking = IsLookingForRun(state, job);
  Node* best = nullptr;
  for (auto& [name, node] : state.nodes) {
    if (fit(&node) && (best == nullptr || cost(&node) < cost(best) || (looking && cost(&node) == cost(best)))) {
      best = &node;
    }
  }
  if (best != nullptr && best != current && job.output.access.contains(best)) {
    job.output.access[best].error_time = state.now;
  }
  // A node that is leaving stays for what the job must finish, and no longer.
  const bool finishing = job.generation_open() || job.record.closing();
  return best != nullptr && best->leaving && !finishing ? nullptr : best;
}

std::string DescribeNodeTask(const NodeTask& task) {
  switch (task.kind_case()) {
    case NodeTask::kSurvey:
      return absl::StrCat("read ", task.output_dir());
    case NodeTask::kHoldFolder:
      return "renew its claim on output_dir";
    case NodeTask::kKeepCheckpoints:
      return "commit or prune checkpoints";
    case NodeTask::kCopyMetrics:
      return "write metrics.jsonl";
    default:
      return "probe its links";
  }
}

std::string DescribeFailure(const ActiveNodeTask& active) {
  return absl::StrCat("Node ", active.node->name(), " cannot ", DescribeNodeTask(active.task), ": ", active.error);
}

void FinishProbe(Job& job, Node& node, const NodeTaskResult& result) {
  if (!job.attempt.probe) return;
  const auto answer = job.attempt.probe->unanswered.extract(&node);
  if (answer.empty()) return;
  for (const Node* target : answer.mapped()) {
    if (std::ranges::count(result.unreachable(), target->record.info().address()) == 0) continue;
    Link& link = job.attempt.probe->broken.emplace_back();
    link.set_from(node.name());
    link.set_to(target->name());
  }
}

void FinishNodeTask(State& state, Job& job, const ActiveNodeTask& active, const NodeTaskResult& result) {
  const NodeTask& task = active.task;
  switch (task.kind_case()) {
    case NodeTask::kSurvey:
      return FinishSurvey(state, job, result);
    case NodeTask::kProbeLinks:
      return FinishProbe(job, *active.node, result);
    case NodeTask::kCheckFolder:
      return;
    case NodeTask::kHoldFolder:
      job.output.closed.released = job.record.closing();
      break;
    case NodeTask::kKeepCheckpoints:
      job.output.closed.pruned = job.record.closing();
      break;
    default:
      job.output.closed.metrics = job.record.closing() && !task.copy_metrics().follow();
  }
  if (!result.error().empty()) state.Tell(job, v1::SEVERITY_WARNING, DescribeFailure(active));
}

}  // namespace

void SyncNodeTasks(State& state, Job& job) {
  const std::vector<WantedNodeTask> wanted =
      AwaitsOtherSurveys(state, job) ? std::vector<WantedNodeTask>() : WantedNodeTasks(state, job);
  job.tasks.node = wanted.empty() ? nullptr : ChooseTaskNode(state, job);
  std::map<std::string, ActiveNodeTask> before = std::exchange(job.tasks.listed, {});
  for (const WantedNodeTask& want : wanted) {
    Node* node = want.node != nullptr ? want.node : job.tasks.node;
    if (node == nullptr) continue;
    if (const auto listed = before.find(want.key); listed != before.end() && listed->second.node == node) {
      job.tasks.listed.insert(before.extract(listed));
      continue;
    }
    ActiveNodeTask& active = job.tasks.listed[want.key];
    active.node = node;
    active.serial = ++state.serial;
    active.task.set_id(absl::StrCat(state.epoch, "-", active.serial));
    active.task.set_job_id(job.id());
    active.task.set_output_dir(job.status().output_dir());
    *active.task.mutable_owner() = job.owner();
    active.task.set_folder_id(job.record.folder_id());
    active.task.set_timeout_seconds(job.timeout());
    want.describe(active.task);
    node->node_tasks[active.serial] = {.job = &job, .key = want.key};
    state.Redirect(*node);
    if (active.task.has_survey()) state.surveying[&job] = state.now;
  }
  if (!job.needs_survey() || job.tasks.listed.empty()) state.surveying.erase(&job);
  for (const auto& [key, dropped] : before) {
    dropped.node->node_tasks.erase(dropped.serial);
    state.Redirect(*dropped.node);
  }
  if (StorageErrors(job).empty()) {
    job.output.failing_since.reset();
  } else if (!job.output.failing_since) {
    job.output.failing_since = state.now;
  }
}

bool WakeNextSurvey(State& state) {
  if (state.awaiting_survey.empty()) return false;
  std::erase_if(state.surveying, [&](const auto& entry) { return state.now - entry.second > kQuickSurveySeconds; });
  if (state.surveying.size() >= kMaxSurveysAtOnce) return false;
  state.to_advance.insert(state.awaiting_survey.extract(state.awaiting_survey.begin()));
  return true;
}

void NoteNodeTaskResult(State& state, Node& node, const NodeTaskResult& result) {
  int64_t serial = 0;
  if (!absl::SimpleAtoi(result.id().substr(result.id().rfind('-') + 1), &serial)) return;
  const auto listed = node.node_tasks.find(serial);
  if (listed == node.node_tasks.end()) return;
  Job& job = *listed->second.job;
  ActiveNodeTask& active = job.tasks.listed.at(listed->second.key);
  // The job may have been cancelled earlier in this round.
  if (active.task.id() != result.id() || !job.live()) return;
  const NodeTask& task = active.task;
  const bool handled =
      !task.has_probe_links() && !task.has_copy_metrics() && NoteFolderResult(state, job, node, task, result);
  if (task.has_keep_checkpoints()) NoteKeeping(state, job, task.keep_checkpoints(), result);
  const bool was_failing = !active.error.empty();
  active.error = handled ? "" : result.error();
  if (result.done()) {
    const auto finished = job.tasks.listed.extract(listed->second.key);
    node.node_tasks.erase(listed);
    state.Redirect(node);
    FinishNodeTask(state, job, finished.mapped(), result);
    // Every node of the job answers a probe or a check, and only a probe's last answer changes anything.
    if (finished.mapped().task.has_check_folder()) return;
    if (finished.mapped().task.has_probe_links() && job.attempt.probe && !job.attempt.probe->unanswered.empty()) return;
  } else if (was_failing == !active.error.empty()) {
    return;
  } else if (!was_failing && AccessOf(job, node).error.empty()) {
    // Otherwise FolderWarnings and an event have said so already.
    state.Tell(job, v1::SEVERITY_WARNING, DescribeFailure(active));
  }
  state.to_advance.insert(&job);
}

bool HasNodeTasksLeft(const State& state, const Job& job) {
  return (job.live() && job.needs_survey()) || !WantedNodeTasks(state, job).empty();
}

std::vector<std::string> StorageErrors(const Job& job) {
  std::vector<std::string> errors;
  for (const auto& [step, pending] : job.attempt.pending) {
    if (pending.errors.empty()) continue;
    const auto& [rank, error] = *pending.errors.begin();
    const size_t others = pending.errors.size() - 1;
    errors.push_back(absl::StrCat("Rank ", rank, others > 0 ? absl::StrCat(" and ", others, " more") : "",
                                  " cannot write the checkpoint of step ", step, ": ", error));
  }
  for (const auto& [key, active] : job.tasks.listed) {
    if (!active.error.empty()) errors.push_back(DescribeFailure(active));
  }
  return errors;
}

}  // namespace muster::coordinator
