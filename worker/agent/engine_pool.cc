#include "worker/agent/engine_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "proto/status.h"
#include "proto/text_file.h"
#include "spdlog/spdlog.h"

namespace muster::agent {

namespace {

constexpr size_t kTailLines = 20;
constexpr size_t kLongestLogLine = 4096;
// All that a pipe holds.
constexpr size_t kOutputBlockBytes = 64 << 10;
// A failed start this long after the last back-off is a new trouble.
constexpr Seconds kStartTroubleMemory{60};

std::string AsValidUtf8(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t valid = ValidUtf8Length(bytes);
    text.append(bytes.substr(0, valid));
    if (valid == bytes.size()) return text;
    text.append("\uFFFD");
    bytes.remove_prefix(valid + 1);
  }
}

bool IsStandby(const Engine& engine) { return engine.job_id.empty(); }

v1::EngineDirective StandbyDirective(Seconds heartbeat) {
  v1::EngineDirective directive;
  directive.set_heartbeat_seconds(heartbeat.count());
  return directive;
}

}  // namespace

void EngineOutput::BelongTo(const std::string& job_id, int rank) {
  rank_ = rank;
  if (!std::exchange(job_id_, job_id).empty()) return;
  for (v1::LogLine& line : tail_) {
    line.set_rank(rank);
    book_.Append(job_id, line);
  }
}

void EngineOutput::Add(std::string_view bytes) {
  for (const char byte : bytes) {
    const bool starts_character = (byte & 0xC0) != 0x80;
    if (byte == '\n' || open_line_.size() >= kLongestLogLine + (starts_character ? 0 : 3)) EndLine();
    if (byte != '\n') open_line_.push_back(byte);
  }
}

void EngineOutput::EndLine() {
  if (open_line_.empty()) return;
  v1::LogLine& line = tail_.emplace_back();
  line.set_rank(rank_);
  line.set_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  line.set_text(AsValidUtf8(absl::StripSuffix(open_line_, "\r")));
  open_line_.clear();
  if (!job_id_.empty()) book_.Append(job_id_, line);
  if (tail_.size() > kTailLines) tail_.pop_front();
}

std::vector<std::string> EngineOutput::Tail() const {
  std::vector<std::string> lines;
  for (const v1::LogLine& line : tail_) lines.push_back(line.text());
  return lines;
}

EnginePool::EnginePool(EventLoop& loop, LogBook& logs, std::vector<std::string> command,
                       std::vector<std::string> environment)
    : loop_(loop), logs_(logs), command_(std::move(command)), environment_(std::move(environment)) {}

absl::StatusOr<std::shared_ptr<Engine>> EnginePool::Start() {
  const std::string id = absl::StrCat(++started_);
  std::vector<std::string> arguments = command_;
  arguments.insert(arguments.end(), {"--id", id});
  ASSIGN_OR_RETURN(std::unique_ptr<ChildProcess> process, ChildProcess::Start(arguments, environment_));
  const auto engine = std::make_shared<Engine>(id, std::move(process), EngineOutput(logs_));
  engine->heard = loop_.now();
  engine->outbox->Put(StandbyDirective(heartbeat_));
  loop_.Watch(engine->process->output().get(), [this, engine] { ReadOutput(*engine); });
  if (const Fd& pidfd = engine->process->pidfd(); pidfd.valid()) {
    loop_.Watch(pidfd.get(), [this, engine] { NoticeExit(engine); });
  }
  return engines_.emplace_back(engine);
}

absl::StatusOr<std::shared_ptr<Engine>> EnginePool::Take(const std::string& job_id) {
  std::shared_ptr<Engine> best;
  for (const auto& engine : engines_) {
    if (IsStandby(*engine) && (best == nullptr || (engine->attached && !best->attached))) best = engine;
  }
  if (best == nullptr) {
    ASSIGN_OR_RETURN(best, Start());
  }
  best->job_id = job_id;
  return best;
}

void EnginePool::Dismiss(Engine& engine, Seconds grace) {
  engine.outbox->Close();
  engine.kill_at = loop_.now() + grace;
  if (grace == Seconds::zero() || !engine.attached) engine.process->Kill();
}

void EnginePool::KillAll() {
  for (const auto& engine : engines_) Dismiss(*engine, Seconds::zero());
}

std::shared_ptr<Engine> EnginePool::Find(const std::string& id) const {
  const auto found = std::ranges::find(engines_, id, &Engine::id);
  return found == engines_.end() ? nullptr : *found;
}

void EnginePool::ReadOutput(Engine& engine) {
  std::array<char, kOutputBlockBytes> block;
  const int fd = engine.process->output().get();
  const ssize_t count = read(fd, block.data(), block.size());
  if (count > 0) engine.output.Add({block.data(), static_cast<size_t>(count)});
  if (count == 0) loop_.Unwatch(fd);
}

void EnginePool::NoticeExit(const std::shared_ptr<Engine>& engine) {
  engine->wait_status = engine->process->Reap();
  if (!engine->wait_status) return;
  ReadOutput(*engine);
  engine->output.EndLine();
  engine->outbox->Close();
  engine->loans.clear();
  loop_.Unwatch(engine->process->output().get());
  loop_.Unwatch(engine->process->pidfd().get());
  std::erase(engines_, engine);

  const bool killed = WIFSIGNALED(*engine->wait_status) && WTERMSIG(*engine->wait_status) == SIGKILL;
  const bool could_not_start = !engine->attached || (IsStandby(*engine) && !killed);
  if (!could_not_start || engine->kill_at) return;
  const std::vector<std::string> tail = engine->output.Tail();
  BackOff(absl::StrCat(command_.front(), " ", DescribeExit(*engine->wait_status), " as it started",
                       tail.empty() ? "" : ":\n  ", absl::StrJoin(tail, "\n  ")));
}

void EnginePool::BackOff(std::string_view why) {
  // Engines that were started together fail together.
  if (loop_.now() < next_start_) return;
  if (loop_.now() > next_start_ + kStartTroubleMemory) backoff_.Reset();
  const Seconds delay = backoff_.Next();
  next_start_ = loop_.now() + delay;
  spdlog::error("no standby engine for {:g} s: {}", delay.count(), why);
}

void EnginePool::KeepStandbys(int wanted, Seconds heartbeat) {
  const bool new_heartbeat = std::exchange(heartbeat_, heartbeat) != heartbeat;
  for (const auto& engine : engines_) {
    if (!IsStandby(*engine)) continue;
    --wanted;
    if (new_heartbeat) engine->outbox->Put(StandbyDirective(heartbeat));
  }
  for (; wanted > 0 && loop_.now() >= next_start_; --wanted) {
    if (const absl::Status status = Start().status(); !status.ok()) BackOff(status.message());
  }
}

int EnginePool::loaded_standbys() const {
  return std::ranges::count_if(engines_, [](const auto& engine) { return IsStandby(*engine) && engine->attached; });
}

void EnginePool::Tick() {
  for (const std::shared_ptr<Engine>& engine : std::vector(engines_)) {
    if (engine->kill_at && loop_.now() >= *engine->kill_at) engine->process->Kill();
    if (!engine->process->pidfd().valid()) NoticeExit(engine);
  }
}

}  // namespace muster::agent
