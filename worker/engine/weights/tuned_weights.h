// A whole model, from the weights that trained and the base that they trained on.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "worker/engine/state/source.h"

namespace muster {

enum class Adapters {
  // Into the matrices and tables that they adapt.
  kMerged,
  // As tensors of their own, to be trained on.
  kApart,
};

// `whole` has each tensor of the model, and `scale` multiplies the adapters' products. It holds one matrix's adapter at
// a time.
std::unique_ptr<Source> LayOverBase(std::unique_ptr<Source> trained, std::unique_ptr<Source> base,
                                    std::vector<Slice> whole, int64_t first_new_token, double scale, Adapters adapters);

// TrainerState.base_checksum, of those tensors of `whole` that `trained` lacks.
uint64_t ChecksumOfBase(Source& trained, Source& base, const std::vector<Slice>& whole);

}  // namespace muster
