// What an engine keeps from one generation to the next.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include "muster/v1/state.pb.h"
#include "worker/engine/train/state_checksum.h"
#include "worker/engine/train/trainer.h"

namespace muster {

struct RankState {
  // Finishes the step that the trainer has voted on, and notes its metrics. It cannot be interrupted.
  void Apply(const StepReduction& reduction);

  std::unique_ptr<Trainer> trainer;
  // Not taken between a restore and the first step.
  StateChecksum checksum;
  // The trainer's counters, with the data's fingerprint and the last step's metrics.
  v1::TrainerState scalars;
  // The last generation in which the trainer's state was whole. 0: it is not, or cannot be trusted.
  int64_t generation = 0;
  std::chrono::steady_clock::time_point step_ended;
  // The job's recovery.spike_steps.
  int spike_steps = 0;
};

}  // namespace muster
