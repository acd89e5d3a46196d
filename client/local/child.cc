#include "client/local/child.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/host/installation.h"

namespace muster::client {
namespace {

constexpr int kCannotStart = 127;

std::vector<std::string> EnvironmentWith(const std::vector<std::string>& changes) {
  std::vector<std::string> environment = changes;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::string_view name = setting.substr(0, setting.find('=') + 1);
    if (std::ranges::none_of(changes, [&](const std::string& change) { return change.starts_with(name); })) {
      environment.emplace_back(setting);
    }
  }
  return environment;
}

}  // namespace

absl::StatusOr<Fd> MakeMemoryFile(std::string_view bytes) {
  Fd file(memfd_create("muster", MFD_CLOEXEC));
  if (!file.valid()) return FileError("cannot make", "a file in memory");
  RETURN_IF_ERROR(WriteAll(file, bytes, "a file in memory"));
  lseek(file.get(), 0, SEEK_SET);
  return file;
}

absl::StatusOr<pid_t> StartChild(const ChildOptions& options) {
  const std::string program = SiblingProgram(options.program).string();
  if (access(program.c_str(), X_OK) != 0) {
    return absl::FailedPreconditionError(
        absl::StrCat(FileError("cannot run", program).message(), "; Muster's programs must stand in one folder"));
  }
  std::vector<std::string> arguments = options.arguments;
  arguments.insert(arguments.begin(), program);
  std::vector<std::string> environment = EnvironmentWith(options.environment);
  const std::vector<char*> argv = AsCStrings(arguments);
  const std::vector<char*> envp = AsCStrings(environment);
  std::vector<int> descriptors = options.descriptors;
  const int count = static_cast<int>(descriptors.size());
  cpu_set_t cpus{};
  for (const int cpu : options.cpus) CPU_SET(cpu, &cpus);
  // A parent that ignored this would leave nothing for waitpid.
  std::signal(SIGCHLD, SIG_DFL);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return FileError("cannot start", program);
  if (pid > 0) return pid;

  // Other threads may have held locks at the fork, so from here on there are only system calls.
  if (options.own_process_group) setpgid(0, 0);
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(kCannotStart);
  std::signal(SIGPIPE, SIG_DFL);
  if (!options.cpus.empty()) sched_setaffinity(0, sizeof(cpus), &cpus);
  // First out of the way, since a source may have the number of another's target.
  for (int& descriptor : descriptors) descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, count);
  for (int target = 0; target < count; ++target) {
    if (dup2(descriptors[target], target) < 0) _exit(kCannotStart);
  }
  execve(argv[0], argv.data(), envp.data());
  _exit(kCannotStart);
}

absl::StatusOr<int> AwaitChild(pid_t pid, absl::Time deadline) {
  const int flags = deadline == absl::InfiniteFuture() ? 0 : WNOHANG;
  for (int ending = 0; absl::Now() < deadline; absl::SleepFor(absl::Milliseconds(10))) {
    const pid_t ended = TEMP_FAILURE_RETRY(waitpid(pid, &ending, flags));
    if (ended < 0) return FileError("cannot wait for", "a child");
    if (ended == pid) return ending;
  }
  // It is not waited for, since one that is stuck in a driver may never end.
  kill(getpgid(pid) == pid ? -pid : pid, SIGKILL);
  return absl::DeadlineExceededError("did not end in time, and was killed");
}

std::string EndOfLog(const std::filesystem::path& log) {
  constexpr size_t kLinesShown = 10;
  const std::string text = ReadFile(log).value_or("");
  std::vector<std::string_view> lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
  lines.erase(lines.begin(), lines.end() - std::min(lines.size(), kLinesShown));
  return lines.empty() ? "" : absl::StrCat("; ", log.string(), " ends:\n  ", absl::StrJoin(lines, "\n  "));
}

}  // namespace muster::client
