#include "coordinator/core/detection.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/formats/plain_specs.h"
#include "common/job/command_deadlines.h"
#include "common/job/rank_place.h"
#include "coordinator/core/command_jobs.h"
#include "coordinator/core/incidents.h"
#include "coordinator/core/placement.h"

namespace muster::coordinator {
namespace {

constexpr double kIdleNodeTimeoutSeconds = 10;
// Where a wrong guess is cheap, a node is replaced after this share of the timeout, but never for one late heartbeat.
constexpr double kGuessShare = 0.225;
constexpr double kMinGuessSeconds = 2.25;
// A running job may stand still for this many of its slowest recent steps.
constexpr double kHangSteps = 5;
// The limit is this many times longer before the first step, and again while preparing or short of a core.
constexpr double kPatience = 6;
constexpr double kMinStartSeconds = 30;
// Each node probes at most this many others, so that a round grows no faster than the job.
constexpr size_t kMaxProbeTargets = 64;
// A rank is slow if it is busy this much longer than its peers, in several windows in a row.
constexpr double kSlowRatio = 1.5;
constexpr int kSlowWindows = 3;
constexpr int64_t kWindowSteps = 5;

bool HasStopped(const v1::RankReport& rank) {
  return rank.phase() == v1::PHASE_STOPPED || rank.phase() == v1::PHASE_FINISHED;
}

bool IsBlocked(const v1::RankReport& rank) {
  return std::ranges::any_of(rank.groups(), [](const v1::GroupProgress& group) { return group.waiting_for() > 0; });
}

struct Suspect {
  int rank = -1;
  bool silent = false;
  std::string evidence;
};

// A silent engine, else a rank that others wait for and that waits for nobody, else the one that is farthest behind.
Suspect FindSuspect(const Job& job) {
  const std::vector<RankState>& ranks = job.attempt.ranks;
  std::map<std::string, int64_t> awaited;
  for (const RankState& rank : ranks) {
    for (const v1::GroupProgress& group : rank.report.groups()) {
      awaited[group.group()] = std::max(awaited[group.group()], group.waiting_for());
    }
  }
  Suspect suspect;
  std::optional<std::tuple<bool, bool, int, int64_t>> strongest;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const v1::RankReport& report = ranks[rank].report;
    const bool silent = report.silent_seconds() > job.timeout() / 2;
    if (HasStopped(report) || (!silent && IsBlocked(report))) continue;
    const auto late = std::ranges::find_if(
        report.groups(), [&](const v1::GroupProgress& group) { return group.started() < awaited[group.group()]; });
    const bool is_late = late != report.groups().end();
    const std::tuple<bool, bool, int, int64_t> strength(silent, is_late, -report.phase(), -report.progress());
    if (strongest && strength <= *strongest) continue;
    strongest = strength;
    suspect = {.rank = rank,
               .silent = silent,
               .evidence = silent    ? "its engine does not answer"
                           : is_late ? absl::StrCat("the others wait for it in \"", late->group(), "\"")
                                     : "it waits for no other rank"};
  }
  // Ranks that are all still connecting wait for each other, though no group shows it.
  const bool all_connecting = ranks.size() > 1 && job.attempt.in_phase[v1::PHASE_CONNECTING] == ranks.size();
  return all_connecting && !suspect.silent ? Suspect() : suspect;
}

double HangLimit(const Job& job, const Suspect& suspect) {
  const Attempt& attempt = job.attempt;
  const bool preparing = attempt.in_phase[v1::PHASE_UNSPECIFIED] + attempt.in_phase[v1::PHASE_PREPARING] > 0;
  const bool has_stepped = job.generation().reached_running() && job.status().step() > job.generation().restored_step();
  const bool runnable =
      suspect.rank >= 0
          ? attempt.ranks[suspect.rank].report.runnable()
          : std::ranges::any_of(attempt.ranks, [](const RankState& rank) { return rank.report.runnable(); });
  double limit =
      suspect.silent ? job.timeout() : std::max(job.timeout(), kHangSteps * job.recovery.slowest_step_seconds);
  // An engine that is still loading is silent too.
  const bool frozen = suspect.silent && attempt.ranks[suspect.rank].report.phase() != v1::PHASE_PREPARING;
  if (!has_stepped && !frozen) limit = std::max(kMinStartSeconds, limit * kPatience);
  if (preparing && !suspect.silent) limit *= kPatience;
  return runnable ? limit * kPatience : limit;
}

void StartProbe(State& state, Job& job, NodeMap<NodeSet> targets) {
  job.attempt.probe = {.round = ++state.serial, .start = state.now, .unanswered = std::move(targets)};
  state.to_advance.insert(&job);
}

NodeMap<NodeSet> AllLinks(const Job& job) {
  std::vector<Node*> nodes;
  for (const auto& [node, ranks] : job.ranks_on) nodes.push_back(node);
  NodeMap<NodeSet> targets;
  for (size_t from = 0; from < nodes.size(); ++from) {
    for (size_t hop = 1; hop < nodes.size() && hop <= kMaxProbeTargets; ++hop) {
      targets[nodes[from]].insert(nodes[(from + hop) % nodes.size()]);
    }
  }
  return targets;
}

bool ProbeIsOver(const State& state, const Job& job) {
  return job.attempt.probe->unanswered.empty() || state.now > job.attempt.probe->start + job.timeout() * kPatience;
}

// With no culprit in sight, the links decide.
void BlameLinks(State& state, Job& job, std::string_view symptom, Uptime since) {
  if (!job.attempt.probe || job.attempt.probe->start < since || !job.attempt.probe->seeks_culprit) {
    StartProbe(state, job, AllLinks(job));
    job.attempt.probe->seeks_culprit = true;
  }
  if (!ProbeIsOver(state, job)) return;
  v1::Incident incident = MakeIncident(job, v1::CAUSE_COLLECTIVE_FAILED, -1,
                                       absl::StrCat(symptom, ", though every rank lives and no link is broken"));
  const std::vector<Link> broken = std::move(job.attempt.probe->broken);
  if (!broken.empty()) {
    incident.set_cause(v1::CAUSE_BROKEN_LINK);
    incident.set_detail(absl::StrCat("node ", broken[0].from(), " cannot reach node ", broken[0].to()));
    job.record.mutable_broken_links()->Add(broken.begin(), broken.end());
    job.recovery.next_probe = state.now + job.timeout() / 2;
    job.directive.nodes_stale = true;
  }
  incident.mutable_phases()->set_detect_ms((state.now - since) * 1000);
  OpenIncident(state, job, std::move(incident));
}

void WatchFailedCollective(State& state, Job& job) {
  // The culprit's own report, or the end of its stream, is usually a moment behind its victims'.
  const Uptime due = job.attempt.victim_time + std::clamp(job.timeout() / 4, 0.5, 2.5);
  if (state.now < due || HeardFromAllAt(job) < due) return;
  const v1::RankReport& victim = *job.attempt.victim;
  BlameLinks(state, job,
             absl::StrCat("a collective failed on rank ", victim.rank(), " (", victim.failure().message(), ")"),
             job.attempt.victim_time);
}

void BlameHang(State& state, Job& job, const Suspect& suspect, double stalled) {
  std::string who = "the job";
  if (suspect.rank >= 0) {
    RankAssignment& assignment = job.assignment(suspect.rank);
    assignment.set_kill_pid(job.attempt.ranks[suspect.rank].report.pid());
    assignment.set_stateless(true);
    who = absl::StrCat("rank ", suspect.rank, " on node ", assignment.node());
  }
  v1::Incident incident =
      MakeIncident(job, v1::CAUSE_HANG, suspect.rank,
                   absl::StrFormat("%s made no progress for %.1f s: %s", who, stalled, suspect.evidence));
  incident.mutable_phases()->set_detect_ms((state.now - job.attempt.last_progress) * 1000);
  OpenIncident(state, job, std::move(incident));
}

void WatchForHang(State& state, Job& job) {
  const Uptime since = job.attempt.last_progress;
  if (state.now - since <= job.timeout()) return;
  const double stalled = HeardFromAllAt(job) - since;
  const Suspect suspect = FindSuspect(job);
  if (stalled <= HangLimit(job, suspect)) return;
  if (suspect.rank < 0) return BlameLinks(state, job, "all ranks wait for each other", since);
  BlameHang(state, job, suspect, stalled);
}

// Only ranks that have reported in this generation, and still run, are expected to report again.
void WatchForCommandHang(State& state, Job& job) {
  const Attempt& attempt = job.attempt;
  const double hang_seconds = HangSeconds(job.record.spec());
  if (state.now - attempt.last_progress <= hang_seconds) return;
  if (!job.generation().reached_running() || job.generation().command() != v1::COMMAND_RUN) return;
  // Lines and rank.
  std::vector<std::pair<int64_t, int>> reporters;
  bool runnable = false;
  for (const RankState& rank : attempt.ranks) {
    if (rank.report.phase() != v1::PHASE_STEPPING) continue;
    runnable |= rank.report.runnable();
    if (rank.report.progress() > 0) reporters.emplace_back(rank.report.progress(), rank.report.rank());
  }
  if (reporters.empty()) return;
  const auto [least, most] = std::ranges::minmax(reporters);
  // A job whose own pace says that it may be silent for longer gets that long.
  double limit = std::max(std::min(hang_seconds, job.timeout()),
                          kHangSteps * std::max(job.recovery.slowest_step_seconds, attempt.longest_silence));
  // One line does not show how often they come.
  if (most.first == 1) limit = std::max(kMinStartSeconds, limit * kPatience);
  const double stalled = HeardFromAllAt(job) - attempt.last_progress;
  if (stalled <= std::max(hang_seconds, runnable ? limit * kPatience : limit)) return;
  Suspect suspect{.evidence = "no rank reports any more"};
  if (attempt.in_phase[v1::PHASE_STEPPING] == 1) suspect = {.rank = least.second, .evidence = "it reports no more"};
  if (least.first < most.first) suspect = {.rank = least.second, .evidence = "it has reported less than the others"};
  BlameHang(state, job, suspect, stalled);
}

// Probes the links that are known to be broken, and forgets those that have healed or lost an end.
void WatchBrokenLinks(State& state, Job& job) {
  auto& links = *job.record.mutable_broken_links();
  if (job.attempt.probe && !job.attempt.probe->seeks_culprit && ProbeIsOver(state, job)) {
    if (job.attempt.probe->unanswered.empty() && job.attempt.probe->broken.size() < links.size()) {
      links.Assign(job.attempt.probe->broken.begin(), job.attempt.probe->broken.end());
      if (links.empty()) state.Tell(job, v1::SEVERITY_INFO, "No link is broken any more");
      job.directive.nodes_stale = true;
      state.Save(job);
    }
    job.attempt.probe.reset();
    job.recovery.next_probe = state.now + job.timeout() / 2;
    state.to_advance.insert(&job);
  }
  if (links.empty() || job.attempt.probe || state.now < job.recovery.next_probe) return;
  NodeMap<NodeSet> targets;
  for (const Link& link : links) {
    Node* from = state.FindNode(link.from());
    Node* to = state.FindNode(link.to());
    if (!from->lost() && !from->leaving && !to->lost()) targets[from].insert(to);
  }
  StartProbe(state, job, std::move(targets));
}

bool ReplicasSurviveWithout(const Job& job, const NodeSet& nodes) {
  const v1::ParallelSpec& layout = job.generation().layout();
  const int period = std::lcm(ToLayout(layout).shards(), layout.expert());
  std::set<std::tuple<int, int, int>> shares;
  for (const auto& [node, ranks] : job.ranks_on) {
    if (nodes.contains(node)) continue;
    for (const int rank : ranks) {
      const RankPlace place = PlaceOf(layout, rank);
      shares.emplace(place.stage, place.tp, place.replica % period);
    }
  }
  return std::ssize(shares) == int64_t{period} * layout.tensor() * layout.pipeline();
}

// With replicas and spares, moving the ranks off a silent node costs only the step under way. The node is not blamed.
void ReplaceSilentNodes(State& state, Job& job) {
  const double patience = std::max(kMinGuessSeconds, kGuessShare * job.timeout());
  const Uptime since = state.now - patience;
  // While steps still come, only its worker is slow.
  if (HeardFromAllAt(job) >= since || state.now - job.attempt.last_step_time < patience / 2) return;
  NodeSet silent;
  for (const auto& [node, ranks] : job.ranks_on) {
    if (std::max(node->last_heard, node->hurried_at) < since) silent.insert(node);
  }
  if (!ReplicasSurviveWithout(job, silent) || !FitsOnNodesHeardSince(state, job, since)) return;
  for (Node* node : silent) {
    node->overdue = true;
    const double seconds = state.now - node->last_heard;
    v1::Incident incident = MakeIncident(
        job, v1::CAUSE_NODE_SILENT, job.ranks_on.at(node).front(),
        absl::StrFormat("node %s sent no heartbeat for %.1f s, and a spare can take its place", node->name(), seconds));
    incident.mutable_phases()->set_detect_ms(seconds * 1000);
    OpenIncident(state, job, std::move(incident));
    state.Vacate(job, *node);
    state.ContactChanged();
  }
}

void WatchSlowRanks(State& state, Job& job) {
  Attempt& attempt = job.attempt;
  if (job.status().step() < attempt.window_step + kWindowSteps || state.now < attempt.window_start + job.timeout())
    return;
  attempt.window_step = job.status().step();
  attempt.window_start = state.now;
  attempt.slow_warnings.clear();
  const v1::ParallelSpec& layout = job.generation().layout();
  const int peers = WorldSize(layout) / layout.pipeline();
  for (int first = 0; first < attempt.ranks.size(); first += peers) {
    std::vector<double> busy;
    for (int rank = first; rank < first + peers; ++rank) {
      RankState& known = attempt.ranks[rank];
      busy.push_back(known.report.busy_seconds() -
                     std::exchange(known.window_busy_seconds, known.report.busy_seconds()));
    }
    std::vector<double> sorted = busy;
    std::ranges::sort(sorted);
    const double usual = sorted[(peers - 1) / 2];
    for (int rank = first; rank < first + peers; ++rank) {
      int& windows = attempt.ranks[rank].slow_windows;
      windows = usual > 0 && busy[rank - first] > kSlowRatio * usual ? windows + 1 : 0;
      if (windows < kSlowWindows) continue;
      attempt.slow_warnings.push_back(
          absl::StrFormat("Rank %d on node %s is slow: it computes %.1f times as long as its peers", rank,
                          job.assignment(rank).node(), busy[rank - first] / usual));
      if (windows == kSlowWindows) state.Tell(job, v1::SEVERITY_WARNING, attempt.slow_warnings.back());
    }
  }
}

}  // namespace

Uptime HeardFromAllAt(const Job& job) {
  Uptime heard = std::numeric_limits<double>::infinity();
  for (const auto& [node, ranks] : job.ranks_on) heard = std::min(heard, node->last_heard);
  return heard;
}

bool IsSlow(const RankState& rank) { return rank.slow_windows >= kSlowWindows; }

double SilenceLimit(const Node& node) {
  if (node.listed_jobs.empty()) return kIdleNodeTimeoutSeconds;
  return (*std::ranges::min_element(node.listed_jobs, {}, &Job::timeout))->timeout();
}

void WatchNodes(State& state) {
  if (state.now < state.grace_until) return;
  for (auto& [name, node] : state.nodes) {
    if (node.lost()) continue;
    if (std::exchange(node.held, false)) {
      state.Redirect(node);
      state.ClusterChanged();
    }
    if (state.now - std::max(node.last_heard, node.hurried_at) <= SilenceLimit(node)) continue;
    if (node.closed()) {
      LoseNode(state, node, v1::CAUSE_NODE_LOST, "closed its connection and did not come back");
    } else {
      LoseNode(state, node, v1::CAUSE_NODE_SILENT,
               absl::StrFormat("sent no heartbeat for %.1f s", state.now - node.last_heard));
    }
  }
}

void BlameClosedStreams(State& state, Job& job) {
  if (job.recovery.suspicion.generation == 0) return;
  std::vector<Node*> closed;
  for (const auto& [node, ranks] : job.ranks_on) {
    if (node->closed() && job.recovery.suspicion.Covers(node)) closed.push_back(node);
  }
  for (Node* node : closed) {
    LoseNode(state, *node, v1::CAUSE_NODE_LOST, "died: its connection closed and its peers lost it");
  }
}

void WatchJob(State& state, Job& job) {
  WatchBrokenLinks(state, job);
  if (!job.generation_open() || job.generation().has_stopped_step()) return;
  if (job.generation().reached_running()) WatchSlowRanks(state, job);
  if (state.now < state.grace_until && !job.fencing.confirmed) return;
  if (job.runs_command()) return job.attempt.victim ? WatchExits(state, job) : WatchForCommandHang(state, job);
  if (job.generation().reached_running() && job.generation().command() == v1::COMMAND_RUN &&
      state.now >= state.grace_until) {
    ReplaceSilentNodes(state, job);
    if (!job.generation_open()) return;
  }
  if (job.attempt.victim) return WatchFailedCollective(state, job);
  if (job.attempt.probe && job.attempt.probe->seeks_culprit && job.attempt.probe->start < job.attempt.last_progress)
    job.attempt.probe.reset();
  WatchForHang(state, job);
}

}  // namespace muster::coordinator
