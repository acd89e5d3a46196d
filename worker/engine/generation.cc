#include "worker/engine/generation.h"

#include "absl/cleanup/cleanup.h"
#include "proto/status.h"
#include "worker/engine/abandoning_transport.h"

namespace muster {
namespace {

// The transport holds its store, and the generation holds the transport, so the way back must not own.
class WeakKeys : public KeyStore {
 public:
  explicit WeakKeys(std::weak_ptr<KeyStore> keys) : keys_(std::move(keys)) {}

  void Set(const std::string& key, const std::string& value) override { Lock()->Set(key, value); }
  std::vector<std::string> Get(const std::vector<std::string>& keys) override { return Lock()->Get(keys); }

 private:
  std::shared_ptr<KeyStore> Lock() const {
    if (auto keys = keys_.lock()) return keys;
    throw Interrupted("the generation is over");
  }

  std::weak_ptr<KeyStore> keys_;
};

}  // namespace

Generation::Generation(v1::Assignment assignment, std::shared_ptr<v1::EngineService::Stub> stub, std::string engine_id)
    : assignment_(std::move(assignment)), stub_(std::move(stub)), engine_id_(std::move(engine_id)) {}

c10::Device Generation::device() const {
  if (!assignment_.has_gpu()) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(assignment_.gpu())};
}

Transport& Generation::OpenTransport() {
  const std::lock_guard lock(mutex_);
  monitor_.Tick();
  const auto keys = std::make_shared<WeakKeys>(weak_from_this());
  transport_ = device().is_cpu() ? AbandonStuckOperations(MakeGlooTransport(keys, assignment_.host()))
                                 : MakeNcclTransport(keys, device());
  return *transport_;
}

void Generation::Abort() {
  const std::lock_guard lock(mutex_);
  if (monitor_.aborted()) return;
  monitor_.Abort();
  for (grpc::ClientContext* call : calls_) call->TryCancel();
  if (transport_) transport_->Abort();
}

absl::Status Generation::Call(const std::function<grpc::Status(grpc::ClientContext*)>& call) {
  grpc::ClientContext context;
  {
    const std::lock_guard lock(mutex_);
    monitor_.Tick();
    calls_.insert(&context);
  }
  const absl::Cleanup forget = [&] {
    const std::lock_guard lock(mutex_);
    calls_.erase(&context);
  };
  absl::Status status = FromGrpc(call(&context));
  monitor_.Tick();
  return status;
}

void Generation::CallCoordinator(const std::function<grpc::Status(grpc::ClientContext*)>& call) {
  if (const absl::Status status = Call(call); !status.ok()) throw Interrupted(std::string(status.message()));
}

void Generation::Set(const std::string& key, const std::string& value) {
  v1::SetKeyRequest request;
  *request.mutable_generation() = assignment_.generation();
  request.set_key(key);
  request.set_value(value);
  v1::SetKeyResponse response;
  CallCoordinator([&](grpc::ClientContext* context) { return stub_->SetKey(context, request, &response); });
}

std::vector<std::string> Generation::Get(const std::vector<std::string>& keys) {
  v1::GetKeysRequest request;
  *request.mutable_generation() = assignment_.generation();
  request.mutable_keys()->Assign(keys.begin(), keys.end());
  v1::GetKeysResponse response;
  CallCoordinator([&](grpc::ClientContext* context) { return stub_->GetKeys(context, request, &response); });
  return {response.values().begin(), response.values().end()};
}

v1::Sources Generation::FindSources() {
  v1::Sources sources;
  CallCoordinator(
      [&](grpc::ClientContext* context) { return stub_->FindSources(context, assignment_.generation(), &sources); });
  return sources;
}

absl::StatusOr<v1::Buffer> Generation::BorrowBuffer(int64_t bytes) {
  v1::BorrowBufferRequest request;
  request.set_engine_id(engine_id_);
  request.set_bytes(bytes);
  v1::Buffer buffer;
  RETURN_IF_ERROR(Call([&](grpc::ClientContext* context) { return stub_->BorrowBuffer(context, request, &buffer); }));
  return buffer;
}

v1::SnapshotSourceRequest Generation::RequestFor(const v1::SnapshotSource& source) const {
  v1::SnapshotSourceRequest request;
  request.set_job_id(assignment_.generation().job_id());
  *request.mutable_source() = source;
  return request;
}

absl::StatusOr<v1::Snapshot> Generation::DescribeSnapshot(const v1::SnapshotSource& source) {
  v1::Snapshot snapshot;
  RETURN_IF_ERROR(Call(
      [&](grpc::ClientContext* context) { return stub_->DescribeSnapshot(context, RequestFor(source), &snapshot); }));
  return snapshot;
}

absl::Status Generation::WithSnapshot(const v1::SnapshotSource& source,
                                      const std::function<void(const v1::Buffer&)>& use) {
  return Call([&](grpc::ClientContext* context) {
    const auto reader = stub_->OpenSnapshot(context, RequestFor(source));
    v1::Buffer buffer;
    if (!reader->Read(&buffer)) {
      const grpc::Status status = reader->Finish();
      return status.ok() ? grpc::Status(grpc::StatusCode::NOT_FOUND, "the worker sent no snapshot") : status;
    }
    const absl::Cleanup end_call = [&] {
      context->TryCancel();
      reader->Finish();
    };
    use(buffer);
    return grpc::Status::OK;
  });
}

}  // namespace muster
