#include "worker/engine/weights/export_template.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "common/base/json.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "google/protobuf/util/json_util.h"

namespace muster {
namespace {

std::string JinjaLiteral(const nlohmann::json& value) {
  if (value.is_null()) return "none";
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (const auto& [key, item] : value.items()) {
    items.push_back(absl::StrCat(value.is_object() ? JsonString(key) + ": " : "", JinjaLiteral(item)));
  }
  return absl::StrCat(value.is_object() ? "{" : "[", absl::StrJoin(items, ", "), value.is_object() ? "}" : "]");
}

bool IsJinjaName(std::string_view name) {
  return !name.empty() && !absl::ascii_isdigit(name.front()) &&
         std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

// Renderers drop the newline after a tag, so these lines print nothing. They pass none for `tools` when there are none.
absl::StatusOr<std::string> LinesThatSetDefaults(const v1::ChatSpec& chat) {
  std::string text;
  RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(chat.variables(), &text));
  ASSIGN_OR_RETURN(const nlohmann::json variables, ParseJson(text));
  std::string lines;
  for (const auto& [name, value] : variables.items()) {
    if (!IsJinjaName(name)) continue;
    absl::SubstituteAndAppend(&lines, "{% if $0 is not defined or $0 is none %}{% set $0 = $1 %}{% endif %}\n", name,
                              JinjaLiteral(value));
  }
  return lines;
}

}  // namespace

absl::Status ExportTemplates(const ChatFormat& format, const v1::ChatSpec& chat, Assets& files) {
  std::erase_if(files, [](const auto& file) { return file.first.ends_with(".jinja"); });
  ASSIGN_OR_RETURN(const std::string defaults, LinesThatSetDefaults(chat));
  for (const auto& [name, text] : format.templates) {
    const std::string file = name == "default" ? std::string(kDefaultTemplateFile)
                                               : absl::StrCat(kNamedTemplatesFolder, "/", name, ".jinja");
    if (!IsAssetName(file)) {
      return absl::InvalidArgumentError(
          absl::StrCat("the chat template ", Quoted(name), " cannot be a file; rename it in tokenizer_config.json"));
    }
    files[file] = defaults + text;
  }
  return absl::OkStatus();
}

}  // namespace muster
