// The loops of loops.h that work on one row: all but the product.
#include <algorithm>

#include "worker/engine/kernels/loops/loops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/kernels/loops/rows.cc"
#include <hwy/foreach_target.h>

#include "worker/engine/kernels/loops/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace muster::loops::HWY_NAMESPACE {
namespace {

template <typename T>
void WidenFrom(const void* x, int64_t size, float* out) {
  Sweep(size, [&](auto at) HWY_ATTR { at.Store(hn::PromoteTo(Floats(), at(static_cast<const T*>(x))), out); });
}

template <typename T>
void NarrowTo(const float* x, int64_t size, void* out) {
  Sweep(size, [&](auto at) HWY_ATTR { at.Store(hn::DemoteTo(hn::Rebind<T, Floats>(), at(x)), static_cast<T*>(out)); });
}

// Maps a row to one whose mean square is 1.
struct Standardizer {
  Vec mean;
  Vec inverse;

  HWY_INLINE Vec operator()(Vec x) const { return (x - mean) * inverse; }
};

HWY_INLINE Standardizer Measure(const Norm& norm, const float* x) {
  const auto width = static_cast<float>(norm.width);
  Vec sum = All(0);
  if (norm.kind == NormKind::kLayer) Sweep(norm.width, [&](auto at) HWY_ATTR { sum += at(x); });
  const Vec mean = All(Total(sum) / width);
  Vec squares = All(0);
  Sweep(norm.width, [&](auto at) HWY_ATTR {
    const Vec centred = at.Padded(at(x) - mean, 0);
    squares = hn::MulAdd(centred, centred, squares);
  });
  return {mean, All(1 / std::sqrt(Total(squares) / width + norm.eps))};
}

struct Gate {
  explicit Gate(ActivationKind kind) : linear(All(GateOf(kind).linear)), cubic(All(GateOf(kind).cubic)) {}

  Vec linear;
  Vec cubic;

  HWY_INLINE Vec Share(Vec x) const { return All(1) / (All(1) + Exp(hn::Neg(x) * hn::MulAdd(cubic * x, x, linear))); }
  // The derivative of x Share(x).
  HWY_INLINE Vec Slope(Vec x, Vec share) const {
    return hn::MulAdd(x * hn::NegMulAdd(share, share, share), hn::MulAdd(All(3) * cubic * x, x, linear), share);
  }
};

using Words = hn::Repartition<uint64_t, Floats>;

// The uniform values of half a vector's columns.
HWY_INLINE hn::Vec<Words> Uniform(hn::Vec<Words> x) {
  x = hn::Xor(x, hn::ShiftRight<30>(x)) * hn::Set(Words(), kMixFirst);
  x = hn::Xor(x, hn::ShiftRight<27>(x)) * hn::Set(Words(), kMixSecond);
  // Mix's last step leaves the highest bits as they are.
  return hn::ShiftRight<64 - kUniformBits>(x);
}

HWY_INLINE float Largest(const float* x, int64_t size) {
  Vec largest = All(-INFINITY);
  Sweep(size, [&](auto at) HWY_ATTR { largest = hn::Max(largest, at.Padded(at(x), -INFINITY)); });
  return hn::ReduceMax(Floats(), largest);
}

}  // namespace

// Before AVX2, Highway emulates fp16 in a way that makes infinities and NaNs finite.
constexpr bool kConvertsFp16 = HWY_TARGET <= HWY_AVX2;

void Widen(Half type, const void* x, int64_t size, float* out) {
  if (type == Half::kFp16 && !kConvertsFp16) {
    std::copy_n(static_cast<const _Float16*>(x), size, out);
    return;
  }
  (type == Half::kBf16 ? WidenFrom<hwy::bfloat16_t> : WidenFrom<hwy::float16_t>)(x, size, out);
}

void Narrow(Half type, const float* x, int64_t size, void* out) {
  if (type == Half::kFp16 && !kConvertsFp16) {
    std::transform(x, x + size, static_cast<_Float16*>(out), [](float value) { return static_cast<_Float16>(value); });
    return;
  }
  (type == Half::kBf16 ? NarrowTo<hwy::bfloat16_t> : NarrowTo<hwy::float16_t>)(x, size, out);
}

void Normalize(const Norm& norm, const float* x, float* out) {
  const Standardizer unit = Measure(norm, x);
  Sweep(norm.width, [&, norm](auto at) HWY_ATTR {
    at.Store(hn::MulAdd(unit(at(x)), at(norm.gain), norm.shift == nullptr ? All(0) : at(norm.shift)), out);
  });
}

void NormalizeBackward(const Norm& norm, const float* x, const float* d_residual, float* dy, float* d_gain,
                       float* d_shift) {
  const Standardizer unit = Measure(norm, x);
  const float* gain = norm.gain;
  Vec sum = All(0);
  Vec along = All(0);
  Sweep(norm.width, [&](auto at) HWY_ATTR {
    const Vec d_out = at(dy);
    const Vec d_unit = d_out * at(gain);
    const Vec u = unit(at(x));
    sum += d_unit;
    along = hn::MulAdd(d_unit, u, along);
    at.Store(hn::MulAdd(d_out, u, at(d_gain)), d_gain);
    if (d_shift != nullptr) at.Store(at(d_shift) + d_out, d_shift);
  });
  const auto width = static_cast<float>(norm.width);
  const Vec mean = All(norm.kind == NormKind::kLayer ? Total(sum) / width : 0);
  const Vec mean_along = All(Total(along) / width);
  Sweep(norm.width, [&](auto at) HWY_ATTR {
    const Vec d_unit = hn::NegMulAdd(unit(at(x)), mean_along, hn::MulSub(at(dy), at(gain), mean));
    at.Store(hn::MulAdd(d_unit, unit.inverse, d_residual == nullptr ? All(0) : at(d_residual)), dy);
  });
}

void Activate(ActivationKind kind, const float* x, int64_t size, float* out) {
  const Gate gate(kind);
  Sweep(size, [&](auto at) HWY_ATTR {
    const Vec y = at(x) * gate.Share(at(x));
    at.Store(IsGated(kind) ? y * at(x + size) : y, out);
  });
}

void ActivateBackward(ActivationKind kind, const float* dy, const float* x, int64_t size, float* dx) {
  const Gate gate(kind);
  Sweep(size, [&](auto at) HWY_ATTR {
    const Vec share = gate.Share(at(x));
    const Vec d_gate = at(dy) * gate.Slope(at(x), share);
    if (!IsGated(kind)) return at.Store(d_gate, dx);
    at.Store(d_gate * at(x + size), dx);
    at.Store(at(dy) * at(x) * share, dx + size);
  });
}

void Dropout(const DropoutSite& site, int64_t row_id, const float* x, const float* bias, const float* residual,
             int64_t size, float* out) {
  const hn::RebindToUnsigned<Floats> uniforms;
  const bool drops = site.rate > 0;
  const auto threshold = hn::Set(uniforms, static_cast<uint32_t>(site.threshold()));
  const Vec boost = All(site.boost());
  const auto stride = hn::Set(Words(), hn::Lanes(Words()) * kGoldenRatio);
  auto seeds = hn::Iota(Words(), site.first_column) * hn::Set(Words(), kGoldenRatio) +
               hn::Set(Words(), RandomBits(site.key, row_id));
  Sweep(size, [&](auto at) HWY_ATTR {
    Vec y = bias == nullptr ? at(x) : at(x) + at(bias);
    if (drops) {
      const auto uniform = hn::OrderedTruncate2To(uniforms, Uniform(seeds), Uniform(seeds + stride));
      y *= hn::IfThenZeroElse(hn::RebindMask(Floats(), hn::Lt(uniform, threshold)), boost);
      seeds += stride + stride;
    }
    at.Store(residual == nullptr ? y : y + at(residual), out);
  });
}

void ApplyRope(const float* cos, const float* sin, float sign, int64_t heads, int64_t pairs, float* x) {
  for (float* head = x; head < x + heads * 2 * pairs; head += 2 * pairs) {
    Sweep(pairs, [&](auto at) HWY_ATTR {
      const Vec first = at(head);
      const Vec second = at(head + pairs);
      const Vec sine = at(sin) * All(sign);
      at.Store(hn::NegMulAdd(second, sine, first * at(cos)), head);
      at.Store(hn::MulAdd(first, sine, second * at(cos)), head + pairs);
    });
  }
}

void Scale(float factor, const float* x, int64_t size, float* out, Write write) {
  Sweep(size, [&](auto at)
                  HWY_ATTR { at.Store(hn::MulAdd(All(factor), at(x), write == Write::kAdd ? at(out) : All(0)), out); });
}

float Dot(const float* x, const float* y, int64_t size) {
  Vec sum = All(0);
  Sweep(size, [&](auto at) HWY_ATTR { sum = hn::MulAdd(at(x), at(y), sum); });
  return Total(sum);
}

float LogSumExp(const float* x, int64_t size) {
  // A vocabulary has too many terms for one sum in fp32.
  constexpr int64_t kRun = 1024;
  const float largest = Largest(x, size);
  double total = 0;
  for (int64_t first = 0; first < size; first += kRun) {
    Vec sum = All(0);
    Sweep(HWY_MIN(kRun, size - first),
          [&](auto at) HWY_ATTR { sum += at.Padded(Exp(at(x + first) - All(largest)), 0); });
    total += Total(sum);
  }
  return static_cast<float>(largest + std::log(total));
}

float Softmax(float* x, int64_t size) {
  const float largest = Largest(x, size);
  Vec sum = All(0);
  Sweep(size, [&](auto at) HWY_ATTR {
    const Vec power = at.Padded(Exp(at(x) - All(largest)), 0);
    sum += power;
    at.Store(power, x);
  });
  const float total = Total(sum);
  Sweep(size, [&, inverse = 1 / total](auto at) HWY_ATTR { at.Store(at(x) * All(inverse), x); });
  return largest + std::log(total);
}

void Exponentiate(float* x, int64_t size, float log_sum, float factor) {
  Sweep(size, [&](auto at) HWY_ATTR { at.Store(Exp(at(x) - All(log_sum)) * All(factor), x); });
}

void SoftmaxBackward(float* scores, float* dp, int64_t size, float log_sum) {
  Vec sum = All(0);
  Sweep(size, [&](auto at) HWY_ATTR {
    const Vec p = Exp(at(scores) - All(log_sum));
    sum = hn::MulAdd(p, at(dp), sum);
    at.Store(p, scores);
  });
  Sweep(size, [&, mean = Total(sum)](auto at) HWY_ATTR { at.Store(at(scores) * (at(dp) - All(mean)), dp); });
}

double SumOfSquares(const float* x, int64_t size) {
  const hn::Repartition<double, Floats> doubles;
  auto lower = hn::Zero(doubles);
  auto upper = lower;
  Sweep(size, [&](auto at) HWY_ATTR {
    const auto first = hn::PromoteLowerTo(doubles, at(x));
    const auto second = hn::PromoteUpperTo(doubles, at(x));
    lower = hn::MulAdd(first, first, lower);
    upper = hn::MulAdd(second, second, upper);
  });
  return hn::ReduceSum(doubles, lower + upper);
}

int64_t SumOfBits(const float* x, int64_t size) {
  const hn::Repartition<int64_t, Floats> longs;
  auto sum = hn::Zero(longs);
  Sweep(size, [&](auto at) HWY_ATTR { sum += hn::SumsOf2(hn::BitCast(hn::RebindToSigned<Floats>(), at(x))); });
  return hn::ReduceSum(longs, sum);
}

StateBits Adam(AdamFactors by, int64_t size, const float* grad, float* weight, float* m, float* v) {
  const hn::Repartition<int64_t, Floats> longs;
  const auto bits = [](Vec x) HWY_ATTR { return hn::SumsOf2(hn::BitCast(hn::RebindToSigned<Floats>(), x)); };
  auto read = hn::Zero(longs);
  auto written = read;
  Sweep(size, [&](auto at) HWY_ATTR {
    read += bits(at(weight)) + bits(at(m)) + bits(at(v));
    const Vec g = at(grad) * All(by.unscale);
    const Vec next_m = All(by.keep_m) * at(m) + All(by.add_m) * g;
    const Vec next_v = All(by.keep_v) * at(v) + All(by.add_v) * g * g;
    const Vec step = next_m * All(by.unbias_m) / (hn::Sqrt(next_v * All(by.unbias_v)) + All(by.eps));
    at.Store(at(weight) - All(by.rate) * (step + All(by.decay) * at(weight)), weight);
    at.Store(next_m, m);
    at.Store(next_v, v);
    // Loaded again, so that the lanes past the end count as zeros.
    written += bits(at(weight)) + bits(at(m)) + bits(at(v));
  });
  return {hn::ReduceSum(longs, read), hn::ReduceSum(longs, written)};
}

}  // namespace muster::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace muster::loops {

void LimitVectorBits(int bits) { hwy::DisableTargets((bits < 512 ? HWY_AVX3 : 0) | (bits < 256 ? HWY_AVX2 : 0)); }

MUSTER_DISPATCH(void, Widen, (Half type, const void* x, int64_t size, float* out), (type, x, size, out))
MUSTER_DISPATCH(void, Narrow, (Half type, const float* x, int64_t size, void* out), (type, x, size, out))
MUSTER_DISPATCH(void, Normalize, (const Norm& norm, const float* x, float* out), (norm, x, out))
MUSTER_DISPATCH(void, NormalizeBackward,
                (const Norm& norm, const float* x, const float* d_residual, float* dy, float* d_gain, float* d_shift),
                (norm, x, d_residual, dy, d_gain, d_shift))
MUSTER_DISPATCH(void, Activate, (ActivationKind kind, const float* x, int64_t size, float* out), (kind, x, size, out))
MUSTER_DISPATCH(void, ActivateBackward, (ActivationKind kind, const float* dy, const float* x, int64_t size, float* dx),
                (kind, dy, x, size, dx))
MUSTER_DISPATCH(void, Dropout,
                (const DropoutSite& site, int64_t row_id, const float* x, const float* bias, const float* residual,
                 int64_t size, float* out),
                (site, row_id, x, bias, residual, size, out))
MUSTER_DISPATCH(void, ApplyRope,
                (const float* cos, const float* sin, float sign, int64_t heads, int64_t pairs, float* x),
                (cos, sin, sign, heads, pairs, x))
MUSTER_DISPATCH(void, Scale, (float factor, const float* x, int64_t size, float* out, Write write),
                (factor, x, size, out, write))
MUSTER_DISPATCH(float, Dot, (const float* x, const float* y, int64_t size), (x, y, size))
MUSTER_DISPATCH(float, LogSumExp, (const float* x, int64_t size), (x, size))
MUSTER_DISPATCH(float, Softmax, (float* x, int64_t size), (x, size))
MUSTER_DISPATCH(void, Exponentiate, (float* x, int64_t size, float log_sum, float factor), (x, size, log_sum, factor))
MUSTER_DISPATCH(void, SoftmaxBackward, (float* scores, float* dp, int64_t size, float log_sum),
                (scores, dp, size, log_sum))
MUSTER_DISPATCH(double, SumOfSquares, (const float* x, int64_t size), (x, size))
MUSTER_DISPATCH(int64_t, SumOfBits, (const float* x, int64_t size), (x, size))
MUSTER_DISPATCH(StateBits, Adam, (AdamFactors by, int64_t size, const float* grad, float* weight, float* m, float* v),
                (by, size, grad, weight, m, v))

}  // namespace muster::loops
#endif
