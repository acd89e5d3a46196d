#include "worker/engine/runtime/weights_checksum.h"

#include <ATen/ATen.h>

#include <vector>

#include "worker/engine/device/accelerator.h"
#include "worker/engine/kernels/kernels.h"

namespace muster {
namespace {

at::Tensor SumOfWeightBits(const Trainer& trainer) {
  const AllCores all_cores(trainer.state_device().is_cpu() ? trainer.device() : at::kCPU);
  // A stage may have nothing that trains.
  std::vector sums = {at::zeros({}, at::TensorOptions(trainer.state_device()).dtype(at::kLong))};
  for (const at::Tensor& weights : trainer.MasterWeights()) sums.push_back(KernelsFor(weights).SumOfBits(weights));
  return at::stack(sums).sum(0, /*keepdim=*/true);
}

}  // namespace

void WeightsChecksum::Take(const Trainer& trainer) { sum_ = SumOfWeightBits(trainer); }

at::Tensor WeightsChecksum::Differs(const Trainer& trainer) const {
  return SumOfWeightBits(trainer).ne(sum_).to(at::kFloat);
}

}  // namespace muster
