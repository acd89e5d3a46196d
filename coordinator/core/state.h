// The core's memory, shared by its parts. Only `Cluster` is meant for callers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/formats/save_point.h"
#include "coordinator/core/decision.h"
#include "coordinator/core/history.h"
#include "coordinator/core/job_index.h"
#include "coordinator/core/limits.h"
#include "coordinator/core/records.pb.h"

namespace muster::coordinator {

// Seconds on a clock that stands still while the coordinator is stalled. Every deadline is measured on it.
using Uptime = double;

// The released messages keep their first names.
using RankAssignment = Seat;
using NodeTask = v1::Chore;
using NodeTaskResult = v1::ChoreResult;

struct Job;
struct Node;

// Orders by name and by submission, so that no decision depends on addresses in memory.
struct InOrder {
  using is_transparent = void;
  bool operator()(const Node* a, const Node* b) const;
  bool operator()(const Job* a, const Job* b) const;
};
using NodeSet = std::set<Node*, InOrder>;
using JobSet = std::set<Job*, InOrder>;
template <typename Value>
using NodeMap = std::map<Node*, Value, InOrder>;

// An entry of NodeTasks::listed.
struct NodeTaskRef {
  Job* job = nullptr;
  std::string key;
};

struct Node {
  NodeRecord record;
  StreamId stream = 0;
  // It has reported to this coordinator process. With no stream, that means that its stream closed.
  bool seen = false;
  bool leaving = false;
  // It runs a job that the database lacks, and is told nothing until the grace period is over.
  bool held = false;
  // A job has stopped waiting for it, before its silence made it lost.
  bool overdue = false;
  Uptime last_heard = 0;
  double last_heard_time = 0;
  // When it was told to report more often. The shorter deadline counts from then.
  Uptime hurried_at = 0;
  double heartbeat_seconds = 0;
  int64_t sequence = -1;
  int64_t snapshot_bytes = 0;
  int standby_engines = 0;

  // By slot; null where it is free.
  std::vector<Job*> owners;
  // Free slots, and those of jobs that are making way, which a waiting job is about to get.
  std::set<int> promised;
  // Those in its directive.
  JobSet listed_jobs;
  // In the order in which they were listed.
  std::map<int64_t, NodeTaskRef> node_tasks;
  // Those of which it holds snapshots.
  JobSet snapshot_jobs;

  // On the current stream.
  std::optional<std::string> sent_directive;
  int64_t acknowledged_row = 0;
  bool directive_stale = false;

  const std::string& name() const { return record.info().name(); }
  bool lost() const { return !record.lost_reason().empty(); }
  bool closed() const { return seen && stream == 0; }
  bool reachable() const { return stream != 0 && !lost() && !held && !overdue; }
  bool suspect() const { return record.has_selftest() || !record.kept_out_reason().empty(); }
  bool departing() const { return leaving || record.drained() || suspect(); }
  bool idle() const { return std::ranges::count(owners, nullptr) == std::ssize(owners); }
};

struct RankState {
  // The latest of the current generation. Its phase is unspecified until one comes.
  v1::RankReport report;
  // Where the current window of the slow-rank check began.
  double window_busy_seconds = 0;
  int slow_windows = 0;
  // Its busy time when its step last changed, and that of each step since the change before.
  double step_busy_mark = 0;
  double busy_step_seconds = 0;
};

struct PendingCheckpoint {
  std::set<int> written;
  std::map<int, std::string> errors;
  // As ShardReport has it, for each rank that has begun.
  std::map<int, int64_t> progress;
};

struct ActiveNodeTask {
  NodeTask task;
  Node* node = nullptr;
  int64_t serial = 0;
  std::string error;
};

// One round of ProbeLinks.
struct Probe {
  int64_t round = 0;
  Uptime start = 0;
  // Otherwise it checks whether broken links have healed.
  bool seeks_culprit = false;
  // The nodes that have yet to answer, and whom each is to try.
  NodeMap<NodeSet> unanswered;
  std::vector<Link> broken;
};

// What is known of the current generation from its reports. Each generation starts with a new one, in which `ranks` has
// an entry for each rank assignment, and `in_phase` counts those entries by phase.
struct Attempt {
  std::vector<RankState> ranks;
  std::array<int, v1::Phase_ARRAYSIZE> in_phase{};
  Uptime last_progress = 0;
  Uptime last_step_time = 0;
  std::optional<double> connected_time;
  // Where ranks that were already stepping stood when this process first heard of them.
  int64_t first_seen_step = 0;
  // The first report of a failed collective, while its culprit is sought.
  std::optional<v1::RankReport> victim;
  Uptime victim_time = 0;
  // Of a `command` job: for each rank that exited with an error, how many did before it. `victim` is the first.
  std::map<int, int> exit_order;
  // Of a `command` job: the longest time between two of its lines.
  double longest_silence = 0;
  // Of a `command` job, which has no engine to follow its loss.
  v1::SpikeWatch spike_watch;
  // By step.
  std::map<int64_t, PendingCheckpoint> pending;
  // Identifies the keeper's latest list of checkpoints. Empty until it has made one for this generation.
  std::string listing;
  double stepping_seconds = 0;
  double protection_seconds = 0;
  v1::TimeSplit split_seconds;
  int64_t window_step = 0;
  Uptime window_start = 0;
  std::vector<std::string> slow_warnings;
  std::set<std::string> rank_warnings;
  std::optional<Probe> probe;
};

// The fields of a job's directive that are the same on every node.
struct CommonDirective {
  int64_t generation = 0;
  v1::Command command = v1::COMMAND_UNSPECIFIED;
  int64_t oldest_usable_generation = 0;
  int64_t settled_step = 0;
  v1::SavePoint keep_snapshots_from;
  int64_t profile_id = 0;
  bool keeps_state = false;

  bool operator==(const CommonDirective&) const = default;
};

// A failed collective casts doubt on the nodes of its generation, and on none that took over its ranks later.
struct Suspicion {
  // The newest in which a collective failed, or 0.
  int64_t generation = 0;
  // The first generation of each node that has joined the job.
  NodeMap<int64_t> joined;

  bool Covers(Node* node) const { return generation >= (joined.contains(node) ? joined.at(node) : 1); }
};

// What the nodes have been told of a job. A node is in `nodes` exactly if the job is in its `listed_jobs`.
struct Announcement {
  NodeSet nodes;
  // The job's ranks, its buddies or the holders of its snapshots may have changed.
  bool nodes_stale = true;
  CommonDirective common;
  // That of `common.generation`.
  v1::JobSpec spec;
};

// Where a live job's memory snapshots are. A node is in `snapshots` exactly if the job is in its `snapshot_jobs`.
struct Replication {
  // Where each node with ranks sends its copies.
  NodeMap<Node*> buddies;
  // Some node finds no buddy among the job's others, so it matters which nodes are in touch.
  bool needs_outsider = false;
  NodeMap<std::vector<v1::HeldSnapshot>> snapshots;
  // The newest that every node holds. It only rises.
  v1::SavePoint secured;
};

// For the scheduler, between generations. A job that is `ready` is live, and has no open generation.
struct Queueing {
  // Its next generation lacks nothing but slots.
  bool ready = false;
  // DemandOf its present spec, once the scheduler has needed it.
  std::optional<std::string> demand;
};

// The work that nodes are doing for a job. Each entry of `listed` is also in its node's `node_tasks`.
struct NodeTasks {
  // By a key that describes the work.
  std::map<std::string, ActiveNodeTask> listed;
  // It does all of them but the probes and the checks. Null if there are none, or no node can.
  Node* node = nullptr;
};

// What is known of how one node sees the job's output_dir.
struct FolderAccess {
  // It has seen the job's claim since it got its ranks. It keeps them even if it then has an `error`.
  bool verified = false;
  // The incarnation that last saw the claim, with or without ranks. 0 if none has, or it has missed the folder since.
  int64_t seen_by = 0;
  // It looked for the run that a new job might continue, and found none.
  bool looked = false;
  // Why its last look failed, and since when it has been failing or was last given the job's tasks.
  std::string error;
  Uptime error_time = 0;
};

// Only while the job closes: what it has finished in its output_dir.
struct ClosingProgress {
  bool metrics = false;
  bool pruned = false;
  bool released = false;
};

// How the job stands with its output_dir. Only the survey changes the folder until that is done.
struct OutputProgress {
  bool surveyed = false;
  // The survey may make the folder, whatever the job expects to find.
  bool may_create = false;
  // TryAnotherFolder has had its turn.
  bool moved = false;
  // What the survey says that it waits for.
  std::string waiting_for;
  // Each doubles the time that the next node gets, since the storage may only be slow.
  int silent_surveys = 0;
  NodeMap<FolderAccess> access;
  ClosingProgress closed;
  // Since when a shard or a task has been failing, and since when the storage has not answered.
  std::optional<Uptime> failing_since;
  std::optional<Uptime> silent_since;
  // The last renewal of the claim failed, and not because its node lacks the folder.
  bool outage = false;
  // When a shard last grew, or the wait for one began.
  Uptime last_progress = 0;
};

// Keeps generation numbers unique when the database may be an old copy. A generation starts only if the last is
// `confirmed`, or else once `doubt_until` has passed and the output_dir is surveyed.
struct Fencing {
  // No generation above the record's can exist: this process issued it, or all its ranks are still in it.
  bool confirmed = false;
  // Until then a worker may yet report a higher generation.
  Uptime doubt_until = 0;
};

// What failure detection carries from one generation to the next. It affects only when and whom the core blames, and
// when it tries again, so a restart may lose it.
struct Recovery {
  // Since the job was last RUNNING.
  Suspicion suspicion;
  Uptime backoff_until = 0;
  // Of the links that are known to be broken.
  Uptime next_probe = 0;
  // The longest of the recent steps.
  double slowest_step_seconds = 0;
  // The most that one of its ranks has reported.
  int64_t state_bytes = 0;
};

struct Job {
  // These three mirror the store. A restarted coordinator rebuilds the rest from them and from the workers' reports.
  JobRecord record;
  std::map<v1::SavePoint, CheckpointRecord> checkpoints;
  StepRuns rows;

  // The record's rank assignments, by node. Only State changes it, together with the nodes' `owners`.
  NodeMap<std::vector<int>> ranks_on;
  Queueing queue;
  Attempt attempt;
  Announcement directive;
  Replication replication;
  Recovery recovery;
  Fencing fencing;
  NodeTasks tasks;
  OutputProgress output;
  // The generation and step of the last row that had further values, and how many.
  std::tuple<int64_t, int64_t, int> last_further;

  const std::string& id() const { return record.status().id(); }
  const v1::Job& status() const { return record.status(); }
  v1::Job& status() { return *record.mutable_status(); }
  const GenerationRecord& generation() const { return record.generation(); }
  GenerationRecord& generation() { return *record.mutable_generation(); }
  int world_size() const { return generation().seats_size(); }
  const RankAssignment& assignment(int rank) const { return generation().seats(rank); }
  RankAssignment& assignment(int rank) { return *generation().mutable_seats(rank); }
  double timeout() const { return record.spec().recovery().timeout_seconds(); }
  v1::JobOwner owner() const;
  int priority() const { return record.spec().priority(); }
  bool runs_command() const { return !record.spec().command().empty(); }
  // It has snapshots and checkpoints, and claims its folder.
  bool keeps_state() const { return !runs_command() || record.keeps_state(); }
  bool needs_survey() const { return !output.surveyed && keeps_state(); }
  // It is to save what it holds and give up its slots.
  bool making_way() const { return !record.turn().preempted_by().empty() && !ranks_on.empty(); }
  bool live() const { return status().end_time() == 0; }
  bool has_goal() const { return record.goal() != v1::JOB_STATE_UNSPECIFIED; }
  // It holds nothing and has nothing under way, and waits only for its turn.
  bool dormant() const {
    return ranks_on.empty() && directive.nodes.empty() && tasks.listed.empty() && record.broken_links().empty() &&
           live() && !has_goal() && (queue.ready || needs_survey());
  }
  // Its ranks are at work, or have stopped as told.
  bool generation_open() const { return generation().number() > 0 && generation().command() != v1::COMMAND_ABORT; }
};

struct State {
  static constexpr size_t kMaxJobsWithoutCrowding = 200;

  JobReader read_job;
  Retention retention;

  // All but the archived ones.
  std::map<std::string, Job> jobs;
  JobIndex index;
  std::map<std::string, Node> nodes;
  std::map<StreamId, Node*> streams;
  // The live jobs, and those that have ended since the last decision.
  JobSet active;
  // Those of them that are not dormant.
  JobSet awake;
  // Those whose survey began a moment ago, with when, and those that wait for one of these to end.
  std::map<Job*, Uptime, InOrder> surveying;
  JobSet awaiting_survey;

  // Seconds since 1970.
  double time = 0;
  Uptime now = 0;
  Uptime grace_until = 0;
  // Differs in each process, and starts every task's id.
  std::string epoch;
  int64_t serial = 0;
  std::string peer_token;
  // As in NodeDirective.
  int64_t standby_bytes = 0;

  // Since the last decision.
  Decision decision;
  JobSet to_advance;
  // Something has changed that may let a waiting job start, or a running one grow.
  bool schedule_stale = true;
  // Every job is to be advanced, and with the second, to look at its members too.
  bool contact_changed = false;
  bool cluster_changed = false;
  JobSet unsaved_jobs;
  NodeSet unsaved_nodes;
  NodeSet to_update;

  Job* FindJob(const std::string& id);
  Node* FindNode(const std::string& name);
  bool Quarantined(const Node& node) const { return node.record.quarantined_until() > time; }

  // Then a dormant job is looked at only once a second, and the scheduler rests between passes, so that no event costs
  // as much as the queue is long.
  bool crowded() const { return active.size() > kMaxJobsWithoutCrowding; }

  void Save(Job& job);
  void Save(Node& node) { unsaved_nodes.insert(&node); }
  void Redirect(Node& node);
  // Slots or nodes came or went, which may matter to any job.
  void ClusterChanged();
  // As ClusterChanged, when only a stream has opened or closed.
  void ContactChanged();

  void Tell(Job& job, v1::Severity severity, std::string_view message);
  // The same for an event that webhooks get too, as that `kind`.
  void Announce(Job& job, std::string_view kind, v1::Severity severity, std::string_view message);
  // Its state stays. Transition changes that.
  void SetReason(Job& job, std::string_view reason);
  // Gives the job exactly these slots.
  void AssignRanks(Job& job, const std::vector<RankAssignment>& assignments);
  // Gives the job the slot that its record names for the rank.
  void Occupy(Job& job, int rank);
  void Vacate(Job& job, Node& node);
  // Drops an ended job from memory, with every pointer to it but that of the index.
  void Unload(Job& job);
};

// Forgets which snapshots the node holds, and returns the jobs that they were of.
JobSet DropSnapshots(Node& node);

// "1 rank", "3 ranks".
std::string Count(int64_t count, std::string_view noun);
// "data 2 x pipeline 2", or "one rank".
std::string DescribeLayout(const v1::ParallelSpec& layout);
// That of its generation, or "4 ranks" for a `command` job.
std::string DescribeSize(const Job& job);

}  // namespace muster::coordinator
