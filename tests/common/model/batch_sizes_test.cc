#include "common/model/batch_sizes.h"

#include "gmock/gmock.h"

namespace muster {
namespace {

TEST(BatchSizesTest, TheClosedFormsAreTheSumsOfTheSteps) {
  for (const BatchSizes sizes : {BatchSizes{7}, {7, 1, 3}, {7, 7, 5}, {64, 3, 41}, {1000, 32, 9}}) {
    int64_t used = 0;
    for (int64_t step = 0; step < 60; ++step) {
      EXPECT_EQ(sizes.RowsUpTo(step), used);
      EXPECT_EQ(sizes.StepThatUses(used, 0), step);
      EXPECT_EQ(sizes.StepThatUses(used + 1, 0), step + 1);
      EXPECT_EQ(sizes.StepThatUses(sizes.RowsAfter(step) + 1, step), step + 2);
      used += sizes.RowsAfter(step);
    }
  }
}

TEST(BatchSizesTest, TheLargestRampDoesNotOverflow) {
  const BatchSizes sizes{.full = 16'777'216, .ramp_from = 1, .ramp_steps = 1'000'000'000};
  EXPECT_NEAR(static_cast<double>(sizes.RowsUpTo(sizes.ramp_steps)), 16'777'216 * 0.5e9, 1e9);
  EXPECT_GT(sizes.RowsUpTo(INT64_MAX), 0);
}

}  // namespace
}  // namespace muster
