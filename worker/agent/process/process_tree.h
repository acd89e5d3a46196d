// What /proc says of other processes. No call waits for them, and one that has ended counts as nothing.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

namespace muster::agent {

// Parents come before their children. It may miss a process while others start or end. It leaves out `spared`, and all
// below that.
std::vector<pid_t> DescendantsOf(pid_t pid, pid_t spared = 0);

// Its main thread is running or waiting for a core.
bool IsRunnable(pid_t pid);

// It is there, and has not been sent SIGKILL.
bool IsUnharmed(pid_t pid);

// Resident memory that no file or shared mapping backs, so without snapshots, data files and libraries.
int64_t PrivateMemoryBytes(pid_t pid);

}  // namespace muster::agent
