// The rules for the keys of a pre-training recipe: the ramp, the cool-down, Muon and the extra terms.
#pragma once

#include "common/job/keys/diagnostics.h"
#include "muster/v1/job.pb.h"

namespace muster {

// It passes over a rule whose keys `before` doubts.
void CheckRecipe(const v1::JobSpec& spec, const Diagnostics& before, Diagnostics* diagnostics);

}  // namespace muster
