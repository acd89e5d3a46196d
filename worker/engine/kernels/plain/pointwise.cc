#include <ATen/ATen.h>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/kernels/plain/widen.h"

namespace muster {
namespace {

at::Tensor InverseRootMeanSquare(const at::Tensor& x, double eps) {
  return x.square().mean(-1, /*keepdim=*/true).add_(eps).rsqrt_();
}

at::Tensor InShare(const at::Tensor& labels_T, int64_t size) { return (labels_T >= 0).logical_and_(labels_T < size); }

// ATen has no unsigned 64-bit arithmetic, and its right shift keeps the sign.
at::Tensor ShiftRight(const at::Tensor& x, int bits) {
  return at::bitwise_right_shift(x, bits).bitwise_and_((int64_t{1} << (64 - bits)) - 1);
}

// In place.
at::Tensor MixEach(const at::Tensor& x) {
  x.bitwise_xor_(ShiftRight(x, 30)).mul_(static_cast<int64_t>(kMixFirst));
  x.bitwise_xor_(ShiftRight(x, 27)).mul_(static_cast<int64_t>(kMixSecond));
  return x.bitwise_xor_(ShiftRight(x, 31));
}

at::Tensor KeptByDropout(const DropoutSite& site, const at::Tensor& row_ids_N, int64_t width) {
  const auto step = static_cast<int64_t>(kGoldenRatio);
  const at::Tensor row_keys_N = MixEach(row_ids_N * step + static_cast<int64_t>(site.key));
  const at::Tensor bits_NW = MixEach(
      row_keys_N.unsqueeze(1) + at::arange(site.first_column, site.first_column + width, row_ids_N.options()) * step);
  return ShiftRight(bits_NW, 64 - kUniformBits) >= site.threshold();
}

// [T, K, H] in fp32. A row of zeros after the last is what -1 names.
at::Tensor NamedRows(const at::Tensor& x_NH, const at::Tensor& rows_TK) {
  return Fp32(at::constant_pad_nd(x_NH, {0, 0, 0, 1}).index({rows_TK}));
}

}  // namespace

at::Tensor Kernels::Normalize(NormKind kind, const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                              double eps) const {
  const at::Tensor wide = Fp32(x);
  if (kind == NormKind::kRms) return (wide * InverseRootMeanSquare(wide, eps)).mul_(gain).to(x.scalar_type());
  return at::layer_norm(wide, {x.size(-1)}, Fp32(gain), Fp32(shift), eps).to(x.scalar_type());
}

Normalized Kernels::AddAndNormalize(NormKind kind, const at::Tensor& x, const at::Tensor& addend,
                                    const at::Tensor& gain, const at::Tensor& shift, double eps) const {
  const at::Tensor sum = x + addend;
  return {sum, Normalize(kind, sum, gain, shift, eps)};
}

NormGradients Kernels::NormalizeBackward(NormKind kind, const at::Tensor& dy, const at::Tensor& x,
                                         const at::Tensor& gain, double eps, const at::Tensor& d_residual) const {
  const bool centred = kind == NormKind::kLayer;
  const at::Tensor wide_dy = Fp32(dy);
  const at::Tensor wide = centred ? Fp32(x) - Fp32(x).mean(-1, true) : Fp32(x);
  const at::Tensor inverse = InverseRootMeanSquare(wide, eps);
  const at::Tensor unit = wide * inverse;
  NormGradients gradients{.gain = (wide_dy * unit).flatten(0, -2).sum(0),
                          .shift = centred ? wide_dy.flatten(0, -2).sum(0) : at::Tensor()};
  const at::Tensor dx = wide_dy * Fp32(gain);
  dx.addcmul_(unit, (dx * unit).mean(-1, true), -1);
  if (centred) dx.sub_(dx.mean(-1, true));
  dx.mul_(inverse);
  dy.copy_(d_residual.defined() ? dx.add_(d_residual) : dx);
  return gradients;
}

at::Tensor Kernels::Activate(ActivationKind kind, const at::Tensor& x_NW) const {
  if (kind == ActivationKind::kGelu) return at::gelu(x_NW, "tanh");
  const at::Tensor x = Fp32(x_NW);
  if (kind == ActivationKind::kFastGelu) return (x * kFastGeluSlope).sigmoid_().mul_(x).to(x_NW.scalar_type());
  const auto halves = x.chunk(2, 1);
  const at::Tensor gate = kind == ActivationKind::kGeGlu ? at::gelu(halves[0], "tanh") : at::silu(halves[0]);
  return gate.mul_(halves[1]).to(x_NW.scalar_type());
}

at::Tensor Kernels::ActivateBackward(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW) const {
  if (kind == ActivationKind::kGelu) return at::gelu_backward(dy_NF, x_NW, "tanh");
  const at::Tensor x = Fp32(x_NW);
  const at::Tensor dy = Fp32(dy_NF);
  // x sigmoid(kx) is silu(kx) / k.
  if (kind == ActivationKind::kFastGelu) return at::silu_backward(dy, x * kFastGeluSlope).to(x_NW.scalar_type());
  const at::Tensor dx = at::empty_like(x);
  const auto halves = x.chunk(2, 1);
  auto d_halves = dx.chunk(2, 1);
  if (kind == ActivationKind::kGeGlu) {
    at::gelu_backward_out(d_halves[0], dy * halves[1], halves[0], "tanh");
    at::mul_out(d_halves[1], dy, at::gelu(halves[0], "tanh"));
  } else {
    at::silu_backward_out(d_halves[0], dy * halves[1], halves[0]);
    at::mul_out(d_halves[1], dy, at::silu(halves[0]));
  }
  return dx.to(x_NW.scalar_type());
}

at::Tensor Kernels::Dropout(const DropoutSite& site, const at::Tensor& x_NW, const at::Tensor& row_ids_N,
                            const at::Tensor& bias_W, const at::Tensor& residual_NW) const {
  if (site.rate == 0 && !bias_W.defined()) return residual_NW.defined() ? x_NW + residual_NW : x_NW;
  at::Tensor y = bias_W.defined() ? Fp32(x_NW) + bias_W : Fp32(x_NW);
  if (site.rate > 0) y = y * KeptByDropout(site, row_ids_N, x_NW.size(1)) * (1 / (1 - site.rate));
  return (residual_NW.defined() ? y.add_(residual_NW) : y).to(x_NW.scalar_type());
}

void Kernels::ApplyRope(const at::Tensor& x_TAD, const Angles& angles, Turn turn) const {
  const at::Tensor cos = angles.cos_PJ.index_select(0, angles.positions_T).unsqueeze(1);
  const at::Tensor sin = angles.sin_PJ.index_select(0, angles.positions_T).unsqueeze(1);
  const int sign = turn == Turn::kForward ? 1 : -1;
  const auto halves = x_TAD.chunk(2, 2);
  const at::Tensor first = (halves[0] * cos).addcmul_(halves[1], sin, -sign);
  halves[1].copy_((halves[1] * cos).addcmul_(halves[0], sin, sign));
  halves[0].copy_(first);
}

at::Tensor Kernels::CombineRows(const at::Tensor& x_NH, const at::Tensor& rows_TK, const at::Tensor& weights_TK,
                                const at::Tensor& start_TH) const {
  const at::Tensor named_TKH = NamedRows(x_NH, rows_TK);
  const at::Tensor sum_TH = (weights_TK.defined() ? named_TKH.mul_(weights_TK.unsqueeze(2)) : named_TKH).sum(1);
  return (start_TH.defined() ? sum_TH.add_(start_TH) : sum_TH).to(x_NH.scalar_type());
}

std::array<at::Tensor, 2> Kernels::CombineRowsBackward(const at::Tensor& dy_TH, const at::Tensor& x_NH,
                                                       const at::Tensor& rows_TK, const at::Tensor& weights_TK) const {
  const at::Tensor dy_T1H = Fp32(dy_TH).unsqueeze(1);
  // As above, -1 names a spare row.
  const at::Tensor dx = x_NH.new_empty({x_NH.size(0) + 1, x_NH.size(1)});
  dx.index_put_({std::optional(rows_TK)}, (dy_T1H * weights_TK.unsqueeze(2)).to(x_NH.scalar_type()));
  return {dx.narrow(0, 0, x_NH.size(0)), NamedRows(x_NH, rows_TK).mul_(dy_T1H).sum(2)};
}

at::Tensor Kernels::SummarizeLogits(const at::Tensor& logits_TV, const at::Tensor& labels_T) const {
  const int64_t size = logits_TV.size(1);
  const at::Tensor target = Fp32(logits_TV.gather(1, labels_T.clamp(0, size - 1).unsqueeze(1)).squeeze(1));
  return at::stack({Fp32(logits_TV).logsumexp(1), at::where(InShare(labels_T, size), target, 0)}, 1);
}

void Kernels::LogitsToGradient(const at::Tensor& logits_TV, const at::Tensor& labels_T, const at::Tensor& log_sum_T,
                               const at::Tensor& weight_T, float z_weight) const {
  const int64_t size = logits_TV.size(1);
  const at::Tensor wide = Fp32(logits_TV).sub_(log_sum_T.unsqueeze(1)).exp_();
  wide.mul_((1 + 2 * z_weight * log_sum_T).unsqueeze(1));
  wide.scatter_add_(1, labels_T.clamp(0, size - 1).unsqueeze(1), -Fp32(InShare(labels_T, size)).unsqueeze(1));
  logits_TV.copy_(wide.mul_(weight_T.unsqueeze(1)));
}

}  // namespace muster
