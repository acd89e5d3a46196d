// What a layer is built with: its spec in the model's description, and a way to declare the tensors that it lists.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/model/description.h"
#include "worker/engine/parallel/bucket.h"
#include "worker/engine/parallel/tensor_axis.h"

namespace muster {

// How the model is computed, as opposed to what it is.
struct ComputeConfig {
  uint64_t seed = 0;
  at::ScalarType type = at::kFloat;
  bool softmax_in_compute_type = false;
  RecomputeMode recompute = RecomputeMode::kNone;
  // Gives a block's matrices buckets of their own, for an optimiser that keeps other state for them.
  bool matrices_apart = false;
};

struct Scope {
  const Architecture& model;
  const ComputeConfig& compute;
  Mesh& mesh;
  const LayerSpec& layer;
  int block = 0;
  std::function<Bucket&(const TensorSpec&, bool trainable)> bucket_for;
  // The start of the patterns that `Declare` looks for.
  std::string prefix;

  Scope Inside(const std::string& name) const { return At(prefix + name + "."); }
  Scope At(std::string other_prefix) const;
  TensorAxis axis() const { return {mesh.tensor(), mesh.layout().sequence}; }
  DropoutSite DropoutAt(const std::string& name, double rate) const;

  // Null if the layer has none of that name.
  const TensorSpec* Find(const std::string& name) const;
  bool Trains(const TensorSpec& tensor) const;
  // This rank's range of one of its dims.
  Range OwnRange(const TensorSpec& tensor, int dim) const;

  // This rank's shares of those of `names` that the layer has, stacked along dim 0. An expert's are repeated for each
  // of the rank's experts. Empty if the layer has none of them. REQUIRES: all train, or none does.
  Weight Declare(const std::vector<std::string>& names) const;
  // The same for the layer's tensors of one role.
  Weight Declare(Role role) const;
};

}  // namespace muster
