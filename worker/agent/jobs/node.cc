#include "worker/agent/jobs/node.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "spdlog/spdlog.h"
#include "worker/agent/jobs/command_job.h"

namespace muster::agent {

namespace {

constexpr int kMaxStandbysForFreeSlots = 8;
// Loading a standby takes a core from ranks that are recovering, so it waits for them this long.
constexpr Seconds kLongestStandbyDelay{3};
constexpr int64_t kMemoryOverStandbyBytes = 4;

// How long a leaving worker waits: for its work to be moved, for a coordinator to move it, and then for others to take
// its rows and snapshots.
constexpr Seconds kLeaveLimit{600};
constexpr Seconds kLeaveLimitWithoutCoordinator{20};
constexpr Seconds kHandoverLimit{2};

std::unique_ptr<HostedJob> HostJob(const NodeFacilities& node, const v1::JobDirective& directive) {
  if (directive.spec().command().empty()) return std::make_unique<EngineJob>(node, directive);
  return std::make_unique<CommandJob>(node, directive);
}

}  // namespace

Node::Node(v1::NodeInfo info, NodeFacilities facilities, NodeTaskRunner& node_tasks)
    : info_(std::move(info)), node_(std::move(facilities)), node_tasks_(node_tasks) {}

void Node::Follow(const v1::NodeDirective& directive) {
  if (given_up_) return;
  if (directive.heartbeat_seconds() > 0) heartbeat_ = Seconds(directive.heartbeat_seconds());
  std::erase_if(jobs_, [&](const auto& job) {
    return std::ranges::none_of(directive.jobs(),
                                [&](const auto& listed) { return listed.generation().job_id() == job.first; });
  });
  for (const v1::JobDirective& listed : directive.jobs()) {
    std::unique_ptr<HostedJob>& job = jobs_[listed.generation().job_id()];
    if (job == nullptr) job = HostJob(node_, listed);
    job->Follow(listed);
  }
  node_tasks_.Follow(directive);
  selftest_.Follow(directive.selftest());
  standby_bytes_ = std::min(directive.standby_bytes(), info_.memory_bytes() / kMemoryOverStandbyBytes);
  node_.link.ReportWithin(Seconds(0));
}

void Node::Reconcile() {
  node_.engines.Tick();
  node_.programs.Tick();
  selftest_.Tick();
  for (auto& [id, job] : jobs_) job->Reconcile(heartbeat_);
  const SlotUse use = TotalSlotUse();
  const Seconds now = node_.loop.now();
  if (!use.recovering) last_calm_ = now;
  if (use.ranks > 0 || !node_tasks_.empty()) last_busy_ = now;
  if (node_.link.connected()) last_connected_ = now;
  KeepStandbys(use);
  GiveUpIfLate();
  node_tasks_.HoldOnlyFor(node_.link.connected() ? std::nullopt : std::optional(SteppingJobs()));
}

std::set<std::string> Node::SteppingJobs() const {
  std::set<std::string> stepping;
  for (const auto& [id, job] : jobs_) {
    if (job->slot_use().stepping) stepping.insert(id);
  }
  return stepping;
}

SlotUse Node::TotalSlotUse() const {
  SlotUse total;
  for (const auto& [id, job] : jobs_) total += job->slot_use();
  return total;
}

void Node::KeepStandbys(const SlotUse& use) {
  const int ranks_without_engine = use.engine_ranks - use.engines;
  const int open_slots = info_.slots() - use.ranks + ranks_without_engine;
  const int ideal = std::clamp(open_slots, 0, kMaxStandbysForFreeSlots) + (use.engine_ranks > 0 ? 1 : 0);
  const bool may_load = node_.loop.now() == last_calm_ || node_.loop.now() > last_calm_ + kLongestStandbyDelay;
  node_.engines.KeepStandbys(leaving_since_ ? 0
                             : may_load     ? ideal
                                            : std::min(ideal, ranks_without_engine),
                             heartbeat_, standby_bytes_);
}

v1::NodeReport Node::Report() {
  // So that it shows an exit or a directive of this very turn.
  Reconcile();
  v1::NodeReport report;
  *report.mutable_info() = info_;
  report.set_leaving(leaving_since_.has_value());
  for (const auto& [id, job] : jobs_) job->AddTo(report);
  for (v1::HeldSnapshot& snapshot : node_.snapshots.List()) *report.add_snapshots() = std::move(snapshot);
  report.set_snapshot_bytes(node_.buffers.bytes());
  for (NodeTaskResult& result : node_tasks_.Results()) *report.add_chores() = std::move(result);
  if (selftest_.outcome()) *report.mutable_selftest() = *selftest_.outcome();
  report.set_standby_engines(node_.engines.loaded_standbys());
  return report;
}

absl::StatusOr<std::shared_ptr<EngineOutbox>> Node::Attach(const std::string& engine_id) {
  const std::shared_ptr<Engine> engine = node_.engines.Find(engine_id);
  if (engine == nullptr || std::exchange(engine->attached, true)) {
    return absl::NotFoundError(absl::StrCat("this worker is not waiting for an engine with the id ", engine_id));
  }
  engine->heard = node_.loop.now();
  node_.link.ReportWithin(Seconds(0));
  return engine->outbox;
}

EngineJob* Node::JobOf(const Engine* engine) {
  if (engine == nullptr || engine->dismissed()) return nullptr;
  const auto job = jobs_.find(engine->job_id);
  return job == jobs_.end() ? nullptr : dynamic_cast<EngineJob*>(job->second.get());
}

void Node::Hear(const std::string& engine_id, const v1::EngineReport& report) {
  const std::shared_ptr<Engine> engine = node_.engines.Find(engine_id);
  if (engine != nullptr) engine->heard = node_.loop.now();
  if (EngineJob* job = JobOf(engine.get())) {
    job->Hear(*engine, report);
    if (report.snapshot().checkpoint()) node_tasks_.FlushMetrics(job->id());
    return;
  }
  // Steps that an engine finished just before its end still count.
  for (const v1::StepRow& row : report.rows()) {
    if (jobs_.contains(row.generation().job_id())) node_.rows.Add(row);
  }
}

absl::Status Node::Lend(const std::string& engine_id, std::shared_ptr<SharedBuffer> buffer) {
  const std::shared_ptr<Engine> engine = node_.engines.Find(engine_id);
  EngineJob* job = JobOf(engine.get());
  if (job == nullptr) return absl::FailedPreconditionError(absl::StrCat("engine ", engine_id, " holds no rank"));
  return job->Lend(*engine, std::move(buffer));
}

void Node::NoteBuild(const std::string& build) {
  if (build == info_.platform().build()) return;
  spdlog::warn("the engine's build has changed from {} to {}", info_.platform().build(), build);
  info_.mutable_platform()->set_build(build);
  node_.platform = info_.platform();
  node_.engines.Outdate();
  node_.link.ReportWithin(Seconds(0));
}

void Node::Leave() {
  if (leaving_since_) return;
  leaving_since_ = node_.loop.now();
  // Slurm, for one, sends its SIGTERM to the programs as well.
  node_.programs.ExpectStops();
  if (const int ranks = TotalSlotUse().ranks; ranks > 0) {
    spdlog::info("leaving once this node's ranks ({}) have stopped or moved; a second signal ends it at once", ranks);
  }
  node_.link.ReportWithin(Seconds(0));
}

void Node::Close() {
  given_up_.reset();
  Follow({});
  leaving_since_ = node_.loop.now();
  node_.engines.KillAll();
  node_.programs.KillAll();
}

void Node::GiveUpIfLate() {
  if (!leaving_since_ || given_up_) return;
  const Seconds now = node_.loop.now();
  if (TotalSlotUse().ranks == 0 && node_tasks_.empty()) return;
  if (now > std::max(*leaving_since_, last_connected_) + kLeaveLimitWithoutCoordinator) {
    given_up_ = absl::UnavailableError("leaving with work unfinished, since the coordinator cannot be reached");
  } else if (now > *leaving_since_ + kLeaveLimit && !node_.programs.AnyStopping()) {
    given_up_ =
        absl::DeadlineExceededError(absl::StrCat("leaving with work unfinished after ", kLeaveLimit.count(), " s"));
  }
  // Their programs get SIGTERM, and their time to save.
  if (given_up_)
    std::erase_if(jobs_, [](const auto& job) { return !job.second->directive().spec().command().empty(); });
}

std::optional<absl::Status> Node::Departure() const {
  if (!leaving_since_ || node_.programs.AnyStopping()) return std::nullopt;
  if (given_up_ || TotalSlotUse().ranks > 0 || !node_tasks_.empty()) return given_up_;
  const bool handing_over = node_.link.connected() && node_.loop.now() < last_busy_ + kHandoverLimit &&
                            (!node_.rows.all_acknowledged() || !node_.snapshots.List().empty());
  return handing_over ? std::nullopt : std::optional(absl::OkStatus());
}

}  // namespace muster::agent
