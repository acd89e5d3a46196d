#include "common/formats/family_keys.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/formats/config_values.h"
#include "common/formats/plain_specs.h"
#include "common/formats/rope_json.h"

namespace muster {
namespace {

using nlohmann::json;
using BlockList = google::protobuf::RepeatedField<int32_t>;

absl::Status ReadPlainRope(const json& config, v1::ModelSpec* model) {
  return ReadRopeSection(FindRopeSection(config), model);
}

void WritePlainRope(const v1::ModelSpec& model, json& config) {
  WriteRopeSection(model, RopeScalingJson(model), config);
}

// Without the key, the family's own window stays.
absl::Status ReadWindow(const json& config, v1::ModelSpec* model) {
  if (!config.contains("sliding_window")) return absl::OkStatus();
  model->clear_sliding_window();
  const json& window = config["sliding_window"];
  return window.is_null() ? absl::OkStatus() : SetModelField(model, "sliding_window", "sliding_window", window);
}

void WriteWindow(const v1::ModelSpec& model, json& config) {
  config["sliding_window"] = model.has_sliding_window() ? json(model.sliding_window()) : json();
}

// A key with one of two values for each block.
struct BlockFlags {
  std::string_view key;
  json listed;
  json other;
  // If that key is absent, this one says that the last of every so many blocks is listed.
  std::string_view period_key;

  // Without either key, `blocks` stays as it is.
  absl::Status Read(const json& config, int layers, BlockList* blocks) const {
    const json& flags = JsonAt(config, key);
    if (flags.is_null()) {
      const json& period = JsonAt(config, period_key);
      if (period.is_null()) return absl::OkStatus();
      if (!period.is_number_unsigned() || period == 0) return RefuseKey(period_key, period, "a whole number above 0");
      *blocks = EveryNthBlock(layers, period.get<uint64_t>());
      return absl::OkStatus();
    }
    const auto known = [&](const json& flag) { return flag == listed || flag == other; };
    if (!flags.is_array() || std::ssize(flags) < layers || !std::all_of(flags.begin(), flags.end(), known)) {
      return RefuseKey(key, flags,
                       absl::StrCat(listed.dump(), " or ", other.dump(), " for each of the ", layers, " blocks"));
    }
    blocks->Clear();
    for (int block = 0; block < layers; ++block) {
      if (flags[block] == listed) blocks->Add(block);
    }
    return absl::OkStatus();
  }

  void Write(const BlockList& blocks, int layers, json& config) const {
    json& flags = config[key] = json::array();
    flags.insert(flags.end(), layers, other);
    for (const int block : blocks) flags[block] = listed;
  }
};

BlockFlags FullAttentionFlags() {
  return {"layer_types", "full_attention", "sliding_attention", "sliding_window_pattern"};
}
BlockFlags NoRopeFlags() { return {"no_rope_layers", 0, 1, "no_rope_layer_interval"}; }

// After the window. A model in which no block slides is left with none of a window's keys.
absl::Status ReadLayerTypes(const json& config, v1::ModelSpec* model) {
  RETURN_IF_ERROR(FullAttentionFlags().Read(config, model->layers(), model->mutable_full_attention_layers()));
  if (model->full_attention_layers_size() < model->layers()) {
    if (model->has_sliding_window()) return absl::OkStatus();
    return RefuseKey("sliding_window", nullptr, "a number where layer_types has sliding_attention");
  }
  model->clear_sliding_window();
  model->clear_full_attention_layers();
  model->clear_sliding_rope_theta();
  return absl::OkStatus();
}

void WriteLayerTypes(const v1::ModelSpec& model, json& config) {
  const BlockList full = model.has_sliding_window() ? model.full_attention_layers() : EveryNthBlock(model.layers(), 1);
  FullAttentionFlags().Write(full, model.layers(), config);
}

absl::Status ReadMistral(const json& config, v1::ModelSpec* model) {
  RETURN_IF_ERROR(ReadWindow(config, model));
  return ReadPlainRope(config, model);
}

void WriteMistral(const v1::ModelSpec& model, json& config) {
  WriteWindow(model, config);
  WritePlainRope(model, config);
}

absl::Status ReadMixtral(const json& config, v1::ModelSpec* model) {
  model->set_ffn(model->moe().ffn());
  return ReadMistral(config, model);
}

// Its "dynamic" type with an `alpha` is only a larger base.
absl::Status ReadHunyuanDense(const json& config, v1::ModelSpec* model) {
  RopeSection rope = FindRopeSection(config);
  ASSIGN_OR_RETURN(const double alpha, NumberOr(rope.values, "alpha", 0));
  if (rope.type() != "dynamic" || alpha == 0) return ReadRopeSection(rope, model);
  rope.values.erase("rope_type");
  rope.values.erase("type");
  RETURN_IF_ERROR(ReadRopeSection(rope, model));
  const double dim = model->head_dim();
  return SetModelField(model, "rope_theta", rope.key + ".alpha",
                       model->rope_theta() * std::pow(alpha, dim / (dim - 2)));
}

// The blocks with a window and those without have parameters of their own.
absl::Status ReadGemma3Rope(const json& config, v1::ModelSpec* model) {
  const json& both = JsonAt(config, "rope_parameters");
  if (!both.empty() && !both.contains("full_attention") && !both.contains("sliding_attention")) {
    return RefuseKey("rope_parameters", both, "parameters under full_attention and sliding_attention");
  }
  const json& sliding = JsonAt(both, "sliding_attention");
  for (const FixedKey& row : {FixedKey{"rope_type", R"("default")"}, {"type", R"("default")"}}) {
    RETURN_IF_ERROR(WithContext(CheckFixedKey(sliding, row), "rope_parameters.sliding_attention"));
  }
  for (const auto& [section, key] : {std::pair{&config, "rope_local_base_freq"}, {&sliding, "rope_theta"}}) {
    const json& base = JsonAt(*section, key);
    if (!base.is_null()) RETURN_IF_ERROR(SetModelField(model, "sliding_rope_theta", key, base));
  }
  RopeSection full{"rope_parameters.full_attention", JsonAt(both, "full_attention")};
  if (full.values.is_null()) full.values = json::object();
  if (const json& scaling = JsonAt(config, "rope_scaling"); !scaling.is_null()) {
    if (!scaling.is_object() || !full.values.is_object()) return RefuseKey("rope_scaling", scaling, "an object");
    full.key = "rope_scaling";
    full.values.update(scaling);
  }
  return ReadRopeSection(full, model);
}

absl::Status ReadGemma3(const json& config, v1::ModelSpec* model) {
  ASSIGN_OR_RETURN(const double scalar, NumberOr(config, "query_pre_attn_scalar", 256));
  if (scalar <= 0) return RefuseKey("query_pre_attn_scalar", scalar, "a number above 0");
  if (scalar != model->head_dim()) model->set_attention_scale(1 / std::sqrt(scalar));
  RETURN_IF_ERROR(ReadGemma3Rope(config, model));
  RETURN_IF_ERROR(ReadWindow(config, model));
  return ReadLayerTypes(config, model);
}

void WriteGemma3(const v1::ModelSpec& model, json& config) {
  config["query_pre_attn_scalar"] = std::llround(std::min(1e9, std::pow(ToArchitecture(model).AttentionScale(), -2)));
  // The class needs a window even where no block has one.
  config["sliding_window"] = model.has_sliding_window() ? model.sliding_window() : model.max_positions();
  WriteLayerTypes(model, config);
  WritePlainRope(model, config);
  const double sliding_theta = model.has_sliding_rope_theta() ? model.sliding_rope_theta() : model.rope_theta();
  config["rope_local_base_freq"] = sliding_theta;
  config["rope_parameters"] = {{"full_attention", config["rope_parameters"]},
                               {"sliding_attention", {{"rope_type", "default"}, {"rope_theta", sliding_theta}}}};
}

absl::Status ReadPhi3(const json& config, v1::ModelSpec* model) {
  RETURN_IF_ERROR(ReadWindow(config, model));
  json completed = config;
  completed.emplace("original_max_position_embeddings", 4096);
  RopeSection rope = FindRopeSection(completed);
  if (!rope.values.is_object()) return ReadRopeSection(rope, model);
  // Its early releases had two other names for longrope.
  if (rope.type() == "su" || rope.type() == "yarn") rope.values["rope_type"] = "longrope";
  if (!rope.type().is_null() && rope.type() != "default" && rope.type() != "longrope") {
    return RefuseKey(absl::StrCat(rope.key, ".", rope.TypeKey()), rope.type(), R"("default" and "longrope" in phi3)");
  }
  ASSIGN_OR_RETURN(const double share, NumberOr(rope.values, "partial_rotary_factor", 1));
  rope.values.erase("partial_rotary_factor");
  if (share != 1) {
    RETURN_IF_ERROR(SetModelField(model, "rope_dim", "partial_rotary_factor times the width of a head",
                                  std::floor(share * model->head_dim())));
  }
  return ReadRopeSection(rope, model);
}

void WritePhi3(const v1::ModelSpec& model, json& config) {
  WriteMistral(model, config);
  config["original_max_position_embeddings"] =
      model.has_rope_scaling() ? model.rope_scaling().original_max_positions() : model.max_positions();
  if (!model.has_rope_dim()) return;
  // Readers multiply it by the width of a head, and round down.
  double share = 1.0 * model.rope_dim() / model.head_dim();
  if (share * model.head_dim() < model.rope_dim()) share = std::nextafter(share, 1.0);
  config["partial_rotary_factor"] = config["rope_parameters"]["partial_rotary_factor"] = share;
}

absl::Status ReadSmolLm3(const json& config, v1::ModelSpec* model) {
  RETURN_IF_ERROR(NoRopeFlags().Read(config, model->layers(), model->mutable_no_rope_layers()));
  if (JsonAt(config, "use_sliding_window") == true) RETURN_IF_ERROR(ReadWindow(config, model));
  // Unless it says which, the blocks that have no rotation are those that slide.
  const std::set<int> unturned(model->no_rope_layers().begin(), model->no_rope_layers().end());
  for (int block = 0; block < model->layers(); ++block) {
    if (!model->has_sliding_window() || !unturned.contains(block)) model->add_full_attention_layers(block);
  }
  RETURN_IF_ERROR(ReadLayerTypes(config, model));
  return ReadPlainRope(config, model);
}

void WriteSmolLm3(const v1::ModelSpec& model, json& config) {
  NoRopeFlags().Write(model.no_rope_layers(), model.layers(), config);
  config["use_sliding_window"] = model.has_sliding_window();
  WriteLayerTypes(model, config);
  WriteMistral(model, config);
}

absl::Status ReadDeepSeekV3(const json& config, v1::ModelSpec* model) {
  ASSIGN_OR_RETURN(const double unrotated, NumberOr(config, "qk_nope_head_dim", 128));
  RETURN_IF_ERROR(
      SetModelField(model, "head_dim", "qk_nope_head_dim plus qk_rope_head_dim", unrotated + model->rope_dim()));
  const RopeSection rope = FindRopeSection(config);
  RETURN_IF_ERROR(ReadRopeSection(rope, model));
  ASSIGN_OR_RETURN(const double mscale, NumberOr(rope.values, "mscale_all_dim", 0));
  if (!model->has_rope_scaling() || mscale == 0) return absl::OkStatus();
  const double magnitude = YarnMagnitude(model->rope_scaling().factor(), mscale);
  return SetModelField(model, "attention_scale", "mscale_all_dim",
                       magnitude * magnitude / std::sqrt(model->head_dim()));
}

// The class scales its scores only through yarn's two `mscale` keys, and vLLM takes the attention factor from them too.
json DeepSeekScalingJson(const v1::ModelSpec& model) {
  json rope = RopeScalingJson(model);
  const Architecture shape = ToArchitecture(model);
  if (!shape.rope_scaling || shape.rope_scaling->type != RopeType::kYarn || shape.rope_scaling->factor == 1)
    return rope;
  const auto mscale_of = [&](double magnitude) {
    constexpr double kDigits = 1e12;
    return std::round((magnitude - 1) / (YarnMagnitude(shape.rope_scaling->factor, 1) - 1) * kDigits) / kDigits;
  };
  const double on_all = std::sqrt(shape.AttentionScale() * std::sqrt(model.head_dim()));
  rope["mscale_all_dim"] = mscale_of(on_all);
  rope["mscale"] = mscale_of(on_all * shape.rope_scaling->attention_factor);
  // transformers takes a 0 in either for the absence of both.
  if (rope["mscale"] != 0 && rope["mscale_all_dim"] != 0) rope.erase("attention_factor");
  return rope;
}

void WriteDeepSeekV3(const v1::ModelSpec& model, json& config) {
  config["qk_nope_head_dim"] = model.head_dim() - model.rope_dim();
  if (model.latent().q_rank() == 0) config["q_lora_rank"] = nullptr;
  if (!model.moe().has_groups()) config["n_group"] = config["topk_group"] = 1;
  if (!model.has_moe()) {
    config["first_k_dense_replace"] = model.layers();
    for (const char* unused :
         {"n_routed_experts", "n_shared_experts", "num_experts_per_tok", "moe_intermediate_size"}) {
      config[unused] = 1;
    }
    config["routed_scaling_factor"] = 1.0;
  }
  // The layers of multi-token prediction are neither read nor written.
  config["num_nextn_predict_layers"] = 0;
  WriteRopeSection(model, DeepSeekScalingJson(model), config);
}

}  // namespace

OtherKeys RopeKeys() { return {ReadPlainRope, WritePlainRope}; }
OtherKeys MistralKeys() { return {ReadMistral, WriteMistral}; }
OtherKeys MixtralKeys() { return {ReadMixtral, WriteMistral}; }
OtherKeys HunyuanDenseKeys() { return {ReadHunyuanDense, WritePlainRope}; }
OtherKeys Gemma3Keys() { return {ReadGemma3, WriteGemma3}; }
OtherKeys Phi3Keys() { return {ReadPhi3, WritePhi3}; }
OtherKeys SmolLm3Keys() { return {ReadSmolLm3, WriteSmolLm3}; }
OtherKeys DeepSeekV3Keys() { return {ReadDeepSeekV3, WriteDeepSeekV3}; }

}  // namespace muster
