// The turning points of a job: a generation starts, restores, runs and ends, and so does the job.
#pragma once

#include <cstdint>
#include <string_view>

#include "coordinator/core/placement.h"
#include "coordinator/core/state.h"

namespace muster::coordinator {

// With the layout of the current generation.
v1::JobSpec SpecOfGeneration(const Job& job);

void StartGeneration(State& state, Job& job, const Placement& placement, bool rescue);
// Forgets every report, as when the generation has just begun.
void ResetAttempt(const State& state, Job& job);
// Records where the generation's state came from, and abandons the steps after it.
void NoteRestore(State& state, Job& job, v1::RestoredFrom from, int64_t step);
// Survivors keep their slots and their state.
void EndGeneration(State& state, Job& job);
// Takes over a generation that this database never issued, so that the next one is above it.
void YieldTo(State& state, Job& job, int64_t generation);

// The job is to end in `goal`, once what can be saved is saved.
void SetGoal(State& state, Job& job, v1::JobState goal, std::string_view reason);
// Ends it in its goal now.
void EndJob(State& state, Job& job);

}  // namespace muster::coordinator
