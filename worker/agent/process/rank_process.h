// What an engine and a user's program have in common: a process whose output is a rank's log, and which is first
// asked to end and then killed. Only the event loop's thread uses these.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/agent/host/event_loop.h"
#include "worker/agent/host/threads.h"
#include "worker/agent/process/child_process.h"
#include "worker/agent/process/log_book.h"

namespace muster::agent {

// Cuts a process's output into lines, and passes them on once they belong to a rank.
class RankOutput {
 public:
  explicit RankOutput(LogBook& book) : book_(book) {}

  // The first call also passes on what an engine said as a standby.
  void BelongTo(const std::string& job_id, int rank);
  void Add(std::string_view bytes);
  void EndLine();
  // Adds a line of the worker's own.
  void Say(std::string_view remark);
  std::vector<std::string> Tail() const;

 private:
  LogBook& book_;
  std::string job_id_;
  int rank_ = 0;
  std::string open_line_;
  std::deque<v1::LogLine> tail_;
};

class RankProcess {
 public:
  RankProcess(EventLoop& loop, LogBook& logs, std::unique_ptr<ChildProcess> child);
  RankProcess(const RankProcess&) = delete;
  virtual ~RankProcess();

  // As users see it. 0 until it is known.
  virtual pid_t pid() const { return child_->pid(); }
  ChildProcess& child() const { return *child_; }
  RankOutput& output() { return output_; }
  // Set once it has ended.
  const std::optional<int>& wait_status() const { return wait_status_; }
  // The child itself has ended.
  bool reaped() const { return reaped_; }
  bool dismissed() const { return kill_at_.has_value(); }
  // How long ago its grace ran out. Negative until then.
  Seconds overdue() const { return loop_.now() - kill_at_.value_or(Seconds::max()); }
  bool IsRunnable() const;
  int64_t PrivateMemoryBytes() const;

  // Takes in what it has written so far.
  void CatchUp();
  // Asks it to end, and kills it if it is still there after `grace`.
  void Dismiss(Seconds grace);
  // Acts on deadlines.
  virtual void Tick();

 protected:
  // Hands what arrives on `source`, which must never block, to `take` until the process ends.
  void Listen(const Fd& source, std::function<void(std::string_view)> take);

  // For a child that outlasts the rank's work, and may take it up again.
  void EndRun(int wait_status);
  void BeginRun();

  EventLoop& loop_;

 private:
  virtual void AskToEnd() = 0;
  virtual void Kill() { child_->Kill(); }
  // Called once, when the child has ended. Returns the wait status that counts as the rank's.
  virtual int Conclude(int child_status) = 0;
  // The processes that do the rank's work.
  virtual std::vector<pid_t> Members() const { return {pid()}; }

  void NoticeExit();
  void StopListening();

  const std::unique_ptr<ChildProcess> child_;
  RankOutput output_;
  // By descriptor.
  std::map<int, std::function<void()>> readers_;
  std::optional<Seconds> kill_at_;
  std::optional<int> wait_status_;
  bool reaped_ = false;
};

}  // namespace muster::agent
