// Passes over the flat, contiguous fp32 buffers of training state.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace muster {

// A scalar in fp64 on x's device, which no finite fp32 values can overflow.
at::Tensor SumOfSquares(const at::Tensor& x);

// An int64 scalar on x's device: the sum of the elements' bit patterns. It is as fast as reading them.
at::Tensor SumOfBits(const at::Tensor& x);

// m = b1 m + (1 - b1) g, v = b2 v + (1 - b2) g^2, and the direction u = (m / c1) / (sqrt(v / c2) + eps) + decay w.
struct AdamTerms {
  // Multiplies the stored gradient: it undoes the loss scale and clips.
  double grad_factor = 1;
  double beta1 = 0;
  double beta2 = 0;
  double correction1 = 1;
  double correction2 = 1;
  double eps = 0;
  double decay = 0;
};

struct AdamState {
  at::Tensor weight;
  at::Tensor grad;
  at::Tensor m;
  at::Tensor v;
};

// The direction that an update would take. It changes nothing.
at::Tensor AdamDirection(const AdamState& state, const AdamTerms& terms);

// Advances the moments and moves the weights by -rate * u: on the CPU, in one pass.
void AdamUpdate(const AdamState& state, const AdamTerms& terms, double rate);
// The same from ATen's own operators, as other devices do it.
void PlainAdamUpdate(const AdamState& state, const AdamTerms& terms, double rate);

}  // namespace muster
