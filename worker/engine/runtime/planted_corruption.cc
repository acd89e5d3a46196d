#include "worker/engine/runtime/planted_corruption.h"

#include <ATen/ATen.h>

#include "common/base/fault_point.h"

namespace muster {
namespace {

void FlipLowestBit(const at::Tensor& values) { values.narrow(0, 0, 1).view(at::kByte)[0].bitwise_xor_(1); }

}  // namespace

void PlantCorruption(Trainer& trainer) {
  constexpr double kError = 1e-5;
  if (FaultPoint("weight")) FlipLowestBit(trainer.buckets().at(0).master());
  if (FaultPoint("first_moment")) FlipLowestBit(trainer.buckets().at(0).optimizer_state().front());
  if (FaultPoint("second_moment")) FlipLowestBit(trainer.buckets().at(0).optimizer_state().back());
  if (FaultPoint("compute_weight")) {
    const Bucket& bucket = trainer.buckets().at(0);
    FlipLowestBit(bucket.compute_copy().defined() ? bucket.compute_copy() : bucket.master());
  }
  if (FaultPoint("frozen_weight")) FlipLowestBit(trainer.FrozenWeights().at(0).data);
  // These two last as long as the trainer. Only other hardware can find the first.
  if (FaultPoint("wrong_gradients")) {
    trainer.mesh().audit().sabotage = [](const at::Tensor& gradient) { gradient.mul_(1 + kError); };
  }
  if (FaultPoint("erratic_gradients")) {
    trainer.mesh().audit().sabotage = [calls = 0](const at::Tensor& gradient) mutable {
      gradient.mul_(1 + kError * (1 + ++calls % 97));
    };
  }
}

}  // namespace muster
