#include "common/job/keys/keys.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cmath>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/free_form.h"
#include "common/base/json.h"
#include "common/base/text_file.h"
#include "muster/v1/options.pb.h"

namespace muster {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::string YamlNumber(double number) {
  std::array<char, 32> digits{};
  const bool plain = number == 0 || (std::abs(number) >= 1e-4 && std::abs(number) < 1e15);
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), number, format).ptr);
  // YAML 1.1 reads an exponent without a point as text.
  if (const size_t e = text.find('e'); e != std::string::npos && !absl::StrContains(text, '.')) text.insert(e, ".0");
  return text;
}

std::string YamlString(const std::string& text) {
  constexpr std::array kKeywords = {"null", "true", "false", "yes", "no", "on", "off", "y", "n"};
  const bool plain =
      !text.empty() && (absl::ascii_isalpha(text[0]) || text[0] == '/') &&
      std::ranges::all_of(text, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("/._-", c); }) &&
      std::ranges::none_of(kKeywords, [&](const char* word) { return absl::EqualsIgnoreCase(text, word); });
  return plain ? text : JsonString(text);
}

std::string YamlOfFreeForm(const nlohmann::ordered_json& value) {
  if (value.is_string()) return YamlString(value.get<std::string>());
  if (value.is_number_float()) return YamlNumber(value.get<double>());
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (const auto& item : value.items()) {
    items.push_back((value.is_object() ? YamlString(item.key()) + ": " : "") + YamlOfFreeForm(item.value()));
  }
  return absl::StrCat(value.is_object() ? "{" : "[", absl::StrJoin(items, ", "), value.is_object() ? "}" : "]");
}

std::vector<std::string> YamlLines(const Message& message) {
  std::vector<std::string> lines;
  for (const FieldDescriptor* field : FieldsOf(*message.GetDescriptor())) {
    const int count = CountValues(message, *field);
    if (count == 0) continue;
    if (IsFreeForm(*field)) {
      lines.push_back(absl::StrCat(field->name(), ": ", YamlOfFreeForm(FreeFormToJson(GetSection(message, *field)))));
      continue;
    }
    if (field->is_map()) {
      lines.push_back(absl::StrCat(field->name(), ":"));
      for (const auto& [name, text] : GetMap(message, *field)) {
        lines.push_back(absl::StrCat("  ", YamlString(name), ": ", YamlString(text)));
      }
      continue;
    }
    if (field->message_type() == nullptr) {
      std::vector<std::string> values;
      for (int i = 0; i < count; ++i) values.push_back(FormatValue(*field, GetValue(message, *field, i)));
      const std::string joined = absl::StrJoin(values, ", ");
      lines.push_back(absl::StrCat(field->name(), ": ", field->is_repeated() ? "[" + joined + "]" : joined));
      continue;
    }
    lines.push_back(absl::StrCat(field->name(), ":"));
    for (int i = 0; i < count; ++i) {
      std::vector<std::string> inner = YamlLines(GetSection(message, *field, i));
      if (inner.empty()) inner.emplace_back("{}");
      for (size_t row = 0; row < inner.size(); ++row) {
        lines.push_back(absl::StrCat(!field->is_repeated() ? "  " : row == 0 ? "  - " : "    ", inner[row]));
      }
    }
  }
  return lines;
}

std::optional<std::string> NumberFault(const FieldDescriptor& field, double number, const std::string& text) {
  if (!std::isfinite(number)) return absl::StrCat(text, " is not a finite number");
  const auto& options = field.options();
  std::vector<std::string> limits;
  bool inside = true;
  const auto limit = [&](const auto& option, std::string_view words, auto holds) {
    if (!options.HasExtension(option)) return;
    limits.push_back(absl::StrCat(words, " ", YamlNumber(options.GetExtension(option))));
    inside = inside && holds(number, options.GetExtension(option));
  };
  limit(v1::at_least, "at least", std::greater_equal());
  limit(v1::above, "above", std::greater());
  limit(v1::at_most, "at most", std::less_equal());
  limit(v1::below, "below", std::less());
  if (inside) return std::nullopt;
  return absl::StrCat(text, " is out of range; it must be ", absl::StrJoin(limits, " and "));
}

bool IsChoice(const FieldDescriptor& field, int64_t number) {
  const auto* value = field.enum_type()->FindValueByNumber(static_cast<int>(number));
  return number != 0 && value != nullptr && value->name() != field.options().GetExtension(v1::never);
}

}  // namespace

std::string SubKey(std::string_view section, std::string_view name) {
  return absl::StrCat(section, section.empty() ? "" : ".", name);
}

std::string ItemKey(std::string_view list, size_t index) { return absl::StrCat(list, "[", index, "]"); }

std::string FormatValue(const FieldDescriptor& field, const FieldValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return YamlString(*text);
  if (const auto* number = std::get_if<double>(&value)) return YamlNumber(*number);
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const auto* count = std::get_if<uint64_t>(&value)) return absl::StrCat(*count);
  const int64_t integer = std::get<int64_t>(value);
  const auto* named = field.enum_type() == nullptr ? nullptr : field.enum_type()->FindValueByNumber(integer);
  return named == nullptr || integer == 0 ? absl::StrCat(integer) : EnumName(*named);
}

std::string ToYaml(const Message& message) { return absl::StrJoin(YamlLines(message), "\n") + "\n"; }

void WriteDeclaredDefaults(Message* message) {
  for (const FieldDescriptor* field : FieldsOf(*message->GetDescriptor())) {
    if (field->has_default_value()) PutValue(message, *field, GetValue(*message, *field));
    if (field->message_type() != nullptr && !field->is_repeated() && CountValues(*message, *field) > 0) {
      WriteDeclaredDefaults(PutSection(message, *field));
    }
  }
}

bool HoldsPath(const FieldDescriptor& field, std::string_view text) {
  return field.options().GetExtension(v1::is_path) ||
         (field.full_name() == "muster.v1.DataSpec.tokenizer" && text != "bytes");
}

void RewritePaths(Message* message, const PathRewriter& rewrite, const std::string& section) {
  const auto* reflection = message->GetReflection();
  for (const FieldDescriptor* field : FieldsOf(*message->GetDescriptor())) {
    const std::string key = SubKey(section, field->name());
    for (int i = 0; i < CountValues(*message, *field); ++i) {
      if (field->message_type() != nullptr && !field->is_repeated()) {
        RewritePaths(PutSection(message, *field), rewrite, key);
      }
      if (field->cpp_type() != FieldDescriptor::CPPTYPE_STRING) continue;
      const auto path = std::get<std::string>(GetValue(*message, *field, i));
      if (!HoldsPath(*field, path)) continue;
      field->is_repeated() ? reflection->SetRepeatedString(message, field, i, rewrite(ItemKey(key, i), path))
                           : reflection->SetString(message, field, rewrite(key, path));
    }
  }
}

std::string EnumChoices(const FieldDescriptor& field) {
  std::vector<std::string> names;
  for (int i = 0; i < field.enum_type()->value_count(); ++i) {
    if (IsChoice(field, field.enum_type()->value(i)->number())) names.push_back(EnumName(*field.enum_type()->value(i)));
  }
  return absl::StrCat(absl::StrJoin(names.begin(), names.end() - 1, ", "), " or ", names.back());
}

std::optional<std::string> ValueFault(const FieldDescriptor& field, const FieldValue& value) {
  if (const auto* string = std::get_if<std::string>(&value)) {
    if (string->size() >= PATH_MAX && HoldsPath(field, *string)) {
      return absl::StrCat(Quoted(*string), " is too long for a path; the limit is ", PATH_MAX - 1, " bytes");
    }
    if (ValidUtf8Length(*string) == string->size() && !absl::StrContains(*string, '\0')) return std::nullopt;
    return absl::StrCat(Quoted(*string), " holds a zero byte or one that is not UTF-8; remove it");
  }
  const std::string text = FormatValue(field, value);
  if (const auto* number = std::get_if<double>(&value)) return NumberFault(field, *number, text);
  if (const auto* count = std::get_if<uint64_t>(&value)) return NumberFault(field, static_cast<double>(*count), text);
  const auto* integer = std::get_if<int64_t>(&value);
  if (integer == nullptr) return std::nullopt;
  if (field.enum_type() == nullptr) return NumberFault(field, static_cast<double>(*integer), text);
  if (IsChoice(field, *integer)) return std::nullopt;
  return absl::StrCat(text, " is not a choice; use ", EnumChoices(field));
}

}  // namespace muster
