// The CPU's inner loops, apart from LibTorch so that they can be compiled for speed. Each picks its vector
// instructions when the program starts, and none fuses or reorders arithmetic, so every CPU gives the same bits.
#pragma once

#include <cstdint>

namespace muster::loops {

double SumOfSquares(const float* x, int64_t size);

int64_t SumOfBits(const float* x, int64_t size);

struct AdamFactors {
  float grad, keep_m, add_m, keep_v, add_v, unbias_m, unbias_v, eps, decay, rate;
};

void Adam(AdamFactors factors, int64_t size, const float* grad, float* weight, float* m, float* v);

}  // namespace muster::loops
