#include <ATen/ATen.h>

#include "worker/kernels/kernels.h"

namespace muster {
namespace {

void AdvanceMoments(const AdamState& state, const AdamTerms& terms) {
  const at::Tensor grad = state.grad * terms.grad_factor;
  state.m.mul_(terms.beta1).add_(grad, 1 - terms.beta1);
  state.v.mul_(terms.beta2).addcmul_(grad, grad, 1 - terms.beta2);
}

at::Tensor DirectionFromMoments(const AdamState& state, const AdamTerms& terms) {
  const at::Tensor root = (state.v / terms.correction2).sqrt_().add_(terms.eps);
  return (state.m / terms.correction1).div_(root).add_(state.weight, terms.decay);
}

}  // namespace

at::Tensor Kernels::SumOfSquares(const at::Tensor& x) const {
  return at::linalg_vector_norm(x, 2, {}, /*keepdim=*/false, at::kDouble).square_();
}

at::Tensor Kernels::SumOfBits(const at::Tensor& x) const { return x.view(at::kInt).sum(at::kLong); }

void Kernels::AdamUpdate(const AdamState& state, const AdamTerms& terms, double rate) const {
  AdvanceMoments(state, terms);
  state.weight.add_(DirectionFromMoments(state, terms), -rate);
}

at::Tensor Kernels::AdamDirection(const AdamState& state, const AdamTerms& terms) const {
  const AdamState trial{state.weight, state.grad, state.m.clone(), state.v.clone()};
  AdvanceMoments(trial, terms);
  return DirectionFromMoments(trial, terms);
}

}  // namespace muster
