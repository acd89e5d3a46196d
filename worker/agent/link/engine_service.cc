#include "worker/agent/link/engine_service.h"

#include <condition_variable>
#include <map>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/locks.h"
#include "common/base/status.h"
#include "muster/v1/worker.grpc.pb.h"
#include "worker/agent/link/staging_calls.h"

namespace muster::agent {

namespace {

// How soon a snapshot is unpinned after its reader has gone.
constexpr Seconds kReaderCheckPeriod{0.02};

class EngineServer : public v1::EngineService::Service {
 public:
  EngineServer(Node& node, const NodeFacilities& facilities, std::string own_address,
               std::function<void()> before_attach)
      : node_(node),
        loop_(facilities.loop),
        link_(facilities.link),
        peers_(facilities.peers),
        snapshots_(facilities.snapshots),
        tasks_(facilities.tasks),
        files_(facilities.files),
        buffers_(facilities.buffers),
        cache_dir_(facilities.cache_dir),
        own_address_(std::move(own_address)),
        before_attach_(std::move(before_attach)) {}

  grpc::Status Attach(grpc::ServerContext* context,
                      grpc::ServerReaderWriter<v1::EngineDirective, v1::EngineReport>* stream) override {
    v1::EngineReport report;
    if (!stream->Read(&report)) return grpc::Status::OK;
    const std::string id = report.engine_id();
    before_attach_();
    const auto outbox = loop_.Call([&] { return node_.Attach(id); });
    if (!outbox.ok()) return ToGrpc(outbox.status());
    const std::jthread writer([&](const std::stop_token& stop) {
      while (const std::optional<v1::EngineDirective> directive = (*outbox)->Take(stop)) stream->Write(*directive);
      context->TryCancel();
    });
    // Waits for each, so that a call which the engine makes afterwards is not handled long before it.
    do {
      loop_.Call([&] { node_.Hear(id, report); });
    } while (stream->Read(&report));
    return grpc::Status::OK;
  }

  grpc::Status SetKey(grpc::ServerContext* context, const v1::SetKeyRequest* request, v1::SetKeyResponse*) override {
    return ToGrpc(link_.SetKey({.serving = context}, *request));
  }

  grpc::Status GetKeys(grpc::ServerContext* context, const v1::GetKeysRequest* request,
                       v1::GetKeysResponse* response) override {
    return ToGrpc(link_.Call({.serving = context},
                             [&](auto& stub, auto* call) { return stub.GetKeys(call, *request, response); }));
  }

  grpc::Status FindSources(grpc::ServerContext* context, const v1::GenerationId* request,
                           v1::Sources* response) override {
    return ToGrpc(link_.Call({.serving = context},
                             [&](auto& stub, auto* call) { return stub.FindSources(call, *request, response); }));
  }

  grpc::Status BorrowBuffer(grpc::ServerContext*, const v1::BorrowBufferRequest* request,
                            v1::Buffer* response) override {
    snapshots_.KeepFrom(request->job_id(), request->secured());
    const absl::StatusOr<std::shared_ptr<SharedBuffer>> buffer = buffers_.Take(request->bytes(), request->job_id());
    if (!buffer.ok()) return ToGrpc(buffer.status());
    *response = (*buffer)->Describe();
    return ToGrpc(loop_.Call([&] { return node_.Lend(request->engine_id(), *buffer); }));
  }

  grpc::Status DescribeSnapshot(grpc::ServerContext* context, const v1::SnapshotSourceRequest* request,
                                v1::Snapshot* response) override {
    const absl::StatusOr<SnapshotPtr> snapshot = Obtain(*request, /*description_only=*/true, {.serving = context});
    if (snapshot.ok()) *response = (*snapshot)->description;
    return ToGrpc(snapshot.status());
  }

  grpc::Status OpenSnapshot(grpc::ServerContext* context, const v1::SnapshotSourceRequest* request,
                            grpc::ServerWriter<v1::Buffer>* stream) override {
    const std::shared_ptr<Opening> opening = Join(*request);
    const absl::StatusOr<SnapshotPtr> snapshot = Open(*opening, *request, {.serving = context});
    if (!snapshot.ok()) return ToGrpc(snapshot.status());
    stream->Write((*snapshot)->buffer->Describe());
    while (!context->IsCancelled()) SleepFor(kReaderCheckPeriod, {});
    return grpc::Status::CANCELLED;
  }

  grpc::Status StageCheckpoint(grpc::ServerContext* context, const v1::StageCheckpointRequest* request,
                               grpc::ServerWriter<v1::StagingProgress>* stream) override {
    return ToGrpc(ServeStageCheckpoint(tasks_, cache_dir_, *context, *request, *stream));
  }

  grpc::Status SaveProfile(grpc::ServerContext* context, grpc::ServerReader<v1::ProfilePiece>* stream,
                           v1::Profile* response) override {
    const absl::StatusOr<v1::Profile> profile = ServeSaveProfile(tasks_, files_, *context, *stream);
    if (profile.ok()) *response = *profile;
    return ToGrpc(profile.status());
  }

  grpc::Status ExchangePin(grpc::ServerContext* context, const v1::PinRequest* request,
                           v1::InputPin* response) override {
    const absl::StatusOr<v1::InputPin> pin = ServeExchangePin(tasks_, files_, *context, *request);
    if (pin.ok()) *response = *pin;
    return ToGrpc(pin.status());
  }

  grpc::Status ExchangeAssets(grpc::ServerContext* context, const v1::AssetsRequest* request,
                              v1::RunAssets* response) override {
    absl::StatusOr<v1::RunAssets> assets = ServeExchangeAssets(tasks_, files_, *context, *request);
    if (!assets.ok()) return ToGrpc(assets.status());
    *response = *std::move(assets);
    return grpc::Status::OK;
  }

 private:
  // Shared by the engines that read one snapshot at once, so that it is fetched once.
  struct Opening {
    absl::Mutex mutex;
    std::condition_variable_any fetch_ended;
    bool fetching ABSL_GUARDED_BY(mutex) = false;
    SnapshotPtr snapshot ABSL_GUARDED_BY(mutex);
  };

  std::shared_ptr<Opening> Join(const v1::SnapshotSourceRequest& request) {
    const absl::MutexLock lock(mutex_);
    std::erase_if(openings_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Opening>& known = openings_[{request.job_id(), request.source().point(), request.source().rank()}];
    std::shared_ptr<Opening> opening = known.lock();
    if (opening == nullptr) known = opening = std::make_shared<Opening>();
    return opening;
  }

  absl::StatusOr<SnapshotPtr> Open(Opening& opening, const v1::SnapshotSourceRequest& request, const Caller& caller) {
    UniqueLock lock(opening.mutex);
    for (; opening.fetching; opening.fetch_ended.wait_until(lock, After(kReaderCheckPeriod))) {
      if (caller.gone()) return absl::CancelledError("the reader has gone");
    }
    if (opening.snapshot != nullptr) return opening.snapshot;
    opening.fetching = true;
    lock.unlock();
    absl::StatusOr<SnapshotPtr> snapshot = Obtain(request, /*description_only=*/false, caller);
    lock.lock();
    opening.fetching = false;
    opening.snapshot = snapshot.value_or(nullptr);
    opening.fetch_ended.notify_all();
    return snapshot;
  }

  absl::StatusOr<SnapshotPtr> Obtain(const v1::SnapshotSourceRequest& request, bool description_only,
                                     const Caller& caller) {
    const v1::SnapshotSource& source = request.source();
    if (SnapshotPtr held = snapshots_.Find(request.job_id(), source.point(), source.rank())) return held;
    ASSIGN_OR_RETURN(const Seconds timeout, snapshots_.TimeoutOf(request.job_id()));
    v1::GetSnapshotRequest get;
    get.set_job_id(request.job_id());
    *get.mutable_point() = source.point();
    get.set_rank(source.rank());
    get.set_description_only(description_only);
    std::vector<std::string> reasons = {"this node does not hold it"};
    for (const std::string& holder : source.holders()) {
      if (holder == own_address_) continue;
      absl::StatusOr<SnapshotPtr> snapshot = peers_.Get(holder, get, timeout, caller);
      if (snapshot.ok() || absl::IsResourceExhausted(snapshot.status())) return snapshot;
      reasons.emplace_back(snapshot.status().message());
    }
    return absl::NotFoundError(absl::StrCat("no snapshot of rank ", source.rank(), " at step ", source.point().step(),
                                            ": ", absl::StrJoin(reasons, "; ")));
  }

  Node& node_;
  EventLoop& loop_;
  CoordinatorLink& link_;
  PeerClient& peers_;
  SnapshotStore& snapshots_;
  TaskGroup& tasks_;
  storage::FileSystem& files_;
  BufferPool& buffers_;
  const std::string cache_dir_;
  const std::string own_address_;
  const std::function<void()> before_attach_;
  absl::Mutex mutex_;
  // By job, point and rank.
  std::map<std::tuple<std::string, v1::SavePoint, int>, std::weak_ptr<Opening>> openings_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<grpc::Service> MakeEngineService(Node& node, const NodeFacilities& facilities, std::string own_address,
                                                 std::function<void()> before_attach) {
  return std::make_unique<EngineServer>(node, facilities, std::move(own_address), std::move(before_attach));
}

}  // namespace muster::agent
