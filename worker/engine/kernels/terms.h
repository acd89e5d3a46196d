// The options of the kernels, in plain numbers, so that code without LibTorch can take them too.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "common/model/architecture.h"

namespace muster {

struct Range {
  int64_t start = 0;
  int64_t size = 0;
};

// Neighbouring keys of one document, and the queries that meet no others.
struct Excerpt {
  struct Run {
    Range queries;
    // The first query's own key, counted from the excerpt's first.
    int64_t own_key = 0;
  };

  Range keys;
  std::vector<Run> runs;
  // The first key's place in its row, which decides its dropout.
  int64_t first_column = 0;
};

inline constexpr double kFastGeluSlope = 1.702;

// Every activation is x sigmoid(x (linear + cubic x^2)), since (1 + tanh z) / 2 is sigmoid(2z).
struct GateTerms {
  float linear;
  float cubic;
};

constexpr GateTerms GateOf(ActivationKind kind) {
  constexpr double kGeluSlope = 1.5957691216057308;  // 2 sqrt(2 / pi)
  if (kind == ActivationKind::kGelu || kind == ActivationKind::kGeGlu) {
    return {static_cast<float>(kGeluSlope), static_cast<float>(0.044715 * kGeluSlope)};
  }
  return {kind == ActivationKind::kFastGelu ? static_cast<float>(kFastGeluSlope) : 1, 0};
}

// Whether a result takes the place of what its tensor holds, which is then never read.
enum class Write { kReplace, kAdd };

// The finaliser of SplitMix64.
inline constexpr uint64_t kMixFirst = 0xBF58476D1CE4E5B9;
inline constexpr uint64_t kMixSecond = 0x94D049BB133111EB;
constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * kMixFirst;
  x = (x ^ (x >> 27)) * kMixSecond;
  return x ^ (x >> 31);
}

inline constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
constexpr uint64_t RandomBits(uint64_t key, uint64_t index) { return Mix(key + index * kGoldenRatio); }

// How many of the highest random bits make one uniform value.
inline constexpr int kUniformBits = 24;

// An element is kept if the uniform value of RandomBits(RandomBits(key, its row's id), its column) is at least
// threshold(). So the mask is the same in every layout and on every device.
struct DropoutSite {
  double rate = 0;
  uint64_t key = 0;
  // Of the whole rows, where a rank holds only a part of each.
  int64_t first_column = 0;

  int64_t threshold() const { return std::llround(rate * (1 << kUniformBits)); }
  float boost() const { return static_cast<float>(1 / (1 - rate)); }
};

// m = b1 m + (1 - b1) g, v = b2 v + (1 - b2) g^2, and the direction u = (m / c1) / (sqrt(v / c2) + eps) + decay w.
struct AdamTerms {
  // Multiplies the stored gradient: it undoes the loss scale and clips.
  double grad_factor = 1;
  double beta1 = 0;
  double beta2 = 0;
  double correction1 = 1;
  double correction2 = 1;
  double eps = 0;
};

// The elements of a flat buffer that are one parameter's.
struct AdamRun {
  Range range;
  double decay = 0;
  double rate = 0;
};

// The same, as the fused updates take them.
struct AdamFactors {
  float unscale, keep_m, add_m, keep_v, add_v, unbias_m, unbias_v, eps, decay, rate;
};

inline AdamFactors FactorsOf(const AdamTerms& terms, const AdamRun& run) {
  const auto rounded = [](auto... values) { return AdamFactors{static_cast<float>(values)...}; };
  return rounded(terms.grad_factor, terms.beta1, 1 - terms.beta1, terms.beta2, 1 - terms.beta2, 1 / terms.correction1,
                 1 / terms.correction2, terms.eps, run.decay, run.rate);
}

}  // namespace muster
