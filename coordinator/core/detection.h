// Failures that nobody reports: silent nodes, hangs, broken links and slow ranks.
#pragma once

#include "coordinator/core/state.h"

namespace muster::coordinator {

// The time up to which every node of the job has reported. A node that has not is left to its own deadline.
Uptime HeardFromAllAt(const Job& job);
bool IsSlow(const RankState& rank);

// How long the node may be silent: the least timeout of its jobs.
double SilenceLimit(const Node& node);
void WatchNodes(State& state);

// A closed stream and a failed collective are a death at once.
void BlameClosedStreams(State& state, Job& job);
// The checks that depend on the passing of time.
void WatchJob(State& state, Job& job);

}  // namespace muster::coordinator
