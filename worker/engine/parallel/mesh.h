// A rank's place in a layout, and its groups.
#pragma once

#include <map>
#include <vector>

#include "common/model/layout.h"
#include "worker/engine/comm/group.h"

namespace muster {

// The data and context ranks that hold a parameter: those of `shard` each keep a part of its state, and those of
// `replica` the same part.
struct DataGroups {
  Group* shard = nullptr;
  Group* replica = nullptr;
  // The sizes that they have with all of the job's data ranks.
  int logical_shards = 1;
  int logical_replicas = 1;
  // So many neighbours among them work on the same micro-batches.
  int context = 1;

  int logical_ranks() const { return logical_shards * logical_replicas; }
  bool shrunk() const { return logical_ranks() > shard->size() * replica->size(); }
};

// Groups exist from the start and outlive any connection, so a model can be described without one, and keeps its
// references across generations. Groups with the same members are the same group.
class Mesh {
 public:
  Mesh(Layout layout, int rank);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;

  const Layout& layout() const { return layout_; }
  int rank() const { return rank_; }
  int stage() const { return layout_.IndexOf(Axis::kPipeline, rank_); }
  int dp() const { return layout_.IndexOf(Axis::kData, rank_); }

  // Each of these makes its group on first use. Use all that are needed before Connect.
  Group& world() { return Run(1, layout_.world_size()); }
  Group& Along(Axis axis) { return Run(layout_.StrideOf(axis), layout_.SizeOf(axis)); }
  Group& pipeline() { return Along(Axis::kPipeline); }
  Group& tensor() { return Along(Axis::kTensor); }
  Group& context() { return Along(Axis::kContext); }
  // All those of this pipeline rank.
  Group& stage_ranks() { return Run(1, layout_.StrideOf(Axis::kPipeline)); }
  // `count` neighbouring tensor ranks, such as those that share a key/value head.
  Group& TensorNeighbours(int count) { return Run(1, count); }
  // The data and context ranks among which the experts are shared out.
  Group& experts() { return Run(layout_.replicas().stride, layout_.expert); }
  // Of a frozen weight there is nothing to share out below ZeRO 3.
  DataGroups DenseHolders(bool trainable = true) { return Holders(1, trainable); }
  DataGroups ExpertHolders(bool trainable = true) { return Holders(layout_.expert, trainable); }
  // The first and the last stage, to one of which this rank must belong.
  Group& PipelineEnds();
  Group& alone() { return Run(1, 1); }

  // Connects every group, so that a step never needs the store. Both arguments must outlive the connection.
  void Connect(Transport& transport, Monitor& monitor);
  // After the transport's Abort, if operations may be in flight. Once it returns, none touches a tensor again.
  void Disconnect();
  // How often it has been connected.
  int64_t connections() const { return connections_; }

  // Counts progress and notices an abort. It does nothing while unconnected.
  void Tick() const {
    if (monitor_ != nullptr) monitor_->Tick();
  }

  Audit& audit() { return audit_; }
  Timeline& timeline() { return timeline_; }
  Timeline::Scope Doing(Activity activity, std::string name) { return {timeline_, activity, std::move(name)}; }

 private:
  // The aligned run of `count` ranks, `stride` apart, that holds this one.
  Group& Run(int stride, int count);
  Group& Of(const std::vector<int>& ranks);
  DataGroups Holders(int dp_stride, bool trainable);

  Layout layout_;
  int rank_;
  Timeline timeline_;
  Audit audit_;
  // Every rank connects its groups in this map's order, so none waits for another in a cycle.
  std::map<std::vector<int>, Group> groups_;
  Monitor* monitor_ = nullptr;
  int64_t connections_ = 0;
};

}  // namespace muster
