#include "worker/engine/kernels/exact_sum.h"

#include <ATen/ATen.h>

namespace muster {

at::Tensor SumIntoBins(const at::Tensor& terms_N, const at::Tensor& sum_N, int64_t count) {
  constexpr int64_t kMantissaBits = 52, kDroppedBits = 29, kExponentMask = 0x7FF, kLowestExponent = 1023 - 96;
  // Each bin spans eight powers of two.
  constexpr int64_t kBinShift = 3;
  const at::Tensor bits_N = terms_N.view(at::kLong);
  const at::Tensor exponent_N = at::bitwise_right_shift(bits_N, kMantissaBits).bitwise_and_(kExponentMask);
  const at::Tensor cut_N = bits_N.bitwise_and(~((int64_t{1} << kDroppedBits) - 1)).mul_(exponent_N >= kLowestExponent);
  const at::Tensor bin_N = at::bitwise_right_shift(exponent_N - kLowestExponent, kBinShift).clamp_(0, kSumBins - 1);
  return terms_N.new_zeros({count * kSumBins})
      .index_add_(0, bin_N.add_(sum_N, kSumBins), cut_N.view(at::kDouble))
      .view({count, kSumBins});
}

at::Tensor SumOfBins(const at::Tensor& bins) { return bins.sum(-1); }

}  // namespace muster
