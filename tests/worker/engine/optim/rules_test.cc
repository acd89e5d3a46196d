#include "worker/engine/optim/rules.h"

#include <gmock/gmock.h>

#include <vector>

namespace muster {
namespace {

using Decay = LrSchedule::Decay;

TEST(RateTest, MindSporesCosineRunsFromStepZero) {
  const LrSchedule rate{
      .peak = 1e-5, .floor = 1e-6, .warmup_steps = 200, .decay_steps = 13000, .decay_from_start = true};
  EXPECT_EQ(rate.At(0), 0);
  EXPECT_NEAR(rate.At(100), 5e-6, 1e-15);
  EXPECT_NEAR(rate.At(200), 9.994745e-6, 1e-12);
  EXPECT_NEAR(rate.At(6500), 5.5e-6, 1e-15);
  EXPECT_NEAR(rate.At(13000), 1e-6, 1e-15);
  EXPECT_NEAR(rate.At(20000), 1e-6, 1e-15);
}

TEST(RateTest, TransformersCosineRunsFromTheEndOfWarmUp) {
  const LrSchedule rate{.peak = 1e-5, .floor = 1e-6, .warmup_steps = WarmupStepsFromRatio(0.01, 50), .decay_steps = 50};
  EXPECT_EQ(rate.At(0), 0);
  EXPECT_NEAR(rate.At(1), 1e-5, 1e-15);
  EXPECT_NEAR(rate.At(25), 5.644232e-6, 1e-12);
  EXPECT_NEAR(rate.At(49), 1.009246e-6, 1e-12);
  EXPECT_EQ(WarmupStepsFromRatio(0.07, 100), 8);
}

TEST(RateTest, PolynomialLinearAndConstant) {
  LrSchedule rate{.peak = 1, .floor = 0.2, .warmup_steps = 2, .decay_steps = 10, .decay = Decay::kPolynomial};
  EXPECT_DOUBLE_EQ(rate.At(4), 0.8);
  rate.power = 2;
  EXPECT_DOUBLE_EQ(rate.At(6), 0.4);
  rate.decay = Decay::kConstant;
  EXPECT_DOUBLE_EQ(rate.At(1), 0.5);
  EXPECT_DOUBLE_EQ(rate.At(99), 1);
}

TEST(RateTest, WsdIsConstantUntilItsCooldown) {
  const LrSchedule rate{
      .peak = 1, .floor = 0.2, .warmup_steps = 2, .decay_steps = 10, .decay = Decay::kWsd, .cooldown_steps = 4};
  for (const auto& [updates, expected] : {std::pair{1, 0.5}, {2, 1}, {6, 1}, {7, 0.8}, {10, 0.2}, {99, 0.2}})
    EXPECT_DOUBLE_EQ(rate.At(updates), expected) << updates;
}

TEST(RateTest, APeakOfZeroStaysZeroWhateverTheFloor) {
  EXPECT_EQ((LrSchedule{.floor = 1e-4, .decay_steps = 4}).At(3), 0);
}

std::vector<double> ScalesUsed(const LossScaling& scaling, const std::vector<bool>& overflows) {
  std::vector<double> used;
  LossScale scale{scaling.initial};
  for (const bool overflow : overflows) {
    used.push_back(scale.value);
    scale = scaling.Next(scale, std::ssize(used), overflow);
  }
  return used;
}

TEST(LossScaleTest, GrowsAfterAWindowAndAnOverflowRestartsTheWindow) {
  EXPECT_THAT(ScalesUsed({.initial = 8, .factor = 2, .window = 3},
                         {false, false, false, false, true, false, false, false, false}),
              testing::ElementsAre(8, 8, 8, 16, 16, 8, 8, 8, 16));
}

TEST(LossScaleTest, NeverFallsBelowOne) {
  const LossScaling scaling{.initial = 3, .factor = 2};
  EXPECT_THAT(ScalesUsed(scaling, {true, true, true, true}), testing::ElementsAre(3, 1.5, 1, 1));
  EXPECT_TRUE(scaling.CanLower({1.5}));
  EXPECT_FALSE(scaling.CanLower({1}));
  EXPECT_FALSE((LossScaling{.initial = 8}).CanLower({8}));
}

}  // namespace
}  // namespace muster
