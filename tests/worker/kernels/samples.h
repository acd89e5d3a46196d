// Seeded tensors, on a GPU where there is one, and how near two of them must be.
#pragma once

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "worker/kernels/kernels.h"
#include "worker/kernels/random.h"
#include "worker/parallel/transport.h"

namespace muster {

inline at::Device TestDevice() { return CountGpus() > 0 ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU); }

inline at::Tensor Random(at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  static uint64_t draws = 0;
  const at::Tensor values = at::empty(shape);
  FillNormal(RandomKey(++draws, "test"), 0, 1, {values.mutable_data_ptr<float>(), static_cast<size_t>(values.numel())});
  return values.to(TestDevice(), type);
}

// A few roundings of the type.
inline testing::AssertionResult Close(const at::Tensor& value, const at::Tensor& expected,
                                      at::ScalarType type = at::kFloat) {
  const double tolerance = type == at::kFloat ? 2e-6 : type == at::kHalf ? 0x1p-10 : 0x1p-7;
  if (value.sizes() != expected.sizes())
    return testing::AssertionFailure() << "shapes " << value.sizes() << expected.sizes();
  const auto error = (value.to(at::kDouble) - expected.to(at::kDouble)).norm().item<double>();
  const auto size = expected.to(at::kDouble).norm().item<double>();
  if (error <= tolerance * size) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "relative error " << error / size << " at the shape " << value.sizes();
}

inline AttentionOptions Documents(int64_t seq_len, const std::vector<int64_t>& starts) {
  return {.seq_len = seq_len,
          .document_starts = starts,
          .document_starts_D = at::tensor(starts).to(TestDevice(), at::kInt)};
}

inline const auto kEveryType = testing::Values(at::kFloat, at::kBFloat16, at::kHalf);

}  // namespace muster
