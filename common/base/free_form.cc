#include "common/base/free_form.h"

#include <cmath>
#include <cstdint>
#include <map>

namespace muster {
namespace {

using google::protobuf::Struct;
using google::protobuf::Value;

nlohmann::ordered_json FreeValueToJson(const Value& value) {
  if (value.has_struct_value()) return FreeFormToJson(value.struct_value());
  if (value.has_string_value()) return value.string_value();
  if (value.has_bool_value()) return value.bool_value();
  if (value.has_number_value()) {
    const double number = value.number_value();
    if (number == std::trunc(number) && std::abs(number) <= 0x1p53) return static_cast<int64_t>(number);
    return number;
  }
  if (!value.has_list_value()) return nullptr;
  auto list = nlohmann::ordered_json::array();
  for (const Value& item : value.list_value().values()) list.push_back(FreeValueToJson(item));
  return list;
}

void FreeValueFromJson(const nlohmann::json& json, Value* value) {
  if (json.is_object()) return FreeFormFromJson(json, value->mutable_struct_value());
  if (json.is_string()) return value->set_string_value(json.get<std::string>());
  if (json.is_boolean()) return value->set_bool_value(json.get<bool>());
  if (json.is_number()) return value->set_number_value(json.get<double>());
  if (!json.is_array()) return value->set_null_value(google::protobuf::NULL_VALUE);
  google::protobuf::ListValue* list = value->mutable_list_value();
  for (const nlohmann::json& item : json) FreeValueFromJson(item, list->add_values());
}

}  // namespace

nlohmann::ordered_json FreeFormToJson(const google::protobuf::Message& message) {
  std::map<std::string, const Value*> sorted;
  for (const auto& [name, value] : google::protobuf::DownCastMessage<Struct>(message).fields()) sorted[name] = &value;
  auto object = nlohmann::ordered_json::object();
  // An ordered object searches all its keys for each one that is set by name.
  auto& entries = object.get_ref<nlohmann::ordered_json::object_t&>();
  for (const auto& [name, value] : sorted) entries.emplace_back(name, FreeValueToJson(*value));
  return object;
}

void FreeFormFromJson(const nlohmann::json& object, google::protobuf::Message* message) {
  auto& fields = *google::protobuf::DownCastMessage<Struct>(message)->mutable_fields();
  for (const auto& [name, value] : object.get_ref<const nlohmann::json::object_t&>()) {
    FreeValueFromJson(value, &fields[name]);
  }
}

}  // namespace muster
