#include "worker/agent/process/engine_pool.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/host/descriptor_passing.h"
#include "spdlog/spdlog.h"

namespace muster::agent {

namespace {

// A failed start this long after the last back-off is a new trouble.
constexpr Seconds kStartTroubleMemory{60};

bool IsStandby(const Engine& engine) { return engine.job_id.empty() && !engine.dismissed(); }

v1::EngineDirective StandbyDirective(Seconds heartbeat, int64_t ready_bytes) {
  v1::EngineDirective directive;
  directive.set_standby_bytes(ready_bytes);
  directive.set_heartbeat_seconds(heartbeat.count());
  return directive;
}

}  // namespace

Engine::Engine(EventLoop& loop, LogBook& logs, std::unique_ptr<ChildProcess> child, Fd buffers)
    : RankProcess(loop, logs, std::move(child)), buffers_(std::move(buffers)) {
  Listen(buffers_, [this](std::string_view path) {
    std::error_code error;
    const bool is_buffer = std::filesystem::read_symlink(path, error).native().starts_with("/memfd:muster-snapshot");
    SendDescriptor(buffers_.get(), is_buffer ? OpenFile(path, O_RDWR).value_or(Fd()) : Fd());
  });
}

void Engine::AskToEnd() {
  outbox->Close();
  if (!attached) child().Kill();
}

int Engine::Conclude(int child_status) {
  outbox->Close();
  loans.clear();
  return child_status;
}

EnginePool::EnginePool(EventLoop& loop, LogBook& logs, std::vector<std::string> command,
                       std::vector<std::string> environment)
    : loop_(loop), logs_(logs), command_(std::move(command)), environment_(std::move(environment)) {}

absl::StatusOr<std::shared_ptr<Engine>> EnginePool::Start() {
  const std::string id = absl::StrCat(++started_);
  std::vector<std::string> arguments = command_;
  arguments.insert(arguments.end(), {"--id", id});
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a socket for an engine");
  }
  Fd buffers(ends[0]);
  const Fd engine_end(ends[1]);
  fcntl(buffers.get(), F_SETFL, O_NONBLOCK);
  ASSIGN_OR_RETURN(std::unique_ptr<ChildProcess> process,
                   ChildProcess::Start(arguments, environment_, {.descriptors = {engine_end.get()}}));
  const auto engine = std::make_shared<Engine>(loop_, logs_, std::move(process), std::move(buffers));
  engine->id = id;
  engine->heard = loop_.now();
  engine->outbox->Put(StandbyDirective(heartbeat_, 0));
  return engines_.emplace_back(engine);
}

std::shared_ptr<Engine> EnginePool::ReadiestStandby() const {
  std::shared_ptr<Engine> best;
  for (const auto& engine : engines_) {
    if (IsStandby(*engine) && (best == nullptr || (engine->attached && !best->attached))) best = engine;
  }
  return best;
}

absl::StatusOr<std::shared_ptr<Engine>> EnginePool::Take(const std::string& job_id) {
  std::shared_ptr<Engine> best = ReadiestStandby();
  if (best == nullptr) {
    ASSIGN_OR_RETURN(best, Start());
  }
  best->job_id = job_id;
  return best;
}

void EnginePool::KillAll() {
  for (const auto& engine : engines_) engine->Dismiss(Seconds::zero());
}

void EnginePool::Outdate() {
  for (const auto& engine : engines_) {
    engine->outdated = true;
    if (IsStandby(*engine) || !engine->attached) engine->Dismiss(Seconds::zero());
  }
}

std::shared_ptr<Engine> EnginePool::Find(const std::string& id) const {
  const auto found = std::ranges::find(engines_, id, &Engine::id);
  return found == engines_.end() || (*found)->wait_status() ? nullptr : *found;
}

void EnginePool::BackOffIfStillborn(Engine& engine) {
  const int status = *engine.wait_status();
  const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
  const bool could_not_start = !engine.attached || (IsStandby(engine) && !killed);
  if (!could_not_start || engine.dismissed()) return;
  const std::vector<std::string> tail = engine.output().Tail();
  BackOff(absl::StrCat(command_.front(), " ", DescribeExit(status), " as it started", tail.empty() ? "" : ":\n  ",
                       absl::StrJoin(tail, "\n  ")));
}

void EnginePool::BackOff(std::string_view why) {
  // Engines that were started together fail together.
  if (loop_.now() < next_start_) return;
  if (loop_.now() > next_start_ + kStartTroubleMemory) backoff_.Reset();
  const Seconds delay = backoff_.Next();
  next_start_ = loop_.now() + delay;
  spdlog::error("no standby engine for {:g} s: {}", delay.count(), why);
}

void EnginePool::KeepStandbys(int wanted, Seconds heartbeat, int64_t ready_bytes) {
  const std::shared_ptr<Engine> readiest = ReadiestStandby();
  const bool new_heartbeat = std::exchange(heartbeat_, heartbeat) != heartbeat;
  for (const auto& engine : engines_) {
    if (!IsStandby(*engine)) continue;
    --wanted;
    const int64_t bytes = engine == readiest ? ready_bytes : 0;
    if (std::exchange(engine->standby_bytes, bytes) != bytes || new_heartbeat) {
      engine->outbox->Put(StandbyDirective(heartbeat, bytes));
    }
  }
  for (; wanted > 0 && loop_.now() >= next_start_; --wanted) {
    if (const absl::Status status = Start().status(); !status.ok()) BackOff(status.message());
  }
}

int EnginePool::loaded_standbys() const {
  return std::ranges::count_if(engines_, [](const auto& engine) { return IsStandby(*engine) && engine->attached; });
}

void EnginePool::Tick() {
  for (const auto& engine : engines_) {
    engine->Tick();
    if (engine->wait_status()) BackOffIfStillborn(*engine);
  }
  std::erase_if(engines_, [](const auto& engine) { return engine->wait_status().has_value(); });
}

}  // namespace muster::agent
