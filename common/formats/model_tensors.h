// The tensors that a model stores, under the engine's names and under a family's outside ones.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/formats/families.h"
#include "common/model/description.h"
#include "muster/v1/job.pb.h"

namespace muster {

struct ModelTensor : TensorSpec {
  int block = 0;
  int expert = 0;
  // The model's query heads for each head of keys.
  int queries_per_key = 1;

  std::string name() const { return NumberedName(pattern, block, expert); }
};

// Of a model that passed CheckModel, from the embedding to the head.
std::vector<ModelTensor> ModelTensors(const v1::ModelSpec& model);

// The tensor of a file that holds one of the model's.
struct OutsideTensor {
  std::string name;
  std::vector<int64_t> shape;
  Packing packing;
  // Where the model's tensor starts among this one's outputs.
  int64_t first_output = 0;
};

// Each place where a file of this format may hold the tensor, with the one to write first. A null format has the
// engine's own names.
std::vector<OutsideTensor> OutsideSpellings(const OutsideFormat* format, const ModelTensor& tensor, int experts);

}  // namespace muster
