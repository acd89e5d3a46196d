// The CPU's inner loops, over one contiguous row in fp32. They are apart from LibTorch so that Highway can compile
// them for each kind of vector unit, and choose one when the program runs.
#pragma once

#include <cstdint>

#include "worker/engine/kernels/terms.h"

namespace muster::loops {

// From now on, no loop uses vectors wider than this: 128, 256 or 512.
void LimitVectorBits(int bits);

enum class Half { kBf16, kFp16 };
void Widen(Half type, const void* x, int64_t size, float* out);
// To the nearest, and to infinity beyond the type's range.
void Narrow(Half type, const float* x, int64_t size, void* out);

// `shift`, `d_shift` and `d_residual` may be null.
struct Norm {
  NormKind kind;
  int64_t width;
  const float* gain;
  const float* shift;
  float eps;
};
void Normalize(const Norm& norm, const float* x, float* out);
// Turns `dy` into the gradient of x, and adds to the two sums.
void NormalizeBackward(const Norm& norm, const float* x, const float* d_residual, float* dy, float* d_gain,
                       float* d_shift);

// `size` is that of an activation's output.
void Activate(ActivationKind kind, const float* x, int64_t size, float* out);
void ActivateBackward(ActivationKind kind, const float* dy, const float* x, int64_t size, float* dx);
// `bias` and `residual` may be null.
void Dropout(const DropoutSite& site, int64_t row_id, const float* x, const float* bias, const float* residual,
             int64_t size, float* out);
void ApplyRope(const float* cos, const float* sin, float sign, int64_t heads, int64_t pairs, float* x);
// out = factor x, or out += factor x.
void Scale(float factor, const float* x, int64_t size, float* out, Write write);
float Dot(const float* x, const float* y, int64_t size);

float LogSumExp(const float* x, int64_t size);
// In place. Returns LogSumExp.
float Softmax(float* x, int64_t size);
// x = factor exp(x - log_sum).
void Exponentiate(float* x, int64_t size, float log_sum, float factor);
// Turns scores into probabilities p, and `dp` into the scores' gradient.
void SoftmaxBackward(float* scores, float* dp, int64_t size, float log_sum);

// Rows that lie `stride` apart, or with `transposed` columns that do.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;
  bool transposed = false;

  Matrix t() const { return {data, stride, !transposed}; }
  // The part that starts at this element.
  Matrix From(int64_t row, int64_t column) const {
    return {data + (transposed ? column * stride + row : row * stride + column), stride, transposed};
  }
  // A row, or with `transposed` a column.
  float* operator[](int64_t line) const { return data + line * stride; }
};
// out = factor a b, or out += factor a b, for a[m, k] and b[k, n] with no size 0. `out` is not transposed.
// An element's bits depend on its own row of `a` and column of `b` alone, so threads can share a product in any way.
void TiledGemm(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix out, Write write, float factor);

double SumOfSquares(const float* x, int64_t size);
int64_t SumOfBits(const float* x, int64_t size);
// SumOfBits of the weights and both moments together.
struct StateBits {
  int64_t read;
  int64_t written;
};
// It fuses no multiply with an add, so replicas on different CPUs stay equal bit for bit.
StateBits Adam(AdamFactors by, int64_t size, const float* grad, float* weight, float* m, float* v);

}  // namespace muster::loops
