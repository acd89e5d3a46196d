// Multi-head latent attention (DeepSeek-AI, 2024), whose queries, keys and values pass through narrow, normalised
// latents. Every tensor rank makes the whole latents. All that leads back from them is linear in their gradient, so
// each rank follows its own heads' part of that, and nothing more is communicated.
#include <ATen/ATen.h>

#include <optional>

#include "worker/engine/model/attention.h"

namespace muster {
namespace {

// As in DeepSeek's own code and in transformers, whatever the model's other norms have.
constexpr double kLatentNormEps = 1e-6;

// Its outputs are the queries, the keys, the values and then the latents.
class LatentProjection : public QkvProjection {
 public:
  LatentProjection(const Scope& scope, const LatentConfig& latent)
      : heads_(scope.axis().ShareOf(scope.model.heads).size),
        rotated_(scope.model.RopeDim()),
        unrotated_(scope.model.head_dim - rotated_),
        config_(latent),
        compress_(Linear::ColumnParallel(scope, {"q_a", "kv_a"})),
        queries_(Linear::ColumnParallel(scope, {latent.q_rank > 0 ? "q_b" : "q"})),
        keys_and_values_(Linear::ColumnParallel(scope, {"kv_b"})),
        kv_norm_(scope.Inside("kv_a_norm"), NormKind::kRms, kLatentNormEps) {
    if (latent.q_rank > 0) q_norm_.emplace(scope.Inside("q_a_norm"), NormKind::kRms, kLatentNormEps);
  }

  Outputs forward(const at::Tensor& x_TH, const Pass& pass) const override {
    const at::Tensor latents_TW = compress_.forward(x_TH, pass);
    const auto [q_latent, kv_latent, rotated] = Split(latents_TW);
    const at::Tensor kv_TAW = ByHead(keys_and_values_.forward(kv_norm_.forward(kv_latent), pass));
    const at::Tensor k_TAD =
        at::cat({kv_TAW.narrow(2, 0, unrotated_), rotated.unsqueeze(1).expand({-1, heads_, -1})}, 2);
    return {queries_.forward(q_norm_ ? q_norm_->forward(q_latent) : x_TH, pass), k_TAD.flatten(1),
            kv_TAW.narrow(2, unrotated_, config_.value_dim).contiguous().flatten(1), latents_TW};
  }

  at::Tensor backward(const Outputs& d, const Outputs& outputs, const at::Tensor& x_TH, const Pass& pass,
                      WeightGradients& gradients) const override {
    const auto [q_latent, kv_latent, rotated] = Split(outputs[3]);
    const auto [d_q_latent, d_kv_latent, d_rotated] = Split(d[3]);
    const at::Tensor dk_TAD = ByHead(d[1]);
    const at::Tensor d_kv_TW = at::cat({dk_TAD.narrow(2, 0, unrotated_), ByHead(d[2])}, 2).flatten(1);
    d_rotated.copy_(dk_TAD.narrow(2, unrotated_, rotated_).sum(1, /*keepdim=*/false, at::kFloat));
    d_kv_latent.copy_(ExpandBackward(keys_and_values_, kv_norm_, d_kv_TW, kv_latent, pass, gradients));
    if (q_norm_) d_q_latent.copy_(ExpandBackward(queries_, *q_norm_, d[0], q_latent, pass, gradients));
    const at::Tensor dx_TH = compress_.backward(d[3], x_TH, gradients, pass);
    return q_norm_ ? dx_TH : dx_TH.add_(queries_.backward(d[0], x_TH, gradients, pass));
  }

 private:
  // The latent of the queries, that of the keys and values, and the rotated part of a key, which all heads share.
  std::array<at::Tensor, 3> Split(const at::Tensor& latents_TW) const {
    const auto parts = latents_TW.split_with_sizes({config_.q_rank, config_.kv_rank, rotated_}, 1);
    return {parts[0], parts[1], parts[2]};
  }

  at::Tensor ByHead(const at::Tensor& x_TW) const { return x_TW.unflatten(1, {heads_, -1}); }

  static at::Tensor ExpandBackward(const Linear& map, const Norm& norm, const at::Tensor& dy, const at::Tensor& latent,
                                   const Pass& pass, WeightGradients& gradients) {
    return norm.backward(map.backward(dy, norm.forward(latent), gradients, pass), latent, /*counts=*/true, gradients);
  }

  int64_t heads_;
  int64_t rotated_;
  int64_t unrotated_;
  LatentConfig config_;
  Linear compress_;
  Linear queries_;
  Linear keys_and_values_;
  Norm kv_norm_;
  std::optional<Norm> q_norm_;
};

}  // namespace

std::unique_ptr<Branch> MakeLatentAttention(const Scope& scope, std::shared_ptr<Rotary> rotary) {
  return MakeAttention(scope, std::make_unique<LatentProjection>(scope, scope.model.latent.value_or(LatentConfig())),
                       std::move(rotary));
}

}  // namespace muster
