#include "worker/engine/model/qk_norm.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace muster {

QkNorm::QkNorm(const Scope& scope, int64_t heads)
    : norm_(scope, NormKind::kRms),
      gain_(scope.Declare({"weight"})),
      eps_(scope.model.norm_eps),
      all_heads_together_(scope.model.qk_norm_place == QkNormPlace::kProjection),
      ranks_(&scope.mesh.tensor()),
      columns_of_all_ranks_(std::max<int64_t>(heads, ranks_->size()) * scope.model.head_dim) {}

at::Tensor QkNorm::MeanOverRanks(const at::Tensor& x) const {
  return ranks_->AllReduce(x.sum(-1, /*keepdim=*/true)).Wait() / columns_of_all_ranks_;
}

at::Tensor QkNorm::forward(const at::Tensor& x_TXD) const {
  if (!SpansRanks()) return norm_.forward(AsNormed(x_TXD)).view_as(x_TXD);
  const at::Tensor x_TW = x_TXD.flatten(1).to(at::kFloat);
  const at::Tensor inverse_T1 = (MeanOverRanks(x_TW.square()) + eps_).rsqrt();
  return (x_TW * inverse_T1).mul_(norm_.Gain()).to(x_TXD.scalar_type()).view_as(x_TXD);
}

// Ranks that hold the same head each have a part of its gradient, and each makes a part of the input's.
void QkNorm::backward(const at::Tensor& dy_TXD, const at::Tensor& x_TXD, WeightGradients& gradients) const {
  if (!SpansRanks()) {
    norm_.backward(AsNormed(dy_TXD), AsNormed(x_TXD), /*counts=*/true, gradients);
    return;
  }
  const at::Tensor x_TW = x_TXD.flatten(1).to(at::kFloat);
  const at::Tensor dy_TW = dy_TXD.flatten(1).to(at::kFloat);
  const at::Tensor d_unit_TW = dy_TW * norm_.Gain();
  const at::Tensor means_2T1 = MeanOverRanks(at::stack({x_TW.square(), d_unit_TW * x_TW}));
  const at::Tensor inverse_T1 = (means_2T1[0] + eps_).rsqrt();
  const at::Tensor unit_TW = x_TW * inverse_T1;
  gradients.Add(gain_, [gain = gain_, sum = (dy_TW * unit_TW).sum(0)] { gain.grad().add_(sum); });
  dy_TXD.flatten(1).copy_((d_unit_TW - unit_TW * (means_2T1[1] * inverse_T1)) * inverse_T1);
}

}  // namespace muster
