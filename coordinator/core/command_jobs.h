// What differs for a job that runs a `command`: its ranks only start, report lines and exit.
#pragma once

#include "coordinator/core/state.h"

namespace muster::coordinator {

// A generation's lowest row shows where its script took up the work, and replaces the older rows from there on.
void FollowCommandRow(State& state, Job& job, const v1::SavePoint& row);

// A kill or a failure to start is an incident at once. An exit may only be the echo of a peer's death, so it waits.
void NoteCommandFailure(State& state, Job& job, const Node& node, const v1::RankReport& report);
// Blames one of the ranks that have exited, once every node has had its say.
void WatchExits(State& state, Job& job);
// After a failure, the other ranks may still be saving. Until they have ended, or are well past their time, the job
// neither starts again nor gives up its slots.
bool AwaitsExits(const State& state, const Job& job);

// Whether a row is to replace the one that its step has, since it has more values.
bool AddsToCommandRow(Job& job, const v1::SavePoint& point, const v1::StepMetrics& row);

// The program uses muster.State. From now on the job's folder is claimed, and its checkpoints are kept.
void NoteKeptState(State& state, Job& job);
// Whether a checkpoint that every rank has written has yet to be committed.
bool AwaitsCommit(const Job& job);

}  // namespace muster::coordinator
