#include "worker/engine/runtime/integrity.h"

#include <ATen/ATen.h>

#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "worker/engine/train/replay.h"

namespace muster {
namespace {

// A run that is at least the period over this long has its last step replayed too.
constexpr int64_t kShortestRunDivisor = 4;

auto CountTime(double& seconds, double share) {
  return absl::Cleanup([&seconds, share, start = std::chrono::steady_clock::now()] {
    seconds += share * std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
}

}  // namespace

Setback SetbackFor(const Corruption& corruption, const v1::TrainerState& state) {
  v1::Failure failure;
  failure.set_kind(v1::FAILURE_KIND_CORRUPTION);
  failure.set_message(corruption.message);
  failure.mutable_suspects()->Add(corruption.suspects.begin(), corruption.suspects.end());
  if (!corruption.confined) failure.set_trusted_step(state.verified_step());
  return Setback(failure);
}

Integrity::Integrity(const Generation& generation, RankState& state, int64_t total_steps)
    : spec_(generation.spec()),
      state_(state),
      trainer_(*state.trainer),
      total_steps_(total_steps),
      period_(generation.device().is_cpu() || spec_.train().deterministic() ? spec_.recovery().replay_every() : 0),
      // NCCL may add the terms of three tensor ranks in another order on another node.
      swaps_(!spec_.resources().mixed_hardware() && (generation.device().is_cpu() || spec_.parallel().tensor() <= 2)) {}

void Integrity::ComputeGradients(const SampleSource& rows) {
  const int64_t step = state_.scalars.step() + 1;
  const bool is_last = step == total_steps_ && total_steps_ >= period_ / kShortestRunDivisor;
  replayed_ = period_ > 0 && (step % period_ == 0 || is_last);
  replayed_ ? Replay(rows) : trainer_.ComputeGradients(rows);
}

void Integrity::Replay(const SampleSource& rows) {
  if (period_ == 0) return;
  // One of the two is the step itself.
  const auto counted = CountTime(seconds_, 0.5);
  const std::optional<Corruption> differing = ComputeGradientsTwice(trainer_, rows, swaps_);
  if (!differing) return;
  // A weight that has changed explains it, at far less cost to the run.
  throw SetbackFor(state_.checksum.FindCorruption(trainer_, /*thorough=*/false).value_or(*differing), state_.scalars);
}

at::Tensor Integrity::Flags() {
  // Taking the checksums after the update costs as much again.
  const auto counted = CountTime(seconds_, 2);
  return state_.checksum.Flags(trainer_);
}

void Integrity::BeforeUpdate(std::span<const double> flags) {
  if (!StateChecksum::AreRaised(flags)) return;
  // The gradients may have come from those weights, so no rank may use them.
  const Corruption of_copies{.message = "weights that ZeRO had gathered changed in memory or on their way",
                             .confined = true};
  throw SetbackFor(state_.checksum.FindCorruption(trainer_, /*thorough=*/false).value_or(of_copies), state_.scalars);
}

void Integrity::AfterUpdate() {
  if (!replayed_) return;
  const auto counted = CountTime(seconds_, 1);
  Check();
  state_.scalars.set_verified_step(state_.scalars.step());
}

void Integrity::Check(bool thorough) {
  if (const auto found = state_.checksum.FindCorruption(trainer_, thorough)) throw SetbackFor(*found, state_.scalars);
  if (period_ == 0 || state_.scalars.step() >= total_steps_) state_.scalars.set_verified_step(state_.scalars.step());
}

}  // namespace muster
