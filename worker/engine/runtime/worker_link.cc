#include "worker/engine/runtime/worker_link.h"

#include <unistd.h>

#include <chrono>
#include <thread>

#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/rpc/channel.h"
#include "spdlog/spdlog.h"

namespace muster {
namespace {

int64_t NumberOf(const v1::EngineDirective& directive) { return directive.assignment().generation().generation(); }

void AddProgress(const Monitor& monitor, v1::RankReport* report) {
  report->set_progress(monitor.progress());
  for (const auto& [name, counters] : monitor.groups()) {
    v1::GroupProgress* group = report->add_groups();
    group->set_group(name);
    group->set_started(counters.started);
    group->set_waiting_for(counters.waiting_for);
  }
}

}  // namespace

WorkerLink::WorkerLink(const std::string& socket, std::string engine_id)
    : engine_id_(std::move(engine_id)),
      stub_(v1::EngineService::NewStub(OpenChannel("unix:" + socket, ""))),
      stream_(stub_->Attach(&context_)) {
  Send(nullptr);
  std::thread(&WorkerLink::ReadDirectives, this).detach();
  std::thread(&WorkerLink::SendHeartbeats, this).detach();
}

bool WorkerLink::Ended() const {
  return generation_ && (NumberOf(latest_) != generation_->number() || latest_.command() == v1::COMMAND_ABORT);
}

void WorkerLink::ReadDirectives() {
  v1::EngineDirective directive;
  while (stream_->Read(&directive)) {
    std::shared_ptr<Generation> ended;
    {
      const std::lock_guard lock(mutex_);
      latest_ = directive;
      if (NumberOf(directive) == NumberOf(present_)) present_ = directive;
      if (Ended()) ended = generation_;
    }
    if (ended) ended->Abort();
    changed_.notify_all();
  }
  // Other threads may be anywhere, so nothing is destroyed.
  spdlog::default_logger()->flush();
  _exit(0);
}

void WorkerLink::SendHeartbeats() {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      const double seconds = latest_.heartbeat_seconds();
      changed_.wait_for(lock, std::chrono::duration<double>(seconds > 0 ? seconds : 1),
                        [&] { return !outgoing_.rows().empty() || latest_.heartbeat_seconds() != seconds; });
    }
    Send(nullptr);
  }
}

void WorkerLink::Send(const v1::FilledSnapshot* snapshot) {
  const std::lock_guard writing(write_mutex_);
  v1::EngineReport report;
  {
    const std::lock_guard lock(mutex_);
    report = outgoing_;
    outgoing_.clear_rows();
    outgoing_.clear_pin();
    if (generation_) AddProgress(generation_->monitor(), report.mutable_rank());
  }
  report.set_engine_id(engine_id_);
  if (snapshot != nullptr) *report.mutable_snapshot() = *snapshot;
  // A failed write ends the reader too.
  stream_->Write(report);
}

void WorkerLink::StandBy(const std::function<bool(size_t)>& prepare) {
  std::unique_lock lock(mutex_);
  for (int64_t ready = 0; NumberOf(latest_) == 0;) {
    const int64_t wanted = latest_.has_standby_bytes() ? latest_.standby_bytes() : ready;
    if (wanted == ready) {
      changed_.wait(lock);
      continue;
    }
    lock.unlock();
    ready = prepare(wanted) ? wanted : -1;
    lock.lock();
  }
}

std::shared_ptr<Generation> WorkerLink::NextGeneration() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return NumberOf(latest_) > NumberOf(present_); });
  present_ = latest_;
  generation_ = std::make_shared<Generation>(present_.assignment(), stub_, engine_id_);
  if (Ended()) generation_->Abort();
  v1::RankReport* report = outgoing_.mutable_rank();
  report->Clear();
  *report->mutable_generation() = present_.assignment().generation();
  report->set_rank(generation_->rank());
  report->set_phase(v1::PHASE_PREPARING);
  return generation_;
}

v1::EngineDirective WorkerLink::directive() const {
  const std::lock_guard lock(mutex_);
  return present_;
}

bool WorkerLink::WaitForCommand(v1::Command command) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return Ended() || present_.command() == command; });
  return !Ended();
}

void WorkerLink::WaitForAbort() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return Ended(); });
}

void WorkerLink::Update(const std::function<void(v1::RankReport&)>& change) {
  const std::lock_guard lock(mutex_);
  change(*outgoing_.mutable_rank());
}

void WorkerLink::SendRow(const v1::StepMetrics& metrics) {
  const std::lock_guard lock(mutex_);
  v1::StepRow* row = outgoing_.add_rows();
  *row->mutable_generation() = present_.assignment().generation();
  *row->mutable_metrics() = metrics;
  changed_.notify_all();
}

void WorkerLink::SendPhase(v1::Phase phase) {
  Update([&](v1::RankReport& report) { report.set_phase(phase); });
  Send(nullptr);
}

void WorkerLink::SendSnapshot(const v1::FilledSnapshot& snapshot) { Send(&snapshot); }

void WorkerLink::Warn(std::string_view message) {
  spdlog::warn("{}", message);
  Update([&](v1::RankReport& report) { report.add_warnings(RepairUtf8(message)); });
}

void WorkerLink::SendPin(const v1::InputPin& pin) {
  const std::lock_guard lock(mutex_);
  *outgoing_.mutable_pin() = pin;
}

absl::Status WorkerLink::SavePin(const v1::PinRequest& request) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(1));
  v1::InputPin stored;
  return FromGrpc(stub_->ExchangePin(&context, request, &stored));
}

}  // namespace muster
