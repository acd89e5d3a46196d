#include "common/job/resolve_model.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/formats/families.h"
#include "common/formats/model_tensors.h"
#include "common/formats/plain_specs.h"
#include "common/formats/remote.h"
#include "common/formats/weights_folder.h"
#include "common/job/check_attention.h"
#include "common/job/resolve_assets.h"

namespace muster {
namespace {

// Counts up to here are exact in a double, and their bytes fit an int64_t.
constexpr double kMaxParameters = 1e15;
constexpr int64_t kMaxExpertsInAll = int64_t{1} << 20;

std::string DivisorList(int number) {
  constexpr int kLargestShown = 4096;
  std::vector<int> divisors;
  for (int candidate = 1; candidate <= std::min(number, kLargestShown); ++candidate) {
    if (number % candidate == 0) divisors.push_back(candidate);
  }
  return absl::StrJoin(divisors, ", ");
}

const ModelPreset* FindPreset(const std::string& name, Diagnostics* diagnostics) {
  std::vector<std::string_view> names;
  for (const ModelPreset& preset : ModelPresets()) {
    if (preset.name == name) return &preset;
    names.push_back(preset.name);
  }
  diagnostics->Add("model.preset", absl::StrCat("\"", absl::Utf8SafeCHexEscape(name),
                                                "\" is not a preset; choose one of ", absl::StrJoin(names, ", ")));
  return nullptr;
}

// A job that takes fewer layers than its source has leaves out the last ones.
v1::ModelSpec WithBlocksBelow(int layers, v1::ModelSpec model) {
  for (auto* list : {model.mutable_full_attention_layers(), model.mutable_no_rope_layers()}) {
    list->erase(std::remove_if(list->begin(), list->end(), [&](int block) { return block >= layers; }), list->end());
  }
  return model;
}

absl::Status CheckSourceHolds(const WeightsFolder& folder, const v1::ModelSpec& model) {
  if (folder.adapter || (folder.base && !folder.base->empty())) {
    ASSIGN_OR_RETURN(const WeightsFolder base, DescribeBase(folder));
    RETURN_IF_ERROR(CheckSourceHolds(base, model));
  }
  if (folder.adapter) return absl::OkStatus();
  if (folder.manifest) return CheckCheckpointHolds(folder, model);
  RETURN_IF_ERROR(LocateWeights(folder, model).status());
  // A mirror may hold only the start of each file, so there the ranks compare.
  return IsRemote(WithRemoteNames(folder.path.string())) ? absl::OkStatus() : CheckTiedHead(folder, model);
}

void CheckHeads(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  if (model.heads() % model.kv_heads() != 0) {
    diagnostics->Add("model.kv_heads", absl::StrFormat("%d does not divide model.heads, which is %d; use one of %s",
                                                       model.kv_heads(), model.heads(), DivisorList(model.heads())));
  }
  if (model.positions() == v1::POSITIONS_ROPE && !model.has_rope_dim() && model.head_dim() % 2 != 0) {
    diagnostics->Add(
        "model.head_dim",
        absl::StrFormat("%d is odd, but RoPE turns pairs; set it to %d, or choose model.hidden and model.heads "
                        "with an even quotient",
                        model.head_dim(), model.head_dim() + 1));
  }
  if (model.final_norm() == v1::FINAL_NORM_BEFORE_TOP_QUERY && !model.top_query()) {
    diagnostics->Add("model.final_norm", "before_top_query needs a top query layer; set model.top_query, or use last");
  }
}

void CheckExpertGroups(const v1::MoeSpec& moe, Diagnostics* diagnostics) {
  if (moe.has_groups() != moe.has_top_groups()) {
    diagnostics->Add(moe.has_groups() ? "model.moe.top_groups" : "model.moe.groups",
                     "is missing; set both groups and top_groups, or neither");
  }
  if (moe.groups() < 1 || moe.top_groups() < 1) return;
  if (moe.experts() % moe.groups() != 0) {
    diagnostics->Add("model.moe.groups", absl::StrFormat("%d does not divide the %d experts; use one of %s",
                                                         moe.groups(), moe.experts(), DivisorList(moe.experts())));
  } else if (moe.top_groups() > moe.groups()) {
    diagnostics->Add("model.moe.top_groups",
                     absl::StrFormat("%d is more than the %d groups; lower it", moe.top_groups(), moe.groups()));
  } else if (const int within = moe.experts() / moe.groups() * moe.top_groups(); moe.top_k() > within) {
    diagnostics->Add("model.moe.top_k", absl::StrFormat("%d is more than the %d experts in the top groups; lower it",
                                                        moe.top_k(), within));
  }
}

void CheckExperts(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  const v1::MoeSpec& moe = model.moe();
  if (moe.experts() < 1 || moe.top_k() < 1 || moe.ffn() < 1 || moe.dense_layers() < 0 || moe.shared_experts() < 0) {
    diagnostics->Add("model.moe", "needs experts, top_k and ffn of at least 1");
    return;
  }
  if (moe.top_k() > moe.experts()) {
    diagnostics->Add("model.moe.top_k",
                     absl::StrFormat("%d is more than the %d experts; lower it", moe.top_k(), moe.experts()));
  } else {
    CheckExpertGroups(moe, diagnostics);
  }
  const int64_t sparse = ToArchitecture(model).CountSparseBlocks();
  if (sparse == 0) {
    diagnostics->Add("model.moe.dense_layers",
                     absl::StrFormat("%d leaves none of the %d layers for experts; lower it, or raise model.layers",
                                     moe.dense_layers(), model.layers()));
  } else if (sparse * moe.experts() > kMaxExpertsInAll) {
    diagnostics->Add("model.moe.experts", absl::StrFormat("%d in each of %d layers is more than %d in all; lower it",
                                                          moe.experts(), sparse, kMaxExpertsInAll));
  }
}

}  // namespace

void ApplyModelSource(v1::JobSpec* spec, Diagnostics* diagnostics) {
  v1::ModelSpec* model = spec->mutable_model();
  const v1::ModelSpec typed = *model;
  if (const ModelPreset* preset = model->has_preset() ? FindPreset(model->preset(), diagnostics) : nullptr) {
    FillUnsetKeys(preset->model, model);
    if (!spec->data().has_seq_len()) spec->mutable_data()->set_seq_len(preset->seq_len);
  }
  if (model->has_from()) {
    const absl::StatusOr<WeightsFolder> folder = DescribeWeights(model->from(), model->base());
    if (!folder.ok()) return diagnostics->Add("model.from", folder.status().message());
    // Any other size that disagrees shows as a wrong shape, but a shallower preset would drop layers unseen.
    const v1::ModelSpec& held = folder->config.model;
    if (!typed.has_layers() && model->has_layers() && model->layers() != held.layers()) {
      diagnostics->Add("model.preset",
                       absl::StrFormat("%s has %d layers, but %s has %d; remove the preset", model->preset(),
                                       model->layers(), folder->path.string(), held.layers()));
    }
    model->set_from(folder->path.string());
    const bool names_vocab = model->has_vocab();
    FillUnsetKeys(WithBlocksBelow(typed.has_layers() ? typed.layers() : held.layers(), held), model);
    // It belongs to the recipe that made those weights.
    if (model->has_moe() && !typed.moe().has_bias_update_rate()) model->mutable_moe()->clear_bias_update_rate();
    // CompleteModel sets it, since the tokenizer may need more.
    if (!names_vocab) model->clear_vocab();
    InheritTokenizer(*folder, spec->mutable_data(), diagnostics);
  }

  // Without a table the inherited limit binds only `generate`, which should reach as far as training does.
  if (typed.has_max_positions() || !model->has_max_positions() || !spec->data().has_seq_len()) return;
  v1::ModelSpec filled = *model;
  FillModelDefaults(&filled);
  if (filled.positions() == v1::POSITIONS_ROPE && !filled.top_query()) {
    model->set_max_positions(std::max(model->max_positions(), spec->data().seq_len()));
  }
}

void CompleteModel(int tokenizer_size, int seq_len, v1::ModelSpec* model, Diagnostics* diagnostics) {
  const std::array<std::pair<std::string_view, bool>, 4> required = {{
      {"model.layers", model->has_layers()},
      {"model.hidden", model->has_hidden()},
      {"model.heads", model->has_heads()},
      {"model.moe.experts", !model->has_moe() || model->moe().has_experts()},
  }};
  for (const auto& [key, given] : required) {
    if (!given) diagnostics->Add(key, "is missing; set it, or take the sizes from model.preset or model.from");
  }
  if (!model->has_head_dim() && model->heads() > 0 && model->hidden() % model->heads() != 0) {
    diagnostics->Add(
        "model.heads",
        absl::StrFormat("%d does not divide model.hidden, which is %d; use one of %s, or set model.head_dim",
                        model->heads(), model->hidden(), DivisorList(model->hidden())));
  }
  const bool has_source = model->has_from() && !diagnostics->Doubts("model.from");
  const absl::StatusOr<WeightsFolder> source =
      has_source ? DescribeWeights(model->from(), model->base()) : WeightsFolder();
  if (!source.ok()) return diagnostics->Add("model.from", source.status().message());
  if (!model->has_vocab()) model->set_vocab(std::max(tokenizer_size, source->config.model.vocab()));
  if (!model->has_max_positions()) model->set_max_positions(seq_len);
  FillModelDefaults(model);
  if (!model->has_from()) FillFamilyStructure(model);

  // CheckJob reports sizes that disagree, and no file can fit those.
  Diagnostics size_diagnostics;
  CheckModel(*model, &size_diagnostics);
  if (!has_source || !size_diagnostics.empty()) return;
  if (const absl::Status holds = CheckSourceHolds(*source, *model); !holds.ok())
    diagnostics->Add("model.from", holds.message());
}

void CheckModel(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  if (std::min({model.layers(), model.hidden(), model.heads(), model.kv_heads(), model.head_dim(), model.ffn(),
                model.vocab(), model.max_positions()}) < 1) {
    if (!diagnostics->Doubts("model")) {
      diagnostics->Add("model",
                       "needs layers, hidden, heads, kv_heads, head_dim, ffn, vocab and max_positions of at least 1");
    }
    return;
  }
  CheckHeads(model, diagnostics);
  CheckAttentionKeys(model, diagnostics);
  if (model.has_moe()) CheckExperts(model, diagnostics);
  if (const double count = ModelDescription(ToArchitecture(model)).CountParameters(); count > kMaxParameters) {
    diagnostics->Add(
        "model", absl::StrFormat("has %.3g parameters, and the limit is %g; lower its sizes", count, kMaxParameters));
  }
}

int64_t CountParameters(const v1::ModelSpec& model) {
  return static_cast<int64_t>(std::min(ModelDescription(ToArchitecture(model)).CountParameters(), kMaxParameters));
}

}  // namespace muster
