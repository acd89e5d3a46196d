#include "worker/kernels/flat.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <functional>

#include "worker/kernels/loops.h"

namespace muster {
namespace {

constexpr int64_t kGrain = 1 << 15;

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

at::Tensor SumOfSquares(const at::Tensor& x) {
  if (!x.is_cpu()) return at::linalg_vector_norm(x, 2, {}, /*keepdim=*/false, at::kDouble).square_();
  const float* data = x.const_data_ptr<float>();
  const auto sum_range = [=](int64_t from, int64_t to, double) { return loops::SumOfSquares(data + from, to - from); };
  return at::scalar_tensor(at::parallel_reduce(0, x.numel(), kGrain, 0.0, sum_range, std::plus<>()), at::kDouble);
}

at::Tensor SumOfBits(const at::Tensor& x) {
  if (!x.is_cpu()) return x.view(at::kInt).sum(at::kLong);
  return at::scalar_tensor(loops::SumOfBits(x.const_data_ptr<float>(), x.numel()), at::kLong);
}

at::Tensor AdamDirection(const AdamState& state, const AdamTerms& terms) {
  const AdamState trial{state.weight, state.grad, state.m.clone(), state.v.clone()};
  AdvanceMoments(trial, terms);
  return DirectionFromMoments(trial, terms);
}

void PlainAdamUpdate(const AdamState& state, const AdamTerms& terms, double rate) {
  AdvanceMoments(state, terms);
  state.weight.add_(DirectionFromMoments(state, terms), -rate);
}

void AdamUpdate(const AdamState& state, const AdamTerms& terms, double rate) {
  if (!state.weight.is_cpu()) return PlainAdamUpdate(state, terms, rate);
  const loops::AdamFactors factors{.grad = static_cast<float>(terms.grad_factor),
                                   .keep_m = static_cast<float>(terms.beta1),
                                   .add_m = static_cast<float>(1 - terms.beta1),
                                   .keep_v = static_cast<float>(terms.beta2),
                                   .add_v = static_cast<float>(1 - terms.beta2),
                                   .unbias_m = static_cast<float>(1 / terms.correction1),
                                   .unbias_v = static_cast<float>(1 / terms.correction2),
                                   .eps = static_cast<float>(terms.eps),
                                   .decay = static_cast<float>(terms.decay),
                                   .rate = static_cast<float>(rate)};
  float* weight = state.weight.mutable_data_ptr<float>();
  const float* grad = state.grad.const_data_ptr<float>();
  float* m = state.m.mutable_data_ptr<float>();
  float* v = state.v.mutable_data_ptr<float>();
  at::parallel_for(0, state.weight.numel(), kGrain, [&](int64_t from, int64_t to) {
    loops::Adam(factors, to - from, grad + from, weight + from, m + from, v + from);
  });
}

}  // namespace muster
