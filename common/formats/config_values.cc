#include "common/formats/config_values.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/field_value.h"
#include "common/base/json_file.h"
#include "common/job/keys/keys.h"

namespace muster {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using nlohmann::json;

// The field at a path such as "moe.top_k". Makes the sections on the way.
std::pair<Message*, const FieldDescriptor*> ModelField(v1::ModelSpec* model, std::string_view path) {
  Message* section = model;
  if (absl::ConsumePrefix(&path, "moe.")) section = model->mutable_moe();
  if (absl::ConsumePrefix(&path, "latent.")) section = model->mutable_latent();
  if (absl::ConsumePrefix(&path, "rope_scaling.")) section = model->mutable_rope_scaling();
  return {section, section->GetDescriptor()->FindFieldByName(path)};
}

}  // namespace

absl::Status RefuseKey(std::string_view key, const json& value, std::string_view supported) {
  constexpr size_t kLongestQuote = 100;
  std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  if (value.is_number() && text == "null") text = absl::StrCat(value.get<double>());
  if (text.size() > kLongestQuote) text = text.substr(0, kLongestQuote) + "...";
  return absl::InvalidArgumentError(absl::StrCat(key, " is ", text, ", but Muster supports only ", supported));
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

bool HasModelField(v1::ModelSpec model, std::string_view path) {
  const auto [section, field] = ModelField(&model, path);
  return CountValues(*section, *field) > 0;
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

absl::StatusOr<double> NumberOr(const json& object, std::string_view key, double otherwise) {
  const json& value = JsonAt(object, key);
  if (value.is_null()) return otherwise;
  if (!value.is_number()) return RefuseKey(key, value, "a number");
  return value.get<double>();
}

}  // namespace muster
