// What each node is told: its ranks, its buddy, the snapshots that it keeps and its tasks.
#pragma once

#include "coordinator/core/state.h"

namespace muster::coordinator {

// Snapshots before this point are not needed, or not to be trusted.
v1::SavePoint KeepSnapshotsFrom(const Job& job);

// Chooses the job's buddies and the nodes that list it, and marks those whose directive has changed.
void SyncMembers(State& state, Job& job);
// Adds to the decision what the node has not been told yet.
void UpdateNode(State& state, Node& node);
// Has every node keep memory ready for the largest rank that it may have to replace.
void SyncStandbys(State& state);

}  // namespace muster::coordinator
