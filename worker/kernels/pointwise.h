// The operations on one token at a time, each with its backward. All compute in fp32 and return their input's type.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace muster {

enum class NormKind { kRms, kLayer };

// Over the last dim. `shift` is undefined for an RMS norm.
at::Tensor Normalize(NormKind kind, const at::Tensor& x_NW, const at::Tensor& gain, const at::Tensor& shift,
                     double eps);

struct NormGradients {
  at::Tensor input;
  // In fp32.
  at::Tensor gain;
  at::Tensor shift;
};

NormGradients NormalizeBackward(NormKind kind, const at::Tensor& dy_NW, const at::Tensor& x_NW, const at::Tensor& gain,
                                double eps);

enum class ActivationKind { kSwiGlu, kGelu, kFastGelu };

// SwiGLU takes the gate in the first half of the columns and the value in the second.
at::Tensor Activate(ActivationKind kind, const at::Tensor& x_NW);
at::Tensor ActivateBackward(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW);

// Turns each pair (j, j + D/2) of every head by its token's angle j. With the sines negated it is its own backward.
at::Tensor Rotate(const at::Tensor& x_TAD, const at::Tensor& cos_TJ, const at::Tensor& sin_TJ);

// Cross-entropy over a share of the vocabulary, in two halves with an exchange between them. `labels_T` counts from
// the share's start, and lies outside it where the target is another rank's.
//
// Returns [T, 2]: the log of the sum of exponentials, and the target's logit or 0.
at::Tensor SummarizeLogits(const at::Tensor& logits_TV, const at::Tensor& labels_T);
// Turns fp32 logits into weight * (softmax - one-hot), in place.
void LogitsToGradient(const at::Tensor& logits_TV, const at::Tensor& labels_T, const at::Tensor& log_sum_T,
                      const at::Tensor& weight_T);

}  // namespace muster
