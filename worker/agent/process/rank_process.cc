#include "worker/agent/process/rank_process.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/base/text_file.h"
#include "worker/agent/process/process_tree.h"

namespace muster::agent {

namespace {

constexpr size_t kTailLines = 20;
constexpr size_t kLongestLogLine = 4096;
// All that a pipe holds.
constexpr size_t kPipeBytes = 64 << 10;

}  // namespace

void RankOutput::BelongTo(const std::string& job_id, int rank) {
  rank_ = rank;
  if (!std::exchange(job_id_, job_id).empty()) return;
  for (v1::LogLine& line : tail_) {
    line.set_rank(rank);
    book_.Append(job_id, line);
  }
}

void RankOutput::Add(std::string_view bytes) {
  for (const char byte : bytes) {
    const bool starts_character = !ContinuesCharacter(byte);
    if (byte == '\n' || open_line_.size() >= kLongestLogLine + (starts_character ? 0 : 3)) EndLine();
    if (byte != '\n') open_line_.push_back(byte);
  }
}

void RankOutput::EndLine() {
  if (open_line_.empty()) return;
  v1::LogLine& line = tail_.emplace_back();
  line.set_rank(rank_);
  line.set_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  line.set_text(RepairUtf8(absl::StripSuffix(open_line_, "\r")));
  open_line_.clear();
  if (!job_id_.empty()) book_.Append(job_id_, line);
  if (tail_.size() > kTailLines) tail_.pop_front();
}

void RankOutput::Say(std::string_view remark) {
  const std::string unfinished = std::exchange(open_line_, "");
  Add(absl::StrCat("muster-worker: ", remark, "\n"));
  open_line_ = unfinished;
}

std::vector<std::string> RankOutput::Tail() const {
  std::vector<std::string> lines;
  for (const v1::LogLine& line : tail_) lines.push_back(line.text());
  return lines;
}

RankProcess::RankProcess(EventLoop& loop, LogBook& logs, std::unique_ptr<ChildProcess> child)
    : loop_(loop), child_(std::move(child)), output_(logs) {
  Listen(child_->output(), [this](std::string_view bytes) { output_.Add(bytes); });
  if (child_->pidfd().valid()) loop_.Watch(child_->pidfd().get(), [this] { NoticeExit(); });
}

RankProcess::~RankProcess() { StopListening(); }

void RankProcess::Listen(const Fd& source, std::function<void(std::string_view)> take) {
  const int fd = source.get();
  loop_.Watch(
      fd, readers_[fd] = [this, fd, take = std::move(take)] {
        std::array<char, kPipeBytes> block;
        const ssize_t count = read(fd, block.data(), block.size());
        if (count > 0) take({block.data(), static_cast<size_t>(count)});
        if (count == 0) loop_.Unwatch(fd);
      });
}

void RankProcess::StopListening() {
  for (const auto& [fd, reader] : std::exchange(readers_, {})) loop_.Unwatch(fd);
  loop_.Unwatch(child_->pidfd().get());
}

void RankProcess::CatchUp() {
  for (const auto& [fd, reader] : readers_) reader();
}

void RankProcess::NoticeExit() {
  const std::optional<int> status = child_->Reap();
  if (!status) return;
  CatchUp();
  output_.EndLine();
  if (!wait_status_) wait_status_ = Conclude(*status);
  reaped_ = true;
  StopListening();
}

void RankProcess::EndRun(int wait_status) {
  output_.EndLine();
  wait_status_ = wait_status;
}

void RankProcess::BeginRun() {
  wait_status_.reset();
  kill_at_.reset();
}

void RankProcess::Dismiss(Seconds grace) {
  if (wait_status_) return;
  if (!kill_at_) AskToEnd();
  kill_at_ = std::min(kill_at_.value_or(Seconds::max()), loop_.now() + grace);
  if (grace == Seconds::zero()) Kill();
}

void RankProcess::Tick() {
  if (!reaped_ && !child_->pidfd().valid()) NoticeExit();
  if (!wait_status_ && overdue() >= Seconds::zero()) Kill();
}

bool RankProcess::IsRunnable() const { return std::ranges::any_of(Members(), agent::IsRunnable); }

int64_t RankProcess::PrivateMemoryBytes() const {
  int64_t bytes = 0;
  for (const pid_t member : Members()) bytes += agent::PrivateMemoryBytes(member);
  return bytes;
}

}  // namespace muster::agent
