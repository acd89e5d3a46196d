#include "coordinator/core/cluster.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/job/check.h"
#include "common/job/command_deadlines.h"
#include "common/job/continuation.h"
#include "common/job/job_files.h"
#include "common/job/user_variables.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/detection.h"
#include "coordinator/core/directives.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/lifecycle.h"
#include "coordinator/core/limits.h"
#include "coordinator/core/node_tasks.h"
#include "coordinator/core/output_folder.h"
#include "coordinator/core/reports.h"
#include "coordinator/core/retention.h"
#include "coordinator/core/rollbacks.h"
#include "coordinator/core/scheduler.h"
#include "coordinator/core/transitions.h"

namespace muster::coordinator {
namespace {

constexpr double kMinGraceSeconds = 3;
constexpr double kWatchSeconds = 0.04;
// Waiting jobs fall due, and quarantines end, with no event to say so.
constexpr double kScheduleSeconds = 1;
// Many times what a waiting job adds to a pass.
constexpr double kRestSecondsPerJob = 20e-6;
constexpr double kRetentionSeconds = 1;
constexpr int kMaxProfileSteps = 1000;
constexpr size_t kMaxCopiedAtOnce = 256 << 20;

absl::Status AlreadyEnded(const Job& job) {
  return absl::FailedPreconditionError(absl::StrCat(
      "job ", job.id(), " has ", job.status().state() == v1::JOB_STATE_COMPLETED ? "completed" : "failed"));
}

absl::Status TooManyLiveJobs() {
  return absl::ResourceExhaustedError(absl::StrCat(
      kMaxLiveJobs, " jobs wait or run, which is all that a coordinator takes; cancel some, or let them end"));
}

// The survey asks the same of the folder, but could only fail the job.
absl::Status CheckSameRun(const Job& job, const v1::JobSpec& next) {
  if (next.output_dir() != job.status().output_dir() || next.command().empty() == job.runs_command()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job.id(), " keeps its output_dir, and whether it runs a `command`; submit a new job"));
  }
  const bool completed = job.status().state() == v1::JOB_STATE_COMPLETED;
  if (!std::ranges::equal(next.files(), job.record.spec().files())) {
    return absl::FailedPreconditionError(absl::StrCat("job ", job.id(), " keeps its `files`; submit a new job"));
  }
  if (job.runs_command()) return completed ? AlreadyEnded(job) : absl::OkStatus();
  if (!job.record.has_committed() && job.record.restores().empty()) return absl::OkStatus();
  if (!completed) return CheckContinuation(job.record.spec(), next);
  v1::Manifest run;
  *run.mutable_spec() = job.record.spec();
  run.mutable_state()->set_step(job.status().step());
  run.mutable_state()->set_total_steps(job.status().step());
  RETURN_IF_ERROR(CheckContinuation(run, next));
  if (!LeavesNoStep(run, next)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("job ", job.id(), " has completed; raise ", LengthKey(next.train()), " to train on"));
}

// With no node yet, the job waits for one as any other does.
absl::Status CheckSomeNodeConfines(const State& state) {
  std::string example;
  for (const auto& [name, node] : state.nodes) {
    if (node.lost()) continue;
    if (node.record.info().unconfined_reason().empty()) return absl::OkStatus();
    example = absl::StrCat("node ", name, " ", node.record.info().unconfined_reason());
  }
  if (example.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("command: no node can confine a job's own program, so only an admin may submit one; ", example,
                   ". Have an admin allow user namespaces or Landlock on the nodes"));
}

}  // namespace

Cluster::Cluster(StoredState stored, JobReader read_job, absl::Time now, std::string epoch, std::string peer_token,
                 Retention retention) {
  state_.read_job = std::move(read_job);
  state_.retention = retention;
  state_.time = absl::ToDoubleSeconds(now - absl::UnixEpoch());
  state_.epoch = std::move(epoch);
  state_.peer_token = std::move(peer_token);
  state_.grace_until = kMinGraceSeconds;
  for (NodeRecord& record : stored.nodes) {
    Node& node = state_.nodes[record.info().name()];
    node.owners.resize(record.info().slots());
    node.record = std::move(record);
  }
  for (StoredJob& job : stored.jobs) LoadJob(state_, std::move(job));
  for (const Job* job : state_.active) {
    if (job->live()) state_.grace_until = std::max(state_.grace_until, job->timeout());
  }
  for (auto& [id, job] : state_.jobs) job.fencing.doubt_until = state_.grace_until;
  state_.unsaved_jobs.clear();
}

void Cluster::SetTime(absl::Time now) {
  const double time = absl::ToDoubleSeconds(now - absl::UnixEpoch());
  state_.now += std::clamp(time - state_.time, 0.0, kLongestRoundSeconds);
  state_.time = time;
  // Between rounds, the store has all that the core has decided.
  if (state_.now >= next_retention_ && state_.unsaved_jobs.empty() && !state_.decision.HasWrites()) {
    next_retention_ = state_.now + kRetentionSeconds;
    EnforceRetention(state_);
  }
}

void Cluster::WakeJobs(const JobSet& jobs) {
  const bool contact_changed = std::exchange(state_.contact_changed, false);
  const bool cluster_changed = std::exchange(state_.cluster_changed, false);
  for (Job* job : jobs) {
    job->directive.nodes_stale |= cluster_changed || (contact_changed && job->replication.needs_outsider);
    state_.to_advance.insert(state_.to_advance.end(), job);
  }
}

void Cluster::Watch() {
  WatchNodes(state_);
  for (Job* job : WatchedJobs()) {
    if (job->live() && !job->record.closing()) WatchJob(state_, *job);
  }
  WakeJobs(WatchedJobs());
}

JobSet Cluster::AdvanceJobs() {
  const bool rested = state_.now >= rest_until_;
  JobSet advanced;
  while (true) {
    if (state_.contact_changed) WakeJobs(WatchedJobs());
    if (!state_.to_advance.empty() || WakeNextSurvey(state_)) {
      Job& job = *state_.to_advance.extract(state_.to_advance.begin()).value();
      Advance(state_, job);
      if (!job.dormant()) state_.awake.insert(&job);
      advanced.insert(advanced.end(), &job);
    } else if (rested && std::exchange(state_.schedule_stale, false)) {
      Schedule(state_);
      if (state_.crowded()) rest_until_ = state_.now + kRestSecondsPerJob * static_cast<double>(state_.active.size());
    } else {
      return advanced;
    }
  }
}

Decision Cluster::Decide() {
  if (state_.now >= next_watch_) {
    next_watch_ = state_.now + kWatchSeconds;
    Watch();
  }
  if (state_.now >= next_schedule_) {
    next_schedule_ = state_.now + kScheduleSeconds;
    state_.schedule_stale = true;
    WakeJobs(state_.active);
    SyncStandbys(state_);
  }
  for (Job* job : AdvanceJobs()) {
    SyncMembers(state_, *job);
    const bool over = !job->live();
    if (over || job->dormant()) state_.awake.erase(job);
    if (!over) continue;
    state_.active.erase(job);
    // An ended job keeps no second copy of its spec.
    job->directive.common = {};
    job->directive.spec = v1::JobSpec();
  }
  for (Node* node : std::exchange(state_.to_update, {})) UpdateNode(state_, *node);
  for (const Job* job : std::exchange(state_.unsaved_jobs, {})) state_.decision.jobs.push_back(job->record);
  for (const Node* node : std::exchange(state_.unsaved_nodes, {})) state_.decision.nodes.push_back(node->record);
  return std::exchange(state_.decision, {});
}

void Cluster::Report(StreamId stream, const v1::NodeReport& report) {
  const bool ended =
      std::ranges::any_of(state_.decision.ended_streams, [&](const auto& entry) { return entry.first == stream; });
  if (!ended) TakeReport(state_, stream, report);
}

void Cluster::StreamClosed(StreamId stream) { CloseStream(state_, stream); }

absl::Status Cluster::CheckMayGoLive(const std::string& output_dir) const {
  if (state_.active.size() >= kMaxLiveJobs) return TooManyLiveJobs();
  for (const Job* other : state_.index.WritingTo(output_dir)) {
    if (!other->live()) continue;
    return absl::AlreadyExistsError(absl::StrCat("job ", other->id(), " (", other->status().name(), ") is using ",
                                                 output_dir, "; cancel it, or choose another output_dir"));
  }
  return absl::OkStatus();
}

absl::Status Cluster::CheckMayRun(const v1::JobSpec& spec, bool as_admin) const {
  RETURN_IF_ERROR(CheckJob(spec));
  if (!as_admin) RETURN_IF_ERROR(CheckUserVariables(spec));
  if (!as_admin && !spec.command().empty()) RETURN_IF_ERROR(CheckSomeNodeConfines(state_));
  return CheckMayGoLive(spec.output_dir());
}

void Cluster::Enqueue(Job& job) {
  const bool completed = job.status().state() == v1::JOB_STATE_COMPLETED;
  Transition(state_, job, completed ? JobEvent::kExtend : JobEvent::kEnqueue, job.status().reason());
  job.output = {};
  job.fencing.confirmed = false;
  // It has nothing to lose there, so the folder may be made again.
  if (!job.record.has_committed()) job.record.clear_folder_id();
  ForgetDamage(state_, job);
  job.recovery.backoff_until = 0;
  // A job that this database lacks may be at work in the same folder.
  if (state_.now < state_.grace_until &&
      std::ranges::any_of(state_.nodes, [](const auto& entry) { return entry.second.held; })) {
    job.fencing.doubt_until = state_.grace_until;
  }
  state_.active.insert(&job);
  state_.Save(job);
}

absl::StatusOr<const std::string*> Cluster::CheckSubmission(const Caller& caller, const v1::SubmitJobRequest& request,
                                                            const v1::JobFiles& files,
                                                            const std::string& fresh_id) const {
  if (request.request_id().size() > kMaxNameBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("request_id has ", request.request_id().size(), " bytes; use at most ", kMaxNameBytes));
  }
  if (const auto* first = state_.index.SubmittedAs(caller.name, request.request_id())) return &first->id;
  RETURN_IF_ERROR(CheckMayRun(request.spec(), caller.admin));
  if (!request.spec().files().empty()) RETURN_IF_ERROR(CheckJobFiles(files));
  if (state_.index.WithId(fresh_id) != nullptr)
    return absl::UnavailableError("the new job's id is taken; submit it again");
  return nullptr;
}

absl::StatusOr<std::string> Cluster::Submit(const Caller& caller, const v1::SubmitJobRequest& request,
                                            const std::string& fresh_id) {
  ASSIGN_OR_RETURN(const std::string* first, CheckSubmission(caller, request, request.files(), fresh_id));
  if (first != nullptr) return *first;
  AddJob(caller, request, std::make_shared<v1::JobFiles>(request.files()), fresh_id);
  return fresh_id;
}

absl::StatusOr<std::vector<std::string>> Cluster::SubmitAll(const Caller& caller, const v1::SubmitJobsRequest& request,
                                                            const std::vector<std::string>& fresh_ids) {
  std::vector<std::string> ids = fresh_ids;
  std::set<std::string> folders, request_ids;
  size_t copied_bytes = 0;
  for (int i = 0; i < request.jobs_size(); ++i) {
    const v1::SubmitJobRequest& one = request.jobs(i);
    const v1::JobFiles& files = one.has_files() ? one.files() : request.files();
    const absl::StatusOr<const std::string*> first = CheckSubmission(caller, one, files, fresh_ids[i]);
    RETURN_IF_ERROR(request.jobs_size() > 1 ? WithContext(first.status(), Quoted(one.spec().name())) : first.status());
    if (*first != nullptr) ids[i] = **first;
    if (*first != nullptr) continue;
    if (!folders.insert(one.spec().output_dir()).second ||
        (!one.request_id().empty() && !request_ids.insert(one.request_id()).second)) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(one.spec().name()),
                       " has the output_dir or the request_id of another of these jobs; give each its own"));
    }
    copied_bytes += files.ByteSizeLong();
    if (copied_bytes > kMaxCopiedAtOnce) {
      return absl::InvalidArgumentError(absl::StrCat("files: the copies of these jobs take more than ",
                                                     kMaxCopiedAtOnce >> 20, " MiB; submit fewer at once"));
    }
  }
  if (state_.active.size() + folders.size() > kMaxLiveJobs) return TooManyLiveJobs();
  const auto shared = std::make_shared<v1::JobFiles>(request.files());
  for (int i = 0; i < request.jobs_size(); ++i) {
    const v1::SubmitJobRequest& one = request.jobs(i);
    if (ids[i] == fresh_ids[i])
      AddJob(caller, one, one.has_files() ? std::make_shared<v1::JobFiles>(one.files()) : shared, ids[i]);
  }
  return ids;
}

void Cluster::AddJob(const Caller& caller, const v1::SubmitJobRequest& request,
                     std::shared_ptr<const v1::JobFiles> files, const std::string& id) {
  const v1::JobSpec& spec = request.spec();
  if (!spec.files().empty()) state_.decision.changes.push_back({id, PutFiles{std::move(files)}});
  Job& job = state_.jobs[id];
  job.record.set_order(state_.index.last_order() + 1);
  job.record.set_request_id(request.request_id());
  job.record.set_owned_by_admin(caller.admin);
  job.record.set_owner_account(caller.account);
  *job.record.mutable_spec() = spec;
  SettleCommandDeadlines(job.record.mutable_spec());
  *job.generation().mutable_layout() = spec.parallel();
  job.generation().set_command(v1::COMMAND_ABORT);
  v1::Job& status = job.status();
  status.set_id(id);
  status.set_name(spec.name());
  status.set_owner(caller.name);
  status.set_priority(spec.priority());
  status.set_output_dir(spec.output_dir());
  status.set_total_steps(spec.train().steps());
  status.set_submit_time(state_.time);
  state_.index.Add(job);
  Enqueue(job);
  state_.Tell(job, v1::SEVERITY_INFO, absl::StrCat("Submitted as ", id, ", with ", DescribeSize(job)));
}

absl::StatusOr<std::string> Cluster::Stop(const Caller& caller, const std::string& name, v1::JobState goal) {
  ASSIGN_OR_RETURN(Job * job, LookupOwn(caller, name));
  const v1::JobState now = job->status().state();
  if (now == v1::JOB_STATE_COMPLETED || now == v1::JOB_STATE_FAILED) return AlreadyEnded(*job);
  const bool cancel = goal == v1::JOB_STATE_CANCELLED;
  if (!job->has_goal() || (cancel && job->record.goal() == v1::JOB_STATE_PAUSED)) {
    SetGoal(state_, *job, goal, "on request");
    // Storage that hangs gets a last chance.
    job->output.last_progress = state_.now;
    if (!job->live()) EndJob(state_, *job);
  } else if (cancel && job->live() && job->output.failing_since) {
    state_.Tell(*job, v1::SEVERITY_WARNING, "Cancelled again while its writes fail, so it ends without them");
    EndJob(state_, *job);
  }
  return job->id();
}

absl::StatusOr<std::string> Cluster::Cancel(const Caller& caller, const std::string& job) {
  return Stop(caller, job, v1::JOB_STATE_CANCELLED);
}

absl::StatusOr<std::string> Cluster::Pause(const Caller& caller, const std::string& job) {
  return Stop(caller, job, v1::JOB_STATE_PAUSED);
}

void Cluster::GoOn(Job& job) {
  JobRecord& record = job.record;
  if (!job.live()) {
    record.clear_device();
    record.clear_platform_pinned();
    job.queue.demand.reset();
    DisownMemory(job);
    Enqueue(job);
  }
  record.clear_budgets();
  record.mutable_budgets()->set_best_step(job.status().step());
  record.clear_closing();
  job.status().clear_exit_status();
  record.clear_rescue_tried();
  job.output.closed = {};
  SetGoal(state_, job, v1::JOB_STATE_UNSPECIFIED, "");
}

absl::StatusOr<std::string> Cluster::Resume(const Caller& caller, const std::string& job) {
  ASSIGN_OR_RETURN(Job * found, LookupOwn(caller, job));
  if (found->status().state() == v1::JOB_STATE_COMPLETED) return AlreadyEnded(*found);
  if (found->live()) {
    RemakeMissingFolder(state_, *found);
    // A stop that is under way is called off; the ranks go on in a new generation.
    if (!found->has_goal() || found->record.goal() == v1::JOB_STATE_COMPLETED) return found->id();
  } else {
    RETURN_IF_ERROR(CheckMayGoLive(found->status().output_dir()));
  }
  GoOn(*found);
  state_.Tell(*found, v1::SEVERITY_INFO, "Resumed");
  return found->id();
}

absl::StatusOr<std::string> Cluster::Continue(const Caller& caller, const v1::ContinueJobRequest& request) {
  ASSIGN_OR_RETURN(Job * job, LookupOwn(caller, request.job()));
  if (job->live()) {
    return absl::FailedPreconditionError(absl::StrCat("job ", job->id(), " has not stopped; pause it first"));
  }
  const v1::JobSpec& spec = request.spec();
  // A name may have passed to a token with fewer rights, which must not borrow those of the one before.
  const bool by_owner = caller.name == job->status().owner();
  const bool as_admin = by_owner ? caller.admin : job->record.owned_by_admin();
  RETURN_IF_ERROR(CheckMayRun(spec, as_admin));
  RETURN_IF_ERROR(CheckSameRun(*job, spec));
  if (job->status().state() == v1::JOB_STATE_COMPLETED) {
    ASSIGN_OR_RETURN(StoredJob stored, state_.read_job(job->id(), /*with_rows=*/true));
    job->rows = std::move(stored.rows);
  }

  state_.index.Remove(*job);
  job->record.set_owned_by_admin(as_admin);
  if (by_owner) job->record.set_owner_account(caller.account);
  v1::Job& status = job->status();
  if (!job->runs_command()) status.set_total_steps(spec.train().steps());
  *job->record.mutable_spec() = spec;
  SettleCommandDeadlines(job->record.mutable_spec());
  status.set_name(spec.name());
  status.set_priority(spec.priority());
  status.clear_ranks();
  status.clear_weights_digest();
  StartHistoryAnew(*job);
  state_.index.Add(*job);
  GoOn(*job);
  state_.Tell(*job, v1::SEVERITY_INFO, "Resumed with changed keys");
  return job->id();
}

absl::StatusOr<std::string> Cluster::Resize(const Caller& caller, const v1::ResizeJobRequest& request) {
  ASSIGN_OR_RETURN(Job * job, LookupOwn(caller, request.job()));
  if (job->status().state() == v1::JOB_STATE_COMPLETED) return AlreadyEnded(*job);
  if (job->runs_command()) {
    return absl::InvalidArgumentError(
        absl::StrCat("job ", job->id(),
                     " runs a command, whose state Muster cannot move; cancel it, and submit it with other `ranks`"));
  }
  v1::JobSpec spec = job->record.spec();
  if (SameLayout(spec.parallel(), request.parallel())) return job->id();
  *spec.mutable_parallel() = request.parallel();
  RETURN_IF_ERROR(CheckJob(spec));
  *job->record.mutable_spec() = std::move(spec);
  job->record.mutable_rollbacks()->clear_replayed();
  job->queue.demand.reset();
  state_.Save(*job);
  state_.schedule_stale = true;
  state_.Tell(*job, v1::SEVERITY_INFO, absl::StrCat("Asked to resize to ", DescribeLayout(request.parallel())));
  return job->id();
}

absl::StatusOr<std::string> Cluster::Delete(const Caller& caller, const std::string& job) {
  ASSIGN_OR_RETURN(Job * found, LookupOwn(caller, job));
  std::string id = found->id();
  if (found->live() || found->status().state() == v1::JOB_STATE_PAUSED) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", id, found->live() ? " has not ended" : " is paused", "; cancel it first"));
  }
  state_.index.Remove(*found);
  state_.Unload(*found);
  state_.decision.changes.push_back({id, ForgetJob{}});
  state_.decision.notes.push_back(absl::StrCat("job ", id, " was deleted by ", caller.name));
  return id;
}

absl::StatusOr<v1::ProfileRequest> Cluster::Profile(const Caller& caller, const v1::ProfileJobRequest& request) {
  ASSIGN_OR_RETURN(Job * job, LookupOwn(caller, request.job()));
  const int steps = request.steps() == 0 ? v1::ProfileSpec().steps() : request.steps();
  if (steps < 1 || steps > kMaxProfileSteps) {
    return absl::InvalidArgumentError(absl::StrCat("steps is ", steps, "; it must be from 1 to ", kMaxProfileSteps));
  }
  if (job->runs_command()) {
    return absl::FailedPreconditionError(absl::StrCat("job ", job->id(), " runs a command, which Muster cannot trace"));
  }
  if (job->status().state() != v1::JOB_STATE_RUNNING || job->generation().command() != v1::COMMAND_RUN ||
      job->generation().finished()) {
    return absl::FailedPreconditionError(absl::StrCat("job ", job->id(), " is not training now"));
  }
  v1::ProfileRequest& pending = *job->record.mutable_profile_request();
  if (pending.steps() == steps) return pending;
  job->record.set_last_profile_id(job->record.last_profile_id() + 1);
  pending.set_id(job->record.last_profile_id());
  pending.set_steps(steps);
  state_.Save(*job);
  state_.Tell(*job, v1::SEVERITY_INFO, absl::StrCat("Asked to trace ", Count(steps, "step")));
  return pending;
}

absl::Status Cluster::Cordon(const v1::CordonNodeRequest& request) {
  ASSIGN_OR_RETURN(Node * node, LookupNode(request.node()));
  node->record.set_cordoned(!request.undo());
  state_.Save(*node);
  state_.schedule_stale = true;
  return absl::OkStatus();
}

absl::Status Cluster::Drain(const v1::DrainNodeRequest& request) {
  ASSIGN_OR_RETURN(Node * node, LookupNode(request.node()));
  node->record.set_drained(!request.undo());
  if (request.undo()) {
    node->record.clear_quarantined_until();
    node->record.clear_failure_times();
    node->record.clear_catches();
    node->record.clear_selftest();
    node->record.clear_kept_out_reason();
    state_.Redirect(*node);
  }
  state_.Save(*node);
  state_.ClusterChanged();
  return absl::OkStatus();
}

absl::StatusOr<std::string> Cluster::JobId(const std::string& job) const {
  if (state_.index.WithId(job) != nullptr) return job;
  const JobIndex::Entry* newest = state_.index.NewestNamed(job);
  if (newest == nullptr) return absl::NotFoundError(absl::StrCat("no job has the id or name ", Quoted(job)));
  return newest->id;
}

absl::StatusOr<Job*> Cluster::LookupOwn(const Caller& caller, const std::string& job) {
  ASSIGN_OR_RETURN(const std::string id, JobId(job));
  ASSIGN_OR_RETURN(Job * found, RecallJob(state_, id));
  if (caller.admin || caller.name == found->status().owner()) return found;
  return absl::PermissionDeniedError(
      absl::StrCat("job ", id, " belongs to ", found->status().owner(), "; only its owner or an admin may change it"));
}

absl::StatusOr<Node*> Cluster::LookupNode(const std::string& name) {
  Node* node = state_.FindNode(name);
  if (node == nullptr) return absl::NotFoundError(absl::StrCat("no node is named ", Quoted(name)));
  return node;
}

template <typename View, typename Read>
absl::StatusOr<View> Cluster::ReadJob(const std::string& job, const Read& read) const {
  ASSIGN_OR_RETURN(const std::string id, JobId(job));
  if (const auto found = state_.jobs.find(id); found != state_.jobs.end()) return read(found->second);
  ASSIGN_OR_RETURN(const Job archived, ReadArchivedJob(state_.read_job, id));
  return read(archived);
}

absl::StatusOr<JobView> Cluster::ViewJob(const std::string& job) const {
  return ReadJob<JobView>(
      job, [&](const Job& found) { return JobView{.job = Summarize(state_, found), .ranks = RankList(found)}; });
}

absl::StatusOr<v1::JobSpec> Cluster::Spec(const std::string& job) const {
  return ReadJob<v1::JobSpec>(job, [](const Job& found) { return found.record.spec(); });
}

absl::StatusOr<std::vector<v1::Checkpoint>> Cluster::Checkpoints(const std::string& job) const {
  return ReadJob<std::vector<v1::Checkpoint>>(job, UsableCheckpoints);
}

v1::Node Cluster::ViewNode(const std::string& name) const { return Summarize(state_, state_.nodes.at(name)); }

absl::StatusOr<v1::ListJobsResponse> Cluster::ListJobs(const v1::ListJobsRequest& request) const {
  // A place in the order of submission still means something once its job is deleted.
  int64_t after = 0;
  if (!request.after().empty() && !absl::SimpleAtoi(request.after(), &after)) {
    return absl::InvalidArgumentError(
        absl::StrCat("after is ", Quoted(request.after()), "; give the `next` of the page before"));
  }
  if (request.limit() < 0) {
    return absl::InvalidArgumentError(absl::StrCat("limit is ", request.limit(), "; it must not be negative"));
  }
  v1::ListJobsResponse response;
  const auto& jobs = state_.index.all();
  for (auto entry = jobs.upper_bound(after); entry != jobs.end(); ++entry) {
    if (request.limit() > 0 && response.jobs_size() == request.limit()) {
      response.set_next(absl::StrCat(std::prev(entry)->first));
      break;
    }
    v1::Job& listed = *response.add_jobs();
    listed.set_id(entry->second.id);
    if (entry->second.job != nullptr) listed = Summarize(state_, *entry->second.job);
  }
  return response;
}

std::map<std::string, v1::SavePoint> Cluster::RecentProgress(int newest) const {
  std::map<std::string, v1::SavePoint> progress;
  const auto add = [&](const Job& job) {
    if (job.status().step() > 0) progress[job.id()] = v1::MakeSavePoint(job.generation().number(), job.status().step());
  };
  for (const Job* job : state_.active) add(*job);
  const auto& jobs = state_.index.all();
  for (auto entry = jobs.rbegin(); entry != jobs.rend() && newest-- > 0; ++entry) {
    if (entry->second.job != nullptr) add(*entry->second.job);
  }
  return progress;
}

v1::ListNodesResponse Cluster::ListNodes() const {
  v1::ListNodesResponse response;
  for (const auto& [name, node] : state_.nodes) *response.add_nodes() = Summarize(state_, node);
  return response;
}

absl::StatusOr<v1::Sources> Cluster::FindSources(const v1::GenerationId& generation) const {
  const auto job = state_.jobs.find(generation.job_id());
  if (job == state_.jobs.end() || !job->second.generation_open() ||
      job->second.generation().number() != generation.generation()) {
    return GenerationIsOver(generation);
  }
  return ListSources(job->second);
}

absl::Status GenerationIsOver(const v1::GenerationId& generation) {
  return absl::AbortedError(
      absl::StrCat("generation ", generation.generation(), " of job ", Quoted(generation.job_id()), " is over"));
}

}  // namespace muster::coordinator
