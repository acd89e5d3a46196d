#include "worker/agent/hosted_job.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/save_point.h"
#include "proto/status.h"
#include "spdlog/spdlog.h"
#include "worker/storage/shard.h"

namespace muster::agent {

namespace {

// The abort deadline, as a share of recovery.timeout_seconds: short enough to come before the coordinator's own.
constexpr double kAbortDeadlineShare = 0.5;
// Time counts this much towards the deadline while the engine computes or waits for a core.
constexpr double kRunnableDiscount = 0.05;
constexpr Seconds kExitGrace{2};
// An engine that is still loading cannot report, so it is not called silent for this long.
constexpr Seconds kLoadingGrace{30};
constexpr Seconds kRowBatchDelay{0.1};
constexpr size_t kMostLoans = 4;

bool HasLeftItsGeneration(const v1::RankReport& report) {
  return report.phase() == v1::PHASE_ABORTED || report.phase() == v1::PHASE_FAILED;
}

// What the coordinator acts on, as opposed to what rises all the time.
auto Milestones(const v1::RankReport& report) {
  return std::tuple(report.generation().generation(), report.phase(), report.failure().kind(), report.restored_from(),
                    report.damaged_size(), report.total_steps(), report.secured().step());
}

}  // namespace

HostedJob::HostedJob(const NodeFacilities& node, const v1::JobDirective& directive)
    : node_(node),
      directive_(directive),
      buddy_(node.tasks, node.peers, node.rows, timeout(), [&loop = node.loop] { loop.Post([] {}); }) {
  node_.snapshots.ListJob(id(), timeout());
  Follow(directive);
}

HostedJob::~HostedJob() {
  for (auto& [slot, seat] : seats_) {
    if (seat.engine != nullptr) node_.engines.Dismiss(*seat.engine, kExitGrace);
  }
  node_.snapshots.ForgetJob(id());
  node_.rows.ForgetJob(id());
}

void HostedJob::Follow(const v1::JobDirective& directive) {
  // A coordinator that was restored from a backup learns of the newer generation from the report.
  if (directive.generation().generation() < generation()) return;
  const bool new_generation = directive.generation().generation() > generation();
  directive_ = directive;
  node_.snapshots.KeepFrom(id(), directive_.keep_snapshots_from());
  if (new_generation || aborted()) shards_.clear();
  for (auto& [rank, queue] : shards_) queue.Settle(directive_.settled_step());
  for (auto& [slot, seat] : seats_) {
    if (seat.engine != nullptr && std::ranges::count(directive_.kill_pids(), seat.engine->process->pid()) > 0) {
      Evict(seat, "is blamed for a hang");
    }
  }
  Reseat(new_generation);
}

void HostedJob::Reseat(bool new_generation) {
  std::map<int, Seat> before = std::exchange(seats_, {});
  for (const v1::RankAssignment& assignment : directive_.ranks()) {
    auto known = before.extract(assignment.slot());
    Seat& seat = seats_[assignment.slot()] = known ? std::move(known.mapped()) : Seat();
    seat.rank = assignment.rank();
    if (!new_generation) continue;
    seat.epitaph.reset();
    if (seat.engine != nullptr && seat.engine->wait_status) seat.engine = nullptr;
    if (seat.engine != nullptr) seat.engine->output.BelongTo(id(), seat.rank);
  }
  for (auto& [slot, seat] : before) {
    if (seat.engine != nullptr) node_.engines.Dismiss(*seat.engine, kExitGrace);
  }
}

void HostedJob::Reconcile(Seconds heartbeat) {
  // Filling a new buddy waits until the ranks are back, since it would take cores from them. A node that has lost
  // its ranks finishes the copies that it began.
  if (!seats_.empty() && !slot_use().recovering) buddy_.SetBuddy(directive_.buddy_address());
  for (auto& [slot, seat] : seats_) {
    if (seat.engine != nullptr && seat.engine->wait_status) {
      const int status = *seat.engine->wait_status;
      const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
      Bury(slot, seat, killed ? v1::FAILURE_KIND_KILLED : v1::FAILURE_KIND_EXITED,
           absl::StrCat("the engine ", DescribeExit(status), seat.engine->attached ? "" : " as it started"));
    }
    if (seat.engine != nullptr) EnforceAbortDeadline(seat);
    if (seat.engine == nullptr && !seat.epitaph && !aborted()) Fill(slot, seat);
    if (seat.engine != nullptr) Direct(slot, seat, heartbeat);
  }
}

void HostedJob::Fill(int slot, Seat& seat) {
  if (slot < 0 || slot >= std::ssize(node_.plan.slots)) {
    return Bury(slot, seat, v1::FAILURE_KIND_EXITED, absl::StrCat("this node has no slot ", slot));
  }
  const absl::StatusOr<std::shared_ptr<Engine>> engine = node_.engines.Take(id());
  if (!engine.ok()) return Bury(slot, seat, v1::FAILURE_KIND_EXITED, std::string(engine.status().message()));
  seat = {.rank = seat.rank, .engine = *engine, .counted = node_.loop.now()};
  seat.engine->output.BelongTo(id(), seat.rank);
  if (const absl::Status pinned = seat.engine->process->Pin(node_.plan.slots[slot].cpus); !pinned.ok()) {
    spdlog::warn("job {}: rank {} runs on any core: {}", id(), seat.rank, pinned.message());
  }
  spdlog::info("job {}: rank {} of generation {} is process {}, on slot {}", id(), seat.rank, generation(),
               seat.engine->process->pid(), slot);
  node_.link.ReportWithin(Seconds(0));
}

void HostedJob::Bury(int slot, Seat& seat, v1::FailureKind kind, const std::string& message) {
  spdlog::warn("job {}: rank {} of generation {}: {}", id(), seat.rank, generation(), message);
  v1::RankReport report = ReportOf(slot, seat);
  // These two decide what comes next, however the process ended.
  const v1::FailureKind earlier = report.failure().kind();
  if (earlier != v1::FAILURE_KIND_FATAL && earlier != v1::FAILURE_KIND_DRIFT) {
    report.clear_failure();
    report.mutable_failure()->set_kind(kind);
    report.mutable_failure()->set_message(message);
  }
  report.set_phase(v1::PHASE_FAILED);
  report.set_runnable(false);
  report.clear_log_tail();
  if (seat.engine != nullptr) {
    for (std::string& line : seat.engine->output.Tail()) report.add_log_tail(std::move(line));
  }
  seat.epitaph = std::move(report);
  seat.engine = nullptr;
  node_.link.ReportWithin(Seconds(0));
}

void HostedJob::EnforceAbortDeadline(Seat& seat) {
  const Engine& engine = *seat.engine;
  const Seconds elapsed = node_.loop.now() - std::exchange(seat.counted, node_.loop.now());
  const bool behind = aborted() || engine.report.generation().generation() < generation();
  if (!engine.attached || !behind || HasLeftItsGeneration(engine.report)) {
    seat.lateness = Seconds::zero();
    return;
  }
  seat.lateness += elapsed * (engine.process->IsRunnable() ? kRunnableDiscount : 1);
  if (seat.lateness > timeout() * kAbortDeadlineShare) Evict(seat, "missed the abort deadline");
}

void HostedJob::Evict(Seat& seat, std::string_view why) {
  spdlog::warn("job {}: process {} {}, and is killed", id(), seat.engine->process->pid(), why);
  seat.engine->output.EndLine();
  seat.engine->output.Add(absl::StrCat("muster-worker: this engine ", why, ", and is killed\n"));
  node_.engines.Dismiss(*seat.engine, Seconds::zero());
  seat.engine = nullptr;
  node_.link.ReportWithin(Seconds(0));
}

void HostedJob::Direct(int slot, Seat& seat, Seconds heartbeat) {
  v1::EngineDirective directive;
  v1::Assignment& assignment = *directive.mutable_assignment();
  *assignment.mutable_generation() = directive_.generation();
  assignment.set_rank(seat.rank);
  assignment.set_oldest_usable_generation(directive_.oldest_usable_generation());
  directive.set_command(directive_.command());
  directive.set_heartbeat_seconds(heartbeat.count());
  if (const std::optional<BuddySender::Held> held = buddy_.HeldOf(seat.rank)) {
    *directive.mutable_held() = held->point;
    directive.set_held_cost_seconds(held->cost_seconds);
  }
  if (shards_.contains(seat.rank)) directive.set_written_step(shards_.at(seat.rank).finished_step());
  if (const std::string told = directive.SerializeAsString(); std::exchange(seat.told, told) == told) return;

  // The rest stays the same within a generation.
  *assignment.mutable_spec() = directive_.spec();
  if (const std::optional<int> gpu = node_.plan.slots[slot].gpu) assignment.set_gpu(*gpu);
  assignment.mutable_node_cpus()->Add(node_.plan.node_cpus.begin(), node_.plan.node_cpus.end());
  assignment.set_host(node_.host);
  assignment.set_cache_dir(node_.cache_dir);
  seat.engine->outbox->Put(std::move(directive));
}

absl::Status HostedJob::Lend(Engine& engine, std::shared_ptr<SharedBuffer> buffer) {
  if (engine.loans.size() >= kMostLoans) {
    return absl::ResourceExhaustedError(absl::StrCat("the engine has ", kMostLoans, " buffers already"));
  }
  const int64_t buffer_id = buffer->id();
  engine.loans[buffer_id] = {.buffer = std::move(buffer), .generation = generation()};
  return absl::OkStatus();
}

void HostedJob::Hear(Engine& engine, const v1::EngineReport& report) {
  for (const v1::StepRow& row : report.rows()) node_.rows.Add(row);
  if (!report.rows().empty()) node_.link.ReportWithin(kRowBatchDelay);
  if (report.rank().has_secured()) {
    // Before the snapshot, which would otherwise displace the one that was just secured.
    node_.snapshots.KeepFrom(id(), report.rank().secured());
    buddy_.SetSecured(report.rank().secured());
  }
  if (report.has_snapshot()) {
    const absl::Status kept = KeepSnapshot(engine, report.snapshot());
    if (!kept.ok()) spdlog::error("job {}: a snapshot is dropped: {}", id(), kept.message());
  }
  if (!report.has_rank()) return;

  const bool news = Milestones(engine.report) != Milestones(report.rank());
  engine.report = report.rank();
  // The engine may be writing into a buffer until it has left the generation that borrowed it.
  const int64_t first_unleft = engine.report.generation().generation() + (HasLeftItsGeneration(engine.report) ? 1 : 0);
  std::erase_if(engine.loans, [&](const auto& loan) { return loan.second.generation < first_unleft; });
  if (!news) return;
  node_.engines.ReadOutput(engine);
  node_.link.ReportWithin(Seconds(0));
}

absl::Status HostedJob::KeepSnapshot(Engine& engine, const v1::FilledSnapshot& filled) {
  auto loan = engine.loans.extract(filled.buffer_id());
  if (!loan) return absl::NotFoundError(absl::StrCat("buffer ", filled.buffer_id(), " is not lent to its engine"));
  const v1::Snapshot& description = filled.snapshot();
  RETURN_IF_ERROR(storage::CheckSnapshot(description));
  if (description.job_id() != id() || description.bytes() > loan.mapped().buffer->bytes()) {
    return absl::InvalidArgumentError("it is of another job, or larger than its buffer");
  }
  // A step that is stopped at may come twice, the second time as a checkpoint. The first copy then serves.
  SnapshotPtr snapshot = node_.snapshots.Find(id(), description.point(), description.rank());
  if (snapshot == nullptr) {
    snapshot = std::make_shared<const StoredSnapshot>(description, std::move(loan.mapped().buffer));
    node_.snapshots.Add(snapshot);
    buddy_.Offer(snapshot);
    buddy_.SetBuddy(directive_.buddy_address());
  }
  if (filled.checkpoint() && description.point().generation() == generation() && !aborted()) {
    const auto on_change = [&link = node_.link, &loop = node_.loop] {
      link.ReportWithin(Seconds(0));
      loop.Post([] {});
    };
    ShardQueue& queue =
        shards_.try_emplace(description.rank(), node_.tasks, node_.files, directive_.spec().output_dir(), on_change)
            .first->second;
    queue.Add(snapshot);
    queue.Settle(directive_.settled_step());
  }
  node_.link.ReportWithin(Seconds(0));
  return absl::OkStatus();
}

v1::Phase HostedJob::PhaseOf(const Seat& seat) const {
  if (seat.epitaph) return v1::PHASE_FAILED;
  if (seat.engine == nullptr) return aborted() ? v1::PHASE_ABORTED : v1::PHASE_PREPARING;
  const v1::RankReport& report = seat.engine->report;
  return report.generation().generation() == generation() ? report.phase() : v1::PHASE_PREPARING;
}

v1::RankReport HostedJob::ReportOf(int slot, const Seat& seat) const {
  if (seat.epitaph) return *seat.epitaph;
  v1::RankReport report;
  if (const Engine* engine = seat.engine.get()) {
    if (engine->report.generation().generation() == generation()) report = engine->report;
    report.set_progress(engine->report.progress());
    report.set_pid(engine->process->pid());
    const Seconds silence = node_.loop.now() - engine->heard - (engine->attached ? Seconds::zero() : kLoadingGrace);
    report.set_silent_seconds(std::max(silence.count(), 0.0));
    report.set_runnable(engine->process->IsRunnable());
    if (report.phase() == v1::PHASE_FAILED) {
      for (std::string& line : engine->output.Tail()) report.add_log_tail(std::move(line));
    }
  }
  *report.mutable_generation() = directive_.generation();
  report.set_rank(seat.rank);
  report.set_slot(slot);
  report.set_phase(PhaseOf(seat));
  return report;
}

void HostedJob::AddTo(v1::NodeReport& report) const {
  *report.add_generations() = directive_.generation();
  for (const auto& [slot, seat] : seats_) *report.add_ranks() = ReportOf(slot, seat);
  for (const auto& [rank, queue] : shards_) {
    for (v1::ShardReport& shard : queue.Reports()) *report.add_shards() = std::move(shard);
  }
}

SlotUse HostedJob::slot_use() const {
  SlotUse use;
  for (const auto& [slot, seat] : seats_) {
    ++use.ranks;
    if (seat.engine != nullptr) ++use.engines;
    const v1::Phase phase = PhaseOf(seat);
    use.recovering |= phase != v1::PHASE_STEPPING && phase != v1::PHASE_STOPPED && phase != v1::PHASE_FINISHED;
  }
  return use;
}

}  // namespace muster::agent
