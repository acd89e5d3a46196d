#include "common/formats/spikes.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace muster {
namespace {

constexpr size_t kFewestToCompareWith = 10;
// About six standard deviations of normal noise.
constexpr double kMedianDeviations = 9;
// A curve with almost no noise would otherwise make a spike of every ripple.
constexpr double kMinRise = 0.02;
// So many usual losses in a row end a spike.
constexpr int kCalmSteps = 3;
constexpr int64_t kStepsOfCause = 2;

double MedianOf(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// Medians, so that one spike does not hide the next.
bool StandsOut(double loss, std::span<const double> before) {
  if (!std::isfinite(loss)) return true;
  if (before.size() < kFewestToCompareWith) return false;
  std::vector<double> values(before.begin(), before.end());
  const double usual = MedianOf(values);
  if (loss - usual <= kMinRise * std::abs(usual)) return false;
  for (double& value : values) value = std::abs(value - usual);
  return loss - usual > kMedianDeviations * MedianOf(values);
}

}  // namespace

std::vector<v1::StepMetrics> FindSpikes(const std::vector<v1::StepMetrics>& rows) {
  std::vector<v1::StepMetrics> spikes;
  std::vector<double> before;
  for (const v1::StepMetrics& row : rows) {
    if (!row.has_loss()) continue;
    if (StandsOut(row.loss(), before)) spikes.push_back(row);
    if (std::isfinite(row.loss())) before.push_back(row.loss());
    if (before.size() > kSpikeWindow) before.erase(before.begin());
  }
  return spikes;
}

bool FollowSpike(int64_t step, double loss, int lasting_steps, v1::SpikeWatch* watch) {
  auto& losses = *watch->mutable_losses();
  const bool stands_out = StandsOut(loss, {losses.data(), static_cast<size_t>(losses.size())});
  if (watch->latest().outcome() != v1::SPIKE_OUTCOME_ONGOING) {
    if (!stands_out) {
      losses.Add(loss);
      if (losses.size() > kSpikeWindow) losses.erase(losses.begin());
      return false;
    }
    v1::Spike& begun = *watch->mutable_latest() = v1::Spike();
    begun.set_first_step(step);
    begun.set_peak_loss(loss);
    if (!losses.empty()) begun.set_usual_loss(MedianOf({losses.begin(), losses.end()}));
    begun.set_outcome(v1::SPIKE_OUTCOME_ONGOING);
  }
  v1::Spike& spike = *watch->mutable_latest();
  watch->set_calm_steps(stands_out ? 0 : watch->calm_steps() + 1);
  if (watch->calm_steps() >= kCalmSteps) spike.set_outcome(v1::SPIKE_OUTCOME_RECOVERED);
  if (!stands_out) return watch->calm_steps() >= kCalmSteps;
  spike.set_last_step(step);
  if (loss > spike.peak_loss() || !std::isfinite(loss)) spike.set_peak_loss(loss);
  if (step - spike.first_step() + 1 >= lasting_steps) GiveUpOnSpike(step, watch);
  return true;
}

void GiveUpOnSpike(int64_t step, v1::SpikeWatch* watch) {
  if (watch->latest().outcome() != v1::SPIKE_OUTCOME_ONGOING) return;
  watch->mutable_latest()->set_outcome(v1::SPIKE_OUTCOME_LASTING);
  watch->mutable_latest()->set_last_step(step);
  watch->clear_losses();
}

int64_t StepBeforeSpike(int64_t first_step) { return std::max<int64_t>(0, first_step - 1 - kStepsOfCause); }

}  // namespace muster
