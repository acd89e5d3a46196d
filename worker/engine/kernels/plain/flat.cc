#include <ATen/ATen.h>

#include "worker/engine/kernels/kernels.h"

namespace muster {
namespace {

// `grad` is unscaled and clipped.
void AdvanceMoments(const AdamState& state, const AdamTerms& terms, const at::Tensor& grad) {
  state.m.mul_(terms.beta1).add_(grad, 1 - terms.beta1);
  state.v.mul_(terms.beta2).addcmul_(grad, grad, 1 - terms.beta2);
}

at::Tensor DirectionFromMoments(const AdamState& state, const AdamTerms& terms, double decay) {
  const at::Tensor root = (state.v / terms.correction2).sqrt_().add_(terms.eps);
  return (state.m / terms.correction1).div_(root).add_(state.weight, decay);
}

}  // namespace

at::Tensor Kernels::SumsOfSquares(const at::Tensor& x, std::span<const Range> ranges) const {
  at::Tensor sums = x.new_empty({std::ssize(ranges)}, at::kDouble);
  for (int64_t index = 0; const auto [start, size] : ranges) {
    sums[index++].copy_(at::linalg_vector_norm(x.narrow(0, start, size), 2, {}, /*keepdim=*/false, at::kDouble));
  }
  return sums.square_();
}

at::Tensor Kernels::SumOfBits(const at::Tensor& x) const { return x.view(at::kInt).sum(at::kLong); }

at::Tensor Kernels::AdamUpdate(const AdamState& state, const AdamTerms& terms, std::span<const AdamRun> runs,
                               const at::Tensor& rounded) const {
  at::Tensor bits = state.weight.new_zeros({2}, at::kLong);
  for (const AdamRun& run : runs) {
    const AdamState part = state.Part(run.range);
    const auto bits_of_part = [&] { return SumOfBits(part.weight) + SumOfBits(part.m) + SumOfBits(part.v); };
    bits[0].add_(bits_of_part());
    AdvanceMoments(part, terms, part.grad * terms.grad_factor);
    part.weight.add_(DirectionFromMoments(part, terms, run.decay), -run.rate);
    if (rounded.defined()) rounded.narrow(0, run.range.start, run.range.size).copy_(part.weight);
    bits[1].add_(bits_of_part());
  }
  return bits;
}

at::Tensor Kernels::AdamDirection(const AdamState& state, const AdamTerms& terms, double decay,
                                  const at::Tensor& grad_factor) const {
  const AdamState trial{state.weight, state.grad, state.m.clone(), state.v.clone()};
  AdvanceMoments(trial, terms, state.grad * grad_factor);
  return DirectionFromMoments(trial, terms, decay);
}

}  // namespace muster
