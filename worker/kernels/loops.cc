#include "worker/kernels/loops.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#ifdef __x86_64__
#define MUSTER_VECTOR_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define MUSTER_VECTOR_CLONES
#endif

namespace muster::loops {

MUSTER_VECTOR_CLONES double SumOfSquares(const float* x, int64_t size) {
  constexpr int kLanes = 16;
  std::array<double, kLanes> sums{};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += static_cast<double>(x[i + lane]) * x[i + lane];
  }
  for (; i < size; ++i) sums[0] += static_cast<double>(x[i]) * x[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

MUSTER_VECTOR_CLONES int64_t SumOfBits(const float* x, int64_t size) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < size; ++i) sum += std::bit_cast<int32_t>(x[i]);
  return static_cast<int64_t>(sum);
}

MUSTER_VECTOR_CLONES void Adam(AdamFactors factors, int64_t size, const float* __restrict grad,
                               float* __restrict weight, float* __restrict m, float* __restrict v) {
  for (int64_t i = 0; i < size; ++i) {
    const float g = grad[i] * factors.grad;
    m[i] = factors.keep_m * m[i] + factors.add_m * g;
    v[i] = factors.keep_v * v[i] + factors.add_v * g * g;
    const float step = m[i] * factors.unbias_m / (std::sqrt(v[i] * factors.unbias_v) + factors.eps);
    weight[i] -= factors.rate * (step + factors.decay * weight[i]);
  }
}

}  // namespace muster::loops
