#include "worker/kernels/pointwise.h"

#include <ATen/ATen.h>

namespace muster {
namespace {

constexpr double kFastGeluSlope = 1.702;

at::Tensor Fp32(const at::Tensor& x) { return x.to(at::kFloat); }

at::Tensor InverseRootMeanSquare(const at::Tensor& x_NW, double eps) {
  return x_NW.square().mean(-1, /*keepdim=*/true).add_(eps).rsqrt_();
}

at::Tensor InShare(const at::Tensor& labels_T, int64_t size) { return (labels_T >= 0).logical_and_(labels_T < size); }

}  // namespace

at::Tensor Normalize(NormKind kind, const at::Tensor& x_NW, const at::Tensor& gain, const at::Tensor& shift,
                     double eps) {
  const at::Tensor x = Fp32(x_NW);
  if (kind == NormKind::kRms) return (x * InverseRootMeanSquare(x, eps)).to(x_NW.scalar_type()).mul_(gain);
  return at::layer_norm(x, {x.size(-1)}, Fp32(gain), Fp32(shift), eps).to(x_NW.scalar_type());
}

NormGradients NormalizeBackward(NormKind kind, const at::Tensor& dy_NW, const at::Tensor& x_NW, const at::Tensor& gain,
                                double eps) {
  const bool centred = kind == NormKind::kLayer;
  const at::Tensor dy = Fp32(dy_NW);
  const at::Tensor x = centred ? Fp32(x_NW) - Fp32(x_NW).mean(-1, true) : Fp32(x_NW);
  const at::Tensor inverse = InverseRootMeanSquare(x, eps);
  const at::Tensor unit = x * inverse;
  at::Tensor dx = dy * Fp32(gain);
  dx.addcmul_(unit, (dx * unit).mean(-1, true), -1);
  if (centred) dx.sub_(dx.mean(-1, true));
  return {.input = dx.mul_(inverse).to(x_NW.scalar_type()),
          .gain = (dy * unit).sum(0),
          .shift = centred ? dy.sum(0) : at::Tensor()};
}

at::Tensor Activate(ActivationKind kind, const at::Tensor& x_NW) {
  if (kind == ActivationKind::kGelu) return at::gelu(x_NW, "tanh");
  const at::Tensor x = Fp32(x_NW);
  if (kind == ActivationKind::kFastGelu) return (x * kFastGeluSlope).sigmoid_().mul_(x).to(x_NW.scalar_type());
  const auto halves = x.chunk(2, 1);
  return at::silu(halves[0]).mul_(halves[1]).to(x_NW.scalar_type());
}

at::Tensor ActivateBackward(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW) {
  if (kind == ActivationKind::kGelu) return at::gelu_backward(dy_NF, x_NW, "tanh");
  const at::Tensor x = Fp32(x_NW);
  const at::Tensor dy = Fp32(dy_NF);
  // x sigmoid(kx) is silu(kx) / k.
  if (kind == ActivationKind::kFastGelu) return at::silu_backward(dy, x * kFastGeluSlope).to(x_NW.scalar_type());
  const at::Tensor dx = at::empty_like(x);
  const auto halves = x.chunk(2, 1);
  auto d_halves = dx.chunk(2, 1);
  at::silu_backward_out(d_halves[0], dy * halves[1], halves[0]);
  at::mul_out(d_halves[1], dy, at::silu(halves[0]));
  return dx.to(x_NW.scalar_type());
}

at::Tensor Rotate(const at::Tensor& x_TAD, const at::Tensor& cos_TJ, const at::Tensor& sin_TJ) {
  const at::Tensor cos = cos_TJ.unsqueeze(1);
  const at::Tensor sin = sin_TJ.unsqueeze(1);
  const auto in = Fp32(x_TAD).chunk(2, 2);
  const at::Tensor turned = at::empty(x_TAD.sizes(), cos.options());
  auto out = turned.chunk(2, 2);
  at::mul_out(out[0], in[0], cos).addcmul_(in[1], sin, -1);
  at::mul_out(out[1], in[1], cos).addcmul_(in[0], sin);
  return turned.to(x_TAD.scalar_type());
}

at::Tensor SummarizeLogits(const at::Tensor& logits_TV, const at::Tensor& labels_T) {
  const int64_t size = logits_TV.size(1);
  const at::Tensor target = logits_TV.gather(1, labels_T.clamp(0, size - 1).unsqueeze(1)).squeeze(1);
  return at::stack({logits_TV.logsumexp(1), at::where(InShare(labels_T, size), target, 0)}, 1);
}

void LogitsToGradient(const at::Tensor& logits_TV, const at::Tensor& labels_T, const at::Tensor& log_sum_T,
                      const at::Tensor& weight_T) {
  const int64_t size = logits_TV.size(1);
  logits_TV.sub_(log_sum_T.unsqueeze(1)).exp_();
  logits_TV.scatter_add_(1, labels_T.clamp(0, size - 1).unsqueeze(1), -Fp32(InShare(labels_T, size)).unsqueeze(1));
  logits_TV.mul_(weight_T.unsqueeze(1));
}

}  // namespace muster
