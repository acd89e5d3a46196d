#include "common/formats/spikes.h"

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "gmock/gmock.h"

namespace muster {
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

// Those that came to an end.
std::vector<v1::Spike> FollowedSpikes(const std::vector<double>& losses) {
  v1::SpikeWatch watch;
  std::vector<v1::Spike> spikes;
  for (int step = 1; step <= losses.size(); ++step) {
    const bool changed = FollowSpike(step, losses[step - 1], /*lasting_steps=*/20, &watch);
    if (changed && watch.latest().outcome() != v1::SPIKE_OUTCOME_ONGOING) spikes.push_back(watch.latest());
  }
  return spikes;
}

MATCHER_P3(IsSpike, first, last, outcome, "") {
  return arg.first_step() == first && arg.last_step() == last && arg.outcome() == outcome;
}

TEST(SpikesTest, AWatchTellsOneThatRecoversFromOneThatLasts) {
  std::vector<double> losses = NoisyCurve(5000, 0.05);
  for (const int step : {500, 501, 504}) losses[step - 1] += 1;
  // It stays at the new level, which is one spike and not many.
  for (int step = 900; step <= 5000; ++step) losses[step - 1] += 1;
  const std::vector<v1::Spike> spikes = FollowedSpikes(losses);
  ASSERT_THAT(spikes, ElementsAre(IsSpike(500, 504, v1::SPIKE_OUTCOME_RECOVERED),
                                  IsSpike(900, 919, v1::SPIKE_OUTCOME_LASTING)));
  EXPECT_NEAR(spikes[0].usual_loss(), 2, 0.05);
  EXPECT_EQ(spikes[0].peak_loss(), std::max({losses[499], losses[500], losses[503]}));
}

}  // namespace
}  // namespace muster
