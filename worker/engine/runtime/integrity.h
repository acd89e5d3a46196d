// What a rank does to find silent corruption, and when. docs/corruption.md gives the reasons.
#pragma once

#include <cstdint>
#include <span>

#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/generation.h"
#include "worker/engine/runtime/rank_state.h"
#include "worker/engine/train/live_state.h"

namespace muster {

// It sends the run back to the state's verified step, unless it is confined.
Setback SetbackFor(const Corruption& corruption, const v1::TrainerState& state);

// Lives for one generation. All ranks make the same calls, and all throw the same Setback.
class Integrity {
 public:
  Integrity(const Generation& generation, RankState& state, int64_t total_steps);

  // The next step's, twice if a replay is due.
  void ComputeGradients(const SampleSource& rows);
  // A replay out of turn, whose gradients are not used.
  void Replay(const SampleSource& rows);

  // This rank's terms for the step's all-reduce, and what must precede and follow the update.
  at::Tensor Flags();
  void BeforeUpdate(std::span<const double> flags);
  void AfterUpdate();

  // Between steps. With `thorough` it reads all the state, which the next update or snapshot does anyway.
  void Check(bool thorough = false);

  // The time that it has taken since the last call, Check aside.
  double TakeSeconds() { return std::exchange(seconds_, 0); }

 private:
  const v1::JobSpec& spec_;
  RankState& state_;
  Trainer& trainer_;
  int64_t total_steps_;
  // 0 where work is never replayed.
  int64_t period_;
  bool swaps_;
  bool replayed_ = false;
  double seconds_ = 0;
};

}  // namespace muster
