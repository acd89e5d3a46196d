#include "common/job/resolve_tuning.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/text_file.h"
#include "common/formats/lora_targets.h"
#include "common/formats/tokenizer_files.h"
#include "common/formats/weights_folder.h"
#include "common/model/tuning.h"

namespace muster {
namespace {

using absl::StrCat;

// These keep a check quick, also on the coordinator's one thread.
constexpr int kMaxLoraTargets = 64;
constexpr int64_t kMaxGlobMatches = 5'000'000;

// The adapter that a folder holds, and the matrices that it is on.
struct HeldAdapter {
  v1::LoraSpec lora;
  std::vector<ModelTensor> matrices;
};

absl::StatusOr<HeldAdapter> AdapterOf(const WeightsFolder& folder) {
  HeldAdapter held;
  if (folder.manifest) {
    held.lora = folder.manifest->spec().lora();
    const Tuning tuning = TunedArchitecture(folder.manifest->spec()).tuning;
    held.matrices = ModelTensors(folder.config.model);
    std::erase_if(held.matrices, [&](const ModelTensor& tensor) { return !HasAdapter(tuning, tensor); });
    return held;
  }
  held.lora = folder.adapter->lora;
  std::set<std::string> targets;
  for (const StoredAdapter& stored : folder.adapter->matrices) {
    // Muster's own export stacks the adapters of the matrices that transformers joins.
    if (stored.rank % held.lora.rank() != 0 || stored.rank / held.lora.rank() > stored.place.parts) {
      return absl::InvalidArgumentError(StrCat("its adapter has the rank ", stored.rank, " on ", stored.place.module,
                                               " and ", held.lora.rank(), " elsewhere"));
    }
    held.matrices.push_back(stored.matrix);
    targets.insert(TargetOf(stored.matrix.pattern));
  }
  held.lora.mutable_targets()->Assign(targets.begin(), targets.end());
  return held;
}

absl::Status ContinueAdapter(const WeightsFolder& folder, v1::JobSpec* spec) {
  if (!spec->has_lora() || !folder.holds_adapter()) {
    return absl::InvalidArgumentError("it holds only the weights that trained, so it cannot be frozen in its turn");
  }
  if (folder.base->empty())
    return absl::InvalidArgumentError("its frozen weights came from its seed, and are in no file");
  absl::StatusOr<HeldAdapter> held = AdapterOf(folder);
  if (!held.ok()) return held.status();
  v1::LoraSpec lora = held->lora;
  if (lora.new_tokens_from() == 0) lora.clear_new_tokens_from();
  const bool had_new_tokens = lora.has_new_tokens_from();
  if (!spec->lora().targets().empty()) lora.clear_targets();
  lora.MergeFrom(spec->lora());
  *spec->mutable_lora() = lora;
  const auto differs = [&](std::string_view key, auto was) {
    return absl::InvalidArgumentError(StrCat("its adapter has lora.", key, ": ", was, ", which the job must keep"));
  };
  if (lora.rank() != held->lora.rank()) return differs("rank", held->lora.rank());
  if (lora.alpha() != held->lora.alpha()) return differs("alpha", held->lora.alpha());
  if (lora.rslora() != held->lora.rslora()) return differs("rslora", held->lora.rslora() ? "true" : "false");
  if (had_new_tokens && lora.new_tokens_from() != held->lora.new_tokens_from()) {
    return differs("new_tokens_from", held->lora.new_tokens_from());
  }
  const Tuning tuning = TunedArchitecture(*spec).tuning;
  for (const ModelTensor& matrix : held->matrices) {
    if (!HasAdapter(tuning, matrix)) {
      return absl::InvalidArgumentError(
          StrCat("lora.targets and model.freeze would drop its adapter on ", matrix.name()));
    }
  }
  return absl::OkStatus();
}

// The first id that the source's weights were not trained with. 0 if the tokenizer has none.
int FirstNewToken(const WeightsFolder& source, int tokenizer_size) {
  int known = source.config.model.vocab();
  if (source.config.data.has_tokenizer()) {
    if (const auto tokenizer = DescribeTokenizer(source.config.data); tokenizer.ok()) {
      known = std::min(known, tokenizer->size);
    }
  }
  return tokenizer_size > known ? known : 0;
}

void CheckLoraKeys(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  const v1::LoraSpec& lora = spec.lora();
  if (!lora.has_alpha())
    diagnostics->Add("lora.alpha", "is missing; submit the job as `muster check --json` resolves it");
  if (lora.new_tokens_from() >= spec.model().vocab()) {
    diagnostics->Add("lora.new_tokens_from", StrCat(lora.new_tokens_from(), " is outside the vocabulary of ",
                                                    spec.model().vocab(), "; give a lower id, or 0 for none"));
  }
  if (lora.targets_size() > kMaxLoraTargets) {
    return diagnostics->Add("lora.targets", StrCat("has ", lora.targets_size(), " names, and the limit is ",
                                                   kMaxLoraTargets, "; a name such as q_proj covers every block"));
  }
  for (int i = 0; i < lora.targets_size(); ++i) {
    if (!MatricesNamedBy(lora.targets(i), spec.model()).empty()) continue;
    std::vector<std::string> known;
    for (const std::string& pattern : MatricesNamedBy("all-linear", spec.model())) known.push_back(TargetOf(pattern));
    diagnostics->Add(
        StrCat("lora.targets[", i, "]"),
        StrCat(Quoted(lora.targets(i)), " is no linear map of this model's blocks; choose from ",
               absl::StrJoin(known, ", "), ", or their names in transformers. model.freeze leaves blocks out"));
  }
}

void CheckFreezeGlobs(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  const std::vector<ModelTensor> tensors = ModelTensors(model);
  if (model.freeze_size() * std::ssize(tensors) > kMaxGlobMatches) {
    return diagnostics->Add("model.freeze", StrCat(model.freeze_size(), " globs are too many for ", tensors.size(),
                                                   " tensors; use fewer and wider ones"));
  }
  std::vector<bool> matched(model.freeze_size());
  // Whether a block's first expert has that matrix frozen.
  std::map<std::pair<int, std::string>, bool> first_experts;
  for (const ModelTensor& tensor : tensors) {
    const std::string name = tensor.name();
    bool frozen = false;
    for (int i = 0; i < model.freeze_size(); ++i) {
      if (MatchesGlob(model.freeze(i), name)) matched[i] = frozen = true;
    }
    if (tensor.per_expert() &&
        first_experts.try_emplace({tensor.block, tensor.pattern}, frozen).first->second != frozen) {
      return diagnostics->Add("model.freeze",
                              StrCat("treats ", name, " otherwise than expert 0, but a block's experts are ",
                                     "multiplied as one; freeze that matrix in all of them or in none"));
    }
  }
  for (int i = 0; i < model.freeze_size(); ++i) {
    if (matched[i]) continue;
    diagnostics->Add(StrCat("model.freeze[", i, "]"),
                     StrCat(Quoted(model.freeze(i)), " matches no tensor; a glob covers a whole name, such as ",
                            tensors.front().name(), ", layers.0.attention_norm.weight or ", tensors.back().name()));
  }
}

}  // namespace

void FindBase(v1::ModelSpec* model, Diagnostics* diagnostics) {
  const absl::StatusOr<std::optional<std::string>> base =
      model->has_from() ? RecordedBase(model->from()) : std::optional<std::string>();
  // ApplyModelSource reports a folder that cannot be read.
  if (!base.ok()) return;
  if (base->has_value()) {
    if (!model->has_base() && !(*base)->empty()) model->set_base(**base);
  } else if (model->has_base() && model->has_from()) {
    diagnostics->Add("model.base", StrCat(model->from(),
                                          " holds whole weights and needs no base; remove the key, and if "
                                          "they have moved, name the new place in model.from"));
  }
}

void ResolveLora(int tokenizer_size, v1::JobSpec* spec, Diagnostics* diagnostics) {
  if (!FreezesWeights(*spec) || diagnostics->Doubts("model") || diagnostics->Doubts("lora")) return;
  if (spec->model().has_from()) {
    const absl::StatusOr<WeightsFolder> source = DescribeWeights(spec->model().from(), spec->model().base());
    if (!source.ok()) return;
    if (const absl::Status goes_on = source->base ? ContinueAdapter(*source, spec) : absl::OkStatus(); !goes_on.ok()) {
      diagnostics->Add("model.from", StrCat(source->path.string(), ": ", goes_on.message(),
                                            "; or merge it with `muster export`, and start from that folder"));
    }
    if (spec->has_lora() && !spec->lora().has_new_tokens_from()) {
      // With none it stays unset, since the markers of the chat format may yet be added.
      const int first = FirstNewToken(*source, tokenizer_size);
      if (first > 0) spec->mutable_lora()->set_new_tokens_from(first);
    }
  }
  if (spec->has_lora() && !spec->lora().has_alpha()) spec->mutable_lora()->set_alpha(2.0 * spec->lora().rank());
}

void CheckTuning(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  if (!FreezesWeights(spec) || diagnostics->Doubts("model") || diagnostics->Doubts("lora")) return;
  if (spec.has_lora()) CheckLoraKeys(spec, diagnostics);
  if (!spec.model().freeze().empty()) CheckFreezeGlobs(spec.model(), diagnostics);
  if (diagnostics->Doubts("model") || diagnostics->Doubts("lora")) return;
  const Architecture model = TunedArchitecture(spec);
  if (LowestTrainedLayer(model, ModelDescription(model)).unit > model.layers + 1) {
    diagnostics->Add("model.freeze", spec.has_lora() ? "leaves no matrix of lora.targets to adapt; freeze less"
                                                     : "leaves nothing to train; freeze less");
  }
}

}  // namespace muster
