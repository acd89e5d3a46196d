#include "worker/engine/parallel/mesh.h"

#include <ATen/ATen.h>

#include <numeric>
#include <thread>

namespace muster {

Mesh::Mesh(Layout layout, int rank) : layout_(std::move(layout)), rank_(rank) {
  world();
  pipeline();
  context();
}

Group& Mesh::Of(const std::vector<int>& ranks) {
  return groups_.try_emplace(ranks, ranks, rank_, &timeline_, &audit_).first->second;
}

Group& Mesh::Run(int stride, int count) {
  const int first = rank_ - rank_ / stride % count * stride;
  std::vector<int> ranks(count);
  for (int i = 0; i < count; ++i) ranks[i] = first + i * stride;
  return Of(ranks);
}

DataGroups Mesh::Holders(int dp_stride, bool trainable) {
  const Layout::Replicas replicas = layout_.replicas();
  const int holders = replicas.count / dp_stride;
  const int logical_holders = replicas.count / layout_.data * layout_.logical_ranks() / dp_stride;
  const bool is_sharded = layout_.zero >= (trainable ? 1 : 3);
  const int shards = is_sharded ? std::gcd(layout_.shards(), holders) : 1;
  const int logical_shards = is_sharded ? std::gcd(layout_.logical_shards(), logical_holders) : 1;
  const int stride = dp_stride * replicas.stride;
  return {&Run(stride, shards), &Run(stride * shards, holders / shards), logical_shards,
          logical_holders / logical_shards, dp_stride == 1 ? layout_.context : 1};
}

Group& Mesh::PipelineEnds() {
  if (layout_.pipeline == 1) return alone();
  const int stage_size = layout_.StrideOf(Axis::kPipeline);
  const int first = rank_ % stage_size;
  return Of({first, first + (layout_.pipeline - 1) * stage_size});
}

void Mesh::Connect(Transport& transport, Monitor& monitor) {
  monitor_ = &monitor;
  ++connections_;
  for (auto& [ranks, group] : groups_) group.Connect(transport, monitor);
  if (transport.device().is_cpu() || layout_.pipeline == 1) return;
  // NCCL opens a point-to-point link at its first use. One lap of the ring in each direction opens them all now.
  Group& ring = pipeline();
  const at::Tensor token = at::zeros({1}, at::TensorOptions(transport.device()));
  for (const int direction : {1, ring.size() - 1}) {
    const int previous = (ring.index() + ring.size() - direction) % ring.size();
    if (ring.index() != 0) ring.Receive(token, previous).Wait();
    ring.Send(token, (ring.index() + direction) % ring.size()).Wait();
    if (ring.index() == 0) ring.Receive(token, previous).Wait();
  }
}

void Mesh::Disconnect() {
  monitor_ = nullptr;
  // A communicator takes some milliseconds to stop its threads, and this is on the path of a recovery.
  std::vector<std::jthread> closing;
  for (auto& [ranks, group] : groups_) {
    if (auto communicator = group.Disconnect()) {
      closing.emplace_back([communicator = std::move(communicator)]() mutable { communicator.reset(); });
    }
  }
}

}  // namespace muster
