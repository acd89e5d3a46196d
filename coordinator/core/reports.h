// Takes in what workers say. A report costs about its own size, whatever the size of its jobs.
#pragma once

#include "coordinator/core/state.h"

namespace muster::coordinator {

void TakeReport(State& state, StreamId stream, const v1::NodeReport& report);
void CloseStream(State& state, StreamId stream);

// Shows a row as the job's latest.
void ShowRow(Job& job, const v1::StepMetrics& row);

}  // namespace muster::coordinator
