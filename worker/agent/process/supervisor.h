// `muster-worker supervise`: the process between a worker and a user's program. As a subreaper it keeps every
// descendant in sight, whatever group or session that moves to, and it outlives its worker for long enough to kill
// them.
//
// It may also keep a standby, which python/muster/state/standby.py describes. With one it outlasts a run of the
// program, and has the next forked from that.
#pragma once

#include <string_view>

namespace muster::agent::supervisor {

inline constexpr std::string_view kMode = "supervise";

// Its descriptors. The program inherits this one, to write its reports to.
inline constexpr int kReportFd = 3;
// A sequenced-packet socket to the worker, whose end has the whole tree killed.
inline constexpr int kControlFd = 4;
// The program inherits this one too: a sequenced-packet socket for script.proto.
inline constexpr int kStateFd = 5;
// A file that holds the program's Confinement. The supervisor stays outside it.
inline constexpr int kConfinementFd = 6;
// A file that holds the JobFiles to start in, or nothing.
inline constexpr int kFilesFd = 7;

// A packet's first byte.
enum Packet : char {
  // To the supervisor: start the program, or a standby. The next packet has a file with a JobSpec of `command`,
  // `work_dir`, the program's whole `env`, the job's id as `name`, and an `output_dir` to make.
  kStart = 's',
  kStartStandby = 'w',
  // To it: send SIGTERM, or SIGKILL, to the program's tree.
  kTerminate = 't',
  kKill = 'k',
  // From it, followed by: the program's process id; why it cannot be started; its wait status, once the tree is gone.
  kStarted = 'P',
  kCannotStart = 'C',
  kEnded = 'E',
  // From it: as kEnded, where it stays for another kStart. And the standby's process id, or 0 once that has gone.
  kResting = 'R',
  kStandby = 'W',
  // From it: the program has exited with 0, and what it left behind has been sent SIGTERM.
  kLingering = 'L',
};

// Never blocks. A packet for a process that has gone is dropped.
void Send(int socket, Packet kind, std::string_view text = "");

// Returns the exit status, which is a shell's if the program cannot be started.
int Main();

}  // namespace muster::agent::supervisor
