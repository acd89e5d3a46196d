// Evens the experts' load with no loss term (Wang et al., 2024): each selection bias moves by a fixed amount, up if its
// expert was chosen less often than the mean, and down if more.
#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <span>

#include "worker/engine/parallel/bucket.h"

namespace muster {

// `choices` has, for each block, how many tokens of the global batch chose each expert. `state_bits` is what
// Optimizer::Update returned, and is kept true.
void MoveSelectionBiases(std::deque<Bucket>& buckets, const MoeConfig& config, std::span<const double> choices,
                         const at::Tensor& state_bits);

}  // namespace muster
