#include "common/formats/model_tensors.h"

#include <algorithm>
#include <utility>

#include "common/formats/plain_specs.h"

namespace muster {

std::vector<ModelTensor> ModelTensors(const v1::ModelSpec& model) {
  const ModelDescription description(ToArchitecture(model));
  std::vector<ModelTensor> tensors;
  const auto append = [&](const UnitSpec& unit, int block) {
    for (const LayerSpec& layer : unit.layers) {
      for (const TensorSpec& tensor : layer.tensors) {
        if (!tensor.tied && !tensor.per_expert())
          tensors.push_back({tensor, block, 0, model.heads() / model.kv_heads()});
      }
      for (int expert = 0; layer.routes > 0 && expert < description.experts; ++expert) {
        for (const TensorSpec& tensor : layer.tensors) {
          if (tensor.per_expert()) tensors.push_back({tensor, block, expert});
        }
      }
    }
  };
  append(description.embedding, 0);
  for (int block = 0; block < model.layers(); ++block) append(description.Block(block), block);
  append(description.head, 0);
  return tensors;
}

std::vector<OutsideTensor> OutsideSpellings(const OutsideFormat* format, const ModelTensor& tensor, int experts) {
  if (format == nullptr) return {{.name = tensor.name(), .shape = tensor.shape}};
  std::vector<OutsideTensor> spellings;
  for (const TensorName& row : format->names) {
    if (row.ours.ends_with('.') ? !tensor.pattern.starts_with(row.ours) : tensor.pattern != row.ours) continue;
    OutsideTensor outside{
        .name = NumberedName(row.theirs, tensor.block, tensor.expert) + tensor.pattern.substr(row.ours.size()),
        .shape = tensor.shape,
        .packing = row.packing};
    const int64_t first_size = row.packing.queries_first ? tensor.queries_per_key : 1;
    const int64_t unit = tensor.shape.front() / (row.packing.part == 0 ? first_size : 1);
    if (row.packing.part > 0) outside.first_output = unit * (first_size + row.packing.part - 1);
    outside.shape.front() = unit * (first_size + row.packing.parts - 1);
    outside.packing.transposed = row.packing.transposed && tensor.shape.size() == 2;
    if (outside.packing.transposed) std::ranges::reverse(outside.shape);
    if (row.packing.stacked) outside.shape.insert(outside.shape.begin(), experts);
    spellings.push_back(std::move(outside));
  }
  return spellings;
}

}  // namespace muster
