// The optimiser's settings, and its scalar rules: the learning rate and the loss scale.
#pragma once

#include <cstdint>
#include <string>

namespace muster {

struct LrSchedule {
  enum class Decay { kCosine, kPolynomial, kConstant, kWsd };

  double peak = 0;
  double floor = 0;
  int64_t warmup_steps = 0;
  // The update at which the floor is reached.
  int64_t decay_steps = 1;
  Decay decay = Decay::kCosine;
  // The curve starts at update 0, under the warm-up, rather than after it.
  bool decay_from_start = false;
  double power = 1;
  // Under WSD, the updates before `decay_steps` over which the rate falls.
  int64_t cooldown_steps = 0;
  // A run that was made longer climbs from `from` to the curve, which it meets at the last of these updates.
  struct Rewarmup {
    int64_t first_update = 0;
    int64_t updates = 0;
    double from = 0;
  } rewarmup;

  // The learning rate of the update that follows `updates` others.
  double At(int64_t updates) const;
};

// Rounds up, in double precision, as transformers does: 100 steps at 0.07 give 8.
int64_t WarmupStepsFromRatio(double ratio, int64_t total_steps);

struct LossScale {
  double value = 1;
  // The step at which it last overflowed or grew.
  int64_t changed_step = 0;
};

// The defaults are no scaling at all.
struct LossScaling {
  double initial = 1;
  double factor = 1;
  int64_t window = 1000;

  // After `step`, counted from 1.
  LossScale Next(LossScale scale, int64_t step, bool overflow) const;
  bool CanLower(const LossScale& scale) const { return factor > 1 && scale.value > 1; }
};

struct OptimizerConfig {
  // As optimizer.type spells it.
  std::string type = "adamw";
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  bool bias_correction = true;
  double weight_decay = 0;
  // 0: no clipping.
  double clip_norm = 0;
  LrSchedule lr;
  LossScaling scaling;
  // Muon's, and whether it orthogonalises in bf16.
  double momentum = 0.95;
  bool narrow_muon = false;
};

}  // namespace muster
