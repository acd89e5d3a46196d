// A child process in a process group of its own, with its standard output and error on one pipe.
#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/files.h"
#include "common/host/process.h"

namespace muster::agent {

// Reading never blocks, and writing may.
struct Pipe {
  Fd reader;
  Fd writer;
};

absl::StatusOr<Pipe> MakePipe();

struct ChildSetup {
  // They become its descriptors 3, 4 and so on.
  std::vector<int> descriptors;
  // Otherwise it is killed when the thread that started it ends, so that thread must last as long as the worker.
  bool outlives_parent = false;
};

class ChildProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(const std::vector<std::string>& arguments,
                                                             const std::vector<std::string>& environment,
                                                             const ChildSetup& setup = {});

  ChildProcess(pid_t pid, Fd pidfd, Fd output) : pid_(pid), pidfd_(std::move(pidfd)), output_(std::move(output)) {}
  // Kills it and waits for it.
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  // Readable once it has ended. Not valid before Linux 5.3.
  const Fd& pidfd() const { return pidfd_; }
  // Never blocks.
  const Fd& output() const { return output_; }

  // Adds what it has written to `text`, of which only the last `bytes` stay.
  void KeepEndOfOutput(size_t bytes, std::string& text) const;

  // Its wait status, once it has ended. Whatever it left in its group is killed.
  std::optional<int> Reap();
  void Kill();
  // Every thread that it has, and so all that it starts later.
  absl::Status Pin(const std::vector<int>& cpus);

 private:
  const pid_t pid_;
  const Fd pidfd_;
  const Fd output_;
  std::optional<int> wait_status_;
};

// For use between fork and exec: a process group of its own, every signal as it is by default, and `death_signal`
// (0: none) when the parent ends.
void DetachFrom(pid_t parent, int death_signal);
// As NAME=VALUE.
std::vector<std::string> AsAssignments(const std::map<std::string, std::string>& variables);

// As a shell gives it: 128 plus the signal if one ended the process.
int ExitStatusOf(int wait_status);

}  // namespace muster::agent
