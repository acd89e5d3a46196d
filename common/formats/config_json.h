// Between a ModelSpec and the config.json of a Hugging Face folder.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/formats/families.h"
#include "muster/v1/job.pb.h"

namespace muster {

inline constexpr std::string_view kConfigFile = "config.json";

struct ModelConfig {
  // Completed and checked.
  v1::ModelSpec model;
  // Null if transformers has no class for the model. Its tensors then have the engine's names.
  const OutsideFormat* format = nullptr;
  // What transformers has no key for: `eod_id`, `bos_id`, `tokenizer` if that is `bytes`, and `chat` if the format's
  // markers are ordinary text. Only exports have them.
  v1::DataSpec data;
};

// INVALID_ARGUMENT, with the first fault, unless a model that a file describes is one that a job could have.
absl::Status CheckStoredModel(const v1::ModelSpec& model);

// INVALID_ARGUMENT names the key whose value Muster cannot follow.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& file);

// The format of the first family, starting with the model's own, whose class computes the same function. Settings
// that act only in training do not count. Null if there is none.
const OutsideFormat* ChooseOutsideFormat(const v1::ModelSpec& model);

nlohmann::json ModelConfigJson(const ModelConfig& config);

}  // namespace muster
