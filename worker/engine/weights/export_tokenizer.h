// The tokenizer of an export, written so that transformers' AutoTokenizer gives the run's ids on its defaults.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "common/formats/run_assets.h"

namespace muster {

struct ServedTokenizer {
  // Of the config.json beside it.
  std::string_view model_type;
  // What to call `eos_token`, in place of the tokenizer's own.
  std::optional<int32_t> end_of_turn;
  // What to call `bos_token`, if the tokenizer has none.
  std::optional<int32_t> start;
};

// `files` has the assets of `data`, with the templates that are to be exported.
absl::Status ExportTokenizer(const v1::DataSpec& data, const ServedTokenizer& served, Assets& files);

std::string JsonFileText(const nlohmann::json& value);
// An empty object if there is no such file.
absl::StatusOr<nlohmann::json> JsonOfAsset(const Assets& files, std::string_view name);

}  // namespace muster
