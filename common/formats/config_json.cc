#include "common/formats/config_json.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/base/field_value.h"
#include "common/base/json.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/formats/plain_specs.h"
#include "common/formats/tokenizer_files.h"
#include "common/job/keys/check_values.h"
#include "common/job/keys/keys.h"
#include "common/job/resolve_model.h"
#include "google/protobuf/util/message_differencer.h"

namespace muster {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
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

constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kLlama3RopeKeys = {{
    {"factor", "rope_scaling.factor"},
    {"low_freq_factor", "rope_scaling.low_freq_factor"},
    {"high_freq_factor", "rope_scaling.high_freq_factor"},
    {"original_max_position_embeddings", "rope_scaling.original_max_positions"},
}};

absl::Status RefuseKey(std::string_view key, const json& value, std::string_view supported) {
  constexpr size_t kLongestQuote = 100;
  std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  if (value.is_number() && text == "null") text = absl::StrCat(value.get<double>());
  if (text.size() > kLongestQuote) text = text.substr(0, kLongestQuote) + "...";
  return absl::InvalidArgumentError(absl::StrCat(key, " is ", text, ", but Muster supports only ", supported));
}

// The scalar at a path such as "moe.top_k". Makes the sections on the way.
std::pair<Message*, const FieldDescriptor*> ModelField(v1::ModelSpec* model, std::string_view path) {
  Message* section = model;
  if (absl::ConsumePrefix(&path, "moe.")) section = model->mutable_moe();
  if (absl::ConsumePrefix(&path, "rope_scaling.")) section = model->mutable_rope_scaling();
  return {section, section->GetDescriptor()->FindFieldByName(path)};
}

json GetModelField(v1::ModelSpec model, std::string_view path) {
  const auto [section, field] = ModelField(&model, path);
  return std::visit([](const auto& value) { return json(value); }, GetValue(*section, *field));
}

absl::Status SetModelField(v1::ModelSpec* model, std::string_view path, std::string_view key, const json& value) {
  const auto [section, field] = ModelField(model, path);
  FieldValue typed;
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    if (!value.is_boolean()) return RefuseKey(key, value, "true or false");
    typed = value.get<bool>();
  } else if (!value.is_number()) {
    return RefuseKey(key, value, "a number");
  } else if (const auto number = value.get<double>(); field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
    typed = number;
  } else if (number == std::floor(number) && std::abs(number) <= std::numeric_limits<int>::max()) {
    typed = static_cast<int64_t>(number);
  } else {
    return RefuseKey(key, value, "a whole number of 32 bits");
  }
  if (const auto fault = ValueFault(*field, typed)) return absl::InvalidArgumentError(absl::StrCat(key, ": ", *fault));
  PutValue(section, *field, typed);
  return absl::OkStatus();
}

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

absl::Status CheckFixedKey(const json& config, const FixedKey& row) {
  const json& value = JsonAt(config, row.key);
  const json supported = json::parse(row.value);
  const auto is_supported = [&](const json& item) { return item.is_null() || item == supported; };
  if (value.is_array() ? std::all_of(value.begin(), value.end(), is_supported) : is_supported(value)) {
    return absl::OkStatus();
  }
  return RefuseKey(row.key, value, supported.is_null() ? "models without it" : row.value);
}

bool HasRopeKeys(const OutsideFormat& format) {
  return std::ranges::count(format.keys, "rope_theta", &ConfigKey::field);
}

// Before version 5 transformers wrote `rope_scaling`, with the base outside it. That spelling still wins there.
absl::Status ReadRopeSection(const json& config, v1::ModelSpec* model) {
  const std::string key = JsonAt(config, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const json& rope = JsonAt(config, key);
  if (rope.is_null()) return absl::OkStatus();
  if (!rope.is_object() || std::any_of(rope.begin(), rope.end(), [](const json& item) { return item.is_object(); })) {
    return RefuseKey(key, rope, "one set of parameters for all blocks");
  }
  RETURN_IF_ERROR(WithContext(CheckFixedKey(rope, {"partial_rotary_factor", "1"}), key));
  if (const json& base = JsonAt(rope, "rope_theta"); !base.is_null()) {
    RETURN_IF_ERROR(SetModelField(model, "rope_theta", key + ".rope_theta", base));
  }
  const std::string type_key = rope.contains("rope_type") ? "rope_type" : "type";
  const json& type = JsonAt(rope, type_key);
  if (type.is_null() || type == "default") return absl::OkStatus();
  if (type != "llama3") return RefuseKey(absl::StrCat(key, ".", type_key), type, R"("default" and "llama3")");
  for (const auto& [name, field] : kLlama3RopeKeys) {
    RETURN_IF_ERROR(SetModelField(model, field, absl::StrCat(key, ".", name), JsonAt(rope, name)));
  }
  return absl::OkStatus();
}

void WriteRopeSection(const v1::ModelSpec& model, json& config) {
  json rope = {{"rope_type", model.has_rope_scaling() ? "llama3" : "default"}};
  if (model.has_rope_scaling()) {
    for (const auto& [name, field] : kLlama3RopeKeys) rope[name] = GetModelField(model, field);
    config["rope_scaling"] = rope;
  }
  rope["rope_theta"] = model.rope_theta();
  config["rope_parameters"] = rope;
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
  if (HasRopeKeys(format)) RETURN_IF_ERROR(ReadRopeSection(config, &model));
  FillModelDefaults(&model);
  for (const ConfigKey& row : format.keys) {
    const auto [section, field] = ModelField(&model, row.field);
    if (!section->GetReflection()->HasField(*section, field)) {
      return absl::InvalidArgumentError(absl::StrCat("the key ", row.key, " is missing"));
    }
  }
  if (ToArchitecture(model).CountSparseBlocks() == 0) model.clear_moe();
  if (format.accepts != nullptr && !format.accepts(model)) {
    return absl::InvalidArgumentError(absl::StrCat(format.architecture, " cannot have these heads or shared experts"));
  }
  return model;
}

json OutsideModelJson(const v1::ModelSpec& model, const OutsideFormat& format) {
  json config = {{"model_type", format.model_type}, {"architectures", json::array({format.architecture})}};
  for (const ConfigKey& row : format.keys) config[row.key] = ConfigKeyJson(row, model);
  for (const FixedKey& row : format.fixed_keys) {
    if (row.exported) config[row.key] = json::parse(row.value);
  }
  if (HasRopeKeys(format)) WriteRopeSection(model, config);
  return config;
}

// Only the keys that decide what a trained model computes.
v1::ModelSpec InferenceKeys(v1::ModelSpec model) {
  model.clear_family();
  model.clear_preset();
  model.clear_from();
  model.clear_dropout();
  model.clear_attention_dropout();
  model.clear_init_std();
  model.clear_scale_residual_init();
  if (model.positions() != v1::POSITIONS_ROPE) model.clear_rope_theta();
  if (!model.top_query()) model.clear_final_norm();
  if (model.has_moe()) {
    model.mutable_moe()->clear_capacity_factor();
    model.mutable_moe()->clear_balance_loss_weight();
  }
  return model;
}

bool FamilyExpresses(const ModelFamily& family, const v1::ModelSpec& model) {
  if (family.outside.model_type.empty()) return false;
  const absl::StatusOr<v1::ModelSpec> read_back = ReadOutsideModel(OutsideModelJson(model, family.outside), family);
  return read_back.ok() &&
         google::protobuf::util::MessageDifferencer::Equals(InferenceKeys(*read_back), InferenceKeys(model));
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
