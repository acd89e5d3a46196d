// Finds the steps at which the loss jumped.
#pragma once

#include <cstdint>
#include <vector>

#include "muster/v1/state.pb.h"

namespace muster {

// How many steps before it a step is compared with.
inline constexpr int kSpikeWindow = 50;

// The rows, of consecutive steps, whose loss is not finite or stands far above that of the steps before.
std::vector<v1::StepMetrics> FindSpikes(const std::vector<v1::StepMetrics>& rows);

// Adds a step's loss, and says whether `watch->latest()` has changed. All steps of a spike are compared with those
// before its first. It lasts once it is `lasting_steps` long, and the loss that it has reached then counts as usual.
bool FollowSpike(int64_t step, double loss, int lasting_steps, v1::SpikeWatch* watch);

// Ends an ongoing spike at this step as one that lasts.
void GiveUpOnSpike(int64_t step, v1::SpikeWatch* watch);

// Where a run goes back to for a spike. The updates that bring one about come a little before its first high loss.
int64_t StepBeforeSpike(int64_t first_step);

}  // namespace muster
