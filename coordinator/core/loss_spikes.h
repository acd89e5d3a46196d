// A job's list of loss spikes, and what follows one that lasts: a replay, and then a skip of the data.
#pragma once

#include "coordinator/core/state.h"

namespace muster::coordinator {

// Adds it or brings it up to date, with an event when it begins and when it ends.
void NoteSpike(State& state, Job& job, const v1::Spike& spike);
void FollowCommandLoss(State& state, Job& job, const v1::StepMetrics& row);

// For FAILURE_KIND_LOSS_SPIKE in the current generation.
void GoBackForSpike(State& state, Job& job, const v1::Failure& failure);
// A replay that gets past its spike has given other bits.
void WatchSpikeReplay(State& state, Job& job);
// Ends the replay that is under way, if any, as one that gave other bits.
void EndSpikeReplay(State& state, Job& job);

}  // namespace muster::coordinator
