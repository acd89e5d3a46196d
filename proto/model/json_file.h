// The small JSON files of a Hugging Face folder.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "proto/files.h"
#include "proto/status.h"

namespace muster {

inline absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  // Copying and printing a value recurse, so a file may not nest without end.
  constexpr int kDeepest = 64;
  const auto shallow = [](int depth, auto /*event*/, auto& /*value*/) { return depth <= kDeepest; };
  try {
    nlohmann::json object = nlohmann::json::parse(text, shallow);
    if (object.is_object()) return object;
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " does not hold a JSON object"));
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " is not valid JSON: ", error.what()));
  }
}

// Null if `object` lacks the key, or is no object.
inline const nlohmann::json& JsonAt(const nlohmann::json& object, std::string_view key) {
  static const nlohmann::json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

}  // namespace muster
