#include "worker/kernels/random.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <cmath>
#include <numbers>

namespace muster {
namespace {

constexpr int kUniformBits = 24;
constexpr int64_t kUniformRange = int64_t{1} << kUniformBits;

int64_t DropThreshold(const DropoutSite& site) { return std::llround(site.rate * kUniformRange); }

// ATen has no unsigned 64-bit arithmetic, and its right shift keeps the sign.
at::Tensor ShiftRight(const at::Tensor& x, int bits) {
  return at::bitwise_right_shift(x, bits).bitwise_and_((int64_t{1} << (64 - bits)) - 1);
}

// In place.
at::Tensor MixEach(const at::Tensor& x) {
  x.bitwise_xor_(ShiftRight(x, 30)).mul_(static_cast<int64_t>(0xBF58476D1CE4E5B9));
  x.bitwise_xor_(ShiftRight(x, 27)).mul_(static_cast<int64_t>(0x94D049BB133111EB));
  return x.bitwise_xor_(ShiftRight(x, 31));
}

}  // namespace

uint64_t RandomKey(uint64_t seed, std::string_view name) {
  uint64_t key = Mix(seed + kGoldenRatio);
  for (const char letter : name) key = RandomBits(key, static_cast<unsigned char>(letter));
  return key;
}

void FillNormal(uint64_t key, int64_t first, float deviation, std::span<float> out) {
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

at::Tensor PlainDropoutMask(const DropoutSite& site, const at::Tensor& row_ids_N, int64_t width) {
  const auto step = static_cast<int64_t>(kGoldenRatio);
  const at::Tensor row_keys_N = MixEach(row_ids_N * step + static_cast<int64_t>(site.key));
  const at::Tensor bits_NW = MixEach(row_keys_N.unsqueeze(1) + at::arange(width, row_ids_N.options()) * step);
  return ShiftRight(bits_NW, 64 - kUniformBits) >= DropThreshold(site);
}

at::Tensor DropoutMask(const DropoutSite& site, const at::Tensor& row_ids_N, int64_t width) {
  if (!row_ids_N.is_cpu()) return PlainDropoutMask(site, row_ids_N, width);
  const at::Tensor ids = row_ids_N.contiguous();
  at::Tensor mask_NW = at::empty({ids.numel(), width}, at::kBool);
  const int64_t* id = ids.const_data_ptr<int64_t>();
  bool* keep = mask_NW.mutable_data_ptr<bool>();
  const auto threshold = static_cast<uint64_t>(DropThreshold(site));
  at::parallel_for(0, ids.numel(), 32, [=](int64_t from, int64_t to) {
    for (int64_t row = from; row < to; ++row) {
      const uint64_t key = RandomBits(site.key, id[row]);
      for (int64_t column = 0; column < width; ++column) {
        keep[row * width + column] = RandomBits(key, column) >> (64 - kUniformBits) >= threshold;
      }
    }
  });
  return mask_NW;
}

at::Tensor Dropout(const DropoutSite& site, const at::Tensor& x_NW, const at::Tensor& row_ids_N) {
  if (site.rate == 0) return x_NW;
  return x_NW * DropoutMask(site, row_ids_N, x_NW.size(1)) * (1 / (1 - site.rate));
}

}  // namespace muster
