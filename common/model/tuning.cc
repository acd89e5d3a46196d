#include "common/model/tuning.h"

#include <fnmatch.h>

#include <algorithm>
#include <vector>

namespace muster {
namespace {

const UnitSpec& UnitAt(const Architecture& model, const ModelDescription& description, int unit) {
  return unit == 0 ? description.embedding : unit <= model.layers ? description.Block(unit - 1) : description.head;
}

// Over each tensor that is stored: `factor` of its use and role, times its elements.
template <typename Factor>
double SumElements(const Architecture& model, bool active, const Factor& factor) {
  const ModelDescription description(model);
  const UnitKinds units(model, description);
  double sum = 0;
  for (const size_t kind : units.kind_of) {
    auto use = units.kinds[kind].uses.begin();
    for (const LayerSpec& layer : units.kinds[kind].spec->layers) {
      for (const TensorSpec& tensor : layer.tensors) {
        const int64_t copies = !tensor.per_expert() ? 1 : active ? layer.routes : model.moe.experts;
        const double each = factor(*use++, tensor.role);
        if (tensor.trained() && !tensor.tied) sum += each * static_cast<double>(copies) * tensor.elements();
      }
    }
  }
  return sum;
}

}  // namespace

std::string StemOf(std::string_view name) { return std::string(name.substr(0, name.rfind('.'))); }

bool IsAdaptable(const TensorSpec& tensor) {
  return tensor.role == Role::kMatrix || tensor.role == Role::kResidualMatrix;
}

bool IsAdapter(std::string_view name) {
  return name.ends_with(kAdapterIn) || name.ends_with(kAdapterOut) || name.ends_with(kNewRows);
}

bool MatchesGlob(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

// Each half is split as the matrix is along the dim that they share, and is otherwise whole on every tensor rank.
void AddAdapters(const Tuning& tuning, LayerSpec& layer) {
  if (tuning.rank == 0) return;
  for (const TensorSpec& tensor : std::vector(layer.tensors)) {
    const std::string stem = StemOf(tensor.pattern);
    const bool is_table = tensor.role == Role::kEmbeddingTable || tensor.role == Role::kHeadTable;
    if (is_table && tuning.first_new_token > 0) {
      layer.tensors.push_back({.pattern = stem + std::string(kNewRows),
                               .shape = {tensor.shape[0] - tuning.first_new_token, tensor.shape[1]},
                               .role = tensor.role == Role::kHeadTable ? Role::kNewHeadRows : Role::kNewEmbeddingRows,
                               .tied = tensor.tied});
    }
    if (!IsAdaptable(tensor) || !tuning.targets.contains(tensor.pattern)) continue;
    const auto along = [&](int dim) { return tensor.sharding.dim == dim ? tensor.sharding : Sharding(); };
    layer.tensors.push_back(
        {stem + std::string(kAdapterIn), {tuning.rank, tensor.shape[1]}, Role::kAdapterIn, along(1)});
    layer.tensors.push_back(
        {stem + std::string(kAdapterOut), {tensor.shape[0], tuning.rank}, Role::kAdapterOut, along(0)});
    const int64_t uses = tensor.per_expert() ? layer.routes : 1;
    layer.multiplications += static_cast<double>(uses * tuning.rank * (tensor.shape[0] + tensor.shape[1]));
  }
}

TensorUse UseOf(const Tuning& tuning, const TensorSpec& tensor, int block, int64_t expert) {
  if (!tuning.freezes()) return TensorUse::kTrained;
  const bool added = IsAdapter(tensor.pattern);
  const std::string name = NumberedName(added ? StemOf(tensor.pattern) + ".weight" : tensor.pattern, block, expert);
  const bool named =
      std::ranges::any_of(tuning.freeze, [&](const std::string& glob) { return MatchesGlob(glob, name); });
  if (added) return named ? TensorUse::kAbsent : TensorUse::kTrained;
  return named || tuning.rank > 0 || !(tensor.trained() || tensor.moves) ? TensorUse::kFrozen : TensorUse::kTrained;
}

LayerPlace LowestTrainedLayer(const Architecture& model, const ModelDescription& description) {
  for (int unit = 0; unit < model.layers + 2; ++unit) {
    const UnitSpec& spec = UnitAt(model, description, unit);
    for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
      for (const TensorSpec& tensor : spec.layers[layer].tensors) {
        if (UseOf(model.tuning, tensor, unit - 1) == TensorUse::kTrained) return {unit, layer};
      }
    }
  }
  return {.unit = model.layers + 2};
}

UnitKinds::UnitKinds(const Architecture& model, const ModelDescription& description) {
  const int lowest = LowestTrainedLayer(model, description).unit;
  for (int unit = 0; unit < model.layers + 2; ++unit) {
    UnitKind kind{.spec = &UnitAt(model, description, unit), .has_backward = unit >= lowest};
    for (const LayerSpec& layer : kind.spec->layers) {
      for (const TensorSpec& tensor : layer.tensors) kind.uses.push_back(UseOf(model.tuning, tensor, unit - 1));
    }
    kind_of.push_back(std::ranges::find(kinds, kind) - kinds.begin());
    if (kind_of.back() == kinds.size()) kinds.push_back(std::move(kind));
  }
}

double CountTrained(const Architecture& model) {
  return SumElements(model, /*active=*/false, [](TensorUse use, Role) { return use == TensorUse::kTrained ? 1 : 0; });
}

double CountTrainedMatrices(const Architecture& model) {
  return SumElements(model, /*active=*/false, [](TensorUse use, Role role) {
    return use == TensorUse::kTrained && IsBlockMatrix(role) ? 1 : 0;
  });
}

double TunedFlopsPerToken(const Architecture& model, int64_t seq_len) {
  const auto spared = [](TensorUse use, Role) {
    return use == TensorUse::kAbsent ? 6 : use == TensorUse::kFrozen ? 2 : 0;
  };
  const double flops = ModelDescription(model).FlopsPerToken(seq_len);
  return model.tuning.freezes() ? flops - SumElements(model, /*active=*/true, spared) : flops;
}

}  // namespace muster
