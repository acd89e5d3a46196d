#pragma once

#include "coordinator/core/state.h"

namespace muster::coordinator {

// Takes the job as far as what is known allows: it queues it, stops it, saves it or ends it. Harmless to repeat.
void Advance(State& state, Job& job);

}  // namespace muster::coordinator
