// A LoRA adapter as PEFT saves it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/config_json.h"
#include "common/formats/model_tensors.h"
#include "common/formats/safetensors.h"

namespace muster {

inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
inline constexpr std::string_view kAdapterWeightsFile = "adapter_model.safetensors";
// Only in Muster's own: the config.json of the merged model. Under that name it would hide the base from transformers.
inline constexpr std::string_view kMergedConfigFile = "merged_config.json";
inline constexpr std::string_view kPeftPrefix = "base_model.model.";
inline constexpr std::string_view kPeftTokenRows = ".token_adapter.trainable_tokens_delta";

// The module of transformers that holds one of the model's matrices, as a range of its outputs.
struct PeftPlace {
  std::string module;
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t first_output = 0;
  int part = 0;
  int parts = 1;
  // Above 0, `module` is a parameter that stacks so many experts. A is then [experts, rank, in] and B [out, rank,
  // experts], and they are named after the module above.
  int experts = 0;
  bool transposed = false;
};

// The one to write comes first.
std::vector<PeftPlace> PeftPlaces(const OutsideFormat& format, const ModelTensor& matrix, int experts);

// The adapter of one matrix. Offsets count from the start of the file.
struct StoredAdapter {
  ModelTensor matrix;
  PeftPlace place;
  StoredTensor in;
  StoredTensor out;
  int64_t rank = 0;
  double scale = 1;
};

struct PeftAdapter {
  std::filesystem::path file;
  // As a job would have it, without targets.
  v1::LoraSpec lora;
  std::vector<StoredAdapter> matrices;
  // By the name of a table: what takes the place of its rows from lora.new_tokens_from on.
  std::map<std::string, StoredTensor> new_rows;
};

// The path or hf:// name of the model that a folder's adapter was trained on. Empty if it names none.
absl::StatusOr<std::string> BaseOfPeftAdapter(const std::filesystem::path& folder);

// INVALID_ARGUMENT names a setting or a tensor that plain LoRA on that model does not have.
absl::StatusOr<PeftAdapter> ReadPeftAdapter(const std::filesystem::path& folder, const ModelConfig& model);

}  // namespace muster
