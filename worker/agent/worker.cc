#include "worker/agent/worker.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/rpc/channel.h"
#include "spdlog/spdlog.h"
#include "worker/agent/host/memory.h"
#include "worker/agent/jobs/node.h"
#include "worker/agent/link/engine_service.h"
#include "worker/agent/process/confinement.h"
#include "worker/agent/process/engine_build.h"
#include "worker/agent/process/sandbox.h"

namespace muster::agent {

namespace fs = std::filesystem;

namespace {

constexpr Seconds kLogFlushLimit{2};
constexpr Seconds kEngineExitLimit{2};
// Each engine is checked as it attaches too; this finds an upgrade of a node that starts none.
constexpr Seconds kBuildCheckPeriod{1};
// Another node may still be fetching a snapshot from this one.
constexpr std::chrono::seconds kPeerCallGrace{2};

class RunningWorker : public Worker {
 public:
  RunningWorker(StateFolder state, WorkerOptions options) : state_(std::move(state)), options_(std::move(options)) {}
  ~RunningWorker() override { RunningWorker::Stop(); }

  absl::Status Start() {
    RETURN_IF_ERROR(Confine());
    peer_service_ =
        MakePeerService(peer_credentials_, buffers_, snapshots_, rows_, [this] { link_.ReportWithin(Seconds(0)); });
    ASSIGN_OR_RETURN(peer_server_,
                     StartServer(options_.addresses.listen.ToString(), {peer_service_.get()}, options_.tls));
    ASSIGN_OR_RETURN(v1::NodeInfo info, Describe());

    environment_ = {.own = OwnVariables(),
                    .token = options_.token,
                    .inherited = WithoutCredentials(OwnVariables(), options_.token),
                    .host = options_.addresses.advertised_host,
                    .interface = InterfaceOfHost(options_.addresses.advertised_host)};
    build_.emplace(options_.engine_program, AsAssignments(environment_.inherited));
    info.mutable_platform()->set_build(build_->Current());
    info.mutable_platform()->set_hardware(HardwareKind(options_.plan, environment_.inherited));
    logs_.emplace(state_.path / "logs", link_, info);
    engines_.emplace(loop_, *logs_,
                     std::vector<std::string>{options_.engine_program.string(), "rank", "--socket", socket_},
                     AsAssignments(environment_.inherited));
    programs_.emplace(loop_, *logs_, options_.worker_program, AsAssignments(environment_.inherited));
    const NodeFacilities facilities{.plan = options_.plan,
                                    .environment = environment_,
                                    .cache_dir = options_.cache_dir.string(),
                                    .loop = loop_,
                                    .tasks = tasks_,
                                    .engines = *engines_,
                                    .programs = *programs_,
                                    .snapshots = snapshots_,
                                    .buffers = buffers_,
                                    .rows = rows_,
                                    .link = link_,
                                    .peers = peers_,
                                    .files = *options_.files,
                                    .platform = info.platform(),
                                    .address = info.address()};
    node_.emplace(info, facilities, node_tasks_);
    engine_service_ = MakeEngineService(*node_, facilities, info.address(), [this] { CheckBuild(); });
    ASSIGN_OR_RETURN(engine_server_, StartServer(absl::StrCat("unix:", socket_address_), {engine_service_.get()}));
    RETURN_IF_ERROR(HideSocket());

    spdlog::info("worker {} has {} {} slots, and other workers reach it at {}", info.name(), info.slots(),
                 info.device() == v1::DEVICE_CUDA ? "GPU" : "CPU", info.address());
    loop_.Start([this] {
      node_->Reconcile();
      if (const std::optional<absl::Status> departure = node_->Departure()) Finish(*departure);
    });
    build_watch_ = std::jthread([this](const std::stop_token& stop) {
      while (SleepFor(kBuildCheckPeriod, stop)) CheckBuild();
    });
    link_.Start({.make_report = [this] { return loop_.Call([this] { return node_->Report(); }); },
                 .on_directive =
                     [this](v1::NodeDirective directive) {
                       peer_credentials_.Follow(directive);
                       LearnSecrets(directive);
                       loop_.Post([this, directive = std::move(directive)] { node_->Follow(directive); });
                     },
                 .on_refusal = [this](const absl::Status& why) { Finish(why); }});
    return absl::OkStatus();
  }

  void Leave() override {
    loop_.Post([this] { node_->Leave(); });
  }

  absl::Status Wait() override { return outcome_.get(); }

  void Stop() override {
    build_watch_.request_stop();
    if (logs_) logs_->Flush(kLogFlushLimit);
    link_.Stop();
    const auto now = std::chrono::system_clock::now();
    if (engine_server_.server) {
      loop_.Call([this] { node_->Close(); });
      std::exchange(engine_server_.server, nullptr)->Shutdown(now);
      const Clock::time_point deadline = After(kEngineExitLimit);
      const auto all_gone = [this] { return engines_->empty() && programs_->empty(); };
      while (Clock::now() < deadline && !loop_.Call(all_gone)) SleepFor(Seconds(0.002), {});
    }
    if (peer_server_.server) std::exchange(peer_server_.server, nullptr)->Shutdown(now + kPeerCallGrace);
    loop_.Stop();
  }

 private:
  absl::StatusOr<v1::NodeInfo> Describe() const {
    ASSIGN_OR_RETURN(HostPort address, ParseHostPort(peer_server_.address));
    address.host = options_.addresses.advertised_host;
    v1::NodeInfo info;
    info.set_name(options_.name);
    info.set_incarnation(state_.incarnation);
    info.set_address(address.ToString());
    info.set_device(options_.plan.device);
    info.set_slots(options_.plan.slots.size());
    info.set_pid(getpid());
    info.set_memory_bytes(OwnMemoryLimits().TotalBytes());
    info.mutable_labels()->insert(options_.labels.begin(), options_.labels.end());
    info.set_gpu_memory_bytes(options_.plan.gpu_memory_bytes);
    info.set_unconfined_reason(confinement_.unconfined_reason());
    return info;
  }

  void CheckBuild() {
    const absl::MutexLock in_order(build_check_);
    loop_.Post([this, build = build_->Current()] { node_->NoteBuild(build); });
  }

  absl::Status Confine() {
    RETURN_IF_ERROR(PrepareSocket());
    NodeSecrets secrets{.own = options_.secret_files, .cache_dir = options_.cache_dir};
    secrets.own.push_back(state_.path);
    confinement_ = SetUpConfinement(secrets);
    if (confinement_.method() == v1::Confinement::METHOD_UNSPECIFIED) {
      spdlog::warn("only admins' `command` jobs run here, since none can be confined: {}",
                   confinement_.unconfined_reason());
    } else {
      spdlog::info("`command` jobs are confined with {}{}", uses_landlock() ? "Landlock" : "namespaces",
                   SandboxScopesSignals() ? "" : ", but this kernel lets jobs of one account signal each other");
    }
    if (uses_landlock()) socket_ = fs::path(socket_address_).parent_path();
    return absl::OkStatus();
  }

  bool uses_landlock() const { return confinement_.method() == v1::Confinement::METHOD_LANDLOCK; }

  // A socket's path may have only 107 bytes, so it is named through a descriptor of its folder.
  absl::Status PrepareSocket() {
    const fs::path folder = state_.path / "run";
    RETURN_IF_ERROR(MakeFolders(folder, S_IRWXU));
    if (chmod(folder.c_str(), S_IRWXU) != 0) return FileError("cannot protect", folder);
    ASSIGN_OR_RETURN(socket_folder_, OpenFile(folder, O_PATH | O_DIRECTORY));
    unlinkat(socket_folder_.get(), "engines.sock", 0);
    // Other accounts' jobs have no business with the logs.
    const fs::path logs = state_.path / "logs";
    if (std::error_code error; MakeFolders(logs).ok() && !fs::is_symlink(logs, error)) chmod(logs.c_str(), S_IRWXU);
    socket_ = socket_address_ = absl::StrCat("/proc/", getpid(), "/fd/", socket_folder_.get(), "/engines.sock");
    return absl::OkStatus();
  }

  // Landlock lets a job connect to any socket that has a name. So this one loses its name, and the descriptor of its
  // folder becomes its own, which only a process that may trace the worker can follow.
  absl::Status HideSocket() {
    if (!uses_landlock()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Fd socket, OpenFile(socket_address_, O_PATH));
    if (unlink(socket_address_.c_str()) == 0 && dup3(socket.get(), socket_folder_.get(), O_CLOEXEC) >= 0) {
      return absl::OkStatus();
    }
    return FileError("cannot protect", state_.path / "run");
  }

  void Finish(const absl::Status& status) {
    std::call_once(finished_, [&] { promise_.set_value(status); });
  }

  // Each part uses only those above it.
  const StateFolder state_;
  const WorkerOptions options_;
  std::once_flag finished_;
  std::promise<absl::Status> promise_;
  const std::shared_future<absl::Status> outcome_ = promise_.get_future();
  Fd socket_folder_;
  // Where the engines' socket is made, and where they find it.
  std::string socket_address_;
  std::string socket_;
  v1::Confinement confinement_;
  NodeEnvironment environment_;
  BufferPool buffers_;
  SnapshotStore snapshots_;
  RowQueue rows_;
  EventLoop loop_;
  CoordinatorLink link_{options_.coordinator, options_.token, options_.tls, rows_};
  PeerCredentials peer_credentials_{options_.token, options_.tls};
  PeerClient peers_{peer_credentials_, buffers_};
  std::optional<LogBook> logs_;
  NodeTaskRunner node_tasks_{options_.name, *options_.files, link_, peers_, rows_};
  TaskGroup tasks_;
  absl::Mutex build_check_;
  std::optional<EngineBuild> build_;
  std::optional<EnginePool> engines_;
  std::optional<ProgramPool> programs_;
  std::optional<Node> node_;
  std::unique_ptr<grpc::Service> peer_service_;
  std::unique_ptr<grpc::Service> engine_service_;
  RunningServer peer_server_;
  RunningServer engine_server_;
  std::jthread build_watch_;
};

}  // namespace

absl::StatusOr<StateFolder> StateFolder::Claim(const fs::path& path) {
  RETURN_IF_ERROR(MakeFolders(path));
  absl::StatusOr<Fd> lock = LockFile(path / "worker.lock");
  if (absl::IsFailedPrecondition(lock.status())) {
    return absl::FailedPreconditionError(
        absl::StrCat("another worker is using ", path.string(), "; give this one its own --name or --state-dir"));
  }
  RETURN_IF_ERROR(lock.status());
  // The clock may have been set back since the last start.
  const fs::path record = path / "incarnation";
  int64_t before = 0;
  if (!absl::SimpleAtoi(ReadFile(record).value_or(""), &before)) before = 0;
  const int64_t incarnation = std::max(absl::ToUnixMicros(absl::Now()), before + 1);
  RETURN_IF_ERROR(ReplaceFile(record, absl::StrCat(incarnation, "\n")));
  return StateFolder{.path = path, .lock = *std::move(lock), .incarnation = incarnation};
}

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(StateFolder state, WorkerOptions options) {
  auto worker = std::make_unique<RunningWorker>(std::move(state), std::move(options));
  RETURN_IF_ERROR(worker->Start());
  return worker;
}

}  // namespace muster::agent
