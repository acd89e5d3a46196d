// Sends a run back to a state from before corruption or a loss spike.
#pragma once

#include <cstdint>
#include <string>

#include "coordinator/core/state.h"

namespace muster::coordinator {

// Abandons all that is in memory, and the checkpoints after `step`. If the run has lost the checkpoint that it would
// need, it changes nothing, and returns that as a reason.
std::string RollBack(State& state, Job& job, int64_t step);

// Its newest checkpoint counts as verified, and no rollback goes behind it: other keys may have led up to it.
void StartHistoryAnew(Job& job);

// Changes the cause of the incident that sent the run back for a spike.
void BlameSpikeOnCorruption(State& state, Job& job);

}  // namespace muster::coordinator
