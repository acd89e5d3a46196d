// oneDNN's fp32 product, on plain memory. It runs on ATen's threads, or inside one of them on that alone.
#pragma once

#include <cstdint>

#include "worker/kernels/terms.h"

namespace muster {

// Rows that lie `stride` apart, or with `transposed` columns that do.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;
  bool transposed = false;

  Matrix t() const { return {data, stride, !transposed}; }
  // These two are for one that is not transposed.
  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix From(int64_t row) const { return {(*this)[row], stride}; }
};

// out = factor a b, or out += factor a b, for a[m, k] and b[k, n]. `out` is not transposed.
void Gemm(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix out, Write write, float factor = 1);

}  // namespace muster
