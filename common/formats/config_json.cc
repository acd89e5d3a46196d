#include "common/formats/config_json.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/json.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/formats/config_values.h"
#include "common/formats/plain_specs.h"
#include "common/formats/tokenizer_files.h"
#include "common/job/keys/check_values.h"
#include "common/job/keys/keys.h"
#include "common/job/resolve_model.h"

namespace muster {
namespace {

using nlohmann::json;

// The model_type of a folder that only Muster reads, and the key of Muster's own section in any export.
constexpr std::string_view kOwnModelType = "muster";
constexpr int kOwnConfigVersion = 1;

// Of two names for one function, export writes the first.
constexpr std::array<std::pair<std::string_view, v1::Activation>, 4> kActivationNames = {{
    {"gelu_new", v1::ACTIVATION_GELU},
    {"gelu_pytorch_tanh", v1::ACTIVATION_GELU},
    {"gelu_fast", v1::ACTIVATION_GELU},
    {"quick_gelu", v1::ACTIVATION_FAST_GELU},
}};

json DenseBlocksJson(ConfigKey::Form form, int dense, int blocks) {
  json list = json::array();
  for (int block = 0; block < blocks; ++block) {
    if (form == ConfigKey::Form::kBlockTypes) {
      list.push_back(block < dense ? "dense" : "sparse");
    } else if (block < dense) {
      list.push_back(block);
    }
  }
  return list;
}

absl::Status ReadConfigKey(const ConfigKey& row, std::string_view key, const json& value, v1::ModelSpec* model) {
  if (row.form == ConfigKey::Form::kActivationName) {
    for (const auto& [name, activation] : kActivationNames) {
      if (value != name) continue;
      model->set_activation(activation);
      return absl::OkStatus();
    }
    return RefuseKey(key, value, absl::StrJoin(kActivationNames, ", ", [](std::string* out, const auto& entry) {
                       out->append(entry.first);
                     }));
  }
  if (row.form == ConfigKey::Form::kPlain || !value.is_array()) return SetModelField(model, row.field, key, value);
  const auto size = static_cast<int>(value.size());
  const auto dense = size - static_cast<int>(std::count(value.begin(), value.end(), "sparse"));
  if (value != DenseBlocksJson(row.form, dense, size)) return RefuseKey(key, value, "dense blocks that come first");
  return SetModelField(model, row.field, key, dense);
}

json ConfigKeyJson(const ConfigKey& row, const v1::ModelSpec& model) {
  if (row.form == ConfigKey::Form::kPlain) return GetModelField(model, row.field);
  if (row.form != ConfigKey::Form::kActivationName) {
    return DenseBlocksJson(row.form, model.moe().dense_layers(), model.layers());
  }
  for (const auto& [name, activation] : kActivationNames) {
    if (activation == model.activation()) return name;
  }
  return nullptr;
}

absl::StatusOr<v1::ModelSpec> ReadOutsideModel(const json& config, const ModelFamily& family) {
  const OutsideFormat& format = family.outside;
  for (const FixedKey& row : format.fixed_keys) RETURN_IF_ERROR(CheckFixedKey(config, row));
  v1::ModelSpec model;
  model.set_family(family.id);
  std::map<std::string_view, std::pair<std::string_view, json>> given;
  for (const ConfigKey& row : format.keys) {
    const std::string_view key = !config.contains(row.key) && config.contains(row.alias) ? row.alias : row.key;
    const json value = config.contains(key) ? JsonAt(config, key) : json::parse(row.if_absent);
    if (value.is_null()) continue;
    const auto& [first_key, first_value] = given.try_emplace(row.field, key, value).first->second;
    if (value != first_value) return RefuseKey(key, value, absl::StrCat("the same value as in ", first_key));
    RETURN_IF_ERROR(ReadConfigKey(row, key, value, &model));
  }
  FillModelDefaults(&model);
  for (const ConfigKey& row : format.keys) {
    if (!HasModelField(model, row.field)) {
      return absl::InvalidArgumentError(absl::StrCat("the key ", row.key, " is missing"));
    }
  }
  FillFamilyStructure(&model);
  if (format.other_keys.read != nullptr) RETURN_IF_ERROR(format.other_keys.read(config, &model));
  FillModelDefaults(&model);
  if (ToArchitecture(model).CountSparseBlocks() == 0) model.clear_moe();
  if (format.accepts != nullptr && !format.accepts(model)) {
    return absl::InvalidArgumentError(absl::StrCat(format.architecture, " cannot have these heads or experts"));
  }
  return model;
}

json OutsideModelJson(const v1::ModelSpec& model, const OutsideFormat& format) {
  json config = {{"model_type", format.model_type}, {"architectures", json::array({format.architecture})}};
  for (const ConfigKey& row : format.keys) config[row.key] = ConfigKeyJson(row, model);
  for (const FixedKey& row : format.fixed_keys) {
    if (row.exported) config[row.key] = json::parse(row.value);
  }
  if (format.other_keys.write != nullptr) format.other_keys.write(model, config);
  return config;
}

// Only what decides a trained model's outputs, in one spelling. Scales are in fp32, as the engine applies them.
Architecture ComputedFunction(const v1::ModelSpec& spec) {
  Architecture model = ToArchitecture(spec);
  model.dropout = model.attention_dropout = model.init_std = 0;
  model.scale_residual_init = false;
  model.moe.capacity_factor = model.moe.balance_loss_weight = model.moe.bias_update_rate = 0;
  if (model.learned_positions) model.rope_theta = 0;
  if (model.CountSparseBlocks() == model.layers) model.ffn = 0;
  if (model.moe.top_groups == model.moe.groups) model.moe.groups = model.moe.top_groups = 1;
  if (std::ssize(model.full_attention_layers) == model.layers) model.sliding_window = 0;
  if (model.sliding_window == 0) model.full_attention_layers.clear();
  if (model.sliding_window == 0 || (model.sliding_rope_theta == model.rope_theta && !model.rope_scaling)) {
    model.sliding_rope_theta.reset();
  }
  model.rope_dim = model.RopeDim();
  model.embedding_scale = static_cast<float>(model.embedding_scale);
  model.attention_scale = static_cast<float>(model.AttentionScale());
  if (std::optional<RopeScaling>& scaling = model.rope_scaling) {
    scaling->attention_factor = static_cast<float>(scaling->attention_factor);
  }
  return model;
}

bool FamilyExpresses(const ModelFamily& family, const v1::ModelSpec& model) {
  if (family.outside.model_type.empty()) return false;
  const absl::StatusOr<v1::ModelSpec> read_back = ReadOutsideModel(OutsideModelJson(model, family.outside), family);
  return read_back.ok() && ComputedFunction(*read_back) == ComputedFunction(model);
}

absl::Status ReadOwnSection(const json& own, ModelConfig* result) {
  if (own.is_null()) return absl::OkStatus();
  if (const json& version = JsonAt(own, "format_version"); version != kOwnConfigVersion) {
    return RefuseKey("muster.format_version", version, absl::StrCat(kOwnConfigVersion, " in this release"));
  }
  if (const json& tokenizer = JsonAt(own, "tokenizer"); tokenizer == kBytesTokenizer)
    result->data.set_tokenizer(kBytesTokenizer);
  if (const json& id = JsonAt(own, "eod_id"); id.is_number_unsigned()) result->data.set_eod_id(id.get<int>());
  if (const json& id = JsonAt(own, "bos_id"); id.is_number_integer()) result->data.set_bos_id(id.get<int>());
  if (own.contains("chat")) {
    RETURN_IF_ERROR(WithContext(FromJson(JsonAt(own, "chat").dump(), result->data.mutable_chat()), "muster.chat"));
    // A folder may name no file outside itself.
    result->data.mutable_chat()->clear_jinja();
  }
  if (!own.contains("model")) return absl::OkStatus();
  RETURN_IF_ERROR(WithContext(FromJson(JsonAt(own, "model").dump(), &result->model), "muster.model"));
  FillModelDefaults(&result->model);
  return absl::OkStatus();
}

absl::StatusOr<ModelConfig> ParseModelConfig(const json& config) {
  RETURN_IF_ERROR(CheckFixedKey(config, {"quantization_config", "null"}));
  RETURN_IF_ERROR(CheckFixedKey(config, {"is_causal", "true"}));
  ModelConfig result;
  RETURN_IF_ERROR(ReadOwnSection(JsonAt(config, kOwnModelType), &result));
  const json& model_type = JsonAt(config, "model_type");
  std::vector<std::string_view> known;
  for (const ModelFamily& family : ModelFamilies()) {
    if (family.outside.model_type.empty()) continue;
    known.push_back(family.outside.model_type);
    if (model_type != family.outside.model_type) continue;
    ASSIGN_OR_RETURN(result.model, ReadOutsideModel(config, family));
    result.format = &family.outside;
  }
  if (result.format == nullptr && model_type != kOwnModelType) {
    return RefuseKey("model_type", model_type, absl::StrJoin(known, ", "));
  }
  RETURN_IF_ERROR(CheckStoredModel(result.model));
  return result;
}

}  // namespace

absl::Status CheckStoredModel(const v1::ModelSpec& model) {
  Diagnostics diagnostics;
  CheckFieldValues(model, &diagnostics);
  if (diagnostics.empty()) CheckModel(model, &diagnostics);
  if (diagnostics.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(diagnostics.list().front().key, ": ", diagnostics.list().front().message));
}

absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const json config, ReadJsonObject(file));
  absl::StatusOr<ModelConfig> result = ParseModelConfig(config);
  if (!result.ok()) return absl::InvalidArgumentError(absl::StrCat(file.string(), ": ", result.status().message()));
  return result;
}

const OutsideFormat* ChooseOutsideFormat(const v1::ModelSpec& model) {
  const OutsideFormat* chosen = nullptr;
  for (const ModelFamily& family : ModelFamilies()) {
    if ((chosen == nullptr || family.id == model.family()) && FamilyExpresses(family, model)) chosen = &family.outside;
  }
  return chosen;
}

json ModelConfigJson(const ModelConfig& config) {
  json own = {{"format_version", kOwnConfigVersion}};
  if (config.data.tokenizer() == kBytesTokenizer) own["tokenizer"] = kBytesTokenizer;
  if (config.data.has_eod_id()) own["eod_id"] = config.data.eod_id();
  if (config.data.has_bos_id()) own["bos_id"] = config.data.bos_id();
  if (config.data.chat().ByteSizeLong() > 0) own["chat"] = json::parse(ToJson(config.data.chat()));
  json result = {{"model_type", kOwnModelType}};
  if (config.format != nullptr) {
    result = OutsideModelJson(config.model, *config.format);
  } else {
    v1::ModelSpec model = config.model;
    model.clear_preset();
    model.clear_from();
    own["model"] = json::parse(ToJson(model));
  }
  result[kOwnModelType] = own;
  return result;
}

}  // namespace muster
