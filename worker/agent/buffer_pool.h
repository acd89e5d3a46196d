// The shared memory that snapshots live in. It is reused, since faulting in fresh pages costs more than filling them.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/worker.pb.h"
#include "proto/files.h"
#include "proto/locks.h"
#include "worker/agent/threads.h"

namespace muster::agent {

class SharedBuffer {
 public:
  // All its pages are reserved, so that touching them cannot fail. RESOURCE_EXHAUSTED: there is no room.
  static absl::StatusOr<std::unique_ptr<SharedBuffer>> Allocate(int64_t id, int64_t bytes);
  ~SharedBuffer();

  int64_t id() const { return id_; }
  char* data() const { return mapping_.data(); }
  int64_t bytes() const { return mapping_.size(); }
  // How an engine finds it.
  v1::Buffer Describe() const;

 private:
  int64_t id_ = 0;
  Fd fd_;
  Mapping mapping_;
};

// Thread-safe. It must outlive the buffers that it gives out.
class BufferPool {
 public:
  BufferPool();

  // The buffer goes back to the pool with its last owner, which costs that thread no time.
  absl::StatusOr<std::shared_ptr<SharedBuffer>> Take(int64_t bytes);
  // Spare buffers included.
  int64_t bytes() const;

 private:
  struct Spare {
    std::unique_ptr<SharedBuffer> buffer;
    Clock::time_point since;
  };

  std::shared_ptr<SharedBuffer> Lend(std::unique_ptr<SharedBuffer> buffer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Return(SharedBuffer* buffer);
  std::vector<Spare> TakeSurplus() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Trim(const std::stop_token& stop);

  // Held while allocating, so that two threads do not count on the same free memory.
  absl::Mutex allocation_mutex_;
  int64_t next_id_ ABSL_GUARDED_BY(allocation_mutex_) = 1;

  mutable absl::Mutex mutex_;
  std::condition_variable_any returned_;
  bool has_returns_ ABSL_GUARDED_BY(mutex_) = false;
  // How many buffers of each size are lent.
  std::map<int64_t, int> lent_ ABSL_GUARDED_BY(mutex_);
  // Oldest first.
  std::vector<Spare> spares_ ABSL_GUARDED_BY(mutex_);
  std::jthread trimmer_;
};

}  // namespace muster::agent
