// A child process in a process group of its own, with its standard output and error on one pipe.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/files.h"

namespace muster::agent {

class ChildProcess {
 public:
  // The child is killed when the calling thread ends, so that thread must last as long as the worker.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(const std::vector<std::string>& arguments,
                                                             const std::vector<std::string>& environment);

  ChildProcess(pid_t pid, Fd pidfd, Fd output) : pid_(pid), pidfd_(std::move(pidfd)), output_(std::move(output)) {}
  // Kills it and waits for it.
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  // Readable once it has ended. Not valid before Linux 5.3.
  const Fd& pidfd() const { return pidfd_; }
  // Never blocks.
  const Fd& output() const { return output_; }

  // Its wait status, once it has ended. Whatever it left in its group is killed.
  std::optional<int> Reap();
  void Kill();
  // Every thread that it has, and so all that it starts later.
  absl::Status Pin(const std::vector<int>& cpus);
  // Its main thread is running or waiting for a core.
  bool IsRunnable() const;

 private:
  const pid_t pid_;
  const Fd pidfd_;
  const Fd output_;
  std::optional<int> wait_status_;
};

// "exited with status 3", "was ended by signal 11 (Segmentation fault)".
std::string DescribeExit(int wait_status);

// This process's environment, without what names or holds the token.
std::vector<std::string> EnvironmentWithoutToken(const std::string& token);

}  // namespace muster::agent
