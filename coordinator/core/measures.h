// Numbers that describe a run and steer nothing: goodput, speed and where the time goes.
#pragma once

#include <cstdint>

#include "coordinator/core/state.h"

namespace muster::coordinator {

// The time that goodput is a share of runs from a job's first run to its end, and again after each resume.
void StartClock(const State& state, Job& job);
void StopClock(const State& state, Job& job);
// The steps up to the row's are kept. Any that had no row of their own are taken to be as long as it.
void CountSteps(Job& job, const v1::StepMetrics& row);
// They are taken to have been of average length.
void UncountStepsAfter(Job& job, int64_t step);

// Takes in the times of a rank's report, before that replaces the one in `rank`.
void CountRankTimes(Job& job, RankState& rank, const v1::RankReport& report);

// Sets goodput, remaining_seconds and model_flops_per_second.
void AddMeasures(const State& state, const Job& job, v1::Job& view);

}  // namespace muster::coordinator
