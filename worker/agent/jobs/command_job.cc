#include "worker/agent/jobs/command_job.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/job/command_deadlines.h"
#include "worker/agent/jobs/rendezvous.h"
#include "worker/agent/jobs/script_session.h"

namespace muster::agent {
namespace {

// Has a task make the value, and wakes the loop when it has.
template <typename Value, typename Make>
Task StartMaking(const NodeFacilities& node, std::shared_future<Value>& value, const Make& make) {
  const auto promise = std::make_shared<std::promise<Value>>();
  value = promise->get_future();
  return node.tasks.Start([promise, make, &loop = node.loop](const std::stop_token& stop) {
    promise->set_value(make(stop));
    loop.Post([] {});
  });
}

template <typename Value>
bool IsMade(const std::shared_future<Value>& value) {
  return value.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

class CommandJob::CommandRankRunner : public RankRunner {
 public:
  CommandRankRunner(CommandJob& job, int slot)
      : RankRunner(job, slot), owner_(job), grace_(StopSeconds(job.directive().spec())) {}
  ~CommandRankRunner() override {
    CommandRankRunner::Vacate();
    if (before_ != nullptr) before_->Retire();
  }

 private:
  RankProcess* process() const override { return program_.get(); }
  bool WantsProcess() const override { return program_ == nullptr && owner_.running(); }
  void BeginGeneration() override { Vacate(); }

  void Vacate() override {
    if (program_ == nullptr) return;
    program_->OnScriptRequest(nullptr);
    session_.reset();
    before_ = std::exchange(program_, nullptr);
    before_->Dismiss(grace_);
  }

  // A standby stays in the sandbox that it started in.
  absl::StatusOr<std::shared_ptr<Program>> RestingOrNewProgram() {
    const std::string confinement = job_.environment().confinement.SerializeAsString();
    std::shared_ptr<Program> before = std::exchange(before_, nullptr);
    if (std::exchange(confinement_, confinement) == confinement && before != nullptr && before->resting())
      return before;
    if (before != nullptr) before->Retire();
    return node_.programs.Start(job_.environment().confinement,
                                owner_.files_.valid() ? *owner_.files_.get() : v1::JobFiles::default_instance());
  }

  absl::Status Fill() override {
    ASSIGN_OR_RETURN(v1::JobSpec launch, DescribeLaunch());
    // It may outlive this runner, and what it reports as it ends still counts.
    const auto on_row = [&node = node_, generation = job_.directive().generation()](const v1::StepMetrics& metrics) {
      v1::StepRow row;
      *row.mutable_generation() = generation;
      *row.mutable_metrics() = metrics;
      node.rows.Add(row);
      node.link.ReportWithin(kRowBatchDelay);
    };
    ASSIGN_OR_RETURN(program_, RestingOrNewProgram());
    Welcome(*program_);
    session_ = std::make_unique<ScriptSession>(job_, owner_.snapshots_, *program_, rank());
    program_->OnScriptRequest(std::bind_front(&ScriptSession::Hear, session_.get()));
    return program_->Run(std::move(launch), place(), on_row);
  }

  absl::StatusOr<v1::JobSpec> DescribeLaunch() const {
    const v1::JobSpec& spec = job_.directive().spec();
    ASSIGN_OR_RETURN(const Variables variables,
                     ProgramVariables(node_.environment, job_.environment(), job_.directive(), node_.plan, slot(),
                                      *owner_.meeting_.get()));
    v1::JobSpec launch;
    *launch.mutable_command() = spec.command();
    launch.set_name(job_.id());
    launch.set_work_dir(spec.work_dir());
    launch.mutable_env()->insert(variables.begin(), variables.end());
    if (!IsRemote(spec.output_dir())) launch.set_output_dir(spec.output_dir());
    return launch;
  }

  // One that keeps state stops by itself, at its next commit, unless it hangs on the way.
  bool MustBeEnded() {
    const int64_t progress = Account().progress();
    const bool runs = job_.directive().command() == v1::COMMAND_RUN;
    if (std::exchange(progress_, progress) != progress || runs) progress_time_ = node_.loop.now();
    if (runs) return false;
    if (job_.aborted() || !(owner_.running() || session_->opened())) return true;
    const Seconds patience = std::max(grace_, Seconds(session_->stopped() ? 0 : HangSeconds(job_.directive().spec())));
    return node_.loop.now() > progress_time_ + patience;
  }

  void ReconcileProcess() override {
    session_->Reconcile();
    if (!session_->fatal().empty()) return Reap(v1::FAILURE_KIND_FATAL, std::string(session_->fatal()));
    if (!program_->wait_status()) {
      if (MustBeEnded()) program_->Dismiss(grace_);
      program_->LimitLingering(grace_);
    } else if (!program_->stopped() && !program_->start_error().empty()) {
      return Reap(v1::FAILURE_KIND_FATAL, program_->start_error());
    } else if (!program_->stopped() && *program_->wait_status() != 0) {
      return ReapExited("the program");
    }
    if (const v1::Phase phase = LivePhase(); std::exchange(noticed_, phase) != phase) {
      node_.link.ReportWithin(Seconds(0));
    }
  }

  std::vector<v1::ShardReport> Shards() const {
    const ShardQueue* queue = owner_.snapshots_.ShardsOf(rank());
    return queue != nullptr ? queue->Reports() : std::vector<v1::ShardReport>();
  }

  v1::Phase LivePhase() const override {
    if (program_ != nullptr && !program_->wait_status()) {
      if (program_->pid() == 0) return v1::PHASE_PREPARING;
      const bool restores = job_.directive().keeps_state() && job_.directive().restart_count() > 0 &&
                            !session_->restored() && program_->reports().lines() == 0;
      return restores ? v1::PHASE_RESTORING : v1::PHASE_STEPPING;
    }
    if (job_.aborted()) return v1::PHASE_ABORTED;
    if (!std::ranges::all_of(Shards(), &v1::ShardReport::written)) return v1::PHASE_STEPPING;
    // A program that saves and exits with 0 when it gets SIGTERM has not finished.
    if (program_ != nullptr) return program_->stopped() ? v1::PHASE_STOPPED : v1::PHASE_FINISHED;
    return owner_.running() ? v1::PHASE_PREPARING : v1::PHASE_STOPPED;
  }

  v1::RankReport Account() const override {
    if (program_ == nullptr) return {};
    v1::RankReport report = session_->account();
    report.set_step(std::max(program_->reports().step(), report.restored_step()));
    report.set_total_steps(program_->reports().total_steps());
    report.set_progress(program_->reports().lines());
    if (!program_->wait_status()) return report;
    for (const v1::ShardReport& shard : Shards()) report.set_progress(report.progress() + shard.progress());
    return report;
  }

  CommandJob& owner_;
  // Between SIGTERM and SIGKILL.
  const Seconds grace_;
  // It stays after a stop or an exit with 0, so that the generation starts it only once.
  std::shared_ptr<Program> program_;
  // Exists while that does.
  std::unique_ptr<ScriptSession> session_;
  // The program of the generation before, which may rest, and the confinement that it has.
  std::shared_ptr<Program> before_;
  std::string confinement_;
  // While it is asked to stop: its last sign of life.
  int64_t progress_ = 0;
  Seconds progress_time_ = node_.loop.now();
  v1::Phase noticed_ = v1::PHASE_UNSPECIFIED;
};

std::unique_ptr<RankRunner> CommandJob::MakeRankRunner(int slot) {
  return std::make_unique<CommandRankRunner>(*this, slot);
}

void CommandJob::NoticeDirective(bool new_generation) {
  snapshots_.NoticeDirective(new_generation);
  if (new_generation || !running()) rendezvous_.reset();
  if (new_generation && files_.valid() && !(IsMade(files_) && files_.get().ok())) fetching_files_.reset();
}

void CommandJob::AddTo(v1::NodeReport& report) const {
  HostedJob::AddTo(report);
  snapshots_.AddTo(report);
}

absl::StatusOr<bool> CommandJob::Prepare() {
  snapshots_.FollowBuddy();
  if (!running()) return false;
  ASSIGN_OR_RETURN(const bool has_files, FetchFiles());
  ASSIGN_OR_RETURN(const bool has_met, Meet());
  return has_files && has_met;
}

absl::StatusOr<bool> CommandJob::FetchFiles() {
  if (directive().spec().files().empty()) return true;
  const auto fetch = [&link = node().link, id = directive().generation()](const std::stop_token& stop) {
    v1::JobFiles files;
    const absl::Status status =
        link.Call({.stop = stop}, [&](auto& stub, auto* call) { return stub.GetJobFiles(call, id, &files); });
    return status.ok() ? absl::StatusOr<v1::JobFiles>(std::move(files)) : status;
  };
  if (!fetching_files_) fetching_files_.emplace(StartMaking(node(), files_, fetch));
  if (!IsMade(files_)) return false;
  RETURN_IF_ERROR(WithContext(files_.get().status(), "cannot fetch the job's files"));
  return true;
}

absl::StatusOr<bool> CommandJob::Meet() {
  if (!rendezvous_) {
    // The meeting is also a barrier: no rank starts while one before it may still be writing a checkpoint.
    for (const v1::RankAssignment& local : directive().ranks()) {
      ASSIGN_OR_RETURN(const bool clear, node().programs.IsClear({directive().generation(), local.slot()}));
      if (!clear) return false;
    }
    const auto meet = [&link = node().link, wanted = directive(), host = environment().host](
                          const std::stop_token& stop) { return MeetOtherNodes(link, wanted, host, stop); };
    rendezvous_.emplace(StartMaking(node(), meeting_, meet));
  }
  if (!IsMade(meeting_)) return false;
  // The generation is over, and the directive that says so is on its way.
  if (absl::IsAborted(meeting_.get().status())) return false;
  RETURN_IF_ERROR(WithContext(meeting_.get().status(), "cannot agree on MASTER_ADDR"));
  return true;
}

}  // namespace muster::agent
