#include "worker/agent/snapshot/peers.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <latch>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/rpc/channel.h"
#include "google/protobuf/io/coded_stream.h"
#include "grpcpp/support/method_handler.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "worker/agent/snapshot/cpu_meter.h"
#include "worker/agent/storage/shard.h"

namespace muster::agent {

namespace {

// The generated stubs would copy each piece twice on each side, so pieces travel as ByteBuffers in the same wire
// format. The calls are put together from the parts that generated code uses.
namespace rpc_parts = grpc::internal;
namespace wire = google::protobuf::io;

constexpr size_t kPieceBytes = 4 << 20;
constexpr uint32_t kDataTag = v1::SnapshotPiece::kDataFieldNumber << 3 | 2;
constexpr size_t kMaxCachedChannels = 64;

grpc::ByteBuffer AsByteBuffer(const v1::SnapshotPiece& piece) {
  const grpc::Slice bytes(piece.SerializeAsString());
  return {&bytes, 1};
}

// gRPC keeps the snapshot pinned for as long as it needs the bytes.
grpc::ByteBuffer DataPiece(const SnapshotPtr& snapshot, std::string_view data) {
  std::array<uint8_t, 16> head{kDataTag};
  const uint8_t* head_end = wire::CodedOutputStream::WriteVarint32ToArray(data.size(), &head[1]);
  const std::array slices = {grpc::Slice(head.data(), head_end - head.data()),
                             grpc::Slice(
                                 const_cast<char*>(data.data()), data.size(),
                                 [](void* pin) { delete static_cast<SnapshotPtr*>(pin); }, new SnapshotPtr(snapshot))};
  return {slices.data(), slices.size()};
}

absl::Status BrokenTransfer() { return absl::UnavailableError("the transfer broke off"); }

template <typename Stream>
absl::Status SendBytes(Stream& stream, const SnapshotPtr& snapshot, Watchdog& watchdog) {
  const auto send = [&](std::string_view bytes) {
    for (size_t start = 0; start < bytes.size(); start += kPieceBytes) {
      if (!stream.Write(DataPiece(snapshot, bytes.substr(start, kPieceBytes)))) return false;
      watchdog.Feed();
    }
    return true;
  };
  const std::string_view bytes = snapshot->bytes();
  const bool sent =
      send(bytes.substr(0, bytes.size() / 2)) && !FaultPoint("snapshot_send") && send(bytes.substr(bytes.size() / 2));
  return sent ? absl::OkStatus() : BrokenTransfer();
}

template <typename Stream>
absl::StatusOr<v1::SnapshotPiece> ReceiveFirstPiece(Stream& stream) {
  grpc::ByteBuffer bytes;
  v1::SnapshotPiece piece;
  if (!stream.Read(&bytes)) return BrokenTransfer();
  if (grpc::ProtoBufferReader reader(&bytes); !piece.ParseFromZeroCopyStream(&reader) || !piece.has_snapshot()) {
    return absl::InvalidArgumentError("the first piece does not describe a snapshot");
  }
  RETURN_IF_ERROR(storage::CheckSnapshot(piece.snapshot()));
  return piece;
}

// Copies the piece's data to the front of `room`, and returns how much that was.
absl::StatusOr<size_t> CopyData(grpc::ByteBuffer& piece, std::span<char> room) {
  if (piece.Length() == 0) return 0;
  grpc::ProtoBufferReader reader(&piece);
  wire::CodedInputStream input(&reader);
  uint32_t size = 0;
  if (input.ReadTag() == kDataTag && input.ReadVarint32(&size) && size <= room.size() &&
      input.ReadRaw(room.data(), size)) {
    return size;
  }
  return absl::InvalidArgumentError("a piece is not data that fits the snapshot");
}

template <typename Stream>
absl::StatusOr<SnapshotPtr> ReceiveBytes(Stream& stream, const v1::SnapshotPiece& first, BufferPool& buffers,
                                         Watchdog& watchdog) {
  const size_t total = first.snapshot().bytes();
  if (first.data().size() > total) return absl::InvalidArgumentError("the first piece is longer than the snapshot");
  ASSIGN_OR_RETURN(std::shared_ptr<SharedBuffer> buffer, buffers.Take(total, first.snapshot().job_id()));
  RETURN_IF_ERROR(buffer->MakeReadyUpTo(first.data().size()));
  std::ranges::copy(first.data(), buffer->data());
  size_t received = first.data().size();
  bool past_middle = false;
  for (grpc::ByteBuffer piece; watchdog.Feed(), stream.Read(&piece);) {
    // Piece by piece, so that neither end takes the wait for memory for a stall.
    RETURN_IF_ERROR(buffer->MakeReadyUpTo(received + piece.Length()));
    ASSIGN_OR_RETURN(const size_t size, CopyData(piece, {buffer->data() + received, total - received}));
    received += size;
    if (received >= total / 2 && !std::exchange(past_middle, true) && FaultPoint("snapshot_receive")) {
      return BrokenTransfer();
    }
  }
  if (received < total) return absl::DataLossError(absl::StrCat("only ", received, " of ", total, " bytes came"));
  return std::make_shared<const StoredSnapshot>(first.snapshot(), std::move(buffer));
}

class PeerServer : public v1::PeerService::Service {
 public:
  PeerServer(const PeerCredentials& credentials, BufferPool& buffers, SnapshotStore& snapshots, RowQueue& rows,
             std::function<void()> on_kept)
      : credentials_(credentials), buffers_(buffers), snapshots_(snapshots), rows_(rows), on_kept_(std::move(on_kept)) {
    Replace("PutSnapshot", &PeerServer::Keep);
    Replace("GetSnapshot", &PeerServer::Give);
  }

  grpc::Status Ping(grpc::ServerContext* context, const v1::PingRequest*, v1::PingResponse*) override {
    return CheckToken(*context, credentials_.token());
  }

 private:
  template <typename Out, typename In>
  void Replace(std::string_view method,
               absl::Status (PeerServer::*handle)(grpc::ServerContext&, grpc::ServerReaderWriter<Out, In>&)) {
    const auto checked = [handle](PeerServer* self, grpc::ServerContext* context, auto* stream) {
      const grpc::Status allowed = CheckToken(*context, self->credentials_.token());
      return allowed.ok() ? ToGrpc((self->*handle)(*context, *stream)) : allowed;
    };
    const auto* service = v1::PingRequest::descriptor()->file()->FindServiceByName("PeerService");
    MarkMethodStreamed(service->FindMethodByName(method)->index(),
                       new rpc_parts::BidiStreamingHandler<PeerServer, In, Out>(checked, this));
  }

  absl::Status Keep(grpc::ServerContext& context,
                    grpc::ServerReaderWriter<v1::PutSnapshotResponse, grpc::ByteBuffer>& stream) {
    CpuMeter meter;
    ASSIGN_OR_RETURN(const v1::SnapshotPiece first, ReceiveFirstPiece(stream));
    const std::string& job_id = first.snapshot().job_id();
    ASSIGN_OR_RETURN(const Seconds timeout, snapshots_.TimeoutOf(job_id));
    Watchdog watchdog(timeout, [&] { context.TryCancel(); });
    for (const v1::StepRow& row : first.rows()) rows_.Add(row);
    // First, so that the new copy can take the memory of one that is no longer needed.
    snapshots_.KeepFrom(job_id, first.secured());
    ASSIGN_OR_RETURN(const SnapshotPtr snapshot, ReceiveBytes(stream, first, buffers_, watchdog));
    if (FaultPoint("snapshot_transit")) snapshot->buffer->data()[0] ^= 1;
    RETURN_IF_ERROR(storage::CheckSnapshotBytes(snapshot->description, snapshot->bytes()));
    snapshots_.Add(snapshot);
    on_kept_();
    v1::PutSnapshotResponse response;
    response.set_cost_seconds(meter.Read());
    stream.WriteLast(response, {});
    return absl::OkStatus();
  }

  absl::Status Give(grpc::ServerContext& context,
                    grpc::ServerReaderWriter<grpc::ByteBuffer, v1::GetSnapshotRequest>& stream) {
    v1::GetSnapshotRequest request;
    if (!stream.Read(&request)) return BrokenTransfer();
    const SnapshotPtr snapshot = snapshots_.Find(request.job_id(), request.point(), request.rank());
    const absl::StatusOr<Seconds> timeout = snapshots_.TimeoutOf(request.job_id());
    if (snapshot == nullptr || !timeout.ok()) return absl::NotFoundError("it does not hold that snapshot");
    Watchdog watchdog(*timeout, [&] { context.TryCancel(); });
    v1::SnapshotPiece first;
    *first.mutable_snapshot() = snapshot->description;
    if (!stream.Write(AsByteBuffer(first))) return BrokenTransfer();
    return request.description_only() ? absl::OkStatus() : SendBytes(stream, snapshot, watchdog);
  }

  const PeerCredentials& credentials_;
  BufferPool& buffers_;
  SnapshotStore& snapshots_;
  RowQueue& rows_;
  const std::function<void()> on_kept_;
};

}  // namespace

void PeerCredentials::Follow(const v1::NodeDirective& directive) {
  const absl::MutexLock lock(mutex_);
  if (!directive.peer_token().empty()) token_ = directive.peer_token();
}

std::string PeerCredentials::token() const {
  const absl::MutexLock lock(mutex_);
  return token_;
}

std::unique_ptr<grpc::Service> MakePeerService(const PeerCredentials& credentials, BufferPool& buffers,
                                               SnapshotStore& snapshots, RowQueue& rows,
                                               std::function<void()> on_kept) {
  return std::make_unique<PeerServer>(credentials, buffers, snapshots, rows, std::move(on_kept));
}

absl::StatusOr<double> PeerClient::Put(const std::string& address, const SnapshotPtr& snapshot, v1::SnapshotPiece first,
                                       Seconds timeout, const std::stop_token& stop) {
  CpuMeter meter;
  const std::shared_ptr<grpc::Channel> channel = ChannelTo(address);
  grpc::ClientContext context;
  Watchdog watchdog(timeout, [&] { context.TryCancel(); }, stop);
  v1::PutSnapshotResponse response;
  const rpc_parts::RpcMethod method("/muster.v1.PeerService/PutSnapshot", rpc_parts::RpcMethod::CLIENT_STREAMING);
  const std::unique_ptr<grpc::ClientWriter<grpc::ByteBuffer>> stream(
      rpc_parts::ClientWriterFactory<grpc::ByteBuffer>::Create(channel.get(), method, &context, &response));
  *first.mutable_snapshot() = snapshot->description;
  const absl::Status sent =
      stream->Write(AsByteBuffer(first)) ? SendBytes(*stream, snapshot, watchdog) : BrokenTransfer();
  stream->WritesDone();
  RETURN_IF_ERROR(Conclude(address, stream->Finish(), sent));
  return meter.Read() + response.cost_seconds();
}

absl::StatusOr<SnapshotPtr> PeerClient::Get(const std::string& address, const v1::GetSnapshotRequest& request,
                                            Seconds timeout, const Caller& caller) {
  const std::shared_ptr<grpc::Channel> channel = ChannelTo(address);
  const std::unique_ptr<grpc::ClientContext> context = caller.NewContext();
  Watchdog watchdog(timeout, [&] { context->TryCancel(); }, caller.stop);
  const rpc_parts::RpcMethod method("/muster.v1.PeerService/GetSnapshot", rpc_parts::RpcMethod::SERVER_STREAMING);
  const std::unique_ptr<grpc::ClientReader<grpc::ByteBuffer>> stream(
      rpc_parts::ClientReaderFactory<grpc::ByteBuffer>::Create(channel.get(), method, context.get(), request));
  absl::StatusOr<SnapshotPtr> snapshot = [&]() -> absl::StatusOr<SnapshotPtr> {
    ASSIGN_OR_RETURN(const v1::SnapshotPiece first, ReceiveFirstPiece(*stream));
    if (request.description_only()) return std::make_shared<const StoredSnapshot>(first.snapshot(), nullptr);
    return ReceiveBytes(*stream, first, buffers_, watchdog);
  }();
  if (!snapshot.ok()) context->TryCancel();
  RETURN_IF_ERROR(Conclude(address, stream->Finish(), snapshot.status()));
  return snapshot;
}

std::vector<std::string> PeerClient::FindUnreachable(const std::vector<std::string>& addresses, Seconds timeout,
                                                     const std::stop_token& stop) {
  struct Probe {
    std::unique_ptr<v1::PeerService::Stub> stub;
    grpc::ClientContext context;
    v1::PingResponse response;
    bool answered = false;
  };
  std::deque<Probe> probes(addresses.size());
  std::latch pending(addresses.size());
  const Watchdog watchdog(
      timeout, [&] { std::ranges::for_each(probes, [](Probe& probe) { probe.context.TryCancel(); }); }, stop);
  const v1::PingRequest request;
  for (size_t i = 0; i < addresses.size(); ++i) {
    Probe& probe = probes[i];
    // A new connection, as a new group of ranks would need.
    probe.stub = v1::PeerService::NewStub(OpenChannel(addresses[i], credentials_.token(), credentials_.tls()));
    probe.stub->async()->Ping(&probe.context, &request, &probe.response, [&](const grpc::Status& status) {
      probe.answered = status.ok();
      pending.count_down();
    });
  }
  pending.wait();
  std::vector<std::string> unreachable;
  for (size_t i = 0; i < addresses.size(); ++i) {
    if (!probes[i].answered) unreachable.push_back(addresses[i]);
  }
  return unreachable;
}

std::shared_ptr<grpc::Channel> PeerClient::ChannelTo(const std::string& address) {
  const absl::MutexLock lock(mutex_);
  const std::string token = credentials_.token();
  if (std::exchange(channels_token_, token) != token || channels_.size() > kMaxCachedChannels) channels_.clear();
  std::shared_ptr<grpc::Channel>& channel = channels_[address];
  if (channel == nullptr) channel = OpenChannel(address, token, credentials_.tls());
  return channel;
}

absl::Status PeerClient::Conclude(const std::string& address, const grpc::Status& call, const absl::Status& transfer) {
  absl::Status status =
      call.ok() || (call.error_code() == grpc::CANCELLED && !transfer.ok()) ? transfer : FromGrpc(call);
  if (status.ok()) return status;
  const absl::MutexLock lock(mutex_);
  channels_.erase(address);
  return WithContext(status, address);
}

}  // namespace muster::agent
