// The shared memory that snapshots live in. It is reused, since faulting in fresh pages costs more than filling them.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <set>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/files.h"
#include "common/base/locks.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/host/threads.h"

namespace muster::agent {

class SharedBuffer {
 public:
  // It has no pages yet. Whoever fills it first makes them ready, on its own cores and with its own sign of progress.
  static absl::StatusOr<std::unique_ptr<SharedBuffer>> Create(int64_t id, int64_t bytes, std::string job_id);
  ~SharedBuffer();

  int64_t id() const { return id_; }
  const std::string& job_id() const { return job_id_; }
  char* data() const { return mapping_.data(); }
  int64_t bytes() const { return mapping_.size(); }
  // What it has been promised and does not hold yet.
  int64_t missing_bytes() const;
  // For a filler in this process, which may then write up to `end`.
  absl::Status MakeReadyUpTo(int64_t end);
  // How an engine finds it.
  v1::Buffer Describe() const;

 private:
  int64_t id_ = 0;
  std::string job_id_;
  Fd fd_;
  Mapping mapping_;
  int64_t ready_bytes_ = 0;
};

// Thread-safe. It must outlive the buffers that it gives out.
class BufferPool {
 public:
  BufferPool();

  // It takes no longer for a large buffer than for a small one. The buffer goes back to the pool with its last owner,
  // which costs that thread no time. RESOURCE_EXHAUSTED: the node has no room for it beside those promised before.
  // No buffer serves two jobs, since a job's own program may keep its hold on one.
  absl::StatusOr<std::shared_ptr<SharedBuffer>> Take(int64_t bytes, const std::string& job_id = "");
  // Spare buffers included.
  int64_t bytes() const;

 private:
  struct Spare {
    std::unique_ptr<SharedBuffer> buffer;
    Clock::time_point since;
  };

  std::shared_ptr<SharedBuffer> Lend(std::unique_ptr<SharedBuffer> buffer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t RoomLeft() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Return(SharedBuffer* buffer);
  std::vector<Spare> TakeSurplus() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Trim(const std::stop_token& stop);

  mutable absl::Mutex mutex_;
  std::condition_variable_any returned_;
  int64_t next_id_ ABSL_GUARDED_BY(mutex_) = 1;
  bool has_returns_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<const SharedBuffer*> lent_ ABSL_GUARDED_BY(mutex_);
  // Oldest first.
  std::vector<Spare> spares_ ABSL_GUARDED_BY(mutex_);
  std::jthread trimmer_;
};

}  // namespace muster::agent
