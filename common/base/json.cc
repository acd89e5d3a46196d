#include "common/base/json.h"

#include <cstdint>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/field_value.h"
#include "common/base/free_form.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "muster/v1/options.pb.h"

namespace muster {
namespace {

using google::protobuf::EnumValueDescriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

Json MessageToJson(const Message& message);

bool IsInlined(const FieldDescriptor* field) { return field->options().GetExtension(v1::inlined); }

void AddInlined(const Message& message, const FieldDescriptor& field, Json& object) {
  std::map<std::string, double> sorted;
  for (int i = 0; i < CountValues(message, field); ++i) {
    const Message& entry = GetSection(message, field, i);
    sorted[std::get<std::string>(GetValue(entry, *field.message_type()->map_key()))] =
        std::get<double>(GetValue(entry, *field.message_type()->map_value()));
  }
  for (const auto& [name, number] : sorted) object[name] = number;
}

Json ElementToJson(const Message& message, const FieldDescriptor& field, int index) {
  if (IsFreeForm(field)) return FreeFormToJson(GetSection(message, field, index));
  if (field.message_type() != nullptr) return MessageToJson(GetSection(message, field, index));
  const FieldValue value = GetValue(message, field, index);
  if (field.enum_type() != nullptr) {
    const auto* known = field.enum_type()->FindValueByNumber(static_cast<int>(std::get<int64_t>(value)));
    if (known != nullptr) return EnumName(*known);
  }
  if (field.type() == FieldDescriptor::TYPE_BYTES) return absl::Base64Escape(std::get<std::string>(value));
  return std::visit([](const auto& plain) { return Json(plain); }, value);
}

Json MessageToJson(const Message& message) {
  Json object = Json::object();
  for (const FieldDescriptor* field : FieldsOf(*message.GetDescriptor())) {
    if (field->has_presence() && !message.GetReflection()->HasField(message, field)) continue;
    if (field->is_map() && IsInlined(field)) {
      AddInlined(message, *field, object);
      continue;
    }
    Json& value = object[std::string(field->name())];
    if (field->is_map()) {
      value = Json::object();
      // An ordered object searches all its keys for each one that is set by name.
      auto& entries = value.get_ref<Json::object_t&>();
      for (const auto& [name, text] : GetMap(message, *field)) entries.emplace_back(name, text);
      continue;
    }
    if (!field->is_repeated()) {
      value = ElementToJson(message, *field, 0);
      continue;
    }
    value = Json::array();
    for (int i = 0; i < CountValues(message, *field); ++i) value.push_back(ElementToJson(message, *field, i));
  }
  return object;
}

template <typename Narrow, typename Wide>
std::optional<FieldValue> IntegerFromJson(const nlohmann::json& json) {
  if (!json.is_number_integer()) return std::nullopt;
  const bool fits = json.is_number_unsigned() ? std::in_range<Narrow>(json.get<uint64_t>())
                                              : std::in_range<Narrow>(json.get<int64_t>());
  return fits ? std::optional<FieldValue>(json.get<Wide>()) : std::nullopt;
}

std::optional<FieldValue> ValueFromJson(const nlohmann::json& json, const FieldDescriptor& field) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_ENUM:
      if (json.is_string()) {
        const EnumValueDescriptor* value = FindEnumValue(*field.enum_type(), json.get<std::string>());
        return value == nullptr ? std::nullopt : std::optional<FieldValue>(int64_t{value->number()});
      }
      [[fallthrough]];
    case FieldDescriptor::CPPTYPE_INT32:
      return IntegerFromJson<int32_t, int64_t>(json);
    case FieldDescriptor::CPPTYPE_INT64:
      return IntegerFromJson<int64_t, int64_t>(json);
    case FieldDescriptor::CPPTYPE_UINT32:
      return IntegerFromJson<uint32_t, uint64_t>(json);
    case FieldDescriptor::CPPTYPE_UINT64:
      return IntegerFromJson<uint64_t, uint64_t>(json);
    case FieldDescriptor::CPPTYPE_FLOAT:
    case FieldDescriptor::CPPTYPE_DOUBLE:
      if (json.is_null()) return std::numeric_limits<double>::quiet_NaN();
      return json.is_number() ? std::optional<FieldValue>(json.get<double>()) : std::nullopt;
    case FieldDescriptor::CPPTYPE_BOOL:
      return json.is_boolean() ? std::optional<FieldValue>(json.get<bool>()) : std::nullopt;
    default:
      if (!json.is_string()) return std::nullopt;
      if (field.type() != FieldDescriptor::TYPE_BYTES) return json.get<std::string>();
      std::string bytes;
      return absl::Base64Unescape(json.get<std::string>(), &bytes) ? std::optional<FieldValue>(bytes) : std::nullopt;
  }
}

absl::Status MessageFromJson(const nlohmann::json& json, Message* message);

absl::Status ElementFromJson(const nlohmann::json& json, const FieldDescriptor& field, Message* message) {
  if (IsFreeForm(field) && json.is_object()) {
    FreeFormFromJson(json, PutSection(message, field));
    return absl::OkStatus();
  }
  if (field.message_type() != nullptr) return MessageFromJson(json, PutSection(message, field));
  const std::optional<FieldValue> value = ValueFromJson(json, field);
  if (!value) {
    return absl::InvalidArgumentError(
        absl::StrCat(json.is_primitive() ? json.dump() : json.type_name(), " is not a valid ", field.type_name()));
  }
  PutValue(message, field, *value);
  return absl::OkStatus();
}

absl::Status MapFromJson(const nlohmann::json& json, const FieldDescriptor& field, Message* message) {
  if (!json.is_object()) return absl::InvalidArgumentError(absl::StrCat("expected an object, not ", json.type_name()));
  for (const auto& [name, text] : json.get_ref<const nlohmann::json::object_t&>()) {
    if (!text.is_string()) return absl::InvalidArgumentError(absl::StrCat(name, ": expected a string"));
    PutMapEntry(message, field, name, text.get<std::string>());
  }
  return absl::OkStatus();
}

absl::Status InlinedFromJson(const std::string& key, const nlohmann::json& json, Message* message) {
  for (const FieldDescriptor* field : FieldsOf(*message->GetDescriptor())) {
    if (!IsInlined(field) || !(json.is_number() || json.is_null())) continue;
    Message* entry = PutSection(message, *field);
    PutValue(entry, *field->message_type()->map_key(), key);
    return ElementFromJson(json, *field->message_type()->map_value(), entry);
  }
  return absl::InvalidArgumentError(absl::StrCat("unknown key '", key, "'"));
}

absl::Status MessageFromJson(const nlohmann::json& json, Message* message) {
  if (!json.is_object()) return absl::InvalidArgumentError(absl::StrCat("expected an object, not ", json.type_name()));
  for (const auto& [key, value] : json.get_ref<const nlohmann::json::object_t&>()) {
    const FieldDescriptor* field = message->GetDescriptor()->FindFieldByName(key);
    if (field == nullptr || IsInlined(field)) {
      RETURN_IF_ERROR(InlinedFromJson(key, value, message));
      continue;
    }
    if (field->is_map()) {
      RETURN_IF_ERROR(WithContext(MapFromJson(value, *field, message), key));
      continue;
    }
    if (!field->is_repeated()) {
      RETURN_IF_ERROR(WithContext(ElementFromJson(value, *field, message), key));
      continue;
    }
    if (!value.is_array()) return absl::InvalidArgumentError(absl::StrCat(key, ": expected a list"));
    for (const nlohmann::json& element : value)
      RETURN_IF_ERROR(WithContext(ElementFromJson(element, *field, message), key));
  }
  return absl::OkStatus();
}

}  // namespace

std::string ToJson(const Message& message, JsonStyle style) {
  return MessageToJson(message).dump(style == JsonStyle::kIndented ? 2 : -1, ' ', /*ensure_ascii=*/false,
                                     Json::error_handler_t::replace);
}

std::string JsonString(std::string_view text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

absl::Status FromJson(std::string_view json, Message* message) {
  // The caller bounds the text, and a manifest may rightly have any number of values.
  ASSIGN_OR_RETURN(const nlohmann::json parsed, ParseJson(json, /*most_values=*/json.size()));
  message->Clear();
  return MessageFromJson(parsed, message);
}

std::string EnumName(const EnumValueDescriptor& value) {
  if (value.number() == 0) return "";
  const std::string_view prefix = absl::StripSuffix(value.type()->value(0)->name(), "UNSPECIFIED");
  const std::string_view name = absl::StripPrefix(value.name(), prefix);
  return value.type()->options().GetExtension(v1::upper_case) ? std::string(name) : absl::AsciiStrToLower(name);
}

const EnumValueDescriptor* FindEnumValue(const google::protobuf::EnumDescriptor& type, std::string_view name) {
  for (int i = 0; i < type.value_count(); ++i) {
    if (EnumName(*type.value(i)) == name) return type.value(i);
  }
  return nullptr;
}

}  // namespace muster
