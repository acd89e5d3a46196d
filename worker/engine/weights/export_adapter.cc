#include "worker/engine/weights/export_adapter.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/model/tuning.h"
#include "worker/engine/weights/export_tokenizer.h"
#include "worker/engine/weights/float_types.h"
#include "worker/engine/weights/tensor_reader.h"

namespace muster {
namespace {

using nlohmann::json;

std::string LastPartOf(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// A module of transformers, and the adapted matrices in it. Where it joins several, each has a range of the rank, so
// that their adapters stay apart.
struct AdaptedModule {
  PeftPlace place;
  std::vector<std::pair<ModelTensor, PeftPlace>> matrices;
  std::set<int> parts;

  int64_t copies() const { return std::max(place.experts, 1); }
};

class AdapterWriter {
 public:
  AdapterWriter(const WeightsFolder& from, const OutsideFormat& format, Source& source)
      : lora_(from.manifest ? from.manifest->spec().lora() : from.adapter->lora), reader_(source) {
    for (const ModelTensor& tensor : ModelTensors(from.config.model)) {
      const bool has_rows = tensor.shape.size() == 2 && reader_.ShapeOf(NameOf(tensor, kNewRows)) != nullptr;
      if (!has_rows && !IsAdaptable(tensor)) continue;
      const PeftPlace place = PeftPlaces(format, tensor, from.config.model.moe().experts()).at(0);
      if (has_rows) {
        AddTokenRows(tensor, place.module);
      } else if (reader_.ShapeOf(NameOf(tensor, kAdapterIn)) == nullptr) {
        plain_modules_.insert(place.module);
      } else {
        AdaptedModule& module = modules_[place.module];
        module.place = place;
        module.matrices.emplace_back(tensor, place);
        module.parts.insert(place.part);
      }
    }
    for (const auto& [name, module] : modules_) AddModule(module);
  }

  absl::StatusOr<int64_t> WriteTensors(const std::string& type, DraftFolder& folder) {
    std::vector<StoredTensor> header;
    int64_t elements = 0;
    for (const Planned& tensor : planned_) {
      const int64_t count = ElementCount(tensor.shape);
      header.push_back({absl::StrCat(kPeftPrefix, tensor.name), type, tensor.shape, elements * BytesPerElement(type),
                        count * BytesPerElement(type)});
      elements += count;
    }
    RETURN_IF_ERROR(folder.Stream(kAdapterWeightsFile, [&](AppendBytes append) {
      absl::Status status = append(FormatSafetensorsHeader(header));
      for (const Planned& tensor : planned_) {
        if (!status.ok()) break;
        std::vector<float> values(ElementCount(tensor.shape));
        tensor.fill(values);
        status = AppendAs(type, tensor.name, values, append);
      }
      return status;
    }));
    return elements;
  }

  json Config(const std::string& base) const {
    json config = {{"peft_type", "LORA"},
                   {"task_type", "CAUSAL_LM"},
                   {"inference_mode", true},
                   {"bias", "none"},
                   {"r", lora_.rank()},
                   {"lora_alpha", WholeIfItIs(lora_.alpha())},
                   {"lora_dropout", lora_.dropout()},
                   {"use_rslora", lora_.rslora()},
                   {"base_model_name_or_path", base},
                   {"target_modules", json::array()}};
    if (IsOnHub(base)) {
      const std::pair<std::string, std::string> name = absl::StrSplit(base.substr(kHubScheme.size()), '@');
      config["base_model_name_or_path"] = name.first;
      if (!name.second.empty()) config["revision"] = name.second;
    }
    if (!new_tokens_.empty()) config["trainable_token_indices"] = new_tokens_;
    std::set<std::string> named;
    for (const auto& [name, module] : modules_) {
      const std::string target = HasShortNames() ? LastPartOf(name) : name;
      if (!named.insert(target).second) continue;
      config[module.place.experts > 0 ? "target_parameters" : "target_modules"].push_back(target);
      // PEFT has no dropout on a parameter.
      if (module.place.experts > 0) config["lora_dropout"] = 0.0;
      if (module.place.transposed) config["fan_in_fan_out"] = true;
      const auto parts = static_cast<double>(module.parts.size());
      if (parts == 1) continue;
      config["rank_pattern"][target] = module.parts.size() * lora_.rank();
      config["alpha_pattern"][target] = WholeIfItIs(lora_.alpha() * (lora_.rslora() ? std::sqrt(parts) : parts));
    }
    return config;
  }

 private:
  struct Planned {
    std::string name;
    Shape shape;
    // Is given zeros.
    std::function<void(std::vector<float>&)> fill;
  };

  static std::string NameOf(const ModelTensor& tensor, std::string_view part) {
    return StemOf(tensor.name()) + std::string(part);
  }
  static json WholeIfItIs(double value) { return value == std::floor(value) ? json(std::llround(value)) : json(value); }

  // Whether names such as q_proj say exactly which modules are adapted, and how.
  bool HasShortNames() const {
    std::map<std::string, size_t> parts;
    for (const auto& [name, module] : modules_) {
      const size_t count = module.parts.size();
      if (module.place.experts > 0 || parts.try_emplace(LastPartOf(name), count).first->second != count) return false;
    }
    return std::ranges::none_of(plain_modules_, [&](const std::string& name) {
      return !modules_.contains(name) && (parts.contains(LastPartOf(name)) || name.find(".experts.") != name.npos);
    });
  }

  void AddTokenRows(const ModelTensor& table, const std::string& module) {
    const Shape shape = *reader_.ShapeOf(NameOf(table, kNewRows));
    std::vector<int64_t> ids(shape[0]);
    std::iota(ids.begin(), ids.end(), lora_.new_tokens_from());
    new_tokens_[LastPartOf(module)] = ids;
    planned_.push_back({absl::StrCat(module, kPeftTokenRows), shape, [=, this](std::vector<float>& rows) {
                          const Slice whole = WholeTensor(table.name(), table.shape);
                          reader_.Read(SubSlice(whole, ids.front() * shape[1], std::ssize(rows)), rows.data());
                          std::ranges::transform(rows, reader_.ReadWhole(NameOf(table, kNewRows)), rows.begin(),
                                                 std::plus());
                        }});
  }

  void AddModule(const AdaptedModule& module) {
    std::string name = module.place.module;
    if (module.place.experts > 0) {
      // PEFT wraps the module for gate_up_proj first.
      const std::string above = StemOf(name);
      name = name.ends_with("gate_up_proj") && modules_.contains(above + ".down_proj") ? above + ".base_layer" : above;
    }
    const int64_t rank = lora_.rank(), all_ranks = rank * std::ssize(module.parts);
    const auto first_of = [&module, rank](const PeftPlace& place) {
      return rank * std::distance(module.parts.begin(), module.parts.find(place.part));
    };
    const auto fill_a = [=, this, &module](std::vector<float>& all) {
      for (const auto& [matrix, place] : module.matrices) {
        reader_.Read(WholeTensor(NameOf(matrix, kAdapterIn), {rank, place.inputs}),
                     &all[(matrix.expert * all_ranks + first_of(place)) * place.inputs]);
      }
    };
    const auto fill_b = [=, this, &module](std::vector<float>& all) {
      for (const auto& [matrix, place] : module.matrices) {
        const std::vector<float> b = reader_.ReadWhole(NameOf(matrix, kAdapterOut));
        const int64_t first = place.first_output * all_ranks + first_of(place);
        for (int64_t at = 0; at < std::ssize(b); ++at) {
          all[(first + at / rank * all_ranks + at % rank) * module.copies() + matrix.expert] = b[at];
        }
      }
    };
    planned_.push_back({name + ".lora_A.weight", {module.copies() * all_ranks, module.place.inputs}, fill_a});
    planned_.push_back({name + ".lora_B.weight", {module.place.outputs, module.copies() * all_ranks}, fill_b});
  }

  v1::LoraSpec lora_;
  TensorReader reader_;
  std::map<std::string, AdaptedModule> modules_;
  // Those that hold a matrix with no adapter.
  std::set<std::string> plain_modules_;
  json new_tokens_;
  std::vector<Planned> planned_;
};

}  // namespace

absl::StatusOr<int64_t> WriteAdapter(const WeightsFolder& from, const OutsideFormat& format, Source& source,
                                     const std::string& type, DraftFolder& folder) {
  try {
    AdapterWriter writer(from, format, source);
    ASSIGN_OR_RETURN(const int64_t parameters, writer.WriteTensors(type, folder));
    RETURN_IF_ERROR(folder.Write(kAdapterConfigFile, JsonFileText(writer.Config(WithRemoteNames(*from.base)))));
    return parameters;
  } catch (const std::exception& error) {
    return absl::DataLossError(error.what());
  }
}

}  // namespace muster
