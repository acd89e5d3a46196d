#include "worker/engine/kernels/exact_sum.h"

#include <ATen/ATen.h>

namespace muster {
namespace {

at::Tensor LeadingBits(const at::Tensor& x) {
  constexpr int64_t kDroppedBits = 29;
  return x.view(at::kLong).bitwise_and(~((int64_t{1} << kDroppedBits) - 1)).view(at::kDouble);
}

}  // namespace

at::Tensor SumIntoBins(const at::Tensor& terms_N, const at::Tensor& sum_N, int64_t count) {
  constexpr int64_t kMantissaBits = 52, kExponentMask = 0x7FF, kLowestExponent = 1023 - 96;
  // Each bin spans eight powers of two.
  constexpr int64_t kBinShift = 3;
  const at::Tensor high_N = LeadingBits(terms_N);
  const at::Tensor rest_N = terms_N - high_N;
  // A term that is not finite has no rest.
  rest_N.masked_fill_(rest_N.isnan(), 0);
  const at::Tensor middle_N = LeadingBits(rest_N);
  const at::Tensor bits_3N = at::stack({high_N, middle_N, rest_N - middle_N}).view(at::kLong);
  const at::Tensor exponent_3N = at::bitwise_right_shift(bits_3N, kMantissaBits).bitwise_and_(kExponentMask);
  const at::Tensor kept_3N = bits_3N * (exponent_3N >= kLowestExponent);
  const at::Tensor bin_3N = at::bitwise_right_shift(exponent_3N - kLowestExponent, kBinShift).clamp_(0, kSumBins - 1);
  return terms_N.new_zeros({count * kSumBins})
      .index_add_(0, bin_3N.add_(sum_N, kSumBins).flatten(), kept_3N.view(at::kDouble).flatten())
      .view({count, kSumBins});
}

at::Tensor SumOfBins(const at::Tensor& bins) { return bins.sum(-1); }

}  // namespace muster
