#include "worker/agent/process/child_process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace muster::agent {

namespace {

// Older C libraries lack the name. The number is the same on every architecture.
constexpr int kPidfdOpenCall = 434;

// The worker holds every rank's snapshots, and would otherwise often be the largest process. Async-signal-safe.
void VolunteerForOomKiller() {
  const int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
  [[maybe_unused]] const ssize_t written = write(score, "1000", 4);
  close(score);
}

}  // namespace

absl::StatusOr<Pipe> MakePipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return Pipe{.reader = Fd(ends[0]), .writer = Fd(ends[1])};
}

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(const std::vector<std::string>& arguments,
                                                                  const std::vector<std::string>& environment,
                                                                  const ChildSetup& setup) {
  const std::string& program = arguments.front();
  ASSIGN_OR_RETURN(const Fd input, OpenFile("/dev/null", O_RDONLY));
  ASSIGN_OR_RETURN(Pipe output, MakePipe());
  std::vector<int> given = {input.get(), output.writer.get(), output.writer.get()};
  given.insert(given.end(), setup.descriptors.begin(), setup.descriptors.end());
  std::vector<char*> argv = AsCStrings(arguments);
  std::vector<char*> envp = AsCStrings(environment);
  const std::string complaint = absl::StrCat("cannot run ", program, "; it must stand beside muster-worker\n");
  const pid_t parent = getpid();
  // Not vfork or posix_spawn, which would hold this thread for as long as the program's storage takes to answer.
  const pid_t pid = fork();
  if (pid < 0) return FileError("cannot start", program);
  if (pid == 0) {
    // Only async-signal-safe calls are allowed here.
    DetachFrom(parent, setup.outlives_parent ? 0 : SIGKILL);
    VolunteerForOomKiller();
    // Out of the way first, since one may have the number that another is to get.
    for (int& fd : given) fd = fcntl(fd, F_DUPFD_CLOEXEC, given.size());
    for (int number = 0; number < given.size(); ++number) dup2(given[number], number);
    execve(argv[0], argv.data(), envp.data());
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, complaint.data(), complaint.size());
    _exit(127);
  }
  setpgid(pid, pid);
  return std::make_unique<ChildProcess>(pid, Fd(syscall(kPidfdOpenCall, pid, 0)), std::move(output.reader));
}

ChildProcess::~ChildProcess() {
  if (wait_status_) return;
  Kill();
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
}

void ChildProcess::KeepEndOfOutput(size_t bytes, std::string& text) const {
  std::array<char, 4096> piece{};
  for (ssize_t count = 0; (count = read(output_.get(), piece.data(), piece.size())) > 0;) {
    text.append(piece.data(), count);
    if (text.size() > bytes) text.erase(0, text.size() - bytes);
  }
}

std::optional<int> ChildProcess::Reap() {
  siginfo_t info{};
  if (wait_status_ || waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) {
    return wait_status_;
  }
  // Until it is reaped, its number cannot name another group.
  Kill();
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  return wait_status_ = status;
}

void ChildProcess::Kill() {
  if (wait_status_) return;
  kill(pid_, SIGKILL);
  kill(-pid_, SIGKILL);
}

absl::Status ChildProcess::Pin(const std::vector<int>& cpus) {
  std::vector<cpu_set_t> mask(std::ranges::max(cpus) / CPU_SETSIZE + 1);
  const size_t mask_bytes = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, mask_bytes, mask.data());
  std::set<pid_t> pinned;
  // A thread that is not pinned yet may start another meanwhile, so look again until none is new.
  for (bool found_new = true; found_new;) {
    found_new = false;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(absl::StrCat("/proc/", pid_, "/task"), error), end;
         !error && entry != end; entry.increment(error)) {
      const pid_t thread = std::stoi(entry->path().filename());
      if (!pinned.insert(thread).second) continue;
      found_new = true;
      if (sched_setaffinity(thread, mask_bytes, mask.data()) != 0 && errno != ESRCH) {
        return absl::ErrnoToStatus(errno, absl::StrCat("cannot pin process ", pid_));
      }
    }
  }
  return absl::OkStatus();
}

void DetachFrom(pid_t parent, int death_signal) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, death_signal);
  if (getppid() != parent) _exit(1);
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

std::vector<std::string> AsAssignments(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> assignments;
  for (const auto& [name, value] : variables) assignments.push_back(absl::StrCat(name, "=", value));
  return assignments;
}

int ExitStatusOf(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

}  // namespace muster::agent
