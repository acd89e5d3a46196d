#include "worker/agent/process/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/host/descriptor_passing.h"
#include "muster/v1/job.pb.h"
#include "worker/agent/process/child_process.h"
#include "worker/agent/process/job_files_folder.h"
#include "worker/agent/process/process_tree.h"
#include "worker/agent/process/sandbox.h"

namespace muster::agent::supervisor {

namespace {

constexpr int kNotFoundStatus = 127;
constexpr int kNotRunnableStatus = 126;
// A child that was forked while the tree was being killed is found this much later.
constexpr int kKillAgainMilliseconds = 20;
constexpr int kLongestStandbyLoadMilliseconds = 120'000;

// A library of the worker may have opened them without O_CLOEXEC.
void KeepDescriptorsFromProgram() {
  std::error_code error;
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    if (const int fd = std::stoi(entry.path().filename()); fd > kReportFd && fd != kStateFd)
      fcntl(fd, F_SETFD, FD_CLOEXEC);
  }
}

// Not execvp, which would search this process's PATH and hand a file without "#!" to a shell.
absl::StatusOr<std::string> FindProgram(const v1::JobSpec& launch) {
  const std::string& name = launch.command(0);
  if (absl::StrContains(name, '/')) return name;
  const std::string path = launch.env().contains("PATH") ? launch.env().at("PATH") : "/usr/local/bin:/usr/bin:/bin";
  for (const std::string_view folder : absl::StrSplit(path, ':')) {
    const std::filesystem::path file = std::filesystem::path(folder) / name;
    std::error_code error;
    if (std::filesystem::is_regular_file(file, error) && access(file.c_str(), X_OK) == 0) return file.string();
  }
  return absl::NotFoundError(absl::StrCat("cannot run \"", name, "\": no such program is on this node's PATH (", path,
                                          "); give its path, or set env.PATH"));
}

absl::Status ExplainExecError(const std::string& file, int error) {
  std::string_view fix;
  if (error == ENOEXEC) fix = "; a script needs a first line such as #!/usr/bin/env python3";
  if (error == EACCES) fix = "; make it executable, or name its interpreter first";
  if (error == ENOENT && access(file.c_str(), F_OK) == 0) fix = "; the interpreter that it names is missing";
  return {error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
          absl::StrCat("cannot run \"", file, "\": ", strerror(error), fix)};
}

// Returns only if it fails.
absl::Status BecomeProgram(v1::JobSpec launch, const v1::Confinement& confinement, const v1::JobFiles& files,
                           pid_t parent) {
  ASSIGN_OR_RETURN(const std::optional<Account> account, EnterSandbox(confinement, launch.output_dir()));
  DetachFrom(parent, SIGKILL);
  if (account)
    launch.mutable_env()->insert({{"HOME", account->home}, {"USER", account->name}, {"LOGNAME", account->name}});
  if (!files.files().empty()) {
    const absl::StatusOr<std::filesystem::path> copy = UnpackJobFiles(files, launch.name(), launch.output_dir());
    RETURN_IF_ERROR(WithContext(copy.status(), "cannot lay out the job's files"));
    launch.set_work_dir((*launch.mutable_env())["PWD"] = copy->string());
  }
  if (!launch.work_dir().empty() && chdir(launch.work_dir().c_str()) != 0) {
    return FileError("cannot enter work_dir", launch.work_dir());
  }
  ASSIGN_OR_RETURN(const std::string file, FindProgram(launch));
  const std::vector<std::string> arguments(launch.command().begin(), launch.command().end());
  const std::vector<std::string> environment = AsAssignments({launch.env().begin(), launch.env().end()});
  execve(file.c_str(), AsCStrings(arguments).data(), AsCStrings(environment).data());
  return ExplainExecError(file, errno);
}

absl::StatusOr<pid_t> StartProgram(v1::JobSpec launch, const v1::Confinement& confinement, const v1::JobFiles& files) {
  ASSIGN_OR_RETURN(Pipe verdict, MakePipe());
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return FileError("cannot start", launch.command(0));
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const absl::Status failure = BecomeProgram(std::move(launch), confinement, files, parent);
    WriteAll(verdict.writer, failure.message().substr(0, PIPE_BUF), "").IgnoreError();
    _exit(static_cast<int>(failure.code()));
  }
  verdict.writer = Fd();
  fcntl(verdict.reader.get(), F_SETFL, 0);
  std::array<char, PIPE_BUF> why{};
  const ssize_t length = read(verdict.reader.get(), why.data(), why.size());
  if (length <= 0) return pid;
  int ending = 0;
  waitpid(pid, &ending, 0);
  const auto code = WIFEXITED(ending) ? static_cast<absl::StatusCode>(WEXITSTATUS(ending)) : absl::StatusCode::kAborted;
  return absl::Status(code, std::string_view(why.data(), length));
}

// Zero once the worker has closed its end, or died.
char ReceiveOrder() {
  char order = 0;
  return TEMP_FAILURE_RETRY(recv(kControlFd, &order, 1, 0)) == 1 ? order : '\0';
}

absl::StatusOr<v1::JobSpec> ReceiveLaunch() {
  v1::JobSpec launch;
  if (launch.ParseFromFileDescriptor(ReceiveDescriptor(kControlFd).get()) && !launch.command().empty()) return launch;
  return absl::InternalError("the supervisor was given no command");
}

class Supervisor {
 public:
  absl::Status Prepare() {
    if (!confinement_.ParseFromFileDescriptor(kConfinementFd) || !files_.ParseFromFileDescriptor(kFilesFd)) {
      return absl::InternalError("the supervisor cannot read what it was given");
    }
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 || access("/proc/thread-self/children", R_OK) != 0) {
      return absl::FailedPreconditionError(
          "this kernel cannot list a process's children; it needs CONFIG_PROC_CHILDREN");
    }
    sigset_t child_signal;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    exits_ = Fd(signalfd(-1, &child_signal, SFD_NONBLOCK | SFD_CLOEXEC));
    return absl::OkStatus();
  }

  // After a kStart.
  absl::Status Run() {
    ASSIGN_OR_RETURN(const v1::JobSpec launch, ReceiveLaunch());
    // What was meant for the run before.
    for (char byte = 0; recv(kStateFd, &byte, 1, MSG_DONTWAIT) > 0;) continue;
    pid_t program = ForkFromStandby(launch);
    if (program == 0) {
      ASSIGN_OR_RETURN(program, StartProgram(launch, confinement_, files_));
    }
    Send(kControlFd, kStarted, absl::StrCat(program));
    const int outcome = OutliveTree(program);
    Send(kControlFd, standby_ != 0 ? kResting : kEnded, absl::StrCat(outcome));
    return absl::OkStatus();
  }

  // False once there will be no other run.
  bool AwaitStart() {
    for (char order = kKill; standby_ != 0 && order != '\0';) {
      order = ReceiveOrder();
      if (order == kStart) return true;
      if (order == kStartStandby) ReceiveLaunch().IgnoreError();
    }
    EndStandby();
    return false;
  }

 private:
  void StartStandby(v1::JobSpec launch) {
    std::array<int, 2> ends{};
    if (standby_ != 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
    standby_link_ = Fd(ends[0]);
    const Fd its_end(ends[1]);
    fcntl(its_end.get(), F_SETFD, 0);
    launch.add_command(absl::StrCat(its_end.get()));
    standby_ = StartProgram(std::move(launch), confinement_, files_).value_or(0);
    Send(kControlFd, kStandby, absl::StrCat(standby_));
  }

  // With all that it has started, so only between runs.
  void EndStandby() {
    if (standby_ == 0) return;
    ForgetStandby();
    while (Reap(0, nullptr)) {
      SignalTree(SIGKILL);
      poll(nullptr, 0, 1);
    }
  }

  void ForgetStandby() {
    standby_ = 0;
    standby_link_ = Fd();
    Send(kControlFd, kStandby, "0");
  }

  // 0 if there is none, or it fails. One that is still loading is waited for, until the worker orders anything else.
  pid_t ForkFromStandby(const v1::JobSpec& launch) {
    if (standby_ == 0) return 0;
    const std::string_view end("\0", 1);
    const std::string variables = absl::StrCat(absl::StrJoin(launch.env(), end, absl::PairFormatter("=")), end, end);
    std::array<pollfd, 2> events = {
        {{.fd = standby_link_.get(), .events = POLLIN}, {.fd = kControlFd, .events = POLLIN}}};
    std::array<char, 16> answer{};
    pid_t program = 0;
    const bool answered =
        send(events[0].fd, variables.data(), variables.size(), MSG_NOSIGNAL | MSG_DONTWAIT) == std::ssize(variables) &&
        poll(events.data(), events.size(), kLongestStandbyLoadMilliseconds) > 0 &&
        recv(events[0].fd, answer.data(), answer.size() - 1, MSG_DONTWAIT) > 0 &&
        absl::SimpleAtoi(answer.data(), &program);
    // The worker signals this process, so it must be no other than one of ours.
    if (answered && std::ranges::count(DescendantsOf(getpid(), standby_), program) > 0) return program;
    EndStandby();
    return 0;
  }

  void SignalTree(int number) const {
    for (const pid_t pid : DescendantsOf(getpid(), standby_)) kill(pid, number);
  }

  // Returns whether any process but the standby is left.
  bool Reap(pid_t program, std::optional<int>* outcome) {
    signalfd_siginfo ignored{};
    [[maybe_unused]] const ssize_t count = read(exits_.get(), &ignored, sizeof(ignored));
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG | __WALL)) != 0;) {
      if (ended < 0) return false;
      if (ended == program && !*outcome) *outcome = status;
      if (ended == standby_) ForgetStandby();
    }
    return standby_ == 0 || !DescendantsOf(getpid(), standby_).empty();
  }

  // Returns the program's wait status, once no descendant but the standby is left.
  int OutliveTree(pid_t program) {
    std::array<pollfd, 2> events = {{{.fd = exits_.get(), .events = POLLIN}, {.fd = kControlFd, .events = POLLIN}}};
    std::optional<int> outcome;
    bool terminating = false, killed = false, cut_off = false;
    while (Reap(program, &outcome)) {
      // What a program that succeeded has left behind may still be writing its results.
      if (outcome == 0 && !killed && !std::exchange(terminating, true)) {
        Send(kControlFd, kLingering);
        SignalTree(SIGTERM);
        SignalTree(SIGCONT);
      }
      // After SIGTERM a wrapper script ends at once, while the trainer below it may still be saving.
      const bool killing = killed || (outcome && !terminating);
      if (killing) SignalTree(SIGKILL);
      poll(events.data(), cut_off ? 1 : 2, killing ? kKillAgainMilliseconds : -1);
      if (cut_off || events[1].revents == 0) continue;
      const char order = ReceiveOrder();
      cut_off = order == '\0';
      killed |= cut_off || order == kKill;
      if (cut_off) ForgetStandby();
      if (order == kStartStandby) {
        if (absl::StatusOr<v1::JobSpec> launch = ReceiveLaunch(); launch.ok()) StartStandby(*std::move(launch));
      }
      if (order != kTerminate || killing) continue;
      terminating = true;
      SignalTree(SIGTERM);
      SignalTree(SIGCONT);
    }
    return outcome.value_or(0);
  }

  v1::Confinement confinement_;
  v1::JobFiles files_;
  Fd exits_;
  pid_t standby_ = 0;
  Fd standby_link_;
};

}  // namespace

void Send(int socket, Packet kind, std::string_view text) {
  const std::string packet = std::string(1, kind).append(text);
  send(socket, packet.data(), packet.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

int Main() {
  // A signal to all of a service's processes must not leave the tree without its keeper.
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  prctl(PR_SET_NAME, "muster-rank");
  KeepDescriptorsFromProgram();
  if (ReceiveOrder() != kStart) {
    std::fputs("muster-worker: no worker asked this supervisor to start a program\n", stderr);
    return 2;
  }
  Supervisor supervisor;
  absl::Status status = supervisor.Prepare();
  for (bool runs = true; status.ok() && runs; runs = status.ok() && supervisor.AwaitStart()) status = supervisor.Run();
  if (status.ok()) return 0;
  Send(kControlFd, kCannotStart, status.message());
  return absl::IsNotFound(status) ? kNotFoundStatus : kNotRunnableStatus;
}

}  // namespace muster::agent::supervisor
