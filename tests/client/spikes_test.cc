#include "client/ui/spikes.h"

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "gmock/gmock.h"

namespace muster::client {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Falls steeply and then levels off at 2. Index 0 is step 1.
std::vector<double> NoisyCurve(int steps, double deviation) {
  std::mt19937 random(1);
  std::normal_distribution<double> noise;
  std::vector<double> losses(steps);
  for (int i = 0; i < steps; ++i) losses[i] = 2 + 8 * std::exp(-i / 40.0) + deviation * noise(random);
  return losses;
}

std::vector<int64_t> SpikeSteps(const std::vector<double>& losses) {
  std::vector<v1::StepMetrics> rows;
  for (const double loss : losses) {
    rows.emplace_back();
    if (loss != 0) rows.back().set_loss(loss);
    rows.back().set_step(std::ssize(rows));
  }
  std::vector<int64_t> steps;
  for (const v1::StepMetrics& row : FindSpikes(rows)) steps.push_back(row.step());
  return steps;
}

TEST(SpikesTest, NoiseAndRipplesAreNone) {
  EXPECT_THAT(SpikeSteps(NoisyCurve(5000, 0.05)), IsEmpty());
  std::vector<double> flat(100, 2);
  flat[70] = 2.01;
  EXPECT_THAT(SpikeSteps(flat), IsEmpty());
}

TEST(SpikesTest, ALargeOneDoesNotHideTheNext) {
  std::vector<double> losses = NoisyCurve(600, 0.05);
  losses[499] = 500;
  losses[500] = 2.7;
  EXPECT_THAT(SpikeSteps(losses), ElementsAre(500, 501));
}

TEST(SpikesTest, ALossThatIsNotFiniteIsOneAndStepsWithoutTokensMakeNone) {
  std::vector<double> losses = NoisyCurve(600, 0.05);
  losses[1] = std::numeric_limits<double>::quiet_NaN();
  for (int i = 400; i < 440; ++i) losses[i] = 0;
  EXPECT_THAT(SpikeSteps(losses), ElementsAre(2));
}

}  // namespace
}  // namespace muster::client
