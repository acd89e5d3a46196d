#include "worker/engine/optim/rules.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace muster {

namespace {

double OnCurve(const LrSchedule& lr, int64_t updates) {
  if (updates < lr.warmup_steps) return lr.peak * static_cast<double>(updates) / static_cast<double>(lr.warmup_steps);
  if (lr.decay == LrSchedule::Decay::kConstant) return lr.peak;
  int64_t origin = lr.decay_from_start ? 0 : lr.warmup_steps;
  if (lr.decay == LrSchedule::Decay::kWsd) origin = std::max(lr.warmup_steps, lr.decay_steps - lr.cooldown_steps);
  if (updates < origin) return lr.peak;
  const double done = std::min(
      1.0, static_cast<double>(updates - origin) / static_cast<double>(std::max<int64_t>(1, lr.decay_steps - origin)));
  const double left = lr.decay == LrSchedule::Decay::kCosine ? (1 + std::cos(std::numbers::pi * done)) / 2
                                                             : std::pow(1 - done, lr.power);
  // A peak of 0 means no learning, whatever the floor.
  const double least = std::min(lr.floor, lr.peak);
  return least + (lr.peak - least) * left;
}

}  // namespace

double LrSchedule::At(int64_t updates) const {
  const double rate = OnCurve(*this, updates);
  const int64_t climbed = updates - rewarmup.first_update + 1;
  if (climbed < 1 || climbed >= rewarmup.updates) return rate;
  const double share = static_cast<double>(climbed) / static_cast<double>(rewarmup.updates);
  return std::min(rate, std::lerp(rewarmup.from, rate, share));
}

int64_t WarmupStepsFromRatio(double ratio, int64_t total_steps) {
  return static_cast<int64_t>(std::ceil(static_cast<double>(total_steps) * ratio));
}

LossScale LossScaling::Next(LossScale scale, int64_t step, bool overflow) const {
  if (overflow) return {std::max<double>(static_cast<float>(scale.value / factor), 1), step};
  if (step - scale.changed_step < window) return scale;
  // The scale is an fp32 number, and an infinite one could never come down again.
  const double grown = std::min<double>(scale.value * factor, std::numeric_limits<float>::max());
  return {static_cast<float>(grown), step};
}

}  // namespace muster
