// The turning points of a job: a generation starts, restores, runs and ends, and so does the job.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "coordinator/core/placement.h"
#include "coordinator/core/state.h"

namespace muster::coordinator {

// With the layout of the current generation, and without pins.
v1::JobSpec SpecOfGeneration(const Job& job);

void StartGeneration(State& state, Job& job, const Placement& placement, bool rescue);
// Forgets every report, as when the generation has just begun.
void ResetAttempt(const State& state, Job& job);
// Abandons the steps that earlier generations made after this one.
void GoBackTo(State& state, Job& job, const v1::SavePoint& restore);
// Records where the generation's state came from, and abandons the steps after it.
void NoteRestore(State& state, Job& job, v1::RestoredFrom from, int64_t step);
// Survivors keep their slots and their state.
void EndGeneration(State& state, Job& job);
// Takes over a generation that this database never issued, so that the next one is above it.
void YieldTo(State& state, Job& job, int64_t generation);

// `why` follows "stopping ".
void OrderStop(State& state, Job& job, v1::Command command, const std::string& why);
// Says why the job has no generation at work.
void Wait(State& state, Job& job, const std::string& reason, bool worth_an_event);
bool HasUnsavedSteps(const Job& job);
// No later generation restores from what engines and snapshots hold now.
void DisownMemory(Job& job);

// The job is to end in `goal`, once what can be saved is saved.
void SetGoal(State& state, Job& job, v1::JobState goal, std::string_view reason);
// Ends it in its goal now.
void EndJob(State& state, Job& job);

}  // namespace muster::coordinator
