// What `model.from` may name: a checkpoint, an output_dir, a Hugging Face folder, or an adapter's.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/config_json.h"
#include "common/formats/model_tensors.h"
#include "common/formats/peft_adapter.h"
#include "common/formats/run_assets.h"
#include "muster/v1/state.pb.h"

namespace muster {

inline constexpr std::string_view kSingleWeightsFile = "model.safetensors";
inline constexpr std::string_view kWeightsIndexFile = "model.safetensors.index.json";

struct WeightsFolder {
  // For an output_dir, its newest checkpoint.
  std::filesystem::path path;
  // Its `data` has the tokenizer, the special tokens and the chat format of the weights, as far as the folder tells.
  ModelConfig config;
  // Present for a checkpoint.
  std::optional<v1::Manifest> manifest;
  // The copy of its run's assets, which the paths of `config.data` then name. Empty if there is none.
  std::filesystem::path assets;
  // Present if it holds only the weights that trained: where the others are. Empty if those came from the run's seed.
  std::optional<std::string> base;
  // Present for PEFT's folder.
  std::optional<PeftAdapter> adapter;

  bool holds_adapter() const { return adapter || (manifest && manifest->spec().has_lora()); }
};

// `base`, unless it is empty, takes the place of the one that the folder records.
absl::StatusOr<WeightsFolder> DescribeWeights(const std::filesystem::path& path, const std::string& base = "");

// WeightsFolder::base as the folder records it, which may be a URL.
absl::StatusOr<std::optional<std::string>> RecordedBase(const std::filesystem::path& path);
// REQUIRES: `folder.base` is a local path.
absl::StatusOr<WeightsFolder> DescribeBase(const WeightsFolder& folder);

// NOT_FOUND, with the fix, if the weights were trained with a tokenizer that cannot be had.
absl::Status CheckTokenizerIsThere(const WeightsFolder& folder);

// That of a checkpoint's run. The precision of a Hugging Face folder is the type of most of its weights.
RunOrigin OriginOf(const WeightsFolder& folder);

// Whether it sets a template, a file or parts. That of a folder does if its weights were trained in that format.
bool NamesChatFormat(const v1::ChatSpec& chat);

// A model may have a larger vocabulary than the folder, and its tables then grow. This one has the folder's.
v1::ModelSpec ModelAsStored(const WeightsFolder& folder, v1::ModelSpec model);

// Where a safetensors file holds one tensor of the model.
struct StoredWeight {
  std::string name;
  std::vector<int64_t> shape;
  std::filesystem::path file;
  // "F32", "BF16" or "F16".
  std::string type;
  // Of the first element, from the start of the file.
  int64_t byte_offset = 0;
  // 0 if the elements follow in order. Otherwise each column does, and this many elements lie between two columns'
  // starts.
  int64_t column_stride = 0;
};

// Finds each of the model's tensors in a Hugging Face folder. One that is missing or misshapen is INVALID_ARGUMENT.
absl::StatusOr<std::vector<StoredWeight>> LocateWeights(const WeightsFolder& folder, const v1::ModelSpec& model);

// INVALID_ARGUMENT if a Hugging Face folder stores a tied table under both its names, and the two differ anywhere.
absl::Status CheckTiedHead(const WeightsFolder& folder, const v1::ModelSpec& model);

// As LocateWeights checks, for a checkpoint. What it lacks may be in its base.
absl::Status CheckCheckpointHolds(const WeightsFolder& folder, const v1::ModelSpec& model);

}  // namespace muster
