#include "worker/engine/model/parts.h"

#include <ATen/ATen.h>

namespace muster {
namespace {

at::Tensor ByExpert(const at::Tensor& stacked, const RowGroups& experts) {
  return stacked.unflatten(0, {experts ? experts.ends_G().numel() : 1, -1});
}

at::Tensor GemmRows(const at::Tensor& x_TK, const at::Tensor& by_GKN, const RowGroups& experts,
                    const at::Tensor& into) {
  if (experts) return KernelsFor(x_TK).GroupedGemm(x_TK, by_GKN, experts);
  at::Tensor out_TN = into.defined() ? into : x_TK.new_empty({x_TK.size(0), by_GKN.size(2)});
  KernelsFor(x_TK).Gemm(x_TK, by_GKN[0], out_TN, Write::kReplace);
  return out_TN;
}

}  // namespace

Linear Linear::ColumnParallel(const Scope& scope, const std::vector<std::string>& names) {
  const auto declare = [&](const char* suffix) {
    std::vector<std::string> tensors = names;
    for (std::string& name : tensors) name += suffix;
    return scope.Declare(tensors);
  };
  const Weight weight = declare(".weight");
  return Linear(weight, declare(".bias"));
}

Linear Linear::RowParallel(const Scope& scope, const std::string& name) {
  return Linear(scope.Declare({name + ".weight"}));
}

at::Tensor Linear::forward(const at::Tensor& x_TI, const RowGroups& experts, const at::Tensor& into) const {
  const at::Tensor y_TO = GemmRows(x_TI, ByExpert(weight_.value(), experts).mT(), experts, into);
  return bias_ ? y_TO.add_(bias_.value()) : y_TO;
}

at::Tensor Linear::backward(const at::Tensor& dy_TO, const at::Tensor& x_TI, WeightGradients& gradients,
                            const RowGroups& experts, const at::Tensor& into) const {
  gradients.Add(weight_, [weight = weight_, dy_TO, x_TI, experts] {
    const auto [grad, write] = weight.WholeGrad();
    if (!experts) return KernelsFor(grad).Gemm(dy_TO.t(), x_TI, grad, write);
    KernelsFor(grad).GemmWithinGroups(dy_TO, x_TI, experts, ByExpert(grad, experts), write);
  });
  if (bias_) AddBiasGradient(bias_, dy_TO, gradients);
  return GemmRows(dy_TO, ByExpert(weight_.value(), experts), experts, into);
}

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

void AddBiasGradient(const Weight& bias, const at::Tensor& dy_TO, WeightGradients& gradients) {
  gradients.Add(bias, [bias, sum = dy_TO.sum(0, /*keepdim=*/false, at::kFloat)] { bias.grad().add_(sum); });
}

}  // namespace muster
