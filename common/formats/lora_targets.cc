#include "common/formats/lora_targets.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/formats/config_json.h"
#include "common/formats/peft_adapter.h"
#include "common/formats/plain_specs.h"
#include "common/model/tuning.h"

namespace muster {
namespace {

constexpr const char* kAllLinearMaps = "all-linear";

// Those of a matrix, without the numbers of its block and its expert, or what comes before them.
std::vector<std::string> NamesOfMatrix(const TensorSpec& matrix, const v1::ModelSpec& model,
                                       const OutsideFormat* format) {
  std::vector<std::string> names = {TargetOf(matrix.pattern)};
  if (format == nullptr) return names;
  for (const PeftPlace& place : PeftPlaces(*format, {matrix}, model.moe().experts())) {
    names.push_back(absl::StrReplaceAll(place.module.substr(place.module.find(".0.") + 3), {{".0.", "."}}));
  }
  return names;
}

}  // namespace

std::string TargetOf(const std::string& pattern) {
  return absl::StrReplaceAll(absl::StripPrefix(StemOf(pattern), "layers.#."), {{"@.", ""}});
}

std::set<std::string> MatricesNamedBy(const std::string& target, const v1::ModelSpec& model) {
  const OutsideFormat* format = target == kAllLinearMaps ? nullptr : ChooseOutsideFormat(model);
  const auto is_named = [&](const std::string& name) {
    return target == kAllLinearMaps || name == target || name.ends_with("." + target);
  };
  std::set<std::string> patterns;
  for (const UnitSpec& run : ModelDescription(ToArchitecture(model)).blocks) {
    for (const LayerSpec& layer : run.layers) {
      for (const TensorSpec& tensor : layer.tensors) {
        if (IsAdaptable(tensor) && std::ranges::any_of(NamesOfMatrix(tensor, model, format), is_named)) {
          patterns.insert(tensor.pattern);
        }
      }
    }
  }
  return patterns;
}

double AdapterScale(double alpha, int64_t rank, bool rslora) {
  return alpha / (rslora ? std::sqrt(rank) : static_cast<double>(rank));
}

Architecture TunedArchitecture(const v1::JobSpec& spec) {
  Architecture model = ToArchitecture(spec.model());
  Tuning& tuning = model.tuning;
  tuning.freeze.assign(spec.model().freeze().begin(), spec.model().freeze().end());
  if (!spec.has_lora()) return model;
  const v1::LoraSpec& lora = spec.lora();
  tuning.rank = lora.rank();
  tuning.scale = AdapterScale(lora.alpha(), lora.rank(), lora.rslora());
  tuning.dropout = lora.dropout();
  tuning.first_new_token = lora.new_tokens_from();
  if (lora.targets().empty()) tuning.targets = MatricesNamedBy(kAllLinearMaps, spec.model());
  for (const std::string& target : lora.targets()) tuning.targets.merge(MatricesNamedBy(target, spec.model()));
  return model;
}

bool HasAdapter(const Tuning& tuning, const ModelTensor& matrix) {
  const TensorSpec adapter{.pattern = StemOf(matrix.pattern) + std::string(kAdapterIn)};
  return tuning.targets.contains(matrix.pattern) &&
         UseOf(tuning, adapter, matrix.block, matrix.expert) == TensorUse::kTrained;
}

}  // namespace muster
