// Small models with what the newer families add to the transformer.
#pragma once

#include <map>
#include <string>

#include "tests/worker/engine/train/fixtures.h"

namespace muster {

// Their heads have a width that FlashAttention takes.
inline std::map<std::string, Architecture> NewerShapes() {
  Architecture base = SmallJob().model;
  base.head_dim = 8;
  std::map<std::string, Architecture> shapes;

  Architecture& windows = shapes["windows"] = base;
  windows.norm_place = NormPlace::kBoth;
  windows.activation = ActivationKind::kGeGlu;
  windows.zero_centered_norms = windows.qk_norm = windows.tie_embeddings = windows.attention_out_bias = true;
  windows.qk_norm_place = QkNormPlace::kAfterRope;
  windows.embedding_scale = 3;
  windows.attention_scale = 0.3;
  windows.sliding_window = 3;
  windows.full_attention_layers = {1};
  windows.sliding_rope_theta = 50;
  windows.no_rope_layers = {2};

  Architecture& norms_after = shapes["norms_after"] = base;
  norms_after.norm_place = NormPlace::kAfter;
  norms_after.qk_norm = true;
  norms_after.qk_norm_place = QkNormPlace::kProjection;
  norms_after.rope_dim = 4;
  norms_after.rope_scaling = {.original_max_positions = 4,
                              .type = RopeType::kLongRope,
                              .attention_factor = 1.1,
                              .short_factors = {1, 1.5},
                              .long_factors = {2, 7}};

  Architecture& latent = shapes["latent"] = base;
  latent.kv_heads = latent.heads;
  latent.latent = {.q_rank = 7, .kv_rank = 9, .value_dim = 5};
  latent.rope_dim = 2;
  latent.rope_interleaved = latent.qkv_bias = true;
  latent.moe = {.experts = 8, .top_k = 3, .ffn = 16, .dense_layers = 1, .sigmoid = true, .groups = 4, .top_groups = 2};
  return shapes;
}

}  // namespace muster
