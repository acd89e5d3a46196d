// AdamW and LAMB over a rank's shards. Nothing here communicates: it gives terms for the caller to sum over ranks.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "worker/kernels/kernels.h"
#include "worker/optim/rules.h"
#include "worker/parallel/bucket.h"
#include "worker/parallel/host_copy.h"

namespace muster {

// What an update needs besides the gradients.
struct UpdateInputs {
  int64_t updates_before = 0;
  double loss_scale = 1;
  // Unscaled, and before clipping.
  double grad_norm = 0;
};

class Optimizer {
 public:
  // `logical` lists the whole model's parameters, and numbers them for the vectors below.
  Optimizer(std::deque<Bucket>& buckets, const std::vector<Parameter>& logical);

  size_t parameter_count() const { return numbers_.size(); }

  // For each parameter, the sum of the squares of the scaled gradient's elements that this rank owns.
  std::vector<double> GradientSquares() const;

  // For each parameter, two such sums: of its weights, and of the direction that Update would take.
  std::vector<double> TrustSquares(const OptimizerConfig& config, const UpdateInputs& inputs);

  // `trust_squares` is the sum of the above over all ranks for LAMB, and is not read otherwise.
  void Update(const OptimizerConfig& config, const UpdateInputs& inputs, std::span<const double> trust_squares);

 private:
  size_t NumberOf(const Segment& segment) const { return numbers_.at(segment.slice.name); }
  // Where the master weights are. With offload, each piece's gradient comes to the host while the one before is used.
  void ForEachPiece(const Bucket& bucket, const std::vector<Segment>& segments,
                    const std::function<void(const Segment&, const AdamState&)>& use);

  std::deque<Bucket>& buckets_;
  std::unordered_map<std::string, size_t> numbers_;
  std::optional<Downloads> downloads_;
};

}  // namespace muster
