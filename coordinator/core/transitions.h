// The state machine of a job. transitions.cc has its table.
#pragma once

#include <optional>
#include <string_view>

#include "coordinator/core/state.h"

namespace muster::coordinator {

enum class JobEvent {
  // It is submitted or resumed.
  kEnqueue,
  // It has no generation at work, and cannot start one yet.
  kWait,
  kStartGeneration,
  // Every rank of its generation is stepping.
  kRun,
  // A failure has ended its generation.
  kIncident,
  // It has given its slots to another job.
  kPreempt,
  // These four end it.
  kComplete,
  kFail,
  kPause,
  kCancel,
  // It has completed, and is made longer.
  kExtend,
};

// Nothing if the event cannot happen in that state.
std::optional<v1::JobState> NextState(v1::JobState state, JobEvent event);

// The only function that changes a job's state. It keeps `end_time` set exactly while the job is not live.
// An event that the table lacks is a bug. It leaves the job as it was, and is reported in Decision::bugs.
void Transition(State& state, Job& job, JobEvent event, std::string_view reason);

}  // namespace muster::coordinator
