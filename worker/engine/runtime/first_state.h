#pragma once

#include <memory>
#include <string>

#include "muster/v1/state.pb.h"
#include "worker/engine/state/source.h"
#include "worker/engine/train/trainer.h"

namespace muster {

// Gives `trainer` the state that the job begins with: that of `fork_from`, the weights of `model.from`, or the seeded
// ones. Returns its scalars.
v1::TrainerState FillFirstState(const v1::JobSpec& spec, Trainer& trainer);

// The same for the job's model.from alone, even if it is a fork.
void FillFirstWeights(const v1::JobSpec& spec, Trainer& trainer);

// Reads the frozen weights, unless the trainer has them. All ranks call it, and get TrainerState.base_checksum.
std::string LoadBase(const v1::JobSpec& spec, Trainer& trainer);
// Records that in the state of a new run, and throws FatalError if another's differs.
void ConfirmBase(const v1::JobSpec& spec, const std::string& checksum, v1::TrainerState* state);

// A SeededWeights.
std::unique_ptr<Source> SeededWeightsOf(const v1::JobSpec& spec);

}  // namespace muster
