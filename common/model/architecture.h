// The options of the one transformer. The job reference describes each.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace muster {

enum class NormKind { kRms, kLayer };

// Whether a branch's norm is on its input, its output or both.
enum class NormPlace { kBefore, kAfter, kBoth };

// On each head before or after the rotation, or on all heads together before it.
enum class QkNormPlace { kHead, kAfterRope, kProjection };

// kGelu is the tanh form, as in kGeGlu, and kFastGelu is x sigmoid(1.702 x).
enum class ActivationKind { kSwiGlu, kGelu, kFastGelu, kGeGlu };

// A gated activation takes a gate and a value, and gives f(gate) * value.
constexpr bool IsGated(ActivationKind kind) {
  return kind == ActivationKind::kSwiGlu || kind == ActivationKind::kGeGlu;
}

enum class RopeType { kLlama3, kLinear, kYarn, kLongRope };

struct RopeScaling {
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_max_positions = 0;
  RopeType type = RopeType::kLlama3;
  double attention_factor = 1;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  std::vector<double> short_factors;
  std::vector<double> long_factors;

  bool operator==(const RopeScaling&) const = default;
};

// Multi-head latent attention (DeepSeek-AI, 2024).
struct LatentConfig {
  // 0: queries are not compressed.
  int64_t q_rank = 0;
  int64_t kv_rank = 0;
  int64_t value_dim = 0;

  bool operator==(const LatentConfig&) const = default;
};

struct MoeConfig {
  int64_t experts = 0;
  int64_t top_k = 1;
  int64_t ffn = 0;
  int64_t shared_experts = 0;
  int dense_layers = 0;
  bool sigmoid = false;
  bool normalize = true;
  double scale = 1;
  bool selection_bias = false;
  double capacity_factor = 0;
  double balance_loss_weight = 0;
  int64_t groups = 1;
  int64_t top_groups = 1;
  double bias_update_rate = 0;

  bool operator==(const MoeConfig&) const = default;
};

// What trains, if not all of the model does.
struct Tuning {
  // Globs over the names of tensors.
  std::vector<std::string> freeze;
  // Of LoRA's adapters. Above 0, the model's own tensors are all frozen.
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  // The patterns of the matrices that have adapters.
  std::set<std::string> targets;
  // Under LoRA, the vocabulary's rows from this one on train too. 0: none does.
  int64_t first_new_token = 0;

  bool freezes() const { return rank > 0 || !freeze.empty(); }
  bool operator==(const Tuning&) const = default;
};

struct Architecture {
  int layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t ffn = 0;
  int64_t vocab = 0;
  int64_t max_positions = 0;
  double dropout = 0;
  double attention_dropout = 0;
  NormKind norm = NormKind::kRms;
  double norm_eps = 1e-5;
  bool learned_positions = false;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling;
  ActivationKind activation = ActivationKind::kSwiGlu;
  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tie_embeddings = false;
  bool qk_norm = false;
  bool top_query = false;
  bool final_norm_before_top_query = false;
  double init_std = 0.02;
  bool scale_residual_init = false;
  // No experts: a dense model.
  MoeConfig moe;
  NormPlace norm_place = NormPlace::kBefore;
  QkNormPlace qk_norm_place = QkNormPlace::kHead;
  bool zero_centered_norms = false;
  double embedding_scale = 1;
  // Absent: 1 / sqrt(head_dim).
  std::optional<double> attention_scale;
  // 0: none.
  int64_t sliding_window = 0;
  std::set<int> full_attention_layers;
  std::optional<double> sliding_rope_theta;
  std::set<int> no_rope_layers;
  // Absent: the whole head.
  std::optional<int64_t> rope_dim;
  bool rope_interleaved = false;
  std::optional<LatentConfig> latent;
  Tuning tuning;

  int64_t RopeDim() const { return rope_dim.value_or(head_dim); }
  double AttentionScale() const { return attention_scale.value_or(1 / std::sqrt(static_cast<double>(head_dim))); }
  int64_t ValueDim() const { return latent ? latent->value_dim : head_dim; }
  // Whether every token of a text of this length turns by longrope's long factors.
  bool TakesLongFactors(int64_t length) const {
    return rope_scaling && rope_scaling->type == RopeType::kLongRope && length > rope_scaling->original_max_positions;
  }
  // Of any block. 0: one has none.
  int64_t WidestWindow() const { return full_attention_layers.empty() ? sliding_window : 0; }
  // They are the last ones.
  int CountSparseBlocks() const { return moe.experts > 0 ? std::max(0, layers - moe.dense_layers) : 0; }

  bool operator==(const Architecture&) const = default;
};

// Activation checkpointing. A forward pass keeps only each block's input, the results of its GEMMs too, or everything.
enum class RecomputeMode { kFull, kSelective, kNone };

}  // namespace muster
