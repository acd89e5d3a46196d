// JSON as a tree, from files that may be damaged or hostile. Nesting is bounded, so a tree is safe to copy and print.
#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace muster {

// Four times what the largest published tokenizers have.
inline constexpr size_t kMaxJsonValues = 8'000'000;

// INVALID_ARGUMENT names the line and the cause, and not the file.
absl::StatusOr<nlohmann::json> ParseJson(std::string_view text, size_t most_values = kMaxJsonValues);

// The text of a file in a Hugging Face folder, as UTF-8 whatever its encoding.
absl::StatusOr<std::string> ReadJsonText(const std::filesystem::path& file);
// These two also take Infinity and NaN, as Python and transformers write them. `name` is for errors.
absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& file);
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, std::string_view name);

// Null if `object` lacks the key, or is no object.
const nlohmann::json& JsonAt(const nlohmann::json& object, std::string_view key);

}  // namespace muster
