#include "common/formats/retention.h"

#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include "common/formats/loss_trend.h"
#include "gmock/gmock.h"

namespace muster {
namespace {

using testing::ElementsAre;

// One job that trains, saves and prunes.
class RetentionTest : public testing::Test {
 protected:
  void Train(int64_t last_step, const std::function<double(int64_t)>& loss) {
    while (step_ < last_step) {
      ++step_;
      FollowLoss(step_, loss(step_), &trend_);
      ever_diverged_ |= trend_.diverged();
      if (step_ % every_ == 0) Save();
    }
  }

  void Save() {
    StoredCheckpoint& saved = stored_[v1::MakeSavePoint(task_.generation(), step_)];
    saved.description.set_generation(task_.generation());
    saved.description.set_step(step_);
    saved.keep_every = task_.policy().keep_every();
    saved.trend = trend_;
    plan_ = PlanRetention(stored_, task_);
    std::erase_if(stored_, [&](const auto& entry) {
      return plan_.prunes && std::ranges::count(plan_.listed, entry.first, v1::PointOf<v1::Checkpoint>) == 0;
    });
  }

  std::vector<int64_t> Listed(bool only_last_good = false) const {
    std::vector<int64_t> steps;
    for (const v1::Checkpoint& checkpoint : plan_.listed) {
      if (!only_last_good || checkpoint.last_good()) steps.push_back(checkpoint.step());
    }
    return steps;
  }

  static double Steady(int64_t /*step*/) { return 3; }

  int64_t every_ = 10;
  int64_t step_ = 0;
  bool ever_diverged_ = false;
  v1::LossTrend trend_;
  v1::KeepCheckpoints task_;
  std::map<v1::SavePoint, StoredCheckpoint> stored_;
  RetentionPlan plan_;
};

TEST_F(RetentionTest, TheBestOnTheNewestEvaluationDataStay) {
  task_.mutable_policy()->set_keep(1);
  task_.mutable_policy()->set_keep_best(2);
  const auto save = [&](double loss, const std::string& data) {
    StoredCheckpoint& saved = stored_[v1::MakeSavePoint(task_.generation(), ++step_)];
    saved.description.set_eval_loss(loss);
    saved.eval_data = data;
    Save();
  };
  for (const double loss : {3.0, 1.0, std::nan(""), 2.0, 2.0, 4.0}) save(loss, "a");
  EXPECT_THAT(Listed(), ElementsAre(2, 4, 6));
  for (const double loss : {7.0, 9.0, 8.0, 10.0}) save(loss, "b");
  EXPECT_THAT(Listed(), ElementsAre(7, 9, 10));
}

TEST_F(RetentionTest, TheLastGoodOneStaysUntilTheRunRecovers) {
  Train(55, Steady);
  Train(200, [](int64_t) { return 1e30; });
  EXPECT_THAT(Listed(), ElementsAre(50, 190, 200));
  EXPECT_THAT(Listed(/*only_last_good=*/true), ElementsAre(50));
  Train(260, Steady);
  EXPECT_THAT(Listed(), ElementsAre(250, 260));
}

TEST_F(RetentionTest, TheWeightsThatGaveTheFirstBadLossAreNotGood) {
  Train(50, Steady);
  Train(90, [](int64_t) { return std::numeric_limits<double>::quiet_NaN(); });
  EXPECT_THAT(Listed(), ElementsAre(40, 80, 90));
}

TEST_F(RetentionTest, ALossThatCreepsUpIsNoticedNearItsBest) {
  Train(100, Steady);
  Train(1000, [](int64_t step) { return 3 + 0.002 * static_cast<double>(step - 100); });
  EXPECT_THAT(Listed(/*only_last_good=*/true), ElementsAre(170));
}

TEST_F(RetentionTest, WithACheckpointEachStepTheLastThatLookedGoodStays) {
  every_ = 1;
  Train(100, Steady);
  Train(200, [](int64_t) { return 3.3; });
  EXPECT_THAT(Listed(), ElementsAre(106, 199, 200));
  EXPECT_THAT(Listed(/*only_last_good=*/true), ElementsAre(106));
}

TEST_F(RetentionTest, NoiseIsNoDivergence) {
  every_ = 1000;
  for (const double spread : {0.02, 0.3}) {
    std::mt19937 random(1);
    std::normal_distribution<double> noise(0, spread);
    trend_.Clear();
    Train(step_ + 20'000, [&](int64_t) { return 1.5 + noise(random); });
    EXPECT_FALSE(ever_diverged_) << spread;
  }
}

TEST_F(RetentionTest, AMilestoneStaysOneUnderAJobWithoutTheKey) {
  task_.mutable_policy()->set_keep_every(25);
  Train(60, Steady);
  task_.mutable_policy()->clear_keep_every();
  task_.set_generation(2);
  Train(120, Steady);
  EXPECT_THAT(Listed(), ElementsAre(30, 50, 110, 120));
}

TEST_F(RetentionTest, AStaleGenerationPrunesNothingAndIsNotPreferred) {
  task_.set_generation(2);
  Train(20, Steady);
  task_.set_generation(1);
  Train(50, Steady);
  EXPECT_FALSE(plan_.prunes);
  EXPECT_THAT(Listed(), ElementsAre(10, 20));
  EXPECT_THAT(plan_.ahead, testing::SizeIs(3));
}

}  // namespace
}  // namespace muster
