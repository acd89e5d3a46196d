// The options of the one transformer. The job reference describes each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace muster {

enum class NormKind { kRms, kLayer };

// kGelu is the tanh form, and kFastGelu is x sigmoid(1.702 x).
enum class ActivationKind { kSwiGlu, kGelu, kFastGelu };

struct RopeScaling {
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_max_positions = 0;

  bool operator==(const RopeScaling&) const = default;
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
  Tuning tuning;

  // They are the last ones.
  int CountSparseBlocks() const { return moe.experts > 0 ? std::max(0, layers - moe.dense_layers) : 0; }

  bool operator==(const Architecture&) const = default;
};

// Activation checkpointing. A forward pass keeps only each block's input, the results of its GEMMs too, or everything.
enum class RecomputeMode { kFull, kSelective, kNone };

}  // namespace muster
