// From a restored state to the job's last step, or to the step at which the ranks agree to stop.
#pragma once

#include <cstdint>
#include <optional>

#include "worker/engine/runtime/generation.h"
#include "worker/engine/runtime/rank_state.h"
#include "worker/engine/runtime/snapshot_memory.h"
#include "worker/engine/runtime/worker_link.h"
#include "worker/engine/train/live_state.h"

namespace muster {

struct JobRows {
  SampleSource train;
  std::optional<SampleSource> eval;
  // As Dataset::length.
  std::optional<int64_t> length;
  int64_t total_steps = 0;
};

// Returns once the rank has reported STOPPED or FINISHED and has saved all that it will be asked to.
// `checkpoint_step` is that of the newest checkpoint that the job has.
void RunSteps(WorkerLink& link, Generation& generation, RankState& state, const JobRows& rows, SnapshotMemory& memory,
              int64_t checkpoint_step);

}  // namespace muster
