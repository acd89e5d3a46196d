#include "worker/engine/kernels/samples.h"

#include <ATen/ATen.h>

#include "worker/engine/kernels/random.h"

namespace muster {

at::Tensor RandomTensor(at::IntArrayRef shape, at::ScalarType type, at::Device device) {
  static uint64_t draws = 0;
  const at::Tensor values = at::empty(shape);
  FillNormal(RandomKey(++draws, "test"), 0, 1, {values.mutable_data_ptr<float>(), static_cast<size_t>(values.numel())});
  return values.to(device, type);
}

std::string DescribeDifference(const at::Tensor& value, const at::Tensor& expected, at::ScalarType type) {
  if (value.sizes() != expected.sizes()) return c10::str("the shape is ", value.sizes(), ", not ", expected.sizes());
  // Tensor cores cut off their fp32 sums rather than round them, so CUDA gets the bound that gradients have.
  const double fp32 = value.is_cuda() ? 1e-5 : 2e-6;
  const double tolerance = type == at::kFloat ? fp32 : type == at::kHalf ? 0x1p-10 : 0x1p-7;
  const at::Tensor exact = expected.cpu().to(at::kDouble);
  const auto error = (value.cpu().to(at::kDouble) - exact).norm().item<double>();
  const auto size = exact.norm().item<double>();
  if (error <= tolerance * size) return "";
  return c10::str("relative error ", error / size, " at the shape ", value.sizes(), ", where ", tolerance,
                  " is allowed");
}

AttentionOptions PackedDocuments(int64_t seq_len, const std::vector<int64_t>& starts, at::Device device) {
  AttentionOptions options{.document_starts = starts, .document_starts_D = at::tensor(starts).to(device, at::kInt)};
  for (int64_t start = 0; start <= starts.back(); start += seq_len) options.row_starts.push_back(start);
  return options;
}

}  // namespace muster
