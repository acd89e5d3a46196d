#include "common/job/plan/plan.h"

#include <algorithm>
#include <string>
#include <vector>

#include "common/job/check.h"
#include "common/job/job_file.h"
#include "common/job/rank_place.h"
#include "gmock/gmock.h"
#include "tests/support/scratch.h"

namespace muster {
namespace {

class PlanTest : public testing::Test {
 protected:
  v1::JobSpec Preset(const std::string& preset, std::vector<std::string> sets = {}) {
    folder_.Write("text.txt", "some text");
    sets.push_back("model.preset=" + preset);
    return Must(LoadJobFile(folder_.Write("job.yaml",
                                          "data: {train: [text.txt], seq_len: 1024}\n"
                                          "train: {steps: 1, global_batch: 1024, micro_batch: 1, precision: bf16}\n"),
                            sets));
  }

  static Hardware Gpus(int nodes, int64_t gibibytes) {
    return {.nodes = nodes, .slots_per_node = 8, .slot_memory_bytes = gibibytes << 30, .gpu = true};
  }

  ScratchDir folder_;
};

TEST_F(PlanTest, EveryLayoutIsValidAndFitsAndTheBestComesFirst) {
  for (const auto& [preset, nodes] : {std::pair{"pangu-200b", 256}, {"hy-mt2-30b-a3b", 4}}) {
    v1::JobSpec spec = Preset(preset);
    const v1::Plan plan = MakePlan(spec, Gpus(nodes, 32));
    ASSERT_GT(plan.layouts_size(), 3);
    EXPECT_FALSE(plan.given().fits());
    EXPECT_EQ(plan.layouts(0).relative_step_time(), 1);
    EXPECT_TRUE(std::ranges::is_sorted(plan.layouts(), {}, &v1::Plan::Layout::relative_step_time));
    for (const v1::Plan::Layout& layout : plan.layouts()) {
      *spec.mutable_parallel() = layout.parallel();
      EXPECT_EQ(CheckJob(spec), absl::OkStatus());
      EXPECT_LE(WorldSize(layout.parallel()), 8 * nodes);
      EXPECT_LT(layout.memory_bytes().total(), int64_t{32} << 30);
    }
  }
}

TEST_F(PlanTest, StateFollowsZerosArithmetic) {
  const std::vector<double> bytes_each = {2 + 4 + 12, 2 + 4 + 12 / 8.0, 2 + 16 / 8.0, 18 / 8.0};
  for (int zero = 0; zero <= 3; ++zero) {
    const v1::Plan plan =
        MakePlan(Preset("pangu-13b", {"parallel.data=8", "parallel.zero=" + std::to_string(zero)}), Gpus(1, 80));
    const v1::Plan::Memory& memory = plan.given().memory_bytes();
    // One block's gradient, of the 40, is on its way. ZeRO 2 and 3 also hold two whole blocks.
    const double blocks = 4 / 40.0 + (zero >= 2 ? 4 * 2 / 40.0 : 0) + (zero == 3 ? 2 * 2 / 40.0 : 0);
    EXPECT_NEAR(1.0 * (memory.total() - memory.activations()) / plan.parameters(), bytes_each[zero] + blocks, 0.02);
    EXPECT_EQ(plan.checkpoint_bytes(), 12 * plan.parameters());
  }
}

TEST_F(PlanTest, BubblesAreThoseOfTheScheduleSimulator) {
  for (const auto& [schedule, idle] :
       {std::pair{"1f1b", 3.0 / 19}, {"interleaved", 3.0 / 35}, {"zero_bubble", 3.0 / 51}}) {
    const v1::JobSpec spec = Preset(
        "pangu-1.3b", {"parallel.pipeline=4", "train.global_batch=16", std::string("parallel.schedule=") + schedule});
    EXPECT_NEAR(MakePlan(spec, Gpus(1, 80)).given().bubble(), idle, 1e-9) << schedule;
  }
}

TEST_F(PlanTest, OnlyContextRanksFitTheLongestRows) {
  const v1::JobSpec spec = Preset("hy-mt2-30b-a3b", {"data.seq_len=262144", "train.global_batch=4"});
  const v1::Plan plan = MakePlan(spec, Gpus(8, 40));
  ASSERT_GT(plan.layouts_size(), 0);
  EXPECT_GT(plan.layouts(0).parallel().context(), 1);
}

TEST_F(PlanTest, MuonKeepsOneStateForAMatrix) {
  const v1::Plan plan = MakePlan(Preset("pangu-13b", {"optimizer.type=muon"}), Gpus(1, 80));
  EXPECT_NEAR(1.0 * plan.checkpoint_bytes() / plan.parameters(), 8, 0.1);
}

TEST_F(PlanTest, TheDefaultScheduleIsTheFastestThatFits) {
  const v1::JobSpec spec = Preset("pangu-1.3b", {"parallel.pipeline=4", "train.global_batch=16"});
  EXPECT_EQ(ChooseSchedule(spec, Gpus(1, 80)), v1::SCHEDULE_ZERO_BUBBLE);
  EXPECT_EQ(ChooseSchedule(spec, Gpus(1, 1)), v1::SCHEDULE_1F1B);
}

TEST_F(PlanTest, AChosenLayoutDrawsNoWarningAndNoneIsChosenWhereNoneFits) {
  const v1::JobSpec spec = Preset("pangu-13b");
  EXPECT_THAT(WarnIfTooLarge(spec, Gpus(1, 40)), testing::Optional(testing::HasSubstr("a slot has 40.0 GiB")));
  EXPECT_EQ(WarnIfTooLarge(Must(ChooseLayout(spec, Gpus(1, 40))), Gpus(1, 40)), std::nullopt);
  EXPECT_THAT(ChooseLayout(spec, Gpus(1, 1)), FailsWith(absl::StatusCode::kInvalidArgument, "no layout that fits"));
}

}  // namespace
}  // namespace muster
