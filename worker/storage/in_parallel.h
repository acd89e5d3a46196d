// Object storage is fast only with several requests in flight.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"

namespace muster::storage {

// Calls `work` with 0 to `count` - 1. After the first error, which it returns, it begins no more.
inline absl::Status InParallel(int64_t count, int threads, const std::function<absl::Status(int64_t)>& work) {
  std::mutex mutex;
  int64_t next = 0;
  absl::Status outcome;
  const auto run = [&] {
    std::unique_lock lock(mutex);
    while (outcome.ok() && next < count) {
      const int64_t index = next++;
      lock.unlock();
      const absl::Status status = work(index);
      lock.lock();
      outcome.Update(status);
    }
  };
  {
    std::vector<std::jthread> others;
    for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) others.emplace_back(run);
    run();
  }
  return outcome;
}

}  // namespace muster::storage
