// The presets, and the defaults of a model's keys. families.h declares them.
#include <algorithm>
#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "common/base/field_value.h"
#include "common/formats/families.h"
#include "google/protobuf/text_format.h"

namespace muster {
namespace {

constexpr std::string_view kCommonDefaults = R"(
    family: FAMILY_LLAMA  dropout: 0  attention_dropout: 0  norm: NORM_RMS  norm_eps: 1e-5
    positions: POSITIONS_ROPE  rope_theta: 10000  activation: ACTIVATION_SWIGLU
    qkv_bias: false  attention_out_bias: false  mlp_bias: false  tie_embeddings: false  qk_norm: false
    top_query: false  final_norm: FINAL_NORM_LAST  init_std: 0.02  scale_residual_init: false)";
constexpr std::string_view kCommonMoeDefaults = R"(
    top_k: 2  shared_experts: 0  dense_layers: 0  router: ROUTER_SOFTMAX  normalize: true  scale: 1
    selection_bias: false  capacity_factor: 0  balance_loss_weight: 0)";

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

void FillScalingDefaults(v1::RopeScaling* scaling) {
  for (const google::protobuf::FieldDescriptor* field : FieldsOf(*v1::RopeScaling::descriptor())) {
    if (field->has_default_value() && RopeTypeTakes(scaling->type(), field->name())) {
      PutValue(scaling, *field, GetValue(*scaling, *field));
    }
  }
}

// In DeepSeek-V3's proportions.
void FillLatentDefaults(v1::ModelSpec* model) {
  constexpr int kWidestValues = 1 << 16;
  v1::LatentSpec* latent = model->mutable_latent();
  if (!model->has_rope_dim()) model->set_rope_dim(std::max(2, model->head_dim() / 6 * 2));
  if (!latent->has_q_rank()) latent->set_q_rank(0);
  if (!latent->has_value_dim())
    latent->set_value_dim(std::max(1, std::max(0, model->head_dim()) - std::max(0, model->rope_dim())));
  if (!latent->has_kv_rank()) latent->set_kv_rank(4 * std::clamp(latent->value_dim(), 1, kWidestValues));
}

}  // namespace

const std::vector<ModelPreset>& ModelPresets() {
  static const auto* const presets = new std::vector(MakeModelPresets());
  return *presets;
}

void FillModelDefaults(v1::ModelSpec* model) {
  const auto family = std::ranges::find(ModelFamilies(), model->family(), &ModelFamily::id);
  if (family == ModelFamilies().end()) return;
  *model = OverDefaults(*model, family->defaults, kCommonDefaults);
  if (model->has_rope_scaling()) FillScalingDefaults(model->mutable_rope_scaling());
  if (model->hidden() > 0 && model->heads() > 0) {
    constexpr int kWidestHidden = 1 << 20;
    if (!model->has_kv_heads()) model->set_kv_heads(model->heads());
    if (!model->has_head_dim()) model->set_head_dim(std::max(1, model->hidden() / model->heads()));
    if (!model->has_ffn()) model->set_ffn(family->default_ffn(std::min(model->hidden(), kWidestHidden)));
    if (model->has_latent()) FillLatentDefaults(model);
  }
  if (!model->has_moe()) return;
  v1::MoeSpec moe = OverDefaults(model->moe(), family->moe_defaults, kCommonMoeDefaults);
  if (!model->moe().has_top_k() && moe.experts() > 0) moe.set_top_k(std::min(moe.top_k(), moe.experts()));
  if (!moe.has_ffn() && model->has_ffn()) moe.set_ffn(model->ffn());
  *model->mutable_moe() = std::move(moe);
}

void FillFamilyStructure(v1::ModelSpec* model) {
  const auto family = std::ranges::find(ModelFamilies(), model->family(), &ModelFamily::id);
  if (family == ModelFamilies().end()) return;
  v1::ModelSpec usual = ParseTableEntry<v1::ModelSpec>(family->structure);
  usual.set_layers(model->layers());
  usual.set_hidden(model->hidden());
  if (family->derive_structure != nullptr) family->derive_structure(&usual);
  usual.clear_layers();
  usual.clear_hidden();
  // What the job's other keys leave no place for.
  if (!model->qk_norm()) usual.clear_qk_norm_place();
  if (model->positions() != v1::POSITIONS_ROPE) {
    usual.clear_sliding_rope_theta();
    usual.clear_no_rope_layers();
  }
  FillUnsetKeys(std::move(usual), model);
  FillModelDefaults(model);
}

google::protobuf::RepeatedField<int32_t> EveryNthBlock(int layers, uint64_t period) {
  // The limit of model.layers, which is checked later.
  constexpr int kMaxBlocks = 4096;
  google::protobuf::RepeatedField<int32_t> blocks;
  for (int count = 1; count <= std::min(layers, kMaxBlocks); ++count) {
    if (count % period == 0) blocks.Add(count - 1);
  }
  return blocks;
}

bool RopeTypeTakes(v1::RopeType type, std::string_view key) {
  if (key == "type" || key == "factor") return true;
  if (key == "original_max_positions") return type != v1::ROPE_TYPE_LINEAR;
  if (key == "attention_factor") return type == v1::ROPE_TYPE_YARN || type == v1::ROPE_TYPE_LONGROPE;
  if (key == "low_freq_factor" || key == "high_freq_factor") return type == v1::ROPE_TYPE_LLAMA3;
  if (key == "short_factors" || key == "long_factors") return type == v1::ROPE_TYPE_LONGROPE;
  return type == v1::ROPE_TYPE_YARN;
}

void FillUnsetKeys(v1::ModelSpec base, v1::ModelSpec* model) {
  // Merging would join two lists.
  const auto drop_replaced_lists = [](google::protobuf::Message* under, const google::protobuf::Message& over) {
    for (const google::protobuf::FieldDescriptor* field : FieldsOf(*over.GetDescriptor())) {
      if (field->is_repeated() && CountValues(over, *field) > 0) under->GetReflection()->ClearField(under, field);
    }
  };
  drop_replaced_lists(&base, *model);
  const v1::RopeScaling& scaling = model->rope_scaling();
  if (scaling.has_type() && scaling.type() != base.rope_scaling().type()) base.clear_rope_scaling();
  if (base.has_rope_scaling()) drop_replaced_lists(base.mutable_rope_scaling(), scaling);
  base.MergeFrom(*model);
  *model = std::move(base);
}

}  // namespace muster
