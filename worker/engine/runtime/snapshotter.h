// Decides, with the other ranks, which steps are snapshotted and checkpointed, and copies them to the worker's memory.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <future>
#include <optional>
#include <span>

#include "worker/engine/device/host_copy.h"
#include "worker/engine/runtime/generation.h"
#include "worker/engine/runtime/rank_state.h"
#include "worker/engine/runtime/snapshot_memory.h"
#include "worker/engine/runtime/worker_link.h"

namespace muster {

// Lives for one generation.
class Snapshotter {
 public:
  // A rank's objections, each 0 or 1. Summed in the all-reduce, they give every rank the same decision.
  enum ControlFlag { kLastNotHeld, kLastFailed, kOverBudget, kNoMemoryYet, kWriterBusy, kControlFlags };

  struct Decision {
    bool snapshot = false;
    bool checkpoint = false;
  };

  // `checkpoint_step` is that of the newest checkpoint that the job has.
  Snapshotter(WorkerLink& link, Generation& generation, const RankState& state, SnapshotMemory& memory,
              int64_t checkpoint_step);

  // `stepping_seconds` is the time that this generation has trained for.
  std::array<double, kControlFlags> ControlFlags(const v1::EngineDirective& directive, double stepping_seconds);
  // For the step that the all-reduce finished, or that a generation starts from.
  Decision Decide(int64_t step, std::span<const double> sums);

  // So many checkpoints of this rank are unwritten that it may begin no other.
  bool WriterIsBusy(const v1::EngineDirective& directive);

  // The copy runs beside the next forward and backward. Call Finish before the state changes.
  void Begin(bool checkpoint, double stepping_seconds);
  // Throws if the state was corrupt, or if a copy that was meant for a checkpoint failed.
  void Finish();

  // Counts other protection against the budget. Snapshots keep at least half of it.
  void Charge(double seconds);

  int64_t checkpoint_step() const { return checkpoint_step_; }
  // The CPU time of this rank's snapshots, in the engine and in the workers, and what was charged.
  double cost_seconds() const { return cost_seconds_; }

 private:
  // Returns its CPU time.
  double Copy(v1::FilledSnapshot filled, const std::vector<LiveSlice>& slices);
  // After the copy, so that no bit can flip unseen before it has a checksum of its own.
  void RefuseIfCorrupt();

  WorkerLink& link_;
  Generation& generation_;
  const RankState& state_;
  int64_t checkpoint_step_;
  std::deque<int64_t> unwritten_steps_;
  // The newest snapshot that every rank and buddy holds.
  v1::SavePoint secured_;

  // Of the newest snapshot.
  std::optional<int64_t> step_;
  bool for_checkpoint_ = false;
  bool held_ = true;
  bool failed_ = false;
  double begun_at_seconds_ = 0;
  double charged_seconds_ = 0;
  double last_cost_seconds_ = 0;
  double cost_seconds_ = 0;

  NextBuffer next_buffer_;
  // Only where the state is on a GPU.
  std::optional<Downloads> downloads_;
  // Last, so that its destructor waits for the copy before anything else goes.
  std::future<double> copying_;
};

}  // namespace muster
