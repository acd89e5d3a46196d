#include "common/formats/rope_json.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/json.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/formats/config_values.h"
#include "common/formats/plain_specs.h"

namespace muster {
namespace {

using nlohmann::json;

constexpr std::string_view kOriginalLengthKey = "original_max_position_embeddings";

struct RopeKey {
  std::string_view theirs;
  std::string_view ours;
  bool required = true;
};

constexpr std::array<RopeKey, 10> kRopeKeys = {{
    {kOriginalLengthKey, "original_max_positions"},
    {"factor", "factor"},
    {"low_freq_factor", "low_freq_factor"},
    {"high_freq_factor", "high_freq_factor"},
    {"attention_factor", "attention_factor", false},
    {"beta_fast", "beta_fast", false},
    {"beta_slow", "beta_slow", false},
    {"truncate", "truncate", false},
    {"short_factor", "short_factors"},
    {"long_factor", "long_factors"},
}};

bool IsListOfFactors(const RopeKey& row) { return row.ours.ends_with("_factors"); }

absl::Status ReadScalingKeys(const RopeSection& rope, v1::RopeType type, v1::ModelSpec* model) {
  for (const RopeKey& row : kRopeKeys) {
    if (!RopeTypeTakes(type, row.ours)) continue;
    const std::string key = absl::StrCat(rope.key, ".", row.theirs);
    json value = JsonAt(rope.values, row.theirs);
    if (value.is_null() && !row.required) continue;
    if (value.is_null() && row.theirs == kOriginalLengthKey) value = model->max_positions();
    if (value.is_null() && row.theirs == "factor" && RopeTypeTakes(type, "attention_factor")) {
      value = std::max(1.0, 1.0 * model->max_positions() / model->rope_scaling().original_max_positions());
    }
    if (IsListOfFactors(row) && !value.is_array()) return RefuseKey(key, value, "a list of numbers");
    for (const json& item : IsListOfFactors(row) ? value : json::array({value})) {
      RETURN_IF_ERROR(SetModelField(model, absl::StrCat("rope_scaling.", row.ours), key, item));
    }
  }
  return absl::OkStatus();
}

// DeepSeek's way to give yarn's attention factor.
absl::Status ReadYarnMscales(const RopeSection& rope, v1::ModelSpec* model) {
  ASSIGN_OR_RETURN(const double rotated, NumberOr(rope.values, "mscale", 0));
  ASSIGN_OR_RETURN(const double all, NumberOr(rope.values, "mscale_all_dim", 0));
  if (model->rope_scaling().has_attention_factor() || rotated == 0 || all == 0) return absl::OkStatus();
  const double factor = model->rope_scaling().factor();
  return SetModelField(model, "rope_scaling.attention_factor", "mscale",
                       YarnMagnitude(factor, rotated) / YarnMagnitude(factor, all));
}

}  // namespace

const json& RopeSection::type() const { return JsonAt(values, TypeKey()); }

// Before version 5 transformers wrote `rope_scaling`, with the base outside it. That spelling still wins there.
RopeSection FindRopeSection(const json& config) {
  RopeSection rope{.key = JsonAt(config, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling"};
  rope.values = JsonAt(config, rope.key).is_null() ? json::object() : JsonAt(config, rope.key);
  if (!rope.values.is_object()) return rope;
  if (config.contains(kOriginalLengthKey)) rope.values[kOriginalLengthKey] = config[kOriginalLengthKey];
  rope.values.emplace("partial_rotary_factor", JsonAt(config, "partial_rotary_factor"));
  return rope;
}

absl::Status ReadRopeSection(const RopeSection& rope, v1::ModelSpec* model) {
  const json& values = rope.values;
  if (!values.is_object() || std::any_of(values.begin(), values.end(), [](const json& x) { return x.is_object(); })) {
    return RefuseKey(rope.key, values, "one set of parameters for all blocks");
  }
  RETURN_IF_ERROR(CheckFixedKey(values, {"partial_rotary_factor", "1"}));
  if (const json& base = JsonAt(values, "rope_theta"); !base.is_null()) {
    RETURN_IF_ERROR(SetModelField(model, "rope_theta", rope.key + ".rope_theta", base));
  }
  const json& name = rope.type();
  if (name.is_null() || name == "default") return absl::OkStatus();
  for (const v1::RopeType type :
       {v1::ROPE_TYPE_LLAMA3, v1::ROPE_TYPE_LINEAR, v1::ROPE_TYPE_YARN, v1::ROPE_TYPE_LONGROPE}) {
    if (name != EnumName(type)) continue;
    model->mutable_rope_scaling()->set_type(type);
    RETURN_IF_ERROR(ReadScalingKeys(rope, type, model));
    return type == v1::ROPE_TYPE_YARN ? WithContext(ReadYarnMscales(rope, model), rope.key) : absl::OkStatus();
  }
  return RefuseKey(absl::StrCat(rope.key, ".", rope.TypeKey()), name,
                   R"("default", "llama3", "linear", "yarn" and "longrope")");
}

json RopeScalingJson(const v1::ModelSpec& model) {
  if (!model.has_rope_scaling()) return {{"rope_type", "default"}};
  const v1::RopeScaling& scaling = model.rope_scaling();
  json rope = {{"rope_type", EnumName(scaling.type())}};
  for (const RopeKey& row : kRopeKeys) {
    if (!RopeTypeTakes(scaling.type(), row.ours)) continue;
    const std::string path = absl::StrCat("rope_scaling.", row.ours);
    if (IsListOfFactors(row)) {
      const auto& factors = row.ours == "short_factors" ? scaling.short_factors() : scaling.long_factors();
      rope[row.theirs] = std::vector(factors.begin(), factors.end());
    } else if (row.required || HasModelField(model, path)) {
      rope[row.theirs] = GetModelField(model, path);
    }
  }
  // vLLM knows neither of longrope's keys for the attention factor. It has these two, or else the ratio of the lengths.
  if (scaling.type() == v1::ROPE_TYPE_LONGROPE &&
      (scaling.has_attention_factor() ||
       scaling.factor() != 1.0 * model.max_positions() / scaling.original_max_positions())) {
    rope["short_mscale"] = rope["long_mscale"] =
        ToArchitecture(model).rope_scaling.value_or(RopeScaling()).attention_factor;
  }
  return rope;
}

void WriteRopeSection(const v1::ModelSpec& model, json scaling, json& config) {
  if (model.has_rope_scaling()) config["rope_scaling"] = scaling;
  scaling["rope_theta"] = model.rope_theta();
  config["rope_parameters"] = std::move(scaling);
}

}  // namespace muster
