#include "worker/engine/optim/expert_bias.h"

#include <ATen/ATen.h>

#include <numeric>
#include <vector>

#include "worker/engine/device/host_copy.h"
#include "worker/engine/kernels/kernels.h"

namespace muster {

void MoveSelectionBiases(std::deque<Bucket>& buckets, const MoeConfig& config, std::span<const double> choices,
                         const at::Tensor& state_bits) {
  for (int64_t index = 0; index < std::ssize(buckets); ++index) {
    Bucket& bucket = buckets[index];
    for (const Segment& segment : bucket.Held()) {
      if (segment.parameter->role != Role::kSelectionBias) continue;
      const std::span counts = choices.subspan(segment.parameter->block * config.experts, config.experts);
      const double all = std::reduce(counts.begin(), counts.end());
      std::vector<float> moves;
      for (const double count : counts.subspan(segment.slice.flat_start, segment.slice.flat_size)) {
        // Whole numbers, so an expert at the very mean stays.
        const double shortfall = all - count * static_cast<double>(config.experts);
        moves.push_back(shortfall == 0 ? 0 : static_cast<float>(std::copysign(config.bias_update_rate, shortfall)));
      }
      const at::Tensor bias = segment.In(bucket.master());
      const at::Tensor before = KernelsFor(bias).SumOfBits(bias);
      bias.add_(ToDevice(at::tensor(moves), bias.device()));
      state_bits[index][1].add_(KernelsFor(bias).SumOfBits(bias) - before);
      bucket.PublishWeights();
    }
  }
}

}  // namespace muster
