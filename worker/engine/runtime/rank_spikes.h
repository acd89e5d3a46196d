// What a rank tells the coordinator of the loss spikes that its state has followed.
#pragma once

#include "worker/engine/runtime/errors.h"
#include "worker/engine/train/trainer.h"

namespace muster {

void ReportSpike(const v1::SpikeWatch& watch, v1::RankReport& report);

// Whether a spike has lasted until the state's very step, in a job that goes back for one.
bool AsksForRollback(const v1::JobSpec& spec, const v1::TrainerState& state);
Setback SetbackForSpike(const v1::TrainerState& state, const LrSchedule& lr);

}  // namespace muster
