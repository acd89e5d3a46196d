// Checksums of all that a rank keeps from step to step. It changes only in the update, so they tell whether it is still
// what the update left, with or without a replica to compare with.
//
// The update sums the bits of the state as it reads and writes them, which costs no further pass over memory. The
// weights that layers read take a pass of their own, since they must be checked before any rank uses the gradients.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "worker/engine/train/live_state.h"
#include "worker/engine/train/trainer.h"

namespace muster {

// Only FindCorruption waits for the device. All but the first two need taken().
class StateChecksum {
 public:
  // After a restore.
  void Take(Trainer& trainer);
  bool taken() const { return state_.defined(); }
  void FollowUpdate(Trainer& trainer, const StepResult& result);

  // One fp32 value where the state is: 1 if the master weights or the optimiser's state have changed, else 0.
  // A thread that runs beside the step reads the host's memory `alone`, and starts no others.
  at::Tensor StateDiffers(const Trainer& trainer, bool alone = false) const;

  // This rank's terms for the step's all-reduce, and whether their sums over all ranks show a change.
  static constexpr size_t kFlags = 2;
  at::Tensor Flags(Trainer& trainer) const;
  static bool AreRaised(std::span<const double> sums);

  // All ranks call it. It also compares the replicas' checksums. With `thorough` it reads all the state.
  std::optional<Corruption> FindCorruption(Trainer& trainer, bool thorough) const;

 private:
  // For each bucket.
  at::Tensor state_;
  at::Tensor weights_;
  // An update has read state that had changed.
  at::Tensor spoiled_;
};

// Whether the frozen weights have changed since they were filled. It waits for the device.
bool FrozenWeightsDiffer(Trainer& trainer);

}  // namespace muster
