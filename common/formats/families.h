// The table of model families and presets. A family is defaults for the one transformer, and its outside names.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "muster/v1/job.pb.h"

namespace muster {

// How one of our tensors lies inside an outside one.
struct Packing {
  // It is one of `parts` equal ranges of the outputs.
  int part = 0;
  int parts = 1;
  // The outside matrix is [in, out].
  bool transposed = false;
  // The outside tensor has a first dim of experts.
  bool stacked = false;
  // The first part holds queries, so it is larger than the others where query heads share keys.
  bool queries_first = false;
};

// `#` stands for the block and `@` for the expert. A name that ends in a dot covers the weight and the bias.
struct TensorName {
  std::string_view ours;
  std::string_view theirs;
  Packing packing;
};

// A key of config.json, and the field of ModelSpec that it gives. Keys that give the same field must agree.
struct ConfigKey {
  enum class Form {
    kPlain,
    kActivationName,
    // The number of leading dense blocks, as "dense" or "sparse" for each block, or as a list of block numbers.
    kBlockTypes,
    kBlockNumbers,
  };

  std::string_view key;
  std::string_view field;
  // As JSON, what transformers assumes without the key. Null leaves the field to the family's rule.
  std::string_view if_absent = "null";
  // Another key that is read in its place.
  std::string_view alias;
  Form form = Form::kPlain;
};

// A key of config.json that Muster supports with one value only, given as JSON. In a list, each item must have it.
struct FixedKey {
  std::string_view key;
  std::string_view value;
  bool exported = false;
};

// The keys that are not one field each. They are read after the others, and may overwrite them when written.
struct OtherKeys {
  absl::Status (*read)(const nlohmann::json& config, v1::ModelSpec* model) = nullptr;
  void (*write)(const v1::ModelSpec& model, nlohmann::json& config) = nullptr;
};

// How transformers knows a family.
struct OutsideFormat {
  // Empty if it does not.
  std::string_view model_type;
  std::string_view architecture;
  std::vector<ConfigKey> keys;
  std::vector<FixedKey> fixed_keys;
  OtherKeys other_keys;
  // A file that was saved without the head lacks this start of each name.
  std::string_view optional_prefix;
  // Of several rows for one tensor, export writes the first and import takes any.
  std::vector<TensorName> names;
  // Limits of its class that the keys do not show. Null: none.
  bool (*accepts)(const v1::ModelSpec& model) = nullptr;
};

struct ModelFamily {
  v1::Family id;
  // Where it differs from the common defaults, as a ModelSpec and a MoeSpec in protobuf's text format.
  std::string_view defaults;
  std::string_view moe_defaults;
  // Likewise for the keys whose absence has a meaning, and a rule for those of them that follow from the sizes.
  std::string_view structure;
  void (*derive_structure)(v1::ModelSpec* model) = nullptr;
  int (*default_ffn)(int hidden);
  OutsideFormat outside;
};

const std::vector<ModelFamily>& ModelFamilies();

// Sets the unset keys that have a default. Those that follow from `hidden` or `heads` wait until these are set.
void FillModelDefaults(v1::ModelSpec* model);
// After that, sets the family's keys whose absence has a meaning. It is not for a model that weights describe, since
// there the absence is meant.
void FillFamilyStructure(v1::ModelSpec* model);

// The last of every `period` blocks.
google::protobuf::RepeatedField<int32_t> EveryNthBlock(int layers, uint64_t period);
// Whether a key of `rope_scaling` acts under the type.
bool RopeTypeTakes(v1::RopeType type, std::string_view key);
// Gives `model` the keys of `base` that it lacks. Its lists, and a scaling of another type, are taken whole.
void FillUnsetKeys(v1::ModelSpec base, v1::ModelSpec* model);

struct ModelPreset {
  std::string_view name;
  v1::ModelSpec model;
  int seq_len = 0;
};

const std::vector<ModelPreset>& ModelPresets();

}  // namespace muster
