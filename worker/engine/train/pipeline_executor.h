// Runs a rank's list of actions over its stages. It is the one place that orders weights' gathers, passes,
// transfers between stages and gradients' reductions.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "common/model/schedule.h"
#include "worker/engine/model/transformer.h"

namespace muster {

// One for each step.
class PipelineExecutor {
 public:
  // `passes` has the pieces of each micro-batch. `stream` describes the tensors that pass between stages.
  PipelineExecutor(Transformer& model, Mesh& mesh, std::vector<std::vector<Pass>> passes, RecomputeMode recompute,
                   int64_t hidden, at::TensorOptions stream);

  // Afterwards each bucket's shard of the gradient is summed over all ranks that add to it. The other two
  // are those of BucketPasses.
  void Train(const Schedule& schedule, int64_t logical_micro_batches, int rotation);
  void Evaluate(const Schedule& schedule);
  // The first micro-batch through a model of one stage. Returns what the head gives.
  at::Tensor Decode();

 private:
  // One tensor for each piece of the micro-batch.
  using Pieces = std::vector<at::Tensor>;
  using Streams = std::vector<Stream>;
  // For each layer, the backward of each piece.
  using Backwards = std::vector<std::vector<decltype(Layer::Result::backward)>>;

  struct UnitTrace {
    Backwards backwards;
    // Kept in place of the backwards, under full recompute.
    Streams input;
    WeightGradients gradients;
  };

  // A micro-batch at a stage.
  struct Visit {
    std::vector<UnitTrace> units;
    // The tensor that is on its way in, and the one that is ready to leave.
    Pending arriving;
    at::Tensor leaving;
  };

  void Run(const Schedule& schedule);
  Pieces Forward(const Action& action, const Pieces& in);
  Pieces Backward(const Action& action, Pieces dy);
  void AddDeferredGradients(const Action& action);
  Streams ForwardUnit(Unit& unit, Streams x, std::span<const Pass> passes, RecomputeMode recompute,
                      Backwards* backwards);
  Pieces BackwardUnit(Backwards backwards, Pieces dy, WeightGradients& gradients);
  void CloseGradients(const Unit& unit);
  void SumGradients();
  Visit& VisitOf(const Action& action) { return visits_[{action.stage, action.micro_batch}]; }

  Transformer& model_;
  Mesh& mesh_;
  std::vector<std::vector<Pass>> passes_;
  RecomputeMode recompute_;
  int64_t hidden_;
  at::TensorOptions stream_;
  bool training_ = false;
  bool deferring_ = false;
  std::map<std::pair<int, int>, Visit> visits_;
  // Those whose reductions are under way.
  std::vector<Bucket*> reducing_;
};

}  // namespace muster
