#include "worker/engine/data/sample_order.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>
#include <utility>

#include "absl/numeric/int128.h"

namespace muster {
namespace {

// One step of SplitMix64 (Steele et al., 2014).
uint64_t SplitMix(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// count * share / 2^63, rounded.
int64_t ShareOf(int64_t count, uint64_t share) {
  return static_cast<int64_t>((absl::uint128(count) * share + (uint64_t{1} << 62)) >> 63);
}

}  // namespace

uint64_t ShuffleKey(uint64_t seed, uint64_t corpus, uint64_t epoch) {
  return SplitMix(SplitMix(SplitMix(seed) ^ corpus) ^ epoch);
}

// A Feistel network over the next power of four, applied again until the result is in range (Black and Rogaway, 2002).
int64_t Permute(int64_t index, int64_t size, uint64_t key) {
  constexpr int kRounds = 8;
  // Halves of very few bits reach only some of the permutations.
  const int half_bits = std::max(3, (static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1))) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (SplitMix(key ^ SplitMix(round << 32 | right)) & mask));
    }
    value = left << half_bits | right;
  } while (value >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(value);
}

HeldOutSplit::HeldOutSplit(int64_t records, double fraction, uint64_t seed) : records_(records), seed_(seed) {
  const int64_t nearest = std::llround(fraction * static_cast<double>(records));
  if (fraction > 0) held_out_ = std::min(std::max<int64_t>(nearest, 1), records - 1);
}

int64_t HeldOutSplit::StretchStart(int64_t stretch) const {
  return static_cast<int64_t>(absl::int128(stretch) * records_ / held_out_);
}

int64_t HeldOutSplit::HeldOutAt(int64_t index) const {
  // No corpus has this number, so the choice is apart from every order.
  constexpr uint64_t kSplitStream = ~uint64_t{0};
  const int64_t start = StretchStart(index);
  return start + static_cast<int64_t>(ShuffleKey(seed_, kSplitStream, index) % (StretchStart(index + 1) - start));
}

int64_t HeldOutSplit::KeptAt(int64_t index) const {
  // The record follows as many held-out ones as have at most `index` kept ones before them.
  const auto held = std::views::iota(int64_t{0}, held_out_);
  const auto after = std::ranges::partition_point(held, [&](int64_t i) { return HeldOutAt(i) - i <= index; });
  return index + (after == held.end() ? held_out_ : *after);
}

Blend::Blend(std::span<const double> weights) : left_share_(weights.size()) {
  // Scaled so that no sum overflows.
  const double largest = std::ranges::max(weights);
  std::vector<double> scaled;
  for (const double weight : weights) scaled.push_back(weight / largest);
  Build(scaled, 0, static_cast<int>(weights.size()));
}

double Blend::Build(std::span<const double> weights, int first, int end) {
  if (end - first == 1) return weights[first];
  const int middle = (first + end) / 2;
  const double left = Build(weights, first, middle);
  const double total = left + Build(weights, middle, end);
  left_share_[middle] = total > 0 ? static_cast<uint64_t>(std::ldexp(left / total, 63)) : 0;
  return total;
}

Blend::Draw Blend::At(int64_t sample) const {
  int first = 0;
  for (auto end = static_cast<int>(left_share_.size()); end - first > 1;) {
    const int middle = (first + end) / 2;
    const int64_t left_before = ShareOf(sample, left_share_[middle]);
    if (ShareOf(sample + 1, left_share_[middle]) > left_before) {
      sample = left_before;
      end = middle;
    } else {
      sample -= left_before;
      first = middle;
    }
  }
  return {first, sample};
}

}  // namespace muster
