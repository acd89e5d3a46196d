#include "common/formats/families.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "common/job/keys/keys.h"
#include "google/protobuf/text_format.h"

namespace muster {
namespace {

using KeyForm = ConfigKey::Form;

constexpr std::string_view kCommonDefaults = R"(
    family: FAMILY_LLAMA  dropout: 0  attention_dropout: 0  norm: NORM_RMS  norm_eps: 1e-5
    positions: POSITIONS_ROPE  rope_theta: 10000  activation: ACTIVATION_SWIGLU
    qkv_bias: false  attention_out_bias: false  mlp_bias: false  tie_embeddings: false  qk_norm: false
    top_query: false  final_norm: FINAL_NORM_LAST  init_std: 0.02  scale_residual_init: false)";
constexpr std::string_view kCommonMoeDefaults = R"(
    top_k: 2  shared_experts: 0  dense_layers: 0  router: ROUTER_SOFTMAX  normalize: true  scale: 1
    selection_bias: false  capacity_factor: 0  balance_loss_weight: 0)";

int LlamaFfn(int hidden) { return (8 * hidden / 3 + 255) / 256 * 256; }
int PengChengFfn(int hidden) { return std::max(64, 8 * hidden / 3 / 64 * 64); }
int FourfoldFfn(int hidden) { return 4 * hidden; }

template <typename Row>
std::vector<Row> JoinRows(std::vector<Row> rows, const std::vector<Row>& more) {
  rows.insert(rows.end(), more.begin(), more.end());
  return rows;
}

template <typename Spec>
Spec ParseTableEntry(std::string_view text) {
  Spec spec;
  CHECK(google::protobuf::TextFormat::MergeFromString(text, &spec)) << text;
  return spec;
}

// `spec` over `defaults` over `common`.
template <typename Spec>
Spec OverDefaults(const Spec& spec, std::string_view defaults, std::string_view common) {
  Spec merged = ParseTableEntry<Spec>(absl::StrCat(common, " ", defaults));
  merged.MergeFrom(spec);
  return merged;
}

// What every class that descends from transformers' Llama shares, after the rows of `format` itself.
OutsideFormat LlamaStyle(OutsideFormat format) {
  format.keys = JoinRows(format.keys, {{"vocab_size", "vocab"},
                                       {"hidden_size", "hidden"},
                                       {"intermediate_size", "ffn"},
                                       {"num_hidden_layers", "layers"},
                                       {"num_attention_heads", "heads"},
                                       {"num_key_value_heads", "kv_heads"},
                                       {"tie_word_embeddings", "tie_embeddings", "false"},
                                       {"attention_dropout", "attention_dropout"},
                                       {"initializer_range", "init_std"}});
  format.fixed_keys = JoinRows(format.fixed_keys, {{"hidden_act", R"("silu")", true},
                                                   {"use_sliding_window", "false"},
                                                   {"layer_types", R"("full_attention")"},
                                                   {"partial_rotary_factor", "1"}});
  format.optional_prefix = "model.";
  format.names = JoinRows(
      format.names,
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
           .accepts = [](const v1::ModelSpec& model) { return model.hidden() % model.heads() == 0; },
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
                   .accepts = [](const v1::ModelSpec& model) { return model.hidden() % model.heads() == 0; }}},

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
       .defaults = "rope_theta: 11158840  qk_norm: true  qk_norm_place: QK_NORM_PLACE_AFTER_ROPE",
       .default_ffn = LlamaFfn},
  };
}

std::vector<ModelPreset> MakeModelPresets() {
  const auto preset = [](std::string_view name, int seq_len, std::string_view text) {
    return ModelPreset{.name = name, .model = ParseTableEntry<v1::ModelSpec>(text), .seq_len = seq_len};
  };
  const std::string pangu =
      "family: FAMILY_PANGU  vocab: 40000  max_positions: 1024  dropout: 0.1  attention_dropout: 0.1  ";
  const std::string hunyuan =
      "family: FAMILY_HUNYUAN_V1_DENSE  layers: 32  head_dim: 128  max_positions: 262144  tie_embeddings: true  ";
  return {
      preset("pangu-1.3b", 1024, pangu + "hidden: 2560  layers: 16  heads: 32"),
      preset("pangu-2.6b", 1024, pangu + "hidden: 2560  layers: 32  heads: 32"),
      preset("pangu-13b", 1024, pangu + "hidden: 5120  layers: 40  heads: 40"),
      preset("pangu-200b", 1024, pangu + "hidden: 16384  layers: 64  heads: 128"),
      preset("pengcheng-7b", 4096, R"(
          family: FAMILY_PENGCHENG  hidden: 4096  layers: 32  heads: 32  vocab: 49984  max_positions: 4096
          dropout: 0.1  attention_dropout: 0.1)"),
      preset("hy-mt2-1.8b", 4096, hunyuan + "hidden: 2048  heads: 16  kv_heads: 4  ffn: 6144  vocab: 120818"),
      preset("hy-mt2-7b", 4096, hunyuan + "hidden: 4096  heads: 32  kv_heads: 8  ffn: 14336  vocab: 128167"),
      preset("hy-mt2-30b-a3b", 8192, R"(
          family: FAMILY_HY_V3  hidden: 2048  layers: 48  heads: 32  kv_heads: 4  head_dim: 128  ffn: 6912
          vocab: 120832  max_positions: 262144  moe { experts: 128  top_k: 8  ffn: 768 })"),
  };
}

}  // namespace

const std::vector<ModelFamily>& ModelFamilies() {
  static const auto* const families = new std::vector(MakeModelFamilies());
  return *families;
}

const std::vector<ModelPreset>& ModelPresets() {
  static const auto* const presets = new std::vector(MakeModelPresets());
  return *presets;
}

void FillModelDefaults(v1::ModelSpec* model) {
  const auto family = std::ranges::find(ModelFamilies(), model->family(), &ModelFamily::id);
  if (family == ModelFamilies().end()) return;
  *model = OverDefaults(*model, family->defaults, kCommonDefaults);
  WriteDeclaredDefaults(model);
  if (model->hidden() > 0 && model->heads() > 0) {
    constexpr int kWidestHidden = 1 << 20;
    if (!model->has_kv_heads()) model->set_kv_heads(model->heads());
    if (!model->has_head_dim()) model->set_head_dim(std::max(1, model->hidden() / model->heads()));
    if (!model->has_ffn()) model->set_ffn(family->default_ffn(std::min(model->hidden(), kWidestHidden)));
  }
  if (!model->has_moe()) return;
  v1::MoeSpec moe = OverDefaults(model->moe(), family->moe_defaults, kCommonMoeDefaults);
  if (!model->moe().has_top_k() && moe.experts() > 0) moe.set_top_k(std::min(moe.top_k(), moe.experts()));
  if (!moe.has_ffn() && model->has_ffn()) moe.set_ffn(model->ffn());
  *model->mutable_moe() = std::move(moe);
}

}  // namespace muster
