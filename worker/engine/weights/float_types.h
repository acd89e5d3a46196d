// Between fp32 and the 16-bit types of safetensors files, "BF16" and "F16".
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "common/base/files.h"

namespace muster {

// Exact.
void WidenToFloat(std::string_view type, std::span<const uint16_t> stored, std::span<float> values);

// Rounds to the nearest, with ties to even. False if a finite value became infinite.
bool NarrowFromFloat(std::string_view type, std::span<const float> values, std::span<uint16_t> stored);

// Moves each value to one of its two neighbours in that type, to the nearer the likelier, so that it keeps its mean.
// `first` numbers the first value, and alone decides the draws.
void RoundStochastically(std::string_view type, uint64_t first, std::span<float> values);

// Writes the values of a tensor in that type, or in "F32".
absl::Status AppendAs(std::string_view type, std::string_view tensor, std::span<const float> values,
                      AppendBytes append);

}  // namespace muster
