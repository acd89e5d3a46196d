// Brings a job's s3:// and hf:// inputs into the node's cache, in the background.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>

#include "absl/status/status.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/host/threads.h"
#include "worker/agent/storage/hub_mirror.h"

namespace muster::agent {

// How long a transfer for a job waits out an outage.
inline constexpr Seconds kStoragePatience{600};

// Repeats `work`, which fills the cache, for as long as the disk is full. It gives up after a minute, since only a
// failure shows in the job's status.
absl::Status WaitingForRoom(std::atomic<int64_t>& ticks, const std::stop_token& stop,
                            const std::function<absl::Status()>& work);

// Keep one for as long as the job has ranks on the node, across generations, so that a recovery needs no storage.
// No call waits, and its end cancels the work.
class Staging {
 public:
  // A spec with no remote input is done at once, on no thread. Otherwise `on_done` is called on the staging thread.
  Staging(TaskGroup& tasks, const v1::JobDirective& job, const std::filesystem::path& cache_dir, HubMirror hub,
          std::function<void()> on_done);

  // Empty while it works. INVALID_ARGUMENT (an input that training needs is missing) should
  // fail the job; after any other error, a new Staging may succeed.
  std::optional<absl::Status> outcome() const;
  // The Hub was out of reach, and the job goes on from its state and its own copy of the tokenizer. A new Staging may
  // get what this one lacks.
  bool incomplete() const;
  // Rises while it fetches or waits. Add it to the progress of the ranks that wait for it, so that none is called hung.
  int64_t progress() const;
  // Gives the assignment's spec local paths for the inputs of `model` and `data`, if the outcome is OK by now.
  // output_dir and fork_from stay, since engines reach those through the worker.
  void Localize(v1::Assignment& assignment) const;

 private:
  struct State;
  const std::shared_ptr<State> state_;
  std::optional<Task> task_;
};

// `muster-worker fetch ...`, which mirrors a URL for Muster's other programs. `main` hands over before anything else:
//   if (argc > 1 && std::string_view(argv[1]) == "fetch") return FetchMain(argc - 1, argv + 1);
int FetchMain(int argc, char** argv);

}  // namespace muster::agent
