#include "common/formats/peft_adapter.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/base/files.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/formats/config_values.h"
#include "common/formats/lora_targets.h"
#include "common/model/tuning.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr double kHighestPeftRank = 4096;

absl::Status CheckIsPlainLora(const json& config) {
  if (const json& type = JsonAt(config, "peft_type"); type != "LORA") return RefuseKey("peft_type", type, "LORA");
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "modules_to_save", "layer_replication",
                          "alora_invocation_tokens", "arrow_config", "use_bdlora", "loftq_config"}) {
    const json& value = JsonAt(config, key);
    if (!value.empty() && value != false) return RefuseKey(key, value, "plain LoRA; merge the adapter in PEFT");
  }
  // The others change the base too.
  const json& start = JsonAt(config, "init_lora_weights");
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    return RefuseKey("init_lora_weights", start, "a start that leaves the base as it is; merge the adapter in PEFT");
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::LoraSpec> ReadLoraKeys(const json& config) {
  RETURN_IF_ERROR(CheckIsPlainLora(config));
  const json& rank = JsonAt(config, "r");
  const json& alpha = JsonAt(config, "lora_alpha");
  if (!rank.is_number_unsigned() || rank < 1 || rank > kHighestPeftRank) return RefuseKey("r", rank, "1 to 4096");
  if (!alpha.is_number() || alpha <= 0) return RefuseKey("lora_alpha", alpha, "a number above 0");
  v1::LoraSpec lora;
  lora.set_rank(rank.get<int>());
  lora.set_alpha(alpha.get<double>());
  lora.set_rslora(JsonAt(config, "use_rslora") == true);
  return lora;
}

// The keys of alpha_pattern are regular expressions over the end of a name, and in practice only names.
absl::StatusOr<double> AlphaOfModule(const json& config, const std::string& module) {
  const json& pattern = JsonAt(config, "alpha_pattern");
  for (auto entry = pattern.begin(); pattern.is_object() && entry != pattern.end(); ++entry) {
    const std::string name = absl::StrReplaceAll(entry.key(), {{".*\\.", ""}, {"\\.", "."}, {"^", ""}});
    if (name.find_first_of("*+?[({|\\$") != std::string::npos || !entry->is_number()) {
      return RefuseKey("alpha_pattern", pattern, "plain names of modules, each with a number");
    }
    if (module == name || module.ends_with("." + name)) return entry->get<double>();
  }
  return JsonAt(config, "lora_alpha").get<double>();
}

// A file's tensors, and which of them have found a use.
class AdapterTensors {
 public:
  explicit AdapterTensors(const SafetensorsHeader& header) {
    for (StoredTensor tensor : header.tensors) {
      tensor.byte_offset += header.bytes;
      const bool is_float = tensor.type == "F32" || tensor.type == "BF16" || tensor.type == "F16";
      unused_.insert(tensor.name);
      if (is_float && tensor.shape.size() == 2) tensors_.emplace(tensor.name, tensor);
    }
  }

  const StoredTensor* Find(std::string_view name) const {
    const auto found = tensors_.find(absl::StrCat(kPeftPrefix, name));
    return found == tensors_.end() ? nullptr : &found->second;
  }
  const StoredTensor& Use(const StoredTensor* tensor) {
    unused_.erase(tensor->name);
    return *tensor;
  }
  const std::set<std::string>& unused() const { return unused_; }

  // PEFT wraps a module once for each of its stacked parameters, so only the shapes tell them apart.
  std::optional<StoredAdapter> Take(const ModelTensor& matrix, const PeftPlace& place) {
    const std::string above = StemOf(place.module);
    const int64_t copies = std::max(place.experts, 1);
    for (const std::string& module :
         place.experts > 0 ? std::vector{above, above + ".base_layer"} : std::vector{place.module}) {
      const StoredTensor* in = Find(module + ".lora_A.weight");
      const StoredTensor* out = Find(module + ".lora_B.weight");
      if (in == nullptr || out == nullptr || in->shape[0] == 0 || in->shape[0] % copies != 0) continue;
      if (in->shape[1] != place.inputs || out->shape != std::vector{place.outputs, in->shape[0]}) continue;
      return StoredAdapter{matrix, place, Use(in), Use(out), in->shape[0] / copies};
    }
    return std::nullopt;
  }

 private:
  std::map<std::string, StoredTensor> tensors_;
  std::set<std::string> unused_;
};

absl::Status TakeTokenRows(const json& config, const ModelTensor& table, const std::string& module,
                           AdapterTensors& tensors, PeftAdapter& adapter) {
  const StoredTensor* rows = tensors.Find(absl::StrCat(module, kPeftTokenRows));
  if (rows == nullptr || rows->shape[1] != table.shape[1]) return absl::OkStatus();
  const json& all = JsonAt(config, "trainable_token_indices");
  const json& ids = all.is_object() ? JsonAt(all, module.substr(module.rfind('.') + 1)) : all;
  const int64_t first = table.shape[0] - rows->shape[0];
  bool are_last = first > 0 && ids.is_array() && std::ssize(ids) == rows->shape[0];
  for (int64_t i = 0; are_last && i < rows->shape[0]; ++i) are_last = ids[i] == first + i;
  if (!are_last || (adapter.lora.has_new_tokens_from() && adapter.lora.new_tokens_from() != first)) {
    return RefuseKey("trainable_token_indices", all, "the last ids of the vocabulary; merge the adapter in PEFT");
  }
  adapter.lora.set_new_tokens_from(static_cast<int>(first));
  adapter.new_rows.emplace(table.name(), tensors.Use(rows));
  return absl::OkStatus();
}

absl::StatusOr<PeftAdapter> LocateAdapters(const json& config, const SafetensorsHeader& header,
                                           const ModelConfig& model) {
  PeftAdapter adapter;
  ASSIGN_OR_RETURN(adapter.lora, ReadLoraKeys(config));
  if (model.format == nullptr) return absl::InvalidArgumentError("its base is no model of transformers");
  AdapterTensors tensors(header);
  for (const ModelTensor& tensor : ModelTensors(model.model)) {
    const bool is_table = tensor.role == Role::kEmbeddingTable || tensor.role == Role::kHeadTable;
    if (!is_table && !IsAdaptable(tensor)) continue;
    for (const PeftPlace& place : PeftPlaces(*model.format, tensor, model.model.moe().experts())) {
      if (is_table) RETURN_IF_ERROR(TakeTokenRows(config, tensor, place.module, tensors, adapter));
      std::optional<StoredAdapter> stored = is_table ? std::nullopt : tensors.Take(tensor, place);
      if (!stored) continue;
      ASSIGN_OR_RETURN(const double alpha, AlphaOfModule(config, place.module));
      stored->scale = AdapterScale(alpha, stored->rank, adapter.lora.rslora());
      adapter.matrices.push_back(*std::move(stored));
      break;
    }
  }
  if (tensors.unused().empty()) return adapter;
  return absl::InvalidArgumentError(absl::StrCat(
      "its tensor ", absl::CHexEscape(*tensors.unused().begin()),
      " fits no linear map of the base's blocks; name the right base in model.base, or merge the adapter in PEFT"));
}

}  // namespace

std::vector<PeftPlace> PeftPlaces(const OutsideFormat& format, const ModelTensor& matrix, int experts) {
  std::vector<PeftPlace> places;
  if (matrix.per_expert()) {
    // Whatever a family's files look like, transformers stacks its experts under these names.
    const bool down = matrix.role == Role::kResidualMatrix;
    const int part = matrix.pattern.ends_with(".up.weight") ? 1 : 0;
    places.push_back(
        {.module = absl::StrCat("model.layers.", matrix.block, ".mlp.experts.", down ? "down_proj" : "gate_up_proj"),
         .inputs = matrix.shape[1],
         .outputs = (down ? 1 : 2) * matrix.shape[0],
         .first_output = part * matrix.shape[0],
         .part = part,
         .parts = down ? 1 : 2,
         .experts = experts});
  }
  for (const OutsideTensor& outside : OutsideSpellings(&format, matrix, experts)) {
    if (outside.packing.stacked) continue;
    const PeftPlace place{.module = StemOf(outside.name),
                          .inputs = matrix.shape[1],
                          .outputs = outside.packing.transposed ? outside.shape[1] : outside.shape[0],
                          .first_output = outside.first_output,
                          .part = outside.packing.part,
                          .parts = outside.packing.parts,
                          .transposed = outside.packing.transposed};
    // Likewise for the shared experts.
    places.insert(place.module.find(".shared_experts.") != std::string::npos ? places.begin() : places.end(), place);
  }
  return places;
}

absl::StatusOr<std::string> BaseOfPeftAdapter(const fs::path& folder) {
  ASSIGN_OR_RETURN(const json config, ReadJsonObject(folder / kAdapterConfigFile));
  const json& given = JsonAt(config, "base_model_name_or_path");
  std::string name = given.is_string() ? given.get<std::string>() : "";
  if (name.empty() || name.starts_with('/') || name.find("://") != std::string::npos) return name;
  // As in PEFT, a folder goes before a name on the Hub.
  if (PathExists(name) || name.starts_with('.') || std::ranges::count(name, '/') != 1) {
    return fs::absolute(name).lexically_normal().string();
  }
  const json& revision = JsonAt(config, "revision");
  return absl::StrCat("hf://", name, revision.is_string() ? "@" + revision.get<std::string>() : "");
}

absl::StatusOr<PeftAdapter> ReadPeftAdapter(const fs::path& folder, const ModelConfig& model) {
  ASSIGN_OR_RETURN(const json config, ReadJsonObject(folder / kAdapterConfigFile));
  if (!PathExists(folder / kAdapterWeightsFile)) {
    return absl::InvalidArgumentError(absl::StrCat(folder.string(), " has no ", kAdapterWeightsFile,
                                                   "; Muster reads only safetensors, which PEFT saves by default"));
  }
  ASSIGN_OR_RETURN(const SafetensorsHeader header, ReadSafetensorsHeader(folder / kAdapterWeightsFile));
  absl::StatusOr<PeftAdapter> adapter = LocateAdapters(config, header, model);
  RETURN_IF_ERROR(WithContext(adapter.status(), absl::StrCat("the adapter in ", folder.string())));
  adapter->file = folder / kAdapterWeightsFile;
  return adapter;
}

}  // namespace muster
