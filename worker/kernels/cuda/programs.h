// What a GPU's threads do. A team of threads shares one row: each takes every size()-th element, and all of them call
// Sum and Max together. Nothing here is particular to CUDA, so the tests run the same code on a CPU's threads.
#pragma once

#include <c10/macros/Macros.h>

#include <cmath>
#include <cstdint>

#include "worker/kernels/terms.h"

namespace muster::programs {

// Null where the tensor is undefined.
template <typename T>
struct Rows {
  T* data;
  int64_t stride;

  C10_HOST_DEVICE T* operator[](int64_t row) const { return data == nullptr ? nullptr : data + row * stride; }
};

template <typename T>
C10_HOST_DEVICE float OrZero(const T* row, int64_t i) {
  return row == nullptr ? 0.0F : static_cast<float>(row[i]);
}

struct Standardizer {
  float mean;
  float inverse;

  C10_HOST_DEVICE float operator()(float x) const { return (x - mean) * inverse; }
};

// A row holds `heads` runs of `width`, and each is normalised by itself.
struct NormShape {
  bool centred;
  int64_t heads;
  int64_t width;
  float eps;

  template <typename T>
  C10_HOST_DEVICE T* Run(Rows<T> rows, int64_t run) const {
    return rows.data == nullptr ? nullptr : rows[run / heads] + run % heads * width;
  }

  template <typename T, typename Team>
  C10_HOST_DEVICE Standardizer Measure(const T* x, const Team& team) const {
    float sum = 0;
    for (int64_t i = team.index(); centred && i < width; i += team.size()) sum += static_cast<float>(x[i]);
    const float mean = centred ? team.Sum(sum) / width : 0;
    float squares = 0;
    for (int64_t i = team.index(); i < width; i += team.size()) {
      const float away = static_cast<float>(x[i]) - mean;
      squares += away * away;
    }
    return {mean, 1 / sqrtf(team.Sum(squares) / width + eps)};
  }
};

template <typename T>
struct Normalize {
  NormShape shape;
  Rows<T> x, y;
  const T *gain, *shift;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t run, const Team& team) const {
    const T* in = shape.Run(x, run);
    T* out = shape.Run(y, run);
    const Standardizer unit = shape.Measure(in, team);
    for (int64_t i = team.index(); i < shape.width; i += team.size()) {
      out[i] = unit(in[i]) * static_cast<float>(gain[i]) + OrZero(shift, i);
    }
  }
};

// A team takes `runs_each` runs, and sums their gradients of the gain and the shift in its own row of `sums`.
template <typename T>
struct NormalizeBackward {
  NormShape shape;
  int64_t runs, runs_each;
  Rows<T> x, dy, d_residual;
  const T* gain;
  Rows<float> sums;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t block, const Team& team) const {
    const int64_t width = shape.width;
    for (int64_t run = block * runs_each; run < (block + 1) * runs_each && run < runs; ++run) {
      const T* in = shape.Run(x, run);
      const T* residual = shape.Run(d_residual, run);
      T* d = shape.Run(dy, run);
      const Standardizer unit = shape.Measure(in, team);
      float sum = 0;
      float along = 0;
      for (int64_t i = team.index(); i < width; i += team.size()) {
        const float d_out = d[i];
        const float d_unit = d_out * static_cast<float>(gain[i]);
        sum += d_unit;
        along += d_unit * unit(in[i]);
        sums[block][i] += d_out * unit(in[i]);
        if (shape.centred) sums[block][width + i] += d_out;
      }
      const float mean = shape.centred ? team.Sum(sum) / width : 0;
      const float mean_along = team.Sum(along) / width;
      for (int64_t i = team.index(); i < width; i += team.size()) {
        const float d_unit = static_cast<float>(d[i]) * static_cast<float>(gain[i]) - mean - unit(in[i]) * mean_along;
        d[i] = d_unit * unit.inverse + OrZero(residual, i);
      }
    }
  }
};

// The forward if `dy` is null, and otherwise the backward.
template <typename T>
struct Activate {
  GateTerms gate;
  bool has_value;
  int64_t width;
  Rows<T> x, dy, result;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    for (int64_t i = team.index(); i < width; i += team.size()) {
      const float in = x[row][i];
      const float value = has_value ? static_cast<float>(x[row][width + i]) : 1;
      const float share = 1 / (1 + expf(-in * (gate.linear + gate.cubic * in * in)));
      if (dy.data == nullptr) {
        result[row][i] = in * share * value;
        continue;
      }
      const float d = dy[row][i];
      result[row][i] = d * value * (share + in * share * (1 - share) * (gate.linear + 3 * gate.cubic * in * in));
      if (has_value) result[row][width + i] = d * in * share;
    }
  }
};

template <typename T>
struct Dropout {
  uint64_t key, threshold;
  float boost;
  int64_t width;
  const int64_t* ids;
  Rows<T> x, residual, y;
  const T* bias;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    const uint64_t row_key = RandomBits(key, ids[row]);
    for (int64_t i = team.index(); i < width; i += team.size()) {
      const bool kept = threshold == 0 || RandomBits(row_key, i) >> (64 - kUniformBits) >= threshold;
      y[row][i] = (static_cast<float>(x[row][i]) + OrZero(bias, i)) * (kept ? boost : 0) + OrZero(residual[row], i);
    }
  }
};

template <typename T>
struct Rotate {
  int heads, pairs;
  float sign;
  const int64_t* positions;
  Rows<float> cos, sin;
  Rows<T> x;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t token, const Team& team) const {
    for (int i = team.index(); i < heads * pairs; i += team.size()) {
      T* pair = x[token] + i + i / pairs * pairs;
      const float cosine = cos[positions[token]][i % pairs];
      const float sine = sign * sin[positions[token]][i % pairs];
      const float first = pair[0];
      const float second = pair[pairs];
      pair[0] = first * cosine - second * sine;
      pair[pairs] = second * cosine + first * sine;
    }
  }
};

template <typename T>
struct CombineRows {
  int64_t each, width;
  Rows<int64_t> rows;
  Rows<float> weights, start;
  Rows<T> x, sum;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t token, const Team& team) const {
    for (int64_t i = team.index(); i < width; i += team.size()) {
      float total = OrZero(start[token], i);
      for (int64_t k = 0; k < each; ++k) {
        if (rows[token][k] < 0) continue;
        total += (weights.data == nullptr ? 1 : weights[token][k]) * static_cast<float>(x[rows[token][k]][i]);
      }
      sum[token][i] = total;
    }
  }
};

template <typename T>
struct CombineRowsBackward {
  int64_t each, width;
  Rows<int64_t> rows;
  Rows<float> weights, d_weights;
  Rows<T> dy, x, dx;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t token, const Team& team) const {
    for (int64_t k = 0; k < each; ++k) {
      const int64_t row = rows[token][k];
      float dot = 0;
      for (int64_t i = team.index(); row >= 0 && i < width; i += team.size()) {
        const float d = dy[token][i];
        dot += d * static_cast<float>(x[row][i]);
        dx[row][i] = d * weights[token][k];
      }
      dot = team.Sum(dot);
      if (team.index() == 0) d_weights[token][k] = dot;
    }
  }
};

template <typename T>
struct SummarizeLogits {
  int64_t width;
  const int64_t* labels;
  Rows<T> logits;
  Rows<float> summary;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t token, const Team& team) const {
    const T* row = logits[token];
    float largest = -INFINITY;
    for (int64_t i = team.index(); i < width; i += team.size()) largest = fmaxf(largest, row[i]);
    largest = team.Max(largest);
    double sum = 0;
    for (int64_t i = team.index(); i < width; i += team.size()) sum += expf(static_cast<float>(row[i]) - largest);
    sum = team.Sum(sum);
    if (team.index() > 0) return;
    summary[token][0] = largest + logf(static_cast<float>(sum));
    summary[token][1] = labels[token] >= 0 && labels[token] < width ? static_cast<float>(row[labels[token]]) : 0;
  }
};

template <typename T>
struct LogitsToGradient {
  int64_t width;
  const int64_t* labels;
  const float *log_sums, *weights;
  Rows<T> logits;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t token, const Team& team) const {
    T* row = logits[token];
    for (int64_t i = team.index(); i < width; i += team.size()) {
      row[i] = (expf(static_cast<float>(row[i]) - log_sums[token]) - (i == labels[token] ? 1 : 0)) * weights[token];
    }
  }
};

// A flat tensor is cut into rows of this many elements.
inline constexpr int64_t kFlatRow = 4096;

struct SumOfSquares {
  int64_t size;
  const float* x;
  double* sums;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    double sum = 0;
    for (int64_t i = row * kFlatRow + team.index(); i < (row + 1) * kFlatRow && i < size; i += team.size()) {
      sum += static_cast<double>(x[i]) * x[i];
    }
    sum = team.Sum(sum);
    if (team.index() == 0) sums[row] = sum;
  }
};

struct Adam {
  AdamFactors by;
  int64_t size;
  const float* grad;
  float *weight, *m, *v;

  template <typename Team>
  C10_HOST_DEVICE void operator()(int64_t row, const Team& team) const {
    for (int64_t i = row * kFlatRow + team.index(); i < (row + 1) * kFlatRow && i < size; i += team.size()) {
      const float g = grad[i] * by.unscale;
      const float next_m = by.keep_m * m[i] + by.add_m * g;
      const float next_v = by.keep_v * v[i] + by.add_v * g * g;
      const float old = weight[i];
      m[i] = next_m;
      v[i] = next_v;
      weight[i] = old - by.rate * (next_m * by.unbias_m / (sqrtf(next_v * by.unbias_v) + by.eps) + by.decay * old);
    }
  }
};

}  // namespace muster::programs
