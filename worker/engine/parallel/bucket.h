// The flat buffers that hold one layer's parameters, gradients and optimiser state, and all that ZeRO does to them.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/model/description.h"
#include "worker/engine/comm/group.h"
#include "worker/engine/kernels/terms.h"
#include "worker/engine/parallel/gradient_sum.h"
#include "worker/engine/parallel/mesh.h"
#include "worker/engine/state/slice.h"

namespace muster {

struct Parameter {
  // This rank's box of the logical tensor.
  Slice slice;
  Role role = Role::kMatrix;
  int block = 0;
  bool decays = false;
  // The first values: normal around `init_mean`, or uniform within the bound, or just the mean where both are 0.
  float init_mean = 0;
  float init_deviation = 0;
  float init_bound = 0;
  // The tensor ranks that hold the same box, if any. Each adds a part of the gradient, and the parts are summed.
  Group* copies = nullptr;
};

class Bucket;

// A layer's handle on a parameter, or on several stacked along dim 0. Ask it afresh in each pass: under ZeRO the
// memory comes and goes.
class Weight {
 public:
  Weight() = default;
  Weight(Bucket* bucket, size_t block, int64_t offset, Shape shape)
      : bucket_(bucket), block_(block), offset_(offset), shape_(std::move(shape)) {}

  explicit operator bool() const { return bucket_ != nullptr; }
  const Shape& shape() const { return shape_; }
  bool trainable() const;
  at::Tensor value() const;
  // In fp32. Add to it. REQUIRES: trainable().
  at::Tensor grad() const;
  // The same for a caller that writes every element, and so spares the first pass filling it with zeros.
  std::pair<at::Tensor, Write> WholeGrad() const;
  Weight Rows(int64_t first, int64_t count) const;

 private:
  at::Tensor In(const at::Tensor& buffer) const { return buffer.narrow(0, offset_, ElementCount(shape_)).view(shape_); }

  Bucket* bucket_ = nullptr;
  size_t block_ = 0;
  int64_t offset_ = 0;
  Shape shape_;
};

// The part of one parameter that lies in a rank's shard of a bucket.
struct Segment {
  const Parameter* parameter = nullptr;
  Slice slice;
  // Where it starts in the shard.
  int64_t offset = 0;

  Range range() const { return {offset, slice.flat_size}; }
  at::Tensor In(const at::Tensor& shard) const { return shard.narrow(0, offset, slice.flat_size); }
};

struct BucketOptions {
  at::ScalarType type = at::kFloat;
  DataGroups holders;
  // The stages that hold the same bucket, as the two ends of a pipeline hold a tied table.
  Group* tied = nullptr;
  int zero = 0;
  bool offload = false;
  // Otherwise there are only the weights that layers read: no gradient, master copy or optimiser state.
  bool trainable = true;
};

// The buffers are cut into equal shards among `holders.shard`. A rank keeps master weights and optimiser state for
// its own shard alone; with ZeRO 2 the same holds for gradients between micro-batches, and with ZeRO 3 for weights.
// A shard consists of whole cells, which are the same however few ranks do the work of the logical ones.
class Bucket {
 public:
  explicit Bucket(const BucketOptions& options);
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;

  // Declaring allocates nothing. Ranks that share any parameter of a bucket must declare boxes of the same sizes.
  // Declaring the same parameters again gives the same Weight.
  Weight Declare(const std::vector<Parameter>& stacked);
  const std::vector<Parameter>& parameters() const { return parameters_; }

  // The elements of all shards.
  int64_t whole_size() const { return shard_size() * shards(); }
  int shards() const { return options_.holders.shard->size(); }
  const Group& replicas() const { return *options_.holders.replica; }
  // Before allocating: has ZeRO 3 gather the weights once a step and keep them, as ZeRO 2 does.
  void KeepGathered() { options_.zero = std::min(options_.zero, 2); }

  // All of this rank's shard.
  std::vector<Segment> Held() const;
  // The part of it that this rank answers for. Over all ranks, these hold each logical element once.
  std::vector<Segment> Owned() const;
  // The same, cut where cells end. Sums over these pieces are the same on fewer ranks.
  std::vector<Segment> OwnedByCell() const;
  // How many ranks hold each element of the segment, and whether this is the first of them.
  int CountCopies(const Segment& segment) const;
  bool HoldsFirstCopy(const Segment& segment) const;

  void AllocateWeights(at::Device device);
  // Gradients and the optimiser's state, after the weights.
  void AllocateForTraining(size_t state_tensors);

  bool offloads() const { return options_.offload; }
  // This rank's shard, in fp32. With offload, all but the gradient are in host memory.
  const at::Tensor& master() const { return master_; }
  const std::vector<at::Tensor>& optimizer_state() const { return optimizer_state_; }
  const at::Tensor& shard_grad() const { return shard_grad_; }
  // The shard of the weights that layers read, unless that is `master()` itself. A frozen bucket is filled here.
  at::Tensor compute_copy() const;

  // Int64 scalars: the sums of the bits of this rank's shard of the weights that layers read, and of all shards.
  // The second is undefined unless they have been gathered and are kept.
  at::Tensor BitsOfShard() const;
  at::Tensor BitsOfGathered() const;

  // After `master()` has changed. A caller that has changed `compute_copy()` too needs only DropPending.
  // It is local: the other shards are gathered when they are next needed.
  void PublishWeights();
  void PrefetchWeights();
  // Weight::value() works between these two.
  void AcquireWeights();
  void ReleaseWeights();

  void BeginStep(const BucketPasses& passes);
  // Weight::grad() works between these two. Closing starts a reduction if one is due, and says whether it did.
  // That holds memory until FinishReduction.
  void OpenGradient();
  bool CloseGradient();
  void FinishReduction();
  // Once the reduction is finished: starts the sums over replicas of a ZeRO shard, and then over tied stages.
  Pending SumOverReplicas();
  Pending SumOverTiedStages();

  // Forgets gathered weights, and what a failed generation left in flight.
  // The master weights, optimiser state and reduced gradient stay.
  void DropPending();

 private:
  friend class Weight;

  // What one call of Declare laid out.
  struct Block {
    std::string first_name;
    int64_t offset = 0;
    int64_t size = 0;
    // Until then, its part of `grad_` holds whatever was there before.
    bool has_gradient = false;
  };

  void ForgetGradient();
  void ZeroWhatHasNoGradient();
  int64_t cell_size() const;
  int64_t shard_size() const;
  int64_t shard_start() const { return shard_size() * options_.holders.shard->index(); }
  at::Tensor OwnPart(const at::Tensor& whole) const { return whole.narrow(0, shard_start(), shard_size()); }
  // Among the tensor ranks and stages of one data replica.
  bool IsFirstInReplica(const Segment& segment) const;
  // Of the range `start` to `end` of the shard.
  std::vector<Segment> SegmentsIn(int64_t start, int64_t end) const;

  BucketOptions options_;
  std::vector<Parameter> parameters_;
  std::vector<int64_t> offsets_;
  std::vector<Block> blocks_;
  int64_t declared_size_ = 0;

  at::Tensor weights_;
  at::Tensor shard_weights_;
  at::Tensor master_;
  std::vector<at::Tensor> optimizer_state_;
  at::Tensor grad_;
  at::Tensor shard_grad_;

  // Whether `weights_` is whole and current, or will be once `gather_` is waited for.
  bool gathered_ = false;
  Pending gather_;
  // During a step.
  std::optional<GradientSum> sum_;
};

}  // namespace muster
