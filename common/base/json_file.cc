#include "common/base/json_file.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/outside_files.h"
#include "common/base/status.h"
#include "common/base/text_file.h"

namespace muster {
namespace {

constexpr size_t kMaxJsonFileBytes = 128 << 20;
constexpr int kDeepestJson = 64;

// A pass of its own, since the library's parser with a callback takes quadratic time over a list of objects.
absl::Status CheckJsonExtent(std::string_view text, size_t most_values) {
  int64_t depth = 0;
  size_t values = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char next = text[i];
    if (next == '"') quoted = !quoted;
    if (quoted) {
      if (next == '\\') ++i;
      continue;
    }
    const bool opens = next == '[' || next == '{';
    if (next == ']' || next == '}') --depth;
    if (opens && ++depth > kDeepestJson) {
      return absl::InvalidArgumentError(
          absl::StrCat("the JSON is nested too deeply; the limit is ", kDeepestJson, " levels"));
    }
    if ((opens || next == ',') && ++values > most_values) {
      return absl::InvalidArgumentError(absl::StrCat("the JSON has more than ", most_values, " values"));
    }
  }
  return absl::OkStatus();
}

// `at` is the byte at which the parser gave up.
std::string DescribeJsonFault(std::string_view text, size_t at) {
  if (absl::StripAsciiWhitespace(text).empty()) return "it is empty";
  if (at >= text.size()) return "it ends too early; was a copy or a download cut short?";
  const std::string_view before = text.substr(0, at);
  const std::string_view rest = text.substr(at, text.find('\n', at) - at);
  std::string_view cause = "is not expected here";
  if (rest.starts_with('}') || rest.starts_with(']')) {
    if (absl::StripTrailingAsciiWhitespace(before).ends_with(',')) cause = "follows a comma; remove the comma";
  } else if (rest.starts_with('/') || rest.starts_with('#')) {
    cause = "is a comment, which JSON lacks; remove it";
  } else if (rest.starts_with('\'')) {
    cause = "is in single quotes; use double ones";
  } else if (rest.starts_with("True") || rest.starts_with("False") || rest.starts_with("None")) {
    cause = "is Python's spelling; write true, false or null";
  }
  return absl::StrCat("line ", std::ranges::count(before, '\n') + 1, ": ", Quoted(rest), " ", cause);
}

// Python writes these bare, which is no JSON. transformers reads that, and writes them as {"__float__": "NaN"}.
constexpr std::string_view kFloatTag = "__float__";
constexpr std::array<std::pair<std::string_view, double>, 3> kNonFiniteNames = {{
    {"Infinity", std::numeric_limits<double>::infinity()},
    {"-Infinity", -std::numeric_limits<double>::infinity()},
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
}};

std::string TagNonFiniteNumbers(std::string_view text) {
  std::string tagged;
  size_t copied = 0;
  bool quoted = false;
  for (size_t i = 0, tags = 0; i < text.size() && tags <= kMaxJsonValues; ++i) {
    if (text[i] == '"') quoted = !quoted;
    if (quoted && text[i] == '\\') ++i;
    if (quoted || (text[i] != 'I' && text[i] != '-' && text[i] != 'N')) continue;
    for (const auto& [name, value] : kNonFiniteNames) {
      if (!text.substr(i).starts_with(name)) continue;
      absl::StrAppend(&tagged, text.substr(copied, i - copied), "{\"", kFloatTag, "\":\"", name, "\"}");
      copied = i + name.size();
      i = copied - 1;
      ++tags;
      break;
    }
  }
  return tagged.append(text.substr(copied));
}

void ReadTaggedNumbers(nlohmann::json& tree) {
  if (!tree.is_structured()) return;
  for (const auto& [name, value] : kNonFiniteNames) {
    if (!tree.is_object() || tree.size() != 1 || JsonAt(tree, kFloatTag) != name) continue;
    tree = value;
    return;
  }
  for (nlohmann::json& item : tree) ReadTaggedNumbers(item);
}

}  // namespace

absl::StatusOr<nlohmann::json> ParseJson(std::string_view text, size_t most_values) {
  RETURN_IF_ERROR(CheckJsonExtent(text, most_values));
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    return absl::InvalidArgumentError(absl::StrCat("not valid JSON: ", DescribeJsonFault(text, error.byte - 1)));
  } catch (const nlohmann::json::out_of_range&) {
    return absl::InvalidArgumentError("not valid JSON: a number is too large");
  }
}

absl::StatusOr<std::string> ReadJsonText(const std::filesystem::path& file) {
  RETURN_IF_ERROR(RefuseSpecialFile(file));
  ASSIGN_OR_RETURN(const std::string bytes, ReadFileUpTo(file, kMaxJsonFileBytes));
  RETURN_IF_ERROR(RefuseLfsPointer(bytes, file));
  absl::StatusOr<std::string> text = DecodeText(bytes);
  if (!text.ok()) return WithContext(text.status(), file.string());
  return text;
}

absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadJsonText(file));
  return ParseJsonObject(text, file.string());
}

absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, std::string_view name) {
  absl::StatusOr<nlohmann::json> object = ParseJson(text);
  const bool tags = !object.ok() || text.find(kFloatTag) != std::string_view::npos;
  if (!object.ok()) object = ParseJson(TagNonFiniteNumbers(text));
  if (!object.ok()) return WithContext(object.status(), name);
  if (tags) ReadTaggedNumbers(*object);
  if (object->is_object()) return object;
  return absl::InvalidArgumentError(absl::StrCat(name, " does not hold a JSON object"));
}

const nlohmann::json& JsonAt(const nlohmann::json& object, std::string_view key) {
  static const nlohmann::json kAbsent;
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

}  // namespace muster
