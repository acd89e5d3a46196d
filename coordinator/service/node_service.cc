#include <memory>
#include <optional>
#include <utility>

#include "common/base/locks.h"
#include "coordinator/service/services.h"
#include "muster/v1/node.grpc.pb.h"

namespace muster::coordinator {
namespace {

using ConnectReactor = grpc::ServerBidiReactor<v1::NodeReport, v1::NodeUpdate>;

// One Connect call. Updates that a slow reader has not taken are merged, so a frozen node costs no memory.
// Nor does one that reports faster than the core reads: it is left to wait in gRPC's flow control.
class NodeStream final : public ConnectReactor, public NodeLink {
 public:
  explicit NodeStream(const Backend& backend) : loop_(*backend.loop), secret_paths_(backend.secret_paths) {}

  static NodeStream* Start(const Backend& backend, const Rpc& rpc) {
    const auto stream = std::make_shared<NodeStream>(backend);
    stream->self_ = stream;
    if (const absl::Status admitted = backend.Admit(rpc).status(); admitted.ok()) {
      stream->id_ = backend.loop->OpenStream(stream);
      stream->revocation_ = backend.OnRevoke(*rpc.context, [weak = std::weak_ptr(stream)](const absl::Status& why) {
        const auto revoked = weak.lock();
        if (!revoked) return;
        revoked->End(why);
        // The call ends only after a write under way, and the core must not wait for that.
        revoked->loop_.CloseStream(revoked->id_);
      });
      stream->ReadNext();
    } else {
      stream->End(admitted);
    }
    return stream.get();
  }

  void Send(v1::NodeUpdate update) override {
    if (update.has_directive())
      update.mutable_directive()->mutable_secret_paths()->Add(secret_paths_.begin(), secret_paths_.end());
    const absl::MutexLock lock(mutex_);
    if (ending_) return;
    if (waiting_ && waiting_->has_directive() && !update.has_directive()) {
      waiting_->set_acknowledged_row(update.acknowledged_row());
    } else {
      waiting_ = std::move(update);
    }
    if (!writing_) WriteNext();
  }

  void End(const absl::Status& why) override {
    const absl::MutexLock lock(mutex_);
    if (ending_) return;
    ending_ = ToGrpc(why);
    if (!writing_) WriteNext();
  }

  void ReportTaken() override {
    const absl::MutexLock lock(mutex_);
    if (untaken_reports_-- > kMaxUntakenReports && !ending_) StartRead(&report_);
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      loop_.Report(id_, std::move(report_));
      ReadNext();
    } else {
      loop_.CloseStream(id_);
    }
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    if (!ok && !ending_) ending_ = grpc::Status::CANCELLED;
    writing_.reset();
    WriteNext();
  }

  void OnDone() override {
    const std::shared_ptr<NodeStream> last_use = std::move(self_);
    revocation_.reset();
    if (id_ != 0) loop_.CloseStream(id_);
  }

 private:
  static constexpr int kMaxUntakenReports = 4;

  void ReadNext() {
    const absl::MutexLock lock(mutex_);
    if (++untaken_reports_ <= kMaxUntakenReports && !ending_) StartRead(&report_);
  }

  // With no write under way.
  void WriteNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (ending_) {
      Finish(*ending_);
    } else if (waiting_) {
      writing_.swap(waiting_);
      StartWrite(&*writing_);
    }
  }

  Loop& loop_;
  const std::vector<std::string>& secret_paths_;
  StreamId id_ = 0;
  // gRPC's share in this object; the loop has the other.
  std::shared_ptr<NodeStream> self_;
  Authenticator::Subscription revocation_;
  v1::NodeReport report_;

  absl::Mutex mutex_;
  // With the one that is being read, or that waits to be.
  int untaken_reports_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<v1::NodeUpdate> writing_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::NodeUpdate> waiting_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Status> ending_ ABSL_GUARDED_BY(mutex_);
};

class KeyWait final : public grpc::ServerUnaryReactor {
 public:
  KeyWait(Backend& backend, const grpc::ServerContextBase& context, const v1::GetKeysRequest& request,
          v1::GetKeysResponse* response)
      : rendezvous_(backend.rendezvous),
        wait_(rendezvous_.Get(request,
                              [this, response](absl::StatusOr<v1::GetKeysResponse> values) {
                                if (values.ok()) response->Swap(&*values);
                                Finish(ToGrpc(values.status()));
                              })),
        revocation_(backend.OnRevoke(
            context, [&backend, wait = wait_](const absl::Status& why) { backend.rendezvous.Cancel(wait, why); })) {}

  void OnCancel() override { rendezvous_.Cancel(wait_, absl::CancelledError("the wait for keys was cancelled")); }
  void OnDone() override { delete this; }

 private:
  Rendezvous& rendezvous_;
  const int64_t wait_;
  const Authenticator::Subscription revocation_;
};

// The calls that last use the callback API, and so hold no thread.
using NodeServiceBase =
    v1::NodeService::WithCallbackMethod_Connect<v1::NodeService::WithCallbackMethod_GetKeys<v1::NodeService::Service>>;

class NodeService final : public NodeServiceBase {
 public:
  explicit NodeService(Backend& backend) : backend_(backend) {}

  ConnectReactor* Connect(grpc::CallbackServerContext* context) override {
    return NodeStream::Start(backend_, {context, __func__});
  }

  grpc::ServerUnaryReactor* GetKeys(grpc::CallbackServerContext* context, const v1::GetKeysRequest* request,
                                    v1::GetKeysResponse* response) override {
    const absl::Status admitted = backend_.Admit({context, __func__}).status();
    if (admitted.ok()) return new KeyWait(backend_, *context, *request, response);
    grpc::ServerUnaryReactor* refusal = context->DefaultReactor();
    refusal->Finish(ToGrpc(admitted));
    return refusal;
  }

  grpc::Status SetKey(grpc::ServerContext* context, const v1::SetKeyRequest* request, v1::SetKeyResponse*) override {
    return backend_.Serve({context, __func__}, [&] { return backend_.rendezvous.Set(*request); });
  }

  grpc::Status FindSources(grpc::ServerContext* context, const v1::GenerationId* request,
                           v1::Sources* sources) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(*sources, backend_.loop->Ask(&Cluster::FindSources, *request));
      return absl::OkStatus();
    });
  }

  grpc::Status AppendLogs(grpc::ServerContext* context, const v1::AppendLogsRequest* request,
                          v1::AppendLogsResponse*) override {
    return backend_.Serve({context, __func__}, [&] { return backend_.logs->Append(*request); });
  }

  grpc::Status GetJobFiles(grpc::ServerContext* context, const v1::GenerationId* request,
                           v1::JobFiles* files) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(*files, backend_.store->ReadFiles(request->job_id()));
      return absl::OkStatus();
    });
  }

  grpc::Status ReadMetrics(grpc::ServerContext* context, const v1::ListMetricsRequest* request,
                           v1::ListMetricsResponse* response) override {
    return backend_.Serve({context, __func__}, [&] { return backend_.ListMetrics(*request, *response); });
  }

 private:
  Backend& backend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeNodeService(Backend& backend) { return std::make_unique<NodeService>(backend); }

}  // namespace muster::coordinator
