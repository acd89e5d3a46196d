#include "worker/agent/jobs/hosted_job.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "spdlog/spdlog.h"
#include "worker/agent/host/memory.h"
#include "worker/agent/process/process_tree.h"

namespace muster::agent {

namespace {

constexpr Seconds kMemoryMeasurePeriod{0.1};
// A program with many processes and threads is measured less often, so that it costs at most this share of a core.
constexpr double kMemoryMeasureShare = 0.002;
constexpr Seconds kLongestMemoryMeasurePeriod{2};

}  // namespace

SlotUse& SlotUse::operator+=(const SlotUse& other) {
  ranks += other.ranks;
  engine_ranks += other.engine_ranks;
  engines += other.engines;
  recovering |= other.recovering;
  stepping |= other.stepping;
  return *this;
}

RankRunner::RankRunner(const HostedJob& job, int slot) : job_(job), node_(job.node()), slot_(slot) {}

Program::Place RankRunner::place() const { return {.generation = job_.directive().generation(), .slot = slot_}; }

void RankRunner::Assign(int rank, bool new_generation) {
  rank_ = rank;
  if (!new_generation) return;
  exit_reason_.reset();
  BeginGeneration();
  if (process() != nullptr) process()->output().BelongTo(job_.id(), rank_);
}

void RankRunner::Reconcile(const absl::StatusOr<bool>& ready) {
  if (exit_reason_) return;
  if (!ready.ok() && (process() != nullptr || WantsProcess())) return Refuse(ready.status());
  if (process() != nullptr) ReconcileProcess();
  if (!exit_reason_ && WantsProcess() && ready.value_or(false)) {
    if (const absl::Status filled = FillWhenClear(); !filled.ok()) return Refuse(filled);
  }
  MeasureMemory();
}

absl::Status RankRunner::FillWhenClear() {
  ASSIGN_OR_RETURN(const bool clear, node_.programs.IsClear(place()));
  if (!clear) return absl::OkStatus();
  RETURN_IF_ERROR(Fill());
  ReconcileProcess();
  return absl::OkStatus();
}

void RankRunner::Welcome(RankProcess& process) {
  process.output().BelongTo(job_.id(), rank_);
  for (const std::string& remark : job_.environment().remarks) process.output().Say(remark);
  if (const absl::Status pinned = process.child().Pin(node_.plan.slots[slot_].cpus); !pinned.ok()) {
    spdlog::warn("job {}: rank {} runs on any core: {}", job_.id(), rank_, pinned.message());
  }
  spdlog::info("job {}: rank {} of generation {} is process {}, on slot {}", job_.id(), rank_, job_.generation(),
               process.child().pid(), slot_);
  peak_memory_bytes_ = 0;
  older_oom_kills_ = oom_kills_ = OwnMemoryLimits().OomKills();
  node_.link.ReportWithin(Seconds(0));
}

void RankRunner::EvictIfBlamed(int pid) {
  const RankProcess* held = process();
  if (held == nullptr || pid <= 0 || held->pid() != pid || held->wait_status()) return;
  if (held->overdue() < Seconds::zero()) Evict("is blamed for a hang");
}

void RankRunner::Evict(std::string_view why) {
  spdlog::warn("job {}: process {} {}, and is killed", job_.id(), process()->pid(), why);
  process()->output().Say(absl::StrCat("this rank's process ", why, ", and is killed"));
  process()->Dismiss(Seconds::zero());
  node_.link.ReportWithin(Seconds(0));
}

void RankRunner::Refuse(const absl::Status& why) {
  Reap(absl::IsInvalidArgument(why) ? v1::FAILURE_KIND_FATAL : v1::FAILURE_KIND_ERROR, RepairUtf8(why.message()));
}

void RankRunner::ReapExited(std::string_view subject, std::string_view circumstance) {
  const int status = *process()->wait_status();
  if (ExitStatusOf(status) == 128 + SIGKILL && OwnMemoryLimits().OomKills() > older_oom_kills_) {
    return Reap(v1::FAILURE_KIND_OUT_OF_MEMORY, absl::StrCat("the kernel killed ", subject, circumstance));
  }
  const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
  Reap(killed ? v1::FAILURE_KIND_KILLED : v1::FAILURE_KIND_EXITED,
       absl::StrCat(subject, " ", DescribeExit(status), circumstance));
}

void RankRunner::Reap(v1::FailureKind kind, std::string_view message) {
  spdlog::warn("job {}: rank {} of generation {}: {}", job_.id(), rank_, job_.generation(), message);
  v1::RankReport report = Report();
  // These decide what comes next, however the process ended.
  v1::Failure& failure = *report.mutable_failure();
  if (failure.kind() != v1::FAILURE_KIND_FATAL && failure.kind() != v1::FAILURE_KIND_CORRUPTION) {
    failure.Clear();
    failure.set_kind(kind);
    failure.set_message(message);
  }
  report.set_phase(v1::PHASE_FAILED);
  report.set_runnable(false);
  report.clear_log_tail();
  if (RankProcess* held = process()) {
    if (held->wait_status()) failure.set_exit_status(ExitStatusOf(*held->wait_status()));
    for (std::string& line : held->output().Tail()) report.add_log_tail(std::move(line));
  }
  exit_reason_ = std::move(report);
  Vacate();
  node_.link.ReportWithin(Seconds(0));
}

void RankRunner::MeasureMemory() {
  const RankProcess* held = process();
  if (held == nullptr || held->wait_status() || node_.loop.now() < next_measure_) return;
  const Clock::time_point start = Clock::now();
  memory_bytes_ = held->PrivateMemoryBytes();
  peak_memory_bytes_ = std::max(peak_memory_bytes_, memory_bytes_);
  if (const int64_t kills = OwnMemoryLimits().OomKills(); kills == older_oom_kills_ || IsUnharmed(held->pid())) {
    older_oom_kills_ = std::exchange(oom_kills_, kills);
  }
  const Seconds cost = Clock::now() - start;
  next_measure_ =
      node_.loop.now() + std::clamp(cost / kMemoryMeasureShare, kMemoryMeasurePeriod, kLongestMemoryMeasurePeriod);
}

v1::RankReport RankRunner::Report() const {
  if (exit_reason_) return *exit_reason_;
  v1::RankReport report = Account();
  *report.mutable_generation() = job_.directive().generation();
  report.set_rank(rank_);
  report.set_slot(slot_);
  report.set_phase(LivePhase());
  RankProcess* held = process();
  if (held == nullptr) return report;
  report.set_pid(held->pid());
  report.set_runnable(!held->wait_status() && held->IsRunnable());
  if (node_.plan.device != v1::DEVICE_CUDA) {
    report.set_memory_bytes(memory_bytes_);
    report.set_peak_memory_bytes(peak_memory_bytes_);
  }
  if (report.phase() == v1::PHASE_FAILED) {
    for (std::string& line : held->output().Tail()) report.add_log_tail(std::move(line));
  }
  return report;
}

SlotUse RankRunner::use() const {
  const v1::Phase now = phase();
  return {.ranks = 1,
          .recovering = now != v1::PHASE_STEPPING && now != v1::PHASE_STOPPED && now != v1::PHASE_FINISHED,
          .stepping = now == v1::PHASE_STEPPING};
}

HostedJob::HostedJob(const NodeFacilities& node, const v1::JobDirective& directive)
    : node_(node), directive_(directive), environment_(MakeJobEnvironment(node.environment, directive)) {}

HostedJob::~HostedJob() {
  runners_.clear();
  node_.rows.ForgetJob(id());
}

void HostedJob::Follow(const v1::JobDirective& directive) {
  // A coordinator that was restored from a backup learns of the newer generation from the report.
  if (directive.generation().generation() < generation()) return;
  const bool new_generation = directive.generation().generation() > generation();
  directive_ = directive;
  if (new_generation) environment_ = MakeJobEnvironment(node_.environment, directive_);
  NoticeDirective(new_generation);
  for (const int pid : directive_.kill_pids()) {
    for (auto& [slot, runner] : runners_) runner->EvictIfBlamed(pid);
  }
  AssignRanks(new_generation);
}

void HostedJob::AssignRanks(bool new_generation) {
  std::map<int, std::unique_ptr<RankRunner>> before = std::exchange(runners_, {});
  for (const v1::RankAssignment& assignment : directive_.ranks()) {
    auto known = before.extract(assignment.slot());
    auto& runner = runners_[assignment.slot()] = known ? std::move(known.mapped()) : MakeRankRunner(assignment.slot());
    runner->Assign(assignment.rank(), new_generation);
  }
}

absl::StatusOr<bool> HostedJob::GetReady() {
  RETURN_IF_ERROR(environment_.status());
  for (const auto& [slot, runner] : runners_) {
    if (slot < 0 || slot >= std::ssize(node_.plan.slots)) {
      return absl::OutOfRangeError(absl::StrCat("this node has no slot ", slot));
    }
  }
  return Prepare();
}

void HostedJob::Reconcile(Seconds heartbeat) {
  heartbeat_ = heartbeat;
  if (runners_.empty()) return;
  const absl::StatusOr<bool> ready = GetReady();
  for (auto& [slot, runner] : runners_) runner->Reconcile(ready);
}

void HostedJob::AddTo(v1::NodeReport& report) const {
  *report.add_generations() = directive_.generation();
  for (const auto& [slot, runner] : runners_) *report.add_ranks() = runner->Report();
}

SlotUse HostedJob::slot_use() const {
  SlotUse use;
  for (const auto& [slot, runner] : runners_) use += runner->use();
  return use;
}

}  // namespace muster::agent
