#include "worker/engine/model/attention.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <numbers>

#include "worker/engine/device/host_copy.h"

namespace muster {
namespace {

// Llama 3 slows the long wavelengths by `factor`, keeps the short ones, and blends those between.
at::Tensor Stretch(const at::Tensor& frequencies, const RopeScaling& scaling) {
  const at::Tensor turns = frequencies * (static_cast<double>(scaling.original_max_positions) / (2 * std::numbers::pi));
  const at::Tensor kept =
      ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1);
  return (1 - kept) * frequencies / scaling.factor + kept * frequencies;
}

class JointProjection : public QkvProjection {
 public:
  explicit JointProjection(const Scope& scope) : qkv_(Linear::ColumnParallel(scope, {"q", "k", "v"})) {}

  Outputs forward(const at::Tensor& x_TH, const Pass& pass) const override { return {qkv_.forward(x_TH, pass)}; }

  at::Tensor backward(const Outputs& d, const at::Tensor& x_TH, const Pass& pass,
                      WeightGradients& gradients) const override {
    return qkv_.backward(d[0], x_TH, gradients, pass);
  }

 private:
  Linear qkv_;
};

// Causal grouped-query attention (GQA). With fewer key/value heads than tensor ranks, the ranks whose queries read a
// head each hold a copy of it.
class Attention : public Branch {
 public:
  Attention(const Scope& scope, std::unique_ptr<QkvProjection> projection, std::shared_ptr<Rotary> rotary)
      : block_(scope.block),
        all_heads_(scope.model.heads),
        head_dim_(scope.model.head_dim),
        heads_(scope.axis().ShareOf(all_heads_)),
        kv_heads_(scope.axis().ShareOf(scope.model.kv_heads, /*head_size=*/1).size),
        softmax_in_compute_type_(scope.compute.softmax_in_compute_type),
        dropout_(scope.DropoutAt("probabilities.dropout", scope.model.attention_dropout)),
        rotary_(std::move(rotary)),
        projection_(std::move(projection)),
        out_(Linear::RowParallel(scope, "out")) {
    if (!scope.model.qk_norm) return;
    for (const char* name : {"q_norm", "k_norm"}) head_norms_.emplace_back(scope.Inside(name), NormKind::kRms);
  }

  Result forward(const at::Tensor& x_TH, const Pass& pass, RecomputeMode recompute) override {
    const QkvProjection::Outputs projected = projection_->forward(x_TH, pass);
    // With no norm to come first, the heads turn in place.
    if (head_norms_.empty()) ApplyRope(Parts(projected), pass, Turn::kForward);
    const Attended mixed = Mix(Parts(projected), pass, /*with_backward=*/recompute == RecomputeMode::kNone);
    return {.output = out_.forward(mixed.out_TAD.flatten(1), pass),
            .backward = [this, &pass, projected, kept = mixed.backward ? mixed : Attended()](
                            const at::Tensor& dy, const at::Tensor& x, WeightGradients& gradients) {
              const Qkv qkv = Parts(projected);
              const Attended mixed = kept.backward ? kept : Mix(qkv, pass, /*with_backward=*/true);
              const at::Tensor d_mixed = out_.backward(dy, mixed.out_TAD.flatten(1), gradients, pass);
              QkvProjection::Outputs d;
              for (const at::Tensor& output : projected) d.push_back(at::empty_like(output));
              const Qkv d_qkv = Parts(d);
              mixed.backward(d_mixed.view_as(mixed.out_TAD), d_qkv);
              ApplyRope(d_qkv, pass, Turn::kBack);
              for (size_t i = 0; i < head_norms_.size(); ++i) {
                head_norms_[i].backward(d_qkv[i], qkv[i], /*counts=*/true, gradients);
              }
              return projection_->backward(d, x, pass, gradients);
            }};
  }

 private:
  Qkv Parts(const QkvProjection::Outputs& projected) const {
    const at::Tensor last_TXD = projected.back().unflatten(1, {-1, head_dim_});
    return {projected.front().unflatten(1, {-1, head_dim_}).narrow(1, 0, heads_.size),
            last_TXD.narrow(1, -2 * kv_heads_, kv_heads_), last_TXD.narrow(1, -kv_heads_, kv_heads_)};
  }

  void ApplyRope(const Qkv& qkv, const Pass& pass, Turn turn) const {
    if (!rotary_) return;
    for (const int i : {0, 1}) KernelsFor(qkv[i]).ApplyRope(qkv[i], rotary_->AnglesOf(pass.rows), turn);
  }

  // All between the projection and the last map. It leaves `projected` as it is, so that it can be repeated.
  Attended Mix(const Qkv& projected, const Pass& pass, bool with_backward) const {
    Qkv qkv = projected;
    for (size_t i = 0; i < head_norms_.size(); ++i) qkv[i] = head_norms_[i].forward(qkv[i]);
    if (!head_norms_.empty()) ApplyRope(qkv, pass, Turn::kForward);
    const Kernels& kernels = KernelsFor(qkv[0]);
    if (pass.cache != nullptr) {
      auto& [keys, values] = (*pass.cache)[block_];
      keys = keys.defined() ? at::cat({keys, qkv[1]}) : qkv[1];
      values = values.defined() ? at::cat({values, qkv[2]}) : qkv[2];
      return {.out_TAD = kernels.AttendToPast({qkv[0], keys, values})};
    }
    AttentionOptions options{.row_starts = pass.rows.row_starts,
                             .document_starts = pass.rows.document_starts,
                             .document_starts_D = pass.rows.document_starts_D,
                             .softmax_in_input_type = softmax_in_compute_type_};
    if (pass.training && dropout_.rate > 0) {
      const at::Tensor& token_ids = pass.rows.token_ids_T;
      options.dropout = dropout_;
      options.dropout_ids_TA = token_ids.unsqueeze(1) * all_heads_ +
                               at::arange(heads_.start, heads_.start + heads_.size, token_ids.options());
    }
    return kernels.Attend(qkv, options, with_backward);
  }

  int block_;
  int64_t all_heads_;
  int64_t head_dim_;
  Range heads_;
  int64_t kv_heads_;
  bool softmax_in_compute_type_;
  DropoutSite dropout_;
  std::shared_ptr<Rotary> rotary_;
  std::unique_ptr<QkvProjection> projection_;
  Linear out_;
  // None, or one for queries and one for keys.
  std::vector<Norm> head_norms_;
};

}  // namespace

// In fp32 and in this order, as the checkpoints that Muster imports were trained.
Rotary::Rotary(const Architecture& model)
    : frequencies_J_(1 / at::pow(model.rope_theta, at::arange(0, model.head_dim, 2, at::kFloat) / model.head_dim)) {
  if (model.rope_scaling) frequencies_J_ = Stretch(frequencies_J_, *model.rope_scaling);
}

Angles Rotary::AnglesOf(const TokenBatch& rows) {
  if (!cos_PJ_.defined() || cos_PJ_.size(0) < rows.position_limit) {
    const auto positions = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows.position_limit)));
    const at::Tensor angles_PJ = at::outer(at::arange(positions, at::kFloat), frequencies_J_);
    cos_PJ_ = ToDevice(angles_PJ.cos(), rows.positions_T.device());
    sin_PJ_ = ToDevice(angles_PJ.sin(), rows.positions_T.device());
  }
  return {cos_PJ_, sin_PJ_, rows.positions_T};
}

std::unique_ptr<Branch> MakeAttention(const Scope& scope, std::unique_ptr<QkvProjection> projection,
                                      std::shared_ptr<Rotary> rotary) {
  return std::make_unique<Attention>(scope, std::move(projection), std::move(rotary));
}

std::unique_ptr<Branch> MakeSelfAttention(const Scope& scope, std::shared_ptr<Rotary> rotary) {
  return MakeAttention(scope, std::make_unique<JointProjection>(scope), std::move(rotary));
}

}  // namespace muster
