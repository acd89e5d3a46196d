#include "common/formats/plain_specs.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "common/base/json.h"
#include "common/model/schedule.h"

namespace muster {
namespace {

ActivationKind ToActivation(v1::Activation activation) {
  if (activation == v1::ACTIVATION_GELU) return ActivationKind::kGelu;
  if (activation == v1::ACTIVATION_GEGLU) return ActivationKind::kGeGlu;
  return activation == v1::ACTIVATION_FAST_GELU ? ActivationKind::kFastGelu : ActivationKind::kSwiGlu;
}

ScheduleKind ToSchedule(v1::Schedule schedule) {
  const auto* row = std::ranges::find(kSchedules, EnumName(schedule), &ScheduleRule::name);
  if (row == kSchedules.end()) throw std::invalid_argument("parallel.schedule: no schedule is named");
  return static_cast<ScheduleKind>(row - kSchedules.begin());
}

MoeConfig ToMoeConfig(const v1::MoeSpec& spec) {
  return {.experts = spec.experts(),
          .top_k = spec.top_k(),
          .ffn = spec.ffn(),
          .shared_experts = spec.shared_experts(),
          .dense_layers = spec.dense_layers(),
          .sigmoid = spec.router() == v1::ROUTER_SIGMOID,
          .normalize = spec.normalize(),
          .scale = spec.scale(),
          .selection_bias = spec.selection_bias(),
          .capacity_factor = spec.capacity_factor(),
          .balance_loss_weight = spec.balance_loss_weight(),
          .groups = std::max(1, spec.groups()),
          .top_groups = std::max(1, spec.top_groups()),
          .bias_update_rate = spec.bias_update_rate()};
}

RopeScaling ToRopeScaling(const v1::RopeScaling& spec) {
  RopeScaling scaling{.factor = spec.factor(),
                      .low_freq_factor = spec.low_freq_factor(),
                      .high_freq_factor = spec.high_freq_factor(),
                      .original_max_positions = spec.original_max_positions(),
                      .short_factors = {spec.short_factors().begin(), spec.short_factors().end()},
                      .long_factors = {spec.long_factors().begin(), spec.long_factors().end()}};
  if (spec.type() == v1::ROPE_TYPE_LINEAR) {
    scaling.type = RopeType::kLinear;
  } else if (spec.type() == v1::ROPE_TYPE_YARN) {
    scaling.type = RopeType::kYarn;
    scaling.attention_factor = YarnMagnitude(spec.factor(), 1);
  } else if (spec.type() == v1::ROPE_TYPE_LONGROPE) {
    scaling.type = RopeType::kLongRope;
    scaling.attention_factor =
        std::sqrt(1 + std::log(spec.factor()) / std::log(std::max(2, spec.original_max_positions())));
  }
  if (spec.has_attention_factor()) scaling.attention_factor = spec.attention_factor();
  if (spec.has_beta_fast()) scaling.beta_fast = spec.beta_fast();
  if (spec.has_beta_slow()) scaling.beta_slow = spec.beta_slow();
  if (spec.has_truncate()) scaling.truncate = spec.truncate();
  return scaling;
}

// The keys whose absence has a meaning.
void AddStructure(const v1::ModelSpec& spec, Architecture& model) {
  if (spec.norm_place() == v1::NORM_PLACE_AFTER) model.norm_place = NormPlace::kAfter;
  if (spec.norm_place() == v1::NORM_PLACE_BOTH) model.norm_place = NormPlace::kBoth;
  if (spec.qk_norm_place() == v1::QK_NORM_PLACE_AFTER_ROPE) model.qk_norm_place = QkNormPlace::kAfterRope;
  if (spec.qk_norm_place() == v1::QK_NORM_PLACE_PROJECTION) model.qk_norm_place = QkNormPlace::kProjection;
  model.zero_centered_norms = spec.zero_centered_norms();
  if (spec.has_embedding_scale()) model.embedding_scale = spec.embedding_scale();
  if (spec.has_attention_scale()) model.attention_scale = spec.attention_scale();
  model.sliding_window = spec.sliding_window();
  model.full_attention_layers.insert(spec.full_attention_layers().begin(), spec.full_attention_layers().end());
  if (spec.has_sliding_rope_theta()) model.sliding_rope_theta = spec.sliding_rope_theta();
  model.no_rope_layers.insert(spec.no_rope_layers().begin(), spec.no_rope_layers().end());
  if (spec.has_rope_dim()) model.rope_dim = spec.rope_dim();
  model.rope_interleaved = spec.rope_interleaved();
  if (spec.has_latent()) model.latent = {spec.latent().q_rank(), spec.latent().kv_rank(), spec.latent().value_dim()};
}

}  // namespace

double YarnMagnitude(double factor, double mscale) { return 1 + 0.1 * mscale * std::log(factor); }

Architecture ToArchitecture(const v1::ModelSpec& spec) {
  Architecture model{.layers = spec.layers(),
                     .hidden = spec.hidden(),
                     .heads = spec.heads(),
                     .kv_heads = spec.kv_heads(),
                     .head_dim = spec.head_dim(),
                     .ffn = spec.ffn(),
                     .vocab = spec.vocab(),
                     .max_positions = spec.max_positions(),
                     .dropout = spec.dropout(),
                     .attention_dropout = spec.attention_dropout(),
                     .norm = spec.norm() == v1::NORM_LAYER ? NormKind::kLayer : NormKind::kRms,
                     .norm_eps = spec.norm_eps(),
                     .learned_positions = spec.positions() == v1::POSITIONS_LEARNED,
                     .rope_theta = spec.rope_theta(),
                     .activation = ToActivation(spec.activation()),
                     .qkv_bias = spec.qkv_bias(),
                     .attention_out_bias = spec.attention_out_bias(),
                     .mlp_bias = spec.mlp_bias(),
                     .tie_embeddings = spec.tie_embeddings(),
                     .qk_norm = spec.qk_norm(),
                     .top_query = spec.top_query(),
                     .final_norm_before_top_query = spec.final_norm() == v1::FINAL_NORM_BEFORE_TOP_QUERY,
                     .init_std = spec.init_std(),
                     .scale_residual_init = spec.scale_residual_init()};
  AddStructure(spec, model);
  if (spec.has_rope_scaling()) model.rope_scaling = ToRopeScaling(spec.rope_scaling());
  if (spec.has_moe()) model.moe = ToMoeConfig(spec.moe());
  return model;
}

Layout ToLayout(const v1::ParallelSpec& spec) {
  return {.data = spec.data(),
          .tensor = spec.tensor(),
          .pipeline = spec.pipeline(),
          .expert = spec.expert(),
          .zero = spec.zero(),
          .zero_group = spec.zero_group(),
          .logical_data = spec.logical_data(),
          .keep_gathered = spec.keep_gathered(),
          .offload = spec.offload(),
          .sequence = spec.sequence(),
          .replicate_embedding = spec.embedding() == v1::EMBEDDING_REPLICATED,
          .schedule = ToSchedule(spec.schedule()),
          .virtual_stages = VirtualStages(spec),
          .stage_layers = {spec.stage_layers().begin(), spec.stage_layers().end()},
          .micro_batch_pieces = spec.micro_batch_pieces(),
          .context = spec.context()};
}

RecomputeMode ToRecomputeMode(v1::Recompute recompute) {
  if (recompute == v1::RECOMPUTE_FULL) return RecomputeMode::kFull;
  return recompute == v1::RECOMPUTE_SELECTIVE ? RecomputeMode::kSelective : RecomputeMode::kNone;
}

int VirtualStages(const v1::ParallelSpec& layout) {
  if (layout.schedule() != v1::SCHEDULE_INTERLEAVED || layout.pipeline() == 1) return 1;
  return layout.has_virtual_stages() ? layout.virtual_stages() : 2;
}

}  // namespace muster
