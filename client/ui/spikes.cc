#include "client/ui/spikes.h"

#include <algorithm>
#include <cmath>
#include <deque>

namespace muster::client {
namespace {

constexpr size_t kFewestToCompareWith = 10;
// About six standard deviations of normal noise.
constexpr double kMedianDeviations = 9;
// A curve with almost no noise would otherwise make a spike of every ripple.
constexpr double kMinRise = 0.02;

double MedianOf(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// Medians, so that one spike does not hide the next.
bool StandsOut(double loss, const std::deque<double>& before) {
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
  std::deque<double> before;
  for (const v1::StepMetrics& row : rows) {
    if (!row.has_loss()) continue;
    const bool finite = std::isfinite(row.loss());
    if (!finite || StandsOut(row.loss(), before)) spikes.push_back(row);
    if (finite) before.push_back(row.loss());
    if (before.size() > kSpikeWindow) before.pop_front();
  }
  return spikes;
}

}  // namespace muster::client
