// Randomness as a pure function of a key and an index, so that no generator state exists and no layout can change it.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "worker/engine/kernels/terms.h"

namespace muster {

// The key of the stream that has this name under this seed.
uint64_t RandomKey(uint64_t seed, std::string_view name);

// Elements `first` onwards of a stream of normal values.
void FillNormal(uint64_t key, int64_t first, float deviation, std::span<float> out);
// The same of values that are uniform between -bound and bound.
void FillUniform(uint64_t key, int64_t first, float bound, std::span<float> out);

}  // namespace muster
