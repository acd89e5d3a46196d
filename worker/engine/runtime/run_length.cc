#include "worker/engine/runtime/run_length.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/job/step_samples.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/job_config.h"

namespace muster {
namespace {

int64_t DefaultRewarmup(int64_t warmup_steps, int64_t steps_left) {
  constexpr int64_t kLongestOwnChoice = 1000;
  return std::min(std::max(warmup_steps, std::min((steps_left + 9) / 10, kLongestOwnChoice)), (steps_left + 1) / 2);
}

// Whether the curve lies above the rate that the last step had, at that step.
bool CurveHasRisen(const LrSchedule& curve, const v1::TrainerState& state) {
  // Another build may round a cosine the other way.
  constexpr double kRounding = 1e-9;
  const v1::StepMetrics& last = state.last_metrics();
  const bool updated = !last.overflow() && last.tokens() > 0;
  return state.updates() > 0 && curve.At(state.updates() - (updated ? 1 : 0)) > last.lr() + kRounding * curve.peak;
}

}  // namespace

LrSchedule SettleLength(const v1::JobSpec& spec, std::optional<int64_t> samples, v1::TrainerState* state) {
  if (samples && spec.train().has_epochs() && state->sample_cursor() > *samples) {
    throw FatalError(absl::StrFormat(
        "train.epochs: %g comes to %d samples, and the run in %s has used %d by step %d; raise it, or choose another "
        "output_dir",
        spec.train().epochs(), *samples, spec.output_dir(), state->sample_cursor(), state->step()));
  }
  const int64_t total = LastStepFrom(*state, spec, samples);
  LrSchedule lr = ToTrainConfig(spec, total).optimizer.lr;
  // A state of the first release has no length, so there the curve alone tells.
  if (total > state->total_steps() && CurveHasRisen(lr, *state)) {
    const v1::OptimizerSpec& optimizer = spec.optimizer();
    v1::Rewarmup& rewarmup = *state->mutable_rewarmup();
    rewarmup.set_first_update(state->updates());
    rewarmup.set_from_lr(state->last_metrics().lr());
    rewarmup.set_updates(optimizer.has_rewarmup_steps() ? optimizer.rewarmup_steps()
                                                        : DefaultRewarmup(lr.warmup_steps, total - state->step()));
  }
  state->set_total_steps(total);
  lr.rewarmup = {state->rewarmup().first_update(), state->rewarmup().updates(), state->rewarmup().from_lr()};
  return lr;
}

}  // namespace muster
