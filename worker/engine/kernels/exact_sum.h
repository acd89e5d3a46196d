// Sums whose bits depend on neither the order of their terms nor how ranks share them out.
//
// Each term is cut into pieces of 24 bits. Each goes into the bin for its size, in which fp64 adds two million such
// without rounding. So bins can be summed over ranks in any order. Only the last sum, of the bins, rounds.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace muster {

inline constexpr int64_t kSumBins = 24;

// [count, kSumBins], from fp64 terms and the number of the sum that each belongs to. A piece below 2^-96 counts as
// zero, and one above 2^96 may round.
at::Tensor SumIntoBins(const at::Tensor& terms_N, const at::Tensor& sum_N, int64_t count);

// From [..., kSumBins] to the sums.
at::Tensor SumOfBins(const at::Tensor& bins);

}  // namespace muster
