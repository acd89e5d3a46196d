#include "worker/engine/kernels/random.h"

#include <ATen/Parallel.h>

#include <cmath>
#include <numbers>

namespace muster {

uint64_t RandomKey(uint64_t seed, std::string_view name) {
  uint64_t key = Mix(seed + kGoldenRatio);
  for (const char letter : name) key = RandomBits(key, static_cast<unsigned char>(letter));
  return key;
}

void FillNormal(uint64_t key, int64_t first, float deviation, std::span<float> out) {
  constexpr int64_t kUniformRange = int64_t{1} << kUniformBits;
  const int64_t end = first + std::ssize(out);
  // Box-Muller makes the elements 2i and 2i + 1 together.
  at::parallel_for(first / 2, (end + 1) / 2, 1 << 14, [&](int64_t from, int64_t to) {
    for (int64_t pair = from; pair < to; ++pair) {
      const uint64_t bits = RandomBits(key, pair);
      const float above_zero = static_cast<float>((bits >> (64 - kUniformBits)) + 1) / kUniformRange;
      const float angle = static_cast<float>(bits % kUniformRange) * (2 * std::numbers::pi_v<float> / kUniformRange);
      const float radius = deviation * std::sqrt(-2 * std::log(above_zero));
      if (2 * pair >= first) out[2 * pair - first] = radius * std::cos(angle);
      if (2 * pair + 1 < end) out[2 * pair + 1 - first] = radius * std::sin(angle);
    }
  });
}

void FillUniform(uint64_t key, int64_t first, float bound, std::span<float> out) {
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const auto uniform = static_cast<float>(RandomBits(key, first + i) >> (64 - kUniformBits));
    out[i] = bound * (uniform / (1 << (kUniformBits - 1)) - 1);
  }
}

}  // namespace muster
