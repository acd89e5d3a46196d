#include "worker/agent/jobs/engine_job.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/formats/save_point.h"
#include "spdlog/spdlog.h"

namespace muster::agent {

namespace {

// Time counts this much towards the abort deadline while the engine computes or waits for a core.
constexpr double kRunnableDiscount = 0.05;
constexpr Seconds kExitGrace{2};
// An engine that is still loading cannot report, so it is not called silent for this long.
constexpr Seconds kLoadingGrace{30};
constexpr size_t kMaxLoans = 4;

bool HasLeftItsGeneration(const v1::RankReport& report) {
  return report.phase() == v1::PHASE_ABORTED || report.phase() == v1::PHASE_FAILED;
}

// What the coordinator acts on, as opposed to what rises all the time.
auto Milestones(const v1::RankReport& report) {
  return std::tuple(report.generation().generation(), report.phase(), report.failure().kind(), report.restored_from(),
                    report.damaged_size(), report.total_steps(), report.secured().step(), report.has_profile(),
                    report.profile().id(), report.warnings_size());
}

}  // namespace

// Its engine stays from one generation to the next, and keeps its state.
class EngineJob::EngineRankRunner : public RankRunner {
 public:
  EngineRankRunner(const EngineJob& job, int slot) : RankRunner(job, slot), owner_(job) {}
  ~EngineRankRunner() override { EngineRankRunner::Vacate(); }

  SlotUse use() const override {
    return RankRunner::use() += {.engine_ranks = 1, .engines = engine_ != nullptr ? 1 : 0};
  }

 private:
  RankProcess* process() const override { return engine_.get(); }
  bool WantsProcess() const override { return engine_ == nullptr && !job_.aborted(); }
  bool EngineIsCurrent() const { return engine_->report.generation().generation() == job_.generation(); }

  void Vacate() override {
    if (engine_ != nullptr) std::exchange(engine_, nullptr)->Dismiss(kExitGrace);
  }

  void Evict(std::string_view why) override {
    RankRunner::Evict(why);
    engine_ = nullptr;
  }

  void BeginGeneration() override {
    if (engine_ != nullptr && engine_->wait_status()) engine_ = nullptr;
    // The generation was placed for the node's new build. An older engine may still save what it holds.
    if (engine_ != nullptr && engine_->outdated && job_.directive().command() == v1::COMMAND_RUN) Vacate();
  }

  absl::Status Fill() override {
    ASSIGN_OR_RETURN(engine_, node_.engines.Take(job_.id()));
    told_.clear();
    lateness_ = Seconds::zero();
    counted_ = node_.loop.now();
    Welcome(*engine_);
    return absl::OkStatus();
  }

  void ReconcileProcess() override {
    if (engine_->outdated && engine_->dismissed()) return Vacate();
    if (engine_->wait_status()) return ReapExited("the engine", engine_->attached ? "" : " as it started");
    if (MissedAbortDeadline()) return Evict("missed the abort deadline");
    Direct();
  }

  bool MissedAbortDeadline() {
    const Seconds elapsed = node_.loop.now() - std::exchange(counted_, node_.loop.now());
    const bool behind = job_.aborted() || engine_->report.generation().generation() < job_.generation();
    if (!engine_->attached || !behind || HasLeftItsGeneration(engine_->report)) {
      lateness_ = Seconds::zero();
      return false;
    }
    lateness_ += elapsed * (engine_->IsRunnable() ? kRunnableDiscount : 1);
    return lateness_ > job_.abort_deadline();
  }

  void Direct() {
    const v1::JobDirective& wanted = job_.directive();
    v1::EngineDirective directive;
    v1::Assignment& assignment = *directive.mutable_assignment();
    *assignment.mutable_generation() = wanted.generation();
    assignment.set_rank(rank());
    assignment.set_oldest_usable_generation(wanted.oldest_usable_generation());
    directive.set_command(wanted.command());
    directive.set_heartbeat_seconds(job_.heartbeat().count());
    if (wanted.has_profile()) *directive.mutable_profile() = wanted.profile();
    if (const std::optional<BuddySender::Held> held = owner_.snapshots_.HeldOf(rank())) {
      *directive.mutable_held() = held->point;
      directive.set_held_cost_seconds(held->cost_seconds);
    }
    if (const ShardQueue* shards = owner_.snapshots_.ShardsOf(rank()))
      directive.set_written_step(shards->finished_step());
    // An engine that has only saved so far leaves its generation, and waits for the inputs of the next.
    const bool waits = owner_.AwaitsStaging();
    if (waits) directive.clear_assignment();
    if (const std::string told = directive.SerializeAsString(); std::exchange(told_, told) == told) return;
    if (waits) return engine_->outbox->Put(std::move(directive));

    // The rest stays the same within a generation.
    *assignment.mutable_spec() = wanted.spec();
    if (owner_.staging_) owner_.staging_->Localize(assignment);
    if (!EngineIsCurrent()) *assignment.mutable_pin() = owner_.pin_;
    if (const std::optional<int> gpu = node_.plan.slots[slot()].gpu) assignment.set_gpu(*gpu);
    assignment.mutable_node_cpus()->Add(node_.plan.node_cpus.begin(), node_.plan.node_cpus.end());
    assignment.set_host(job_.environment().host);
    assignment.mutable_env()->insert(job_.environment().added.begin(), job_.environment().added.end());
    assignment.set_peer_address(node_.address);
    assignment.set_cache_dir(node_.cache_dir);
    *assignment.mutable_confinement() = job_.environment().confinement;
    engine_->outbox->Put(std::move(directive));
  }

  v1::Phase LivePhase() const override {
    if (engine_ == nullptr) return job_.aborted() ? v1::PHASE_ABORTED : v1::PHASE_PREPARING;
    return EngineIsCurrent() ? engine_->report.phase() : v1::PHASE_PREPARING;
  }

  v1::RankReport Account() const override {
    v1::RankReport report;
    if (engine_ != nullptr) {
      if (EngineIsCurrent()) report = engine_->report;
      report.set_progress(engine_->report.progress());
      const Seconds grace = engine_->attached ? Seconds::zero() : kLoadingGrace;
      report.set_silent_seconds(std::max((node_.loop.now() - engine_->heard - grace).count(), 0.0));
    }
    if (owner_.staging_) report.set_progress(report.progress() + owner_.staging_->progress());
    return report;
  }

  const EngineJob& owner_;
  std::shared_ptr<Engine> engine_;
  // The latest directive that the engine was sent, without its spec.
  std::string told_;
  // How much of the abort deadline the engine has used, and when that was counted.
  Seconds lateness_{0};
  Seconds counted_{0};
};

std::unique_ptr<RankRunner> EngineJob::MakeRankRunner(int slot) {
  return std::make_unique<EngineRankRunner>(*this, slot);
}

void EngineJob::NoticeDirective(bool new_generation) {
  snapshots_.NoticeDirective(new_generation);
  if (!new_generation || !staging_) return;
  const bool may_start_afresh = directive().keep_snapshots_from().step() == 0;
  if (!staging_->outcome().value_or(absl::OkStatus()).ok() || (staging_->incomplete() && may_start_afresh))
    staging_.reset();
}

absl::StatusOr<bool> EngineJob::Prepare() {
  snapshots_.FollowBuddy();
  if (!staging_) {
    staging_.emplace(node().tasks, directive(), node().cache_dir,
                     HubMirror(node().environment, environment(), directive().spec()),
                     [&loop = node().loop] { loop.Post([] {}); });
  }
  if (!AwaitsStaging()) return !directive().awaits_folder();
  RETURN_IF_ERROR(staging_->outcome().value_or(absl::OkStatus()));
  return false;
}

bool EngineJob::AwaitsStaging() const {
  // Saving what an earlier generation trained needs no input.
  const bool only_saves = directive().command() == v1::COMMAND_STOP_TO_CHECKPOINT && directive().restart_count() > 0;
  return !only_saves && !aborted() && !(staging_ && staging_->outcome() == absl::OkStatus());
}

absl::Status EngineJob::Lend(Engine& engine, std::shared_ptr<SharedBuffer> buffer) {
  if (engine.loans.size() >= kMaxLoans) {
    return absl::ResourceExhaustedError(absl::StrCat("the engine has ", kMaxLoans, " buffers already"));
  }
  const int64_t buffer_id = buffer->id();
  engine.loans[buffer_id] = {.buffer = std::move(buffer), .generation = generation()};
  return absl::OkStatus();
}

void EngineJob::Hear(Engine& engine, const v1::EngineReport& report) {
  for (const v1::StepRow& row : report.rows()) node().rows.Add(row);
  if (!report.rows().empty()) node().link.ReportWithin(kRowBatchDelay);
  // Before the snapshot, which would otherwise displace the one that was just secured.
  if (report.rank().has_secured()) snapshots_.NoteSecured(report.rank().secured());
  if (report.has_snapshot()) {
    const absl::Status kept = KeepSnapshot(engine, report.snapshot());
    if (!kept.ok()) spdlog::error("job {}: a snapshot is dropped: {}", id(), kept.message());
  }
  if (report.pin().revision() > pin_.revision()) pin_ = report.pin();
  if (!report.has_rank()) return;

  const bool news = Milestones(engine.report) != Milestones(report.rank());
  engine.report = report.rank();
  // The engine may be writing into a buffer until it has left the generation that borrowed it.
  const int64_t first_unleft = engine.report.generation().generation() + (HasLeftItsGeneration(engine.report) ? 1 : 0);
  std::erase_if(engine.loans, [&](const auto& loan) { return loan.second.generation < first_unleft; });
  if (!news) return;
  engine.CatchUp();
  node().link.ReportWithin(Seconds(0));
}

absl::Status EngineJob::KeepSnapshot(Engine& engine, const v1::FilledSnapshot& filled) {
  auto loan = engine.loans.extract(filled.buffer_id());
  if (!loan) return absl::NotFoundError(absl::StrCat("buffer ", filled.buffer_id(), " is not lent to its engine"));
  return snapshots_.Keep(filled.snapshot(), std::move(loan.mapped().buffer), filled.checkpoint());
}

void EngineJob::AddTo(v1::NodeReport& report) const {
  HostedJob::AddTo(report);
  snapshots_.AddTo(report);
}

}  // namespace muster::agent
