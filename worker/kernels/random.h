// Randomness as a pure function of a key and an index, so that no generator state exists and no layout can change it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string_view>

namespace muster {

// The finaliser of SplitMix64.
inline uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

inline constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

inline uint64_t RandomBits(uint64_t key, uint64_t index) { return Mix(key + index * kGoldenRatio); }

// The key of the stream that has this name under this seed.
uint64_t RandomKey(uint64_t seed, std::string_view name);

// Elements `first` onwards of a stream of normal values.
void FillNormal(uint64_t key, int64_t first, float deviation, std::span<float> out);

struct DropoutSite {
  double rate = 0;
  uint64_t key = 0;
};

// True where an element is kept. It depends only on the site, the row's id and the column, on every device.
at::Tensor DropoutMask(const DropoutSite& site, const at::Tensor& row_ids_N, int64_t width);
// The same bits from ATen's own operators, as devices other than the CPU make them.
at::Tensor PlainDropoutMask(const DropoutSite& site, const at::Tensor& row_ids_N, int64_t width);

// Its own backward, too.
at::Tensor Dropout(const DropoutSite& site, const at::Tensor& x_NW, const at::Tensor& row_ids_N);

}  // namespace muster
