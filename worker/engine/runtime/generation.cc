#include "worker/engine/runtime/generation.h"

#include <chrono>
#include <future>
#include <stdexcept>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/runtime/confinement.h"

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

StagedCheckpoint::~StagedCheckpoint() {
  if (stream == nullptr) return;
  context.TryCancel();
  stream->Finish();
}

Generation::Generation(v1::Assignment assignment, std::shared_ptr<v1::EngineService::Stub> stub, std::string engine_id)
    : assignment_(std::move(assignment)), stub_(std::move(stub)), engine_id_(std::move(engine_id)) {}

c10::Device Generation::device() const {
  if (!assignment_.has_gpu()) return c10::kCPU;
  return Gpu(assignment_.gpu());
}

Transport& Generation::OpenTransport() {
  const std::lock_guard lock(mutex_);
  monitor_.Tick();
  const auto keys = std::make_shared<WeakKeys>(weak_from_this());
  transport_ = device().is_cpu() ? MakeGlooTransport(keys, assignment_.host()) : MakeGpuTransport(keys, device());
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
  return Call(context, call);
}

absl::Status Generation::Call(grpc::ClientContext& context,
                              const std::function<grpc::Status(grpc::ClientContext*)>& call) {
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

void Generation::Confine() { ConfineEngine(assignment_); }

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

absl::StatusOr<v1::Buffer> Generation::BorrowBuffer(int64_t bytes, const v1::SavePoint& secured) {
  v1::BorrowBufferRequest request;
  request.set_engine_id(engine_id_);
  request.set_bytes(bytes);
  request.set_job_id(assignment_.generation().job_id());
  *request.mutable_secured() = secured;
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

std::unique_ptr<StagedCheckpoint> Generation::StageCheckpoint(const std::string& url,
                                                              const std::set<std::string>& files) {
  v1::StageCheckpointRequest request;
  request.set_path(url);
  request.mutable_files()->Assign(files.begin(), files.end());
  auto staged = std::make_unique<StagedCheckpoint>();
  const absl::Status status = Call(staged->context, [&](grpc::ClientContext* context) {
    staged->stream = stub_->StageCheckpoint(context, request);
    for (v1::StagingProgress progress; staged->stream->Read(&progress); monitor_.Count()) {
      staged->folder = ThroughCache(progress.folder());
      if (!staged->folder.empty()) return grpc::Status::OK;
    }
    return std::exchange(staged->stream, nullptr)->Finish();
  });
  if (staged->folder.empty()) throw std::runtime_error(absl::StrCat("cannot fetch ", url, ": ", status.message()));
  return staged;
}

absl::StatusOr<v1::Profile> Generation::SaveProfile(const v1::Profile& profile, std::string_view trace) {
  constexpr size_t kPieceBytes = 1 << 20;
  v1::Profile saved;
  RETURN_IF_ERROR(Call([&](grpc::ClientContext* context) {
    context->set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(1));
    const auto writer = stub_->SaveProfile(context, &saved);
    v1::ProfilePiece piece;
    piece.set_output_dir(spec().output_dir());
    *piece.mutable_profile() = profile;
    *piece.mutable_owner() = assignment_.confinement().owner();
    for (size_t start = 0; start < trace.size(); start += kPieceBytes, piece.Clear()) {
      piece.set_data(trace.substr(start, kPieceBytes));
      if (!writer->Write(piece)) break;
    }
    writer->WritesDone();
    return writer->Finish();
  }));
  return saved;
}

v1::PinRequest Generation::PinRequest(const v1::InputPin* pin) const {
  v1::PinRequest request;
  request.set_output_dir(spec().output_dir());
  request.set_job_id(assignment_.generation().job_id());
  *request.mutable_owner() = assignment_.confinement().owner();
  if (pin != nullptr) *request.mutable_pin() = *pin;
  return request;
}

absl::Status Generation::CallStorage(const std::function<grpc::Status(grpc::ClientContext*)>& call) {
  return Call([&](grpc::ClientContext* context) {
    context->set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(10));
    auto answer = std::async(std::launch::async, call, context);
    while (answer.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) monitor_.Count();
    return answer.get();
  });
}

absl::StatusOr<v1::RunAssets> Generation::ExchangeAssets(const std::string& output_dir,
                                                         const std::map<std::string, std::string>& files) {
  v1::AssetsRequest request;
  request.set_output_dir(output_dir);
  request.set_job_id(assignment_.generation().job_id());
  *request.mutable_owner() = assignment_.confinement().owner();
  request.mutable_assets()->mutable_files()->insert(files.begin(), files.end());
  v1::RunAssets stored;
  const absl::Status status =
      CallStorage([&](grpc::ClientContext* context) { return stub_->ExchangeAssets(context, request, &stored); });
  RETURN_IF_ERROR(WithContext(status, "run-assets in " + output_dir));
  return stored;
}

absl::StatusOr<v1::InputPin> Generation::ExchangePin(const v1::InputPin* pin) {
  const v1::PinRequest request = PinRequest(pin);
  v1::InputPin stored;
  const absl::Status status =
      CallStorage([&](grpc::ClientContext* context) { return stub_->ExchangePin(context, request, &stored); });
  RETURN_IF_ERROR(WithContext(status, "inputs.json in output_dir"));
  return stored;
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
    const HeldBuffer held(buffer);
    buffer.set_path(held.path);
    use(buffer);
    return grpc::Status::OK;
  });
}

}  // namespace muster
