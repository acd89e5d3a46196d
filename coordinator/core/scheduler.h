// Who gets slots when there are too few for all: the queue, backfill, preemption and ageing.
#pragma once

#include "coordinator/core/state.h"

namespace muster::coordinator {

// How long a job may be passed over before it goes first, and how long it is then safe from preemption.
inline constexpr double kQueuePatienceSeconds = 1800;

// Starts the queued jobs that fit, makes room for those that may preempt, and lets running jobs grow into what is left.
void Schedule(State& state);
// For a job that is making way, once its generation is over and it has tried to save: it gives up its slots, unless
// that would lose steps.
void FinishMakingWay(State& state, Job& job);

}  // namespace muster::coordinator
