// The private coordinator and workers of `muster run`.
#pragma once

#include <sys/types.h>

#include <deque>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/child.h"
#include "client/command.h"
#include "muster/v1/job.pb.h"
#include "proto/files.h"

namespace muster::client {

// Its state and logs are in OUTPUT_DIR/.muster, or in the cache folder if that is remote.
// It reaps every child of this process, and is for the main thread only.
class LocalCluster {
 public:
  // Locks the folder, and clears what an earlier run left there. FAILED_PRECONDITION: that run is still live.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Claim(const std::string& output_dir);

  // Kills whatever still runs, and waits for it and for its engines.
  ~LocalCluster();

  absl::Status StartCoordinator();
  // False until the coordinator has written its address.
  bool LearnAddress();
  absl::Status StartWorkers(const v1::ParallelSpec& layout, int count, v1::Device device);
  // From now on a daemon that dies is started again. Before, it is an error.
  void KeepAlive() { keep_alive_ = true; }

  // Call it often. It fails, with the end of the log, when a daemon cannot be kept running.
  absl::Status Supervise();

  // Asks the workers to end, and then the coordinator. Call it until it gives true, when all have.
  bool WindDown();

  // How to reach the coordinator.
  const CommonArguments& contact() const { return contact_; }
  const std::filesystem::path& folder() const { return folder_; }

 private:
  struct Daemon {
    std::string name;
    ChildOptions options;
    // 0 while it is not running.
    pid_t pid = 0;
    absl::Time started;
    absl::Time restart_at;
    // Exits in a row that came soon after a start.
    int failed_starts = 0;
    int wait_status = 0;
    bool told_to_end = false;
  };

  LocalCluster() = default;

  absl::Status Launch(Daemon* daemon);
  // Collects ended children. False once this process has none.
  bool Reap();
  absl::Status HandleDeath(Daemon* daemon);
  std::filesystem::path LogOf(const Daemon& daemon) const { return folder_ / (daemon.name + ".log"); }

  std::filesystem::path folder_;
  Fd lock_;
  CommonArguments contact_;
  // The coordinator is the first.
  std::deque<Daemon> daemons_;
  bool keep_alive_ = false;
};

}  // namespace muster::client
