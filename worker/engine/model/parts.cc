#include "worker/engine/model/parts.h"

#include <ATen/ATen.h>

namespace muster {

Norm::Norm(const Scope& scope, NormKind kind, std::optional<double> eps)
    : kind_(kind),
      eps_(eps.value_or(scope.model.norm_eps)),
      zero_centered_(scope.model.zero_centered_norms),
      gain_(scope.Declare({"weight"})),
      shift_(scope.Declare({"bias"})) {}

at::Tensor Norm::Gain() const { return zero_centered_ ? gain_.value() + 1 : gain_.value(); }

at::Tensor Norm::forward(const at::Tensor& x) const {
  return KernelsFor(x).Normalize(kind_, x, Gain(), shift_ ? shift_.value() : at::Tensor(), eps_);
}

Normalized Norm::forward(const Stream& stream) const {
  const auto& [x, addend] = stream;
  if (!addend.defined()) return {x, forward(x)};
  return KernelsFor(x).AddAndNormalize(kind_, x, addend, Gain(), shift_ ? shift_.value() : at::Tensor(), eps_);
}

at::Tensor Norm::backward(const at::Tensor& dy, const at::Tensor& x, bool counts, WeightGradients& gradients,
                          const at::Tensor& d_residual) const {
  const NormGradients found = KernelsFor(x).NormalizeBackward(kind_, dy, x, Gain(), eps_, d_residual);
  if (counts) gradients.Add(gain_, [this, gain = found.gain] { gain_.grad().add_(gain); });
  if (counts && shift_) gradients.Add(shift_, [this, shift = found.shift] { shift_.grad().add_(shift); });
  return dy;
}

void AddRowGradients(const Weight& table, const at::Tensor& index_T, const at::Tensor& dy_TH,
                     WeightGradients& gradients) {
  gradients.Add(table, [=] { table.grad().index_add_(0, index_T, dy_TH.to(at::kFloat)); });
}

}  // namespace muster
