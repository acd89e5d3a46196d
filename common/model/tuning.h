// Which of a model's tensors train, and the tensors that LoRA adds.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/description.h"

namespace muster {

// The adapter of the matrix STEM.weight is STEM.lora_a, [rank, in], and STEM.lora_b, [out, rank].
inline constexpr std::string_view kAdapterIn = ".lora_a";
inline constexpr std::string_view kAdapterOut = ".lora_b";
// What is added to the last rows of the table STEM.weight is STEM.new_rows.
inline constexpr std::string_view kNewRows = ".new_rows";

// All before the last dot.
std::string StemOf(std::string_view name);

bool IsAdaptable(const TensorSpec& tensor);
// Whether LoRA adds the tensor of that name.
bool IsAdapter(std::string_view name);
bool MatchesGlob(const std::string& glob, const std::string& name);

// The tensors that LoRA adds to a layer, and their cost.
void AddAdapters(const Tuning& tuning, LayerSpec& layer);

// A matrix that Tuning::freeze names has no adapter.
enum class TensorUse { kTrained, kFrozen, kAbsent };

TensorUse UseOf(const Tuning& tuning, const TensorSpec& tensor, int block, int64_t expert = 0);

// A layer, by its unit and its place in that. The embedding is unit 0, block b is unit b + 1, and the head is the last.
struct LayerPlace {
  int unit = 0;
  size_t layer = 0;
};

// No backward runs below it. Past the head if nothing trains.
LayerPlace LowestTrainedLayer(const Architecture& model, const ModelDescription& description);

// The units that have the same layers and train the same tensors of them.
struct UnitKind {
  const UnitSpec* spec = nullptr;
  // For each tensor of each layer.
  std::vector<TensorUse> uses;
  bool has_backward = true;

  bool operator==(const UnitKind&) const = default;
};

struct UnitKinds {
  // It points into `description`.
  UnitKinds(const Architecture& model, const ModelDescription& description);

  std::vector<UnitKind> kinds;
  // By unit, as LayerPlace numbers them.
  std::vector<size_t> kind_of;
};

// The elements of the tensors that train.
double CountTrained(const Architecture& model);
// Of those that are matrices of blocks.
double CountTrainedMatrices(const Architecture& model);

// ModelDescription::FlopsPerToken, without the gradients of frozen weights.
double TunedFlopsPerToken(const Architecture& model, int64_t seq_len);

}  // namespace muster
