#include "client/local/local_cluster.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/local/worker_plan.h"
#include "client/ui/terminal.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/remote.h"
#include "common/host/gpu_sharing.h"
#include "common/host/installation.h"
#include "common/host/secrets.h"
#include "common/job/rank_place.h"
#include "common/rpc/channel.h"

namespace muster::client {
namespace {

namespace fs = std::filesystem;
using absl::StrCat;

constexpr std::string_view kCoordinatorName = "coordinator";
constexpr std::string_view kWorkerPrefix = "worker-";
constexpr const char* kAnyPort = "127.0.0.1:0";
constexpr absl::Duration kSoundLifetime = absl::Seconds(5);
constexpr absl::Duration kRestartPause = absl::Milliseconds(200);
constexpr absl::Duration kReapLimit = absl::Seconds(10);
constexpr int kMaxFailedStarts = 5;
// Short, since signals and dead daemons are noticed between calls. A call that runs out is made again.
constexpr absl::Duration kLocalCallLimit = absl::Seconds(3);

std::vector<std::string> CoordinatorArguments(const fs::path& state, const std::string& grpc, const std::string& http) {
  return {"--state-dir", state, "--listen", grpc, "--http", http};
}

// Workers on one machine would each take its first GPUs.
std::vector<std::string> GpuVariablesFor(const std::string& worker, const WorkerShare& share,
                                         const std::vector<GpuInfo>& gpus, bool shared) {
  std::vector<std::string> its;
  for (int slot = share.first_slot; slot < share.first_slot + share.slots; ++slot) {
    its.push_back(gpus[slot % gpus.size()].visible_as);
  }
  std::vector<std::string> variables = {StrCat("CUDA_VISIBLE_DEVICES=", absl::StrJoin(its, ","))};
  if (!shared) return variables;
  for (const auto& [name, value] : VariablesToShareGpu(worker)) variables.push_back(StrCat(name, "=", value));
  return variables;
}

// It is named after the run's folder, so that each run clears what a killed one left.
absl::StatusOr<fs::path> MakePrivateFolder(const fs::path& run_folder) {
  fs::path folder = StateRoot() / "runs" / Checksum(RealPath(run_folder).native());
  std::error_code error;
  fs::remove_all(folder, error);
  if (MakeFolders(folder, S_IRWXU).ok()) return folder;
  // The home folder is read-only on some clusters' nodes.
  std::string temporary = fs::temp_directory_path(error) / "muster-run-XXXXXX";
  if (mkdtemp(temporary.data()) == nullptr) return FileError("cannot make the folder", temporary);
  return fs::absolute(temporary);
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Claim(const std::string& output_dir) {
  std::unique_ptr<LocalCluster> cluster(new LocalCluster);
  cluster->folder_ = IsRemote(output_dir) ? DefaultDataCacheDir().parent_path() / "runs" / Checksum(output_dir)
                                          : fs::path(output_dir) / ".muster";
  RETURN_IF_ERROR(MakeFolders(cluster->folder_));
  absl::StatusOr<Fd> lock = LockFile(cluster->folder_ / "lock");
  if (absl::IsFailedPrecondition(lock.status())) {
    return absl::FailedPreconditionError(
        StrCat("another `muster run` is using ", output_dir, "; end it, or choose another output_dir"));
  }
  ASSIGN_OR_RETURN(cluster->lock_, std::move(lock));
  for (const fs::directory_entry& entry : fs::directory_iterator(cluster->folder_)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with(kCoordinatorName) || name.starts_with(kWorkerPrefix)) fs::remove_all(entry.path());
  }
  ASSIGN_OR_RETURN(cluster->private_folder_, MakePrivateFolder(cluster->folder_));
  // A dead worker's engines become our children, so that we can wait until they are gone.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  return cluster;
}

LocalCluster::~LocalCluster() {
  for (const Daemon& daemon : daemons_) {
    if (daemon.pid != 0) kill(daemon.pid, SIGKILL);
  }
  const absl::Time deadline = absl::Now() + kReapLimit;
  while (Reap() && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(2));
  std::error_code ignored;
  if (!private_folder_.empty()) fs::remove_all(private_folder_, ignored);
}

absl::Status LocalCluster::StartCoordinator() {
  const fs::path state = private_folder_ / kCoordinatorName;
  contact_.token_file = (state / "admin.token").string();
  return Launch(&daemons_.emplace_back(Daemon{
      .name = std::string(kCoordinatorName),
      .options = {.program = "muster-coordinator", .arguments = CoordinatorArguments(state, kAnyPort, kAnyPort)}}));
}

bool LocalCluster::LearnAddress() {
  const fs::path state = private_folder_ / kCoordinatorName;
  const auto address_in = [&](const char* file) {
    return std::string(absl::StripAsciiWhitespace(ReadFile(state / file).value_or("")));
  };
  contact_.coordinator = address_in("address");
  const std::string http = address_in("http-address");
  if (contact_.coordinator.empty() || http.empty()) return false;
  // A restart must listen where the workers and the browser look for it.
  daemons_.front().options.arguments = CoordinatorArguments(state, contact_.coordinator, http);
  return true;
}

absl::Status LocalCluster::StartWorkers(const v1::ParallelSpec& layout, const LocalNodes& nodes) {
  const int slots = std::max(WorldSize(layout), nodes.workers);
  const bool on_gpus = !nodes.gpus.empty();
  const bool shared = on_gpus && slots > std::ssize(nodes.gpus);
  int number = 0;
  for (const WorkerShare& share : PlanWorkers(layout, shared ? slots : nodes.workers, UsableCores())) {
    const std::string name = StrCat(kWorkerPrefix, number++);
    // The ranks' logs outlast the private folder.
    const fs::path logs = fs::absolute(folder_ / name / "logs");
    RETURN_IF_ERROR(MakeFolders(logs));
    RETURN_IF_ERROR(MakeFolders(private_folder_ / name));
    if (symlink(logs.c_str(), (private_folder_ / name / "logs").c_str()) != 0) return FileError("cannot link to", logs);
    ChildOptions options{.program = "muster-worker",
                         .arguments = {"--coordinator", contact_.coordinator, "--token-file", contact_.token_file,
                                       "--name", name, "--slots", StrCat(share.slots), "--state-dir",
                                       private_folder_ / name, "--device", on_gpus ? "cuda" : "cpu"},
                         .cpus = share.cpus};
    if (on_gpus) options.environment = GpuVariablesFor(name, share, nodes.gpus, shared);
    RETURN_IF_ERROR(Launch(&daemons_.emplace_back(Daemon{.name = name, .options = std::move(options)})));
  }
  return absl::OkStatus();
}

absl::StatusOr<Connection> LocalCluster::Start(const v1::ParallelSpec& layout, const LocalNodes& nodes,
                                               const Patience& patience) {
  RETURN_IF_ERROR(CheckEngineUsable());
  // A cluster's authority has signed nothing for this one, which listens on loopback alone.
  unsetenv(kTlsDirVariable);
  RETURN_IF_ERROR(StartCoordinator());
  RETURN_IF_ERROR(Await("the coordinator to start", patience, [&] { return LearnAddress(); }));
  ASSIGN_OR_RETURN(Connection coordinator, Connection::Open(contact_));
  coordinator.set_call_limit(kLocalCallLimit);
  RETURN_IF_ERROR(StartWorkers(layout, nodes));
  // With all of them there, an elastic job starts at its full size.
  RETURN_IF_ERROR(Await("the workers to start", patience, [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const auto list, coordinator.Call(&Stub::ListNodes, v1::ListNodesRequest()));
    return list.nodes_size() + 1 >= std::ssize(daemons_);
  }));
  keep_alive_ = true;
  return coordinator;
}

absl::StatusOr<v1::Job> LocalCluster::Submit(Connection& coordinator, const v1::JobSpec& spec,
                                             const Patience& patience) {
  ASSIGN_OR_RETURN(const v1::SubmitJobsRequest submission, NewSubmission({spec}));
  v1::Job job;
  RETURN_IF_ERROR(Await("the job to start", patience, [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const auto submitted, coordinator.Call(&Stub::SubmitJobs, submission));
    job = submitted.jobs(0);
    return true;
  }));
  return job;
}

absl::Status LocalCluster::Await(std::string_view what, const Patience& patience,
                                 const std::function<absl::StatusOr<bool>()>& done) {
  while (!patience.cancelled()) {
    RETURN_IF_ERROR(Supervise());
    const absl::StatusOr<bool> answer = done();
    if (answer.ok() ? *answer : !IsOutage(answer.status())) return answer.status();
    if (absl::Now() > patience.deadline) {
      return absl::DeadlineExceededError(
          StrCat("timed out waiting for ", what, "; see the logs in ", folder_.string()));
    }
    absl::SleepFor(kQuickPoll);
  }
  return absl::CancelledError(StrCat("stopped while waiting for ", what));
}

void LocalCluster::KillWorker(const std::string& name) {
  const auto worker = std::ranges::find(daemons_, name, &Daemon::name);
  if (worker == daemons_.end()) return;
  if (worker->pid != 0) kill(worker->pid, SIGKILL);
  daemons_.erase(worker);
}

absl::Status LocalCluster::Launch(Daemon* daemon) {
  ASSIGN_OR_RETURN(const Fd nothing, OpenFile("/dev/null", O_RDONLY));
  ASSIGN_OR_RETURN(const Fd log, OpenFile(LogOf(*daemon), O_WRONLY | O_CREAT | O_APPEND));
  daemon->options.descriptors = {nothing.get(), log.get(), log.get()};
  daemon->options.own_process_group = true;
  ASSIGN_OR_RETURN(daemon->pid, StartChild(daemon->options));
  daemon->started = absl::Now();
  daemon->restart_at = absl::InfiniteFuture();
  return absl::OkStatus();
}

bool LocalCluster::Reap() {
  while (true) {
    int wait_status = 0;
    const pid_t pid = waitpid(-1, &wait_status, WNOHANG);
    if (pid <= 0) return pid == 0;
    if (const auto daemon = std::ranges::find(daemons_, pid, &Daemon::pid); daemon != daemons_.end()) {
      daemon->pid = 0;
      daemon->wait_status = wait_status;
    }
  }
}

absl::Status LocalCluster::HandleDeath(Daemon* daemon) {
  const int ending = daemon->wait_status;
  const bool from_outside =
      ending == 0 || (WIFSIGNALED(ending) && (WTERMSIG(ending) == SIGKILL || WTERMSIG(ending) == SIGTERM));
  const bool failed_start = !from_outside && absl::Now() - daemon->started < kSoundLifetime;
  daemon->failed_starts = failed_start ? daemon->failed_starts + 1 : 0;
  const std::string what = StrCat(daemon->name, " ", DescribeExit(ending));
  if (!keep_alive_ || daemon->failed_starts > kMaxFailedStarts) {
    return absl::InternalError(what + EndOfLog(LogOf(*daemon)));
  }
  Note(StrCat(what, "; starting it again."), Colour::kYellow);
  daemon->restart_at = absl::Now() + kRestartPause * daemon->failed_starts;
  return absl::OkStatus();
}

absl::Status LocalCluster::Supervise() {
  Reap();
  for (Daemon& daemon : daemons_) {
    if (daemon.pid != 0) continue;
    if (daemon.restart_at == absl::InfiniteFuture()) RETURN_IF_ERROR(HandleDeath(&daemon));
    if (daemon.restart_at <= absl::Now()) RETURN_IF_ERROR(Launch(&daemon));
  }
  return absl::OkStatus();
}

bool LocalCluster::WindDown() {
  Reap();
  const auto running = std::ranges::count_if(daemons_, [](const Daemon& daemon) { return daemon.pid != 0; });
  for (Daemon& daemon : daemons_) {
    const bool its_turn = &daemon != &daemons_.front() || running == 1;
    if (daemon.pid != 0 && its_turn && !std::exchange(daemon.told_to_end, true)) kill(daemon.pid, SIGTERM);
  }
  return running == 0;
}

}  // namespace muster::client
