// What a GPU's threads do. A team of threads shares one row, and all of them call Sum and Max together. N is how many
// elements a thread takes at once. Nothing here is particular to CUDA, so the tests run the same code on a CPU.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "worker/engine/kernels/gpu/packs.h"
#include "worker/engine/kernels/terms.h"

namespace muster::programs {

// Null where the tensor is undefined.
template <typename T>
struct Rows {
  T* data;
  int64_t stride;

  C10_HOST_DEVICE T* operator[](int64_t row) const { return data == nullptr ? nullptr : data + row * stride; }
};

struct Standardizer {
  float mean;
  float inverse;

  template <int N>
  C10_HOST_DEVICE Pack<N> operator()(const Pack<N>& x) const {
    return (x - mean) * inverse;
  }
};

// A row holds `heads` runs of `width`, and each is normalised by itself.
struct NormShape {
  bool centred;
  int heads;
  int64_t width;
  float eps;

  template <typename T>
  C10_HOST_DEVICE T* Run(Rows<T> rows, int64_t run) const {
    const auto number = static_cast<int>(run);
    return rows.data == nullptr ? nullptr : rows[number / heads] + number % heads * width;
  }

  template <int N, typename T, typename Team>
  C10_HOST_DEVICE Standardizer Measure(const T* x, const Team& team) const {
    float sum = 0;
    if (centred) Sweep<N>(team, width, [&](auto at) { sum += at(x).Sum(); });
    const float mean = centred ? team.Sum(sum) / width : 0;
    float squares = 0;
    Sweep<N>(team, width, [&](auto at) {
      const auto away = at(x) - mean;
      squares += (away * away).Sum();
    });
    return {mean, 1 / sqrtf(team.Sum(squares) / width + eps)};
  }
};

// With an addend, it normalises x + addend, which it leaves in `sum`.
template <typename T>
struct Normalize {
  NormShape shape;
  Rows<const T> x, addend;
  Rows<T> sum, y;
  const T *gain, *shift;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t run, const Team& team) const {
    const T* in = shape.Run(x, run);
    if (addend.data != nullptr) {
      const T* more = shape.Run(addend, run);
      T* both = shape.Run(sum, run);
      Sweep<N>(team, shape.width, [&](auto at) { at.Store(at(in) + at(more), both); });
      in = both;
    }
    T* out = shape.Run(y, run);
    const Standardizer unit = shape.Measure<N>(in, team);
    Sweep<N>(team, shape.width, [&](auto at) { at.Store(unit(at(in)) * at(gain) + at(shift), out); });
  }
};

// A team takes `runs_each` runs, and sums their gradients of the gain and the shift in its own row of each.
template <typename T>
struct NormalizeBackward {
  NormShape shape;
  int64_t runs, runs_each;
  Rows<const T> x, d_residual;
  Rows<T> dy;
  const T* gain;
  Rows<float> d_gain, d_shift;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t block, const Team& team) const {
    const int64_t width = shape.width;
    for (int64_t run = block * runs_each; run < (block + 1) * runs_each && run < runs; ++run) {
      const T* in = shape.Run(x, run);
      const T* residual = shape.Run(d_residual, run);
      T* d = shape.Run(dy, run);
      const Standardizer unit = shape.Measure<N>(in, team);
      float sum = 0;
      float along = 0;
      Sweep<N>(team, width, [&](auto at) {
        const auto d_out = at(d), d_unit = d_out * at(gain), value = unit(at(in));
        sum += d_unit.Sum();
        along += (d_unit * value).Sum();
        at.Store(at(d_gain[block]) + d_out * value, d_gain[block]);
        if (shape.centred) at.Store(at(d_shift[block]) + d_out, d_shift[block]);
      });
      const float mean = shape.centred ? team.Sum(sum) / width : 0;
      const float mean_along = team.Sum(along) / width;
      Sweep<N>(team, width, [&](auto at) {
        at.Store((at(d) * at(gain) - mean - unit(at(in)) * mean_along) * unit.inverse + at(residual), d);
      });
    }
  }
};

template <int N>
C10_HOST_DEVICE Pack<N> GateShare(GateTerms gate, const Pack<N>& x) {
  return Pack<N>::Of([&](int i) { return 1 / (1 + expf(-x[i] * (gate.linear + gate.cubic * x[i] * x[i]))); });
}

// `value` is null but for SwiGLU.
template <typename T>
struct Activate {
  GateTerms gate;
  int64_t width;
  Rows<const T> x, value;
  Rows<T> y;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t row, const Team& team) const {
    Sweep<N>(team, width, [&](auto at) {
      const auto in = at(x[row]), factor = at(value[row]) + (value.data == nullptr ? 1.0F : 0.0F);
      at.Store(in * GateShare(gate, in) * factor, y[row]);
    });
  }
};

template <typename T>
struct ActivateBackward {
  GateTerms gate;
  int64_t width;
  Rows<const T> x, value, dy;
  Rows<T> dx, d_value;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t row, const Team& team) const {
    Sweep<N>(team, width, [&](auto at) {
      const auto in = at(x[row]), d = at(dy[row]), factor = at(value[row]) + (value.data == nullptr ? 1.0F : 0.0F);
      const auto share = GateShare(gate, in);
      const auto slope = at.Each([&](int i) {
        return share[i] + in[i] * share[i] * (1 - share[i]) * (gate.linear + 3 * gate.cubic * in[i] * in[i]);
      });
      at.Store(d * factor * slope, dx[row]);
      if (value.data != nullptr) at.Store(d * in * share, d_value[row]);
    });
  }
};

template <typename T>
struct Dropout {
  uint64_t key, threshold;
  float boost;
  int64_t first_column, width;
  const int64_t* ids;
  Rows<const T> x, residual;
  Rows<T> y;
  const T* bias;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t row, const Team& team) const {
    const uint64_t row_key = RandomBits(key, ids[row]) + first_column * kGoldenRatio;
    Sweep<N>(team, width, [&](auto at) {
      const auto mask = at.Each([&](int i) {
        return threshold == 0 || RandomBits(row_key, at.column + i) >> (64 - kUniformBits) >= threshold ? boost : 0.0F;
      });
      at.Store((at(x[row]) + at(bias)) * mask + at(residual[row]), y[row]);
    });
  }
};

// REQUIRES: N divides `pairs`.
template <typename T>
struct ApplyRope {
  int heads, pairs;
  float sign;
  const int64_t* positions;
  Rows<const float> cos, sin;
  Rows<T> x;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t token, const Team& team) const {
    for (int i = N * team.index(); i < heads * pairs; i += N * team.size()) {
      const Columns<N> at{i % pairs};
      T* head = x[token] + i / pairs * 2 * pairs;
      const Pack<N> cosine = at(cos[positions[token]]), sine = at(sin[positions[token]]) * sign;
      const Pack<N> first = at(head), second = at(head + pairs);
      at.Store(first * cosine - second * sine, head);
      at.Store(second * cosine + first * sine, head + pairs);
    }
  }
};

// `Start` is T or float.
template <typename T, typename Start>
struct CombineRows {
  int64_t each, width;
  const int64_t* rows;
  const float* weights;
  Rows<const Start> start;
  Rows<const T> x;
  Rows<T> sum;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t token, const Team& team) const {
    Sweep<N>(team, width, [&](auto at) {
      auto total = at(start[token]);
      for (int64_t choice = token * each; choice < (token + 1) * each; ++choice) {
        if (rows[choice] >= 0) total = total + at(x[rows[choice]]) * (weights == nullptr ? 1.0F : weights[choice]);
      }
      at.Store(total, sum[token]);
    });
  }
};

template <typename T>
struct CombineRowsBackward {
  int64_t each, width;
  const int64_t* rows;
  const float* weights;
  float* d_weights;
  Rows<const T> dy, x;
  Rows<T> dx;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t token, const Team& team) const {
    for (int64_t choice = token * each; choice < (token + 1) * each; ++choice) {
      const int64_t row = rows[choice];
      float dot = 0;
      Sweep<N>(team, row < 0 ? 0 : width, [&](auto at) {
        const auto d = at(dy[token]);
        dot += (d * at(x[row])).Sum();
        at.Store(d * weights[choice], dx[row]);
      });
      dot = team.Sum(dot);
      if (team.index() == 0) d_weights[choice] = dot;
    }
  }
};

// Widens each group's product into its fp32 gradient. That of a group with no rows is never read.
template <typename T>
struct AddGroupProducts {
  int rows_each;
  int64_t width;
  Write write;
  const int32_t* ends;
  Rows<const T> products;
  Rows<float> out;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t row, const Team& team) const {
    const int group = static_cast<int>(row) / rows_each;
    const T* product = ends[group] > (group == 0 ? 0 : ends[group - 1]) ? products[row] : nullptr;
    const float* before = write == Write::kAdd ? out[row] : nullptr;
    Sweep<N>(team, width, [&](auto at) { at.Store(at(before) + at(product), out[row]); });
  }
};

// In one pass: a thread rescales its sum whenever it meets a larger logit.
template <typename T>
struct SummarizeLogits {
  int64_t width;
  const int64_t* labels;
  Rows<const T> logits;
  float* summaries;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t token, const Team& team) const {
    const T* row = logits[token];
    float largest = -FLT_MAX;
    double sum = 0;
    Sweep<N>(team, width, [&](auto at) {
      const auto x = at(row);
      float next = largest;
      for (int i = 0; i < decltype(at)::kSize; ++i) next = fmaxf(next, x[i]);
      sum = sum * expf(largest - next) + at.Each([&](int i) { return expf(x[i] - next); }).Sum();
      largest = next;
    });
    const float overall = team.Max(largest);
    sum = team.Sum(sum * expf(largest - overall));
    if (team.index() > 0) return;
    summaries[2 * token] = overall + logf(static_cast<float>(sum));
    summaries[2 * token + 1] = labels[token] >= 0 && labels[token] < width ? static_cast<float>(row[labels[token]]) : 0;
  }
};

template <typename T>
struct LogitsToGradient {
  int64_t width;
  const int64_t* labels;
  const float *log_sums, *weights;
  float z_weight;
  Rows<T> logits;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t token, const Team& team) const {
    const int64_t label = labels[token];
    const float log_sum = log_sums[token], weight = weights[token], boost = 1 + 2 * z_weight * log_sum;
    Sweep<N>(team, width, [&](auto at) {
      const auto x = at(logits[token]);
      const auto error =
          at.Each([&](int i) { return boost * expf(x[i] - log_sum) - (at.column + i == label ? 1.0F : 0.0F); });
      at.Store(error * weight, logits[token]);
    });
  }
};

// Each run of a flat tensor is cut into rows of this many elements, and one launch serves all the runs.
inline constexpr int64_t kFlatRow = 8192;

struct FlatRun {
  int64_t first_row;
  Range range;
  float decay, rate;
};

struct FlatRuns {
  // In order, and followed by one that only gives the number of rows.
  const FlatRun* runs;
  int count;

  // The run that holds `row`, cut down to that row.
  C10_HOST_DEVICE FlatRun operator[](int64_t row) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (runs[middle].first_row <= row ? low : high) = middle;
    }
    FlatRun run = runs[low];
    const int64_t skipped = (row - run.first_row) * kFlatRow, left = run.range.size - skipped;
    run.range = {run.range.start + skipped, left < kFlatRow ? left : kFlatRow};
    return run;
  }
};

C10_HOST_DEVICE inline int64_t BitsOf(float x) { return std::bit_cast<int32_t>(x); }

struct SquaresOfRows {
  FlatRuns runs;
  const float* x;
  double* sums;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t row, const Team& team) const {
    const Range range = runs[row].range;
    double sum = 0;
    Sweep<N>(team, range.size, [&](auto at) {
      const auto values = at(x + range.start);
      for (int i = 0; i < decltype(at)::kSize; ++i) sum += static_cast<double>(values[i]) * values[i];
    });
    sum = team.Sum(sum);
    if (team.index() == 0) sums[row] = sum;
  }
};

struct SumRowsOfRuns {
  FlatRuns runs;
  const double* of_rows;
  double* of_runs;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t run, const Team& team) const {
    double sum = 0;
    for (int64_t row = runs.runs[run].first_row + team.index(); row < runs.runs[run + 1].first_row;
         row += team.size()) {
      sum += of_rows[row];
    }
    sum = team.Sum(sum);
    if (team.index() == 0) of_runs[run] = sum;
  }
};

// Each team takes `each` elements, so the sums take the same memory at any size.
struct SumOfBits {
  int64_t size, each;
  const float* x;
  int64_t* sums;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t part, const Team& team) const {
    const int64_t left = size - part * each;
    int64_t sum = 0;
    Sweep<N>(team, left < each ? left : each, [&](auto at) {
      const auto values = at(x + part * each);
      for (int i = 0; i < decltype(at)::kSize; ++i) sum += BitsOf(values[i]);
    });
    sum = team.Sum(sum);
    if (team.index() == 0) sums[part] = sum;
  }
};

// The decay and the rate are the run's, not those of `by`.
template <typename T>
struct Adam {
  AdamFactors by;
  FlatRuns runs;
  const float* grad;
  float *weight, *m, *v;
  T* rounded;
  // For each row, the sums of the bits that it read and that it wrote.
  int64_t* bits;

  template <int N, typename Team>
  C10_HOST_DEVICE void Run(int64_t row, const Team& team) const {
    const FlatRun run = runs[row];
    int64_t read = 0, written = 0;
    Sweep<N>(team, run.range.size, [&](auto at) {
      at.column += run.range.start;
      const auto g = at(grad), old = at(weight), old_m = at(m), old_v = at(v);
      // Each rounding is spelt out, so that copies of a weight stay equal wherever they lie in their buffers.
      const auto unscaled = g * by.unscale;
      const auto next_m = at.Each([&](int i) { return fmaf(by.keep_m, old_m[i], by.add_m * unscaled[i]); });
      const auto next_v =
          at.Each([&](int i) { return fmaf(by.keep_v, old_v[i], by.add_v * unscaled[i] * unscaled[i]); });
      const auto next = at.Each([&](int i) {
        const float step = next_m[i] * by.unbias_m / (sqrtf(next_v[i] * by.unbias_v) + by.eps);
        return fmaf(-run.rate, fmaf(run.decay, old[i], step), old[i]);
      });
      at.Store(next_m, m);
      at.Store(next_v, v);
      at.Store(next, weight);
      if (rounded != nullptr) at.Store(next, rounded);
      for (int i = 0; i < decltype(at)::kSize; ++i) {
        read += BitsOf(old[i]) + BitsOf(old_m[i]) + BitsOf(old_v[i]);
        written += BitsOf(next[i]) + BitsOf(next_m[i]) + BitsOf(next_v[i]);
      }
    });
    read = team.Sum(read);
    written = team.Sum(written);
    if (team.index() > 0) return;
    bits[2 * row] = read;
    bits[2 * row + 1] = written;
  }
};

}  // namespace muster::programs
