// How long a restored run is to be, and the learning rate that follows from that.
#pragma once

#include <cstdint>
#include <optional>

#include "muster/v1/state.pb.h"
#include "worker/engine/optim/rules.h"

namespace muster {

// Sets the state's `total_steps`, and its `rewarmup` if the job makes the run longer. `samples` is what train.epochs
// or train.tokens comes to. Doing it again, at this step or a later one, changes nothing, so a recovery finds the same
// schedule. Throws FatalError if the run has used more samples than its epochs have.
LrSchedule SettleLength(const v1::JobSpec& spec, std::optional<int64_t> samples, v1::TrainerState* state);

}  // namespace muster
