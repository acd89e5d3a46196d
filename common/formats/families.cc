#include "common/formats/families.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/formats/family_keys.h"

namespace muster {
namespace {

using KeyForm = ConfigKey::Form;

int LlamaFfn(int hidden) { return (8 * hidden / 3 + 255) / 256 * 256; }
int PengChengFfn(int hidden) { return std::max(64, 8 * hidden / 3 / 64 * 64); }
int FourfoldFfn(int hidden) { return 4 * hidden; }

template <typename Row>
std::vector<Row> JoinRows(std::vector<Row> rows, const std::vector<Row>& more) {
  rows.insert(rows.end(), more.begin(), more.end());
  return rows;
}

// With those of `usual` whose outside name `own` does not use.
template <typename Row>
std::vector<Row> WithUsualRows(const std::vector<Row>& own, std::string_view Row::* name, std::vector<Row> usual) {
  std::erase_if(usual, [&](const Row& row) { return std::ranges::count(own, row.*name, name) > 0; });
  return JoinRows(own, usual);
}

// In the place of a usual fixed key, says that the family reads it or ignores it.
constexpr std::string_view kAnyValue;

bool HasWholeHeads(const v1::ModelSpec& model) { return model.hidden() % model.heads() == 0; }

// What every class that descends from transformers' Llama shares, after the rows of `format` itself.
OutsideFormat LlamaStyle(OutsideFormat format) {
  format.keys = WithUsualRows(format.keys, &ConfigKey::key,
                              {{"vocab_size", "vocab"},
                               {"hidden_size", "hidden"},
                               {"intermediate_size", "ffn"},
                               {"num_hidden_layers", "layers"},
                               {"num_attention_heads", "heads"},
                               {"num_key_value_heads", "kv_heads"},
                               {"tie_word_embeddings", "tie_embeddings", "false"},
                               {"attention_dropout", "attention_dropout"},
                               {"initializer_range", "init_std"}});
  format.fixed_keys = WithUsualRows(
      format.fixed_keys, &FixedKey::key,
      {{"hidden_act", R"("silu")", true}, {"use_sliding_window", "false"}, {"layer_types", R"("full_attention")"}});
  std::erase_if(format.fixed_keys, [](const FixedKey& row) { return row.value == kAnyValue; });
  if (format.other_keys.read == nullptr) format.other_keys = RopeKeys();
  format.optional_prefix = "model.";
  format.names = WithUsualRows(
      format.names, &TensorName::theirs,
      {{"embedding.", "model.embed_tokens."},
       {"final_norm.", "model.norm."},
       {"head.", "lm_head."},
       {"layers.#.attention_norm.", "model.layers.#.input_layernorm."},
       {"layers.#.attention.q.", "model.layers.#.self_attn.q_proj."},
       {"layers.#.attention.k.", "model.layers.#.self_attn.k_proj."},
       {"layers.#.attention.v.", "model.layers.#.self_attn.v_proj."},
       {"layers.#.attention.out.", "model.layers.#.self_attn.o_proj."},
       {"layers.#.attention.q_norm.", "model.layers.#.self_attn.q_norm."},
       {"layers.#.attention.k_norm.", "model.layers.#.self_attn.k_norm."},
       {"layers.#.mlp_norm.", "model.layers.#.post_attention_layernorm."},
       {"layers.#.mlp.gate.", "model.layers.#.mlp.gate_proj."},
       {"layers.#.mlp.up.", "model.layers.#.mlp.up_proj."},
       {"layers.#.mlp.down.", "model.layers.#.mlp.down_proj."},
       {"layers.#.moe.router.", "model.layers.#.mlp.gate."},
       {"layers.#.moe.experts.@.gate.", "model.layers.#.mlp.experts.@.gate_proj."},
       {"layers.#.moe.experts.@.up.", "model.layers.#.mlp.experts.@.up_proj."},
       {"layers.#.moe.experts.@.down.", "model.layers.#.mlp.experts.@.down_proj."},
       {"layers.#.moe.experts.@.gate.weight", "model.layers.#.mlp.experts.gate_up_proj", {.parts = 2, .stacked = true}},
       {"layers.#.moe.experts.@.up.weight",
        "model.layers.#.mlp.experts.gate_up_proj",
        {.part = 1, .parts = 2, .stacked = true}},
       {"layers.#.moe.experts.@.down.weight", "model.layers.#.mlp.experts.down_proj", {.stacked = true}}});
  return format;
}

std::vector<ModelFamily> MakeModelFamilies() {
  const std::vector<ConfigKey> attention_bias = {{"attention_bias", "qkv_bias", "false"},
                                                 {"attention_bias", "attention_out_bias", "false"}};
  const std::vector<ConfigKey> qwen = {{"max_position_embeddings", "max_positions", "32768"},
                                       {"rms_norm_eps", "norm_eps", "1e-6"},
                                       {"rope_theta", "rope_theta", "10000"}};
  const std::vector<ConfigKey> experts = {{"num_experts", "moe.experts", "null", "num_local_experts"},
                                          {"num_experts_per_tok", "moe.top_k", "8"},
                                          {"moe_intermediate_size", "moe.ffn"}};
  const std::vector<ConfigKey> head_dim_and_eps = {{"head_dim", "head_dim", "null", "attention_head_dim"},
                                                   {"rms_norm_eps", "norm_eps"}};
  const std::vector<ConfigKey> mistral =
      JoinRows(head_dim_and_eps, {{"num_key_value_heads", "kv_heads", "8"},
                                  {"max_position_embeddings", "max_positions", "131072"},
                                  {"rope_theta", "rope_theta"}});
  const std::vector<TensorName> out_norms = {
      {"layers.#.attention_out_norm.", "model.layers.#.post_attention_layernorm."},
      {"layers.#.mlp_out_norm.", "model.layers.#.post_feedforward_layernorm."}};
  return {
      {.id = v1::FAMILY_LLAMA,
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "llama",
           .architecture = "LlamaForCausalLM",
           .keys = JoinRows(attention_bias, {{"head_dim", "head_dim"},
                                             {"max_position_embeddings", "max_positions", "2048"},
                                             {"rms_norm_eps", "norm_eps", "1e-6"},
                                             {"rope_theta", "rope_theta", "10000"},
                                             {"mlp_bias", "mlp_bias", "false"}}),
           .fixed_keys = {{"sliding_window", "null"}},
           .accepts = HasWholeHeads,
       })},

      {.id = v1::FAMILY_GPT2,
       .defaults = R"(norm: NORM_LAYER  positions: POSITIONS_LEARNED  activation: ACTIVATION_GELU  qkv_bias: true
                      attention_out_bias: true  mlp_bias: true  tie_embeddings: true  scale_residual_init: true)",
       .default_ffn = FourfoldFfn,
       .outside = {.model_type = "gpt2",
                   .architecture = "GPT2LMHeadModel",
                   .keys = {{"vocab_size", "vocab", "50257"},
                            {"n_positions", "max_positions", "1024", "max_position_embeddings"},
                            {"n_embd", "hidden", "768", "hidden_size"},
                            {"n_layer", "layers", "12", "num_hidden_layers"},
                            {"n_head", "heads", "12", "num_attention_heads"},
                            {"n_inner", "ffn"},
                            {"activation_function", "activation", R"("gelu_new")", "", KeyForm::kActivationName},
                            {"resid_pdrop", "dropout", "0.1"},
                            {"embd_pdrop", "dropout", "0.1"},
                            {"attn_pdrop", "attention_dropout", "0.1"},
                            {"layer_norm_epsilon", "norm_eps", "1e-5"},
                            {"initializer_range", "init_std"},
                            {"tie_word_embeddings", "tie_embeddings", "true"}},
                   .fixed_keys = {{"scale_attn_weights", "true"},
                                  {"scale_attn_by_inverse_layer_idx", "false"},
                                  {"add_cross_attention", "false"}},
                   .optional_prefix = "transformer.",
                   .names = {{"embedding.", "transformer.wte."},
                             {"positions.", "transformer.wpe."},
                             {"final_norm.", "transformer.ln_f."},
                             {"head.", "lm_head."},
                             {"layers.#.attention_norm.", "transformer.h.#.ln_1."},
                             {"layers.#.attention.q.", "transformer.h.#.attn.c_attn.", {0, 3, true}},
                             {"layers.#.attention.k.", "transformer.h.#.attn.c_attn.", {1, 3, true}},
                             {"layers.#.attention.v.", "transformer.h.#.attn.c_attn.", {2, 3, true}},
                             {"layers.#.attention.out.", "transformer.h.#.attn.c_proj.", {.transposed = true}},
                             {"layers.#.mlp_norm.", "transformer.h.#.ln_2."},
                             {"layers.#.mlp.up.", "transformer.h.#.mlp.c_fc.", {.transposed = true}},
                             {"layers.#.mlp.down.", "transformer.h.#.mlp.c_proj.", {.transposed = true}}},
                   .accepts = HasWholeHeads}},

      {.id = v1::FAMILY_PANGU,
       .defaults = R"(norm: NORM_LAYER  positions: POSITIONS_LEARNED  activation: ACTIVATION_GELU  qkv_bias: true
                      attention_out_bias: true  mlp_bias: true  tie_embeddings: true  scale_residual_init: true
                      top_query: true)",
       .default_ffn = FourfoldFfn},

      {.id = v1::FAMILY_PENGCHENG,
       .defaults = R"(norm: NORM_LAYER  qkv_bias: true  attention_out_bias: true  mlp_bias: true
                      tie_embeddings: true  init_std: 0.01)",
       .default_ffn = PengChengFfn},

      {.id = v1::FAMILY_QWEN2,
       .defaults = "norm_eps: 1e-6  rope_theta: 1e6  qkv_bias: true",
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "qwen2",
           .architecture = "Qwen2ForCausalLM",
           .keys = JoinRows(qwen, {{"head_dim", "head_dim"}}),
       })},

      {.id = v1::FAMILY_QWEN3,
       .defaults = "norm_eps: 1e-6  rope_theta: 1e6  qk_norm: true",
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "qwen3",
           .architecture = "Qwen3ForCausalLM",
           .keys = JoinRows(JoinRows(qwen, attention_bias), {{"head_dim", "head_dim", "128"}}),
       })},

      {.id = v1::FAMILY_QWEN3_MOE,
       .defaults = "norm_eps: 1e-6  rope_theta: 1e6  qk_norm: true",
       .moe_defaults = "top_k: 8",
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "qwen3_moe",
           .architecture = "Qwen3MoeForCausalLM",
           .keys = JoinRows(JoinRows(JoinRows(qwen, attention_bias), experts),
                            {{"head_dim", "head_dim"},
                             {"norm_topk_prob", "moe.normalize", "false"},
                             {"mlp_only_layers", "moe.dense_layers", "null", "", KeyForm::kBlockNumbers}}),
           .fixed_keys = {{"decoder_sparse_step", "1", true}},
       })},

      {.id = v1::FAMILY_HY_V3,
       .defaults = "rope_theta: 11158840  qk_norm: true  init_std: 0.006",
       .moe_defaults = R"(top_k: 8  shared_experts: 1  dense_layers: 1  router: ROUTER_SIGMOID  scale: 2.826
                          selection_bias: true)",
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "hy_v3",
           .architecture = "HYV3ForCausalLM",
           .keys = JoinRows(JoinRows(attention_bias, experts), {{"head_dim", "head_dim", "128"},
                                                                {"max_position_embeddings", "max_positions", "131072"},
                                                                {"rms_norm_eps", "norm_eps"},
                                                                {"rope_theta", "rope_theta"},
                                                                {"num_shared_experts", "moe.shared_experts"},
                                                                {"router_scaling_factor", "moe.scale"},
                                                                {"mlp_layer_types", "moe.dense_layers", "null",
                                                                 "first_k_dense_replace", KeyForm::kBlockTypes}}),
           // Its mlp_bias would give the shared experts biases too.
           .fixed_keys = {{"sliding_window", "null"}, {"mlp_bias", "false"}},
           .names = {{"layers.#.moe.router.", "model.layers.#.mlp.router.gate."},
                     {"layers.#.moe.router.", "model.layers.#.mlp.gate.wg."},
                     {"layers.#.moe.selection_bias", "model.layers.#.mlp.expert_bias"},
                     {"layers.#.moe.selection_bias", "model.layers.#.mlp.e_score_correction_bias"},
                     {"layers.#.moe.shared.gate.", "model.layers.#.mlp.shared_mlp.gate_proj."},
                     {"layers.#.moe.shared.up.", "model.layers.#.mlp.shared_mlp.up_proj."},
                     {"layers.#.moe.shared.down.", "model.layers.#.mlp.shared_mlp.down_proj."},
                     {"layers.#.moe.shared.gate.", "model.layers.#.mlp.shared_experts.gate_proj."},
                     {"layers.#.moe.shared.up.", "model.layers.#.mlp.shared_experts.up_proj."},
                     {"layers.#.moe.shared.down.", "model.layers.#.mlp.shared_experts.down_proj."}},
           // Asked for no shared expert, the class builds one of the dense width.
           .accepts = [](const v1::ModelSpec& model) { return !model.has_moe() || model.moe().shared_experts() > 0; },
       })},

      {.id = v1::FAMILY_HUNYUAN_V1_DENSE,
       .defaults = "rope_theta: 11158840  qk_norm: true",
       .structure = "qk_norm_place: QK_NORM_PLACE_AFTER_ROPE",
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "hunyuan_v1_dense",
           .architecture = "HunYuanDenseV1ForCausalLM",
           .keys =
               JoinRows(JoinRows(attention_bias, head_dim_and_eps),
                        {{"max_position_embeddings", "max_positions", "2048"}, {"rope_theta", "rope_theta", "10000"}}),
           // Without use_qk_norm, vLLM leaves the norms out.
           .fixed_keys = {{"use_qk_norm", "true", true},
                          {"use_cla", "false", true},
                          {"mlp_bias", "false"},
                          {"sliding_window", "null"}},
           .other_keys = HunyuanDenseKeys(),
           .names = {{"layers.#.attention.q_norm.", "model.layers.#.self_attn.query_layernorm."},
                     {"layers.#.attention.k_norm.", "model.layers.#.self_attn.key_layernorm."}},
       })},

      {.id = v1::FAMILY_MISTRAL,
       .defaults = "norm_eps: 1e-6",
       .structure = "sliding_window: 4096",
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "mistral",
           .architecture = "MistralForCausalLM",
           .keys = mistral,
           // With that key, transformers takes another class.
           .fixed_keys = {{"layer_types", "null"}},
           .other_keys = MistralKeys(),
       })},

      {.id = v1::FAMILY_MIXTRAL,
       .defaults = "rope_theta: 1e6",
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "mixtral",
           .architecture = "MixtralForCausalLM",
           .keys = JoinRows(mistral, {{"intermediate_size", "moe.ffn", "14336"},
                                      {"num_local_experts", "moe.experts", "8", "num_experts"},
                                      {"num_experts_per_tok", "moe.top_k", "2"}}),
           .fixed_keys = {{"layer_types", "null"}, {"router_jitter_noise", "0"}},
           .other_keys = MixtralKeys(),
           .names = {{"layers.#.moe.router.", "model.layers.#.block_sparse_moe.gate."},
                     {"layers.#.moe.experts.@.gate.", "model.layers.#.block_sparse_moe.experts.@.w1."},
                     {"layers.#.moe.experts.@.up.", "model.layers.#.block_sparse_moe.experts.@.w3."},
                     {"layers.#.moe.experts.@.down.", "model.layers.#.block_sparse_moe.experts.@.w2."}},
       })},

      {.id = v1::FAMILY_GEMMA3_TEXT,
       .defaults = "norm_eps: 1e-6  rope_theta: 1e6  activation: ACTIVATION_GEGLU  qk_norm: true  tie_embeddings: true",
       .structure =
           "norm_place: NORM_PLACE_BOTH  zero_centered_norms: true  sliding_window: 4096  sliding_rope_theta: 1e4",
       .derive_structure =
           [](v1::ModelSpec* model) {
             model->set_embedding_scale(std::sqrt(std::max(1, model->hidden())));
             *model->mutable_full_attention_layers() = EveryNthBlock(model->layers(), 6);
           },
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "gemma3_text",
           .architecture = "Gemma3ForCausalLM",
           .keys = JoinRows(attention_bias, {{"head_dim", "head_dim", "256"},
                                             {"num_key_value_heads", "kv_heads", "4"},
                                             {"vocab_size", "vocab", "262208"},
                                             {"tie_word_embeddings", "tie_embeddings"},
                                             {"max_position_embeddings", "max_positions", "131072"},
                                             {"rms_norm_eps", "norm_eps"},
                                             {"rope_theta", "rope_theta"}}),
           .fixed_keys = {{"hidden_activation", R"("gelu_pytorch_tanh")", true},
                          {"attn_logit_softcapping", "null", true},
                          {"final_logit_softcapping", "null", true},
                          {"use_bidirectional_attention", "false"},
                          {"hidden_act", kAnyValue},
                          {"layer_types", kAnyValue}},
           .other_keys = Gemma3Keys(),
           .names = JoinRows(out_norms, {{"layers.#.mlp_norm.", "model.layers.#.pre_feedforward_layernorm."}}),
           .accepts = HasWholeHeads,
       })},

      {.id = v1::FAMILY_PHI3,
       .default_ffn = LlamaFfn,
       .outside =
           LlamaStyle(
               {
                   .model_type = "phi3",
                   .architecture = "Phi3ForCausalLM",
                   .keys = JoinRows(head_dim_and_eps, {{"max_position_embeddings", "max_positions", "4096"},
                                                       {"rope_theta", "rope_theta"},
                                                       {"resid_pdrop", "dropout"}}),
                   .fixed_keys = {{"layer_types", "null"}},
                   .other_keys = Phi3Keys(),
                   .names = {{"layers.#.attention.q.",
                              "model.layers.#.self_attn.qkv_proj.",
                              {.parts = 3, .queries_first = true}},
                             {"layers.#.attention.k.",
                              "model.layers.#.self_attn.qkv_proj.",
                              {.part = 1, .parts = 3, .queries_first = true}},
                             {"layers.#.attention.v.",
                              "model.layers.#.self_attn.qkv_proj.",
                              {.part = 2, .parts = 3, .queries_first = true}},
                             {"layers.#.mlp.gate.", "model.layers.#.mlp.gate_up_proj.", {.parts = 2}},
                             {"layers.#.mlp.up.", "model.layers.#.mlp.gate_up_proj.", {.part = 1, .parts = 2}}},
                   // The class counts longrope's factors by that quotient.
                   .accepts =
                       [](const v1::ModelSpec& model) {
                         return !model.has_rope_scaling() || model.head_dim() == model.hidden() / model.heads();
                       },
               })},

      {.id = v1::FAMILY_OLMO2,
       .defaults = "qk_norm: true",
       .structure = "norm_place: NORM_PLACE_AFTER  qk_norm_place: QK_NORM_PLACE_PROJECTION",
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "olmo2",
           .architecture = "Olmo2ForCausalLM",
           .keys = JoinRows(JoinRows(attention_bias, head_dim_and_eps),
                            {{"max_position_embeddings", "max_positions", "2048"}, {"rope_theta", "rope_theta"}}),
           .fixed_keys = {{"sliding_window", "null"}},
           .names = out_norms,
       })},

      {.id = v1::FAMILY_SMOLLM3,
       .defaults = "norm_eps: 1e-6  rope_theta: 2e6  tie_embeddings: true",
       .derive_structure =
           [](v1::ModelSpec* model) { *model->mutable_no_rope_layers() = EveryNthBlock(model->layers(), 4); },
       .default_ffn = LlamaFfn,
       .outside = LlamaStyle({
           .model_type = "smollm3",
           .architecture = "SmolLM3ForCausalLM",
           .keys = JoinRows(JoinRows(attention_bias, head_dim_and_eps),
                            {{"num_key_value_heads", "kv_heads", "4"},
                             {"tie_word_embeddings", "tie_embeddings"},
                             {"max_position_embeddings", "max_positions", "32768"},
                             {"rope_theta", "rope_theta"},
                             {"mlp_bias", "mlp_bias"}}),
           .fixed_keys = {{"use_sliding_window", kAnyValue}, {"layer_types", kAnyValue}},
           .other_keys = SmolLm3Keys(),
       })},

      {.id = v1::FAMILY_DEEPSEEK_V3,
       .defaults = "norm_eps: 1e-6",
       .moe_defaults =
           "top_k: 8  shared_experts: 1  dense_layers: 1  router: ROUTER_SIGMOID  scale: 2.5  selection_bias: true",
       .structure = "latent {}  rope_interleaved: true",
       .default_ffn = LlamaFfn,
       .outside =
           LlamaStyle(
               {
                   .model_type = "deepseek_v3",
                   .architecture = "DeepseekV3ForCausalLM",
                   .keys = JoinRows(attention_bias, {{"max_position_embeddings", "max_positions", "4096"},
                                                     {"rms_norm_eps", "norm_eps"},
                                                     {"rope_theta", "rope_theta"},
                                                     {"q_lora_rank", "latent.q_rank", "1536"},
                                                     {"kv_lora_rank", "latent.kv_rank", "512"},
                                                     {"v_head_dim", "latent.value_dim", "128"},
                                                     {"qk_rope_head_dim", "rope_dim", "64"},
                                                     {"rope_interleave", "rope_interleaved", "true"},
                                                     {"n_routed_experts", "moe.experts", "256", "num_local_experts"},
                                                     {"num_experts_per_tok", "moe.top_k", "8"},
                                                     {"moe_intermediate_size", "moe.ffn", "2048"},
                                                     {"n_shared_experts", "moe.shared_experts"},
                                                     {"first_k_dense_replace", "moe.dense_layers", "3"},
                                                     {"norm_topk_prob", "moe.normalize"},
                                                     {"routed_scaling_factor", "moe.scale"},
                                                     {"n_group", "moe.groups", "8"},
                                                     {"topk_group", "moe.top_groups", "4"}}),
                   // transformers takes the first three for granted, and vLLM reads them.
                   .fixed_keys = {{"scoring_func", R"("sigmoid")", true},
                                  {"topk_method", R"("noaux_tc")", true},
                                  {"moe_layer_freq", "1", true},
                                  {"sliding_window", "null"}},
                   .other_keys = DeepSeekV3Keys(),
                   .names = {{"layers.#.attention.q_a.", "model.layers.#.self_attn.q_a_proj."},
                             {"layers.#.attention.q_a_norm.", "model.layers.#.self_attn.q_a_layernorm."},
                             {"layers.#.attention.q_b.", "model.layers.#.self_attn.q_b_proj."},
                             {"layers.#.attention.kv_a.", "model.layers.#.self_attn.kv_a_proj_with_mqa."},
                             {"layers.#.attention.kv_a_norm.", "model.layers.#.self_attn.kv_a_layernorm."},
                             {"layers.#.attention.kv_b.", "model.layers.#.self_attn.kv_b_proj."},
                             {"layers.#.moe.selection_bias", "model.layers.#.mlp.gate.e_score_correction_bias"},
                             {"layers.#.moe.shared.gate.", "model.layers.#.mlp.shared_experts.gate_proj."},
                             {"layers.#.moe.shared.up.", "model.layers.#.mlp.shared_experts.up_proj."},
                             {"layers.#.moe.shared.down.", "model.layers.#.mlp.shared_experts.down_proj."}},
                   // The class always has a shared expert, and ranks a group by two of its experts.
                   .accepts =
                       [](const v1::ModelSpec& model) {
                         const v1::MoeSpec& moe = model.moe();
                         return !model.has_moe() || (moe.shared_experts() > 0 && moe.experts() / 2 >= moe.groups());
                       },
               })},
  };
}

}  // namespace

const std::vector<ModelFamily>& ModelFamilies() {
  static const auto* const families = new std::vector(MakeModelFamilies());
  return *families;
}

}  // namespace muster
