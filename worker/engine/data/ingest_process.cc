#include "worker/engine/data/ingest_process.h"

#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/host/installation.h"
#include "common/host/process.h"

namespace muster {
namespace {

constexpr int kIngestPollMilliseconds = 100;
// The helper bounds its own CPU time. This is for one that is stopped, or stuck in storage.
constexpr int kLongestIngestSilenceSeconds = 600;
constexpr int kIngestRefusalStatus = 65;

// Returns 0 or an errno.
int SpawnIngest(const std::vector<std::string>& command, const std::array<int, 3>& streams, pid_t& pid) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int stream = 0; stream < std::ssize(streams); ++stream) {
    posix_spawn_file_actions_adddup2(&actions, streams[stream], stream);
  }
  // Its deadline is a SIGPROF, which must be neither blocked nor ignored.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigaddset(&signals, SIGPROF);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  const int error = posix_spawn(&pid, command[0].c_str(), &actions, &attributes, AsCStrings(command).data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

std::string LastLineIn(const Fd& file) {
  std::string tail(4096, '\0');
  const off_t start = std::max<off_t>(0, lseek(file.get(), 0, SEEK_END) - std::ssize(tail));
  tail.resize(std::max<ssize_t>(0, pread(file.get(), tail.data(), tail.size(), start)));
  absl::StripTrailingAsciiWhitespace(&tail);
  return RepairUtf8(tail.substr(tail.rfind('\n') + 1));
}

}  // namespace

absl::StatusOr<std::unique_ptr<IngestProcess>> IngestProcess::Start(std::vector<std::string> arguments, const Fd& input,
                                                                    std::string_view work, std::stop_token stop) {
  arguments.insert(arguments.begin(), {SiblingProgram("muster-ingest").string(), "rows"});
  auto process = std::make_unique<IngestProcess>();
  process->work_ = work;
  process->stop_ = std::move(stop);
  process->errors_ = Fd(memfd_create("ingest-errors", MFD_CLOEXEC));
  std::array<int, 2> ends{};
  if (!process->errors_.valid() || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return FileError("cannot start", arguments[0]);
  }
  process->socket_ = Fd(ends[0]);
  const Fd theirs(ends[1]);
  pid_t pid = -1;
  const int error =
      SpawnIngest(arguments, {input.valid() ? input.get() : theirs.get(), theirs.get(), process->errors_.get()}, pid);
  if (error != 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot start ", arguments[0], ": ", std::strerror(error),
        "; conversations, tables and compressed files need it and its Python, which the job's account must be able to "
        "read"));
  }
  process->pid_ = pid;
  return process;
}

IngestProcess::~IngestProcess() {
  if (pid_ < 0) return;
  kill(pid_, SIGKILL);
  Reap().IgnoreError();
}

absl::Status IngestProcess::Await(short event) const {
  pollfd wanted{.fd = socket_.get(), .events = event};
  for (int waited = 0; waited < kLongestIngestSilenceSeconds * 1000; waited += kIngestPollMilliseconds) {
    if (stop_.stop_requested()) return absl::CancelledError("preparing the data was cancelled");
    if (poll(&wanted, 1, kIngestPollMilliseconds) > 0) return absl::OkStatus();
  }
  return absl::DeadlineExceededError(
      absl::StrCat("muster-ingest has not answered for ", kLongestIngestSilenceSeconds, " s"));
}

absl::Status IngestProcess::Reap() {
  int ending = 0;
  while (pid_ >= 0 && waitpid(pid_, &ending, 0) < 0 && errno == EINTR) {
  }
  pid_ = -1;
  if (ending == 0) return absl::OkStatus();
  if (WIFSIGNALED(ending) && WTERMSIG(ending) == SIGPROF) {
    return absl::InvalidArgumentError(
        absl::StrCat(work_, " takes more than 10 s of CPU time for one row; fix it, or remove the row"));
  }
  const std::string said = LastLineIn(errors_);
  if (WIFEXITED(ending) && WEXITSTATUS(ending) == kIngestRefusalStatus) return absl::InvalidArgumentError(said);
  // One that was killed may do better next time.
  return {WIFSIGNALED(ending) ? absl::StatusCode::kAborted : absl::StatusCode::kFailedPrecondition,
          absl::StrCat("muster-ingest ", DescribeExit(ending), said.empty() ? "" : ": ", said)};
}

absl::Status IngestProcess::Send(std::string_view bytes) {
  while (!bytes.empty()) {
    RETURN_IF_ERROR(Await(POLLOUT));
    const ssize_t sent = send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    // What it said last, or how it ended, tells why it no longer listens.
    if (sent < 0 && errno != EAGAIN && errno != EINTR) break;
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> IngestProcess::Receive(std::string& bytes) {
  std::array<char, 1 << 16> block;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  while (true) {
    RETURN_IF_ERROR(Await(POLLIN));
    const ssize_t size = recv(socket_.get(), block.data(), block.size(), MSG_DONTWAIT);
    if (size > 0) {
      bytes.append(block.data(), size);
      return true;
    }
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    RETURN_IF_ERROR(Reap());
    return false;
  }
}

}  // namespace muster
