#include "worker/engine/model/attention.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/model/context_share.h"
#include "worker/engine/model/qk_norm.h"

namespace muster {
namespace {

class JointProjection : public QkvProjection {
 public:
  explicit JointProjection(const Scope& scope) : qkv_(Linear::ColumnParallel(scope, {"q", "k", "v"})) {}

  Outputs forward(const at::Tensor& x_TH, const Pass& pass) const override { return {qkv_.forward(x_TH, pass)}; }

  at::Tensor backward(const Outputs& d, const Outputs& /*outputs*/, const at::Tensor& x_TH, const Pass& pass,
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
        scores_{.window = scope.layer.window, .scale = scope.model.attention_scale},
        rotation_(scope.layer.rotation),
        turns_first_(!scope.model.qk_norm || scope.model.qk_norm_place == QkNormPlace::kAfterRope),
        rotary_(std::move(rotary)),
        projection_(std::move(projection)),
        out_(Linear::RowParallel(scope, "out")) {
    if (!scope.model.qk_norm) return;
    head_norms_.emplace_back(scope.Inside("q_norm"), all_heads_);
    head_norms_.emplace_back(scope.Inside("k_norm"), scope.model.kv_heads);
  }

  Result forward(const at::Tensor& x_TH, const Pass& pass, RecomputeMode recompute) override {
    const QkvProjection::Outputs projected = projection_->forward(x_TH, pass);
    // With no norm to come before that, the heads turn in place.
    if (turns_first_) ApplyRope(Parts(projected), pass, Turn::kForward);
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
              if (!turns_first_) ApplyRope(d_qkv, pass, Turn::kBack);
              for (size_t i = 0; i < head_norms_.size(); ++i) head_norms_[i].backward(d_qkv[i], qkv[i], gradients);
              if (turns_first_) ApplyRope(d_qkv, pass, Turn::kBack);
              return projection_->backward(d, projected, x, pass, gradients);
            }};
  }

 private:
  Qkv Parts(const QkvProjection::Outputs& projected) const {
    if (projected.size() > 2) {
      const auto heads = [&](int part, int64_t count) { return projected[part].unflatten(1, {count, -1}); };
      return {heads(0, heads_.size), heads(1, kv_heads_), heads(2, kv_heads_)};
    }
    const at::Tensor last_TXD = projected.back().unflatten(1, {-1, head_dim_});
    return {projected.front().unflatten(1, {-1, head_dim_}).narrow(1, 0, heads_.size),
            last_TXD.narrow(1, -2 * kv_heads_, kv_heads_), last_TXD.narrow(1, -kv_heads_, kv_heads_)};
  }

  void ApplyRope(const Qkv& qkv, const Pass& pass, Turn turn) const {
    if (rotation_ != Rotation::kNone) rotary_->Apply(rotation_, qkv, pass, turn);
  }

  // The cache takes the new keys and values, and drops those that the window has passed.
  at::Tensor Decode(const Qkv& qkv, KeyValueCache& cache) const {
    auto& [keys, values] = cache.blocks[block_];
    const auto extend = [&](const at::Tensor& past, const at::Tensor& fresh) {
      return past.defined() ? at::cat({past.slice(0, scores_.FirstKey(past.size(0))), fresh}) : fresh;
    };
    keys = extend(keys, qkv[1]);
    values = extend(values, qkv[2]);
    return KernelsFor(keys).AttendToPast({qkv[0], keys, values}, scores_);
  }

  // All between the projection and the last map. It leaves `projected` as it is, so that it can be repeated.
  Attended Mix(const Qkv& projected, const Pass& pass, bool with_backward) const {
    Qkv qkv = projected;
    for (size_t i = 0; i < head_norms_.size(); ++i) qkv[i] = head_norms_[i].forward(qkv[i]);
    if (!turns_first_) ApplyRope(qkv, pass, Turn::kForward);
    if (pass.cache != nullptr) return {.out_TAD = Decode(qkv, *pass.cache)};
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
    options.scores = scores_;
    if (pass.rows.context) return pass.rows.context->Attend(qkv, options, with_backward);
    return KernelsFor(qkv[0]).Attend(qkv, options, with_backward);
  }

  int block_;
  int64_t all_heads_;
  int64_t head_dim_;
  Range heads_;
  int64_t kv_heads_;
  bool softmax_in_compute_type_;
  DropoutSite dropout_;
  ScoreRule scores_;
  Rotation rotation_;
  bool turns_first_;
  std::shared_ptr<Rotary> rotary_;
  std::unique_ptr<QkvProjection> projection_;
  Linear out_;
  // None, or one for queries and one for keys.
  std::vector<QkNorm> head_norms_;
};

}  // namespace

std::unique_ptr<Branch> MakeAttention(const Scope& scope, std::unique_ptr<QkvProjection> projection,
                                      std::shared_ptr<Rotary> rotary) {
  return std::make_unique<Attention>(scope, std::move(projection), std::move(rotary));
}

std::unique_ptr<Branch> MakeSelfAttention(const Scope& scope, std::shared_ptr<Rotary> rotary) {
  return MakeAttention(scope, std::make_unique<JointProjection>(scope), std::move(rotary));
}

}  // namespace muster
