// The link between a rank's step and the thread that watches it: progress goes out, and the abort comes in.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace muster {

// The generation cannot go on, through no known fault of this rank: a collective failed, or an abort came.
class Interrupted : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Lives for one generation. Safe to use from any thread.
class Monitor {
 public:
  struct GroupCounters {
    int64_t started = 0;
    // The operation that the rank is blocked on, counted from 1, or 0.
    int64_t waiting_for = 0;
  };

  // Counts progress, and throws Interrupted after an abort.
  void Tick();
  void Count() { ++progress_; }
  void Abort() { aborted_ = true; }

  // Returns the operation's number in its group.
  int64_t Start(const std::string& group);
  // Runs `wait`, and shows meanwhile what it waits for.
  void Wait(const std::string& group, int64_t operation, const std::function<void()>& wait);

  bool aborted() const { return aborted_; }
  int64_t progress() const { return progress_; }
  std::map<std::string, GroupCounters> groups() const;

 private:
  std::atomic<bool> aborted_ = false;
  std::atomic<int64_t> progress_ = 0;
  mutable std::mutex mutex_;
  std::map<std::string, GroupCounters> groups_;
};

}  // namespace muster
