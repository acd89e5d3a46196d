// What a job takes from the run in its output_dir, and what it may change of it.
#include <filesystem>
#include <string>
#include <vector>

#include "common/base/json.h"
#include "common/job/continuation.h"
#include "gmock/gmock.h"
#include "tests/support/small_job.h"

namespace muster {
namespace {

class RunValuesTest : public testing::Test {
 protected:
  using Sets = std::vector<std::string>;

  v1::JobSpec Train(const Sets& sets, int step = 5) {
    v1::JobSpec run = Must(folder_.Load(sets));
    folder_.WriteCheckpoint(run, step);
    return run;
  }

  absl::StatusOr<v1::JobSpec> LoadText(std::string_view text, const Sets& sets = {}) {
    return LoadJobFile(folder_.Write("job.yaml", text), sets);
  }

  absl::StatusOr<bool> Continues(const Sets& sets) { return CheckOutputDirContinues(Must(folder_.Load(sets))); }

  // A checkpoint of another run, to start from.
  std::string Weights(const std::string& name, const Sets& sets = {}) {
    v1::JobSpec other = Must(folder_.Load(sets));
    other.set_output_dir(folder_ / name);
    return folder_.WriteCheckpoint(other, 1);
  }

  SmallJobFolder folder_;
};

TEST_F(RunValuesTest, AJobThatSetsNothingIsTheRun) {
  const v1::JobSpec run = Train({"seed=3", "optimizer.lr=0.5", "optimizer.decay_steps=7", "parallel.tensor=2",
                                 "resources.threads_per_rank=3", "train.precision=fp16",
                                 "data.eval=[" + (folder_ / "input.txt").string() + "]",
                                 "data.skip=[{first: 200, last: 300}]", "model.moe.experts=2"});
  EXPECT_EQ(ToJson(Must(LoadText("name: job"))), ToJson(WithStoredMeanings(run)));
  EXPECT_EQ(ToJson(Must(LoadText("optimizer:\ntrain: {precision: auto}"))), ToJson(WithStoredMeanings(run)));
}

TEST_F(RunValuesTest, NullAndAnEmptyListGiveTheDefault) {
  Train({"optimizer.lr=0.5", "optimizer.decay_steps=7", "data.eval=" + (folder_ / "input.txt").string()});
  const v1::JobSpec next = Must(LoadText("data: {eval: []}", {"optimizer.lr=null", "optimizer.decay_steps=null"}));
  EXPECT_EQ(next.optimizer().lr(), 1e-3);
  EXPECT_FALSE(next.optimizer().has_decay_steps());
  EXPECT_TRUE(next.data().eval().empty());
}

TEST_F(RunValuesTest, AKeyDisplacesItsAlternativeAndWhatDependsOnIt) {
  const v1::JobSpec run = Train({"optimizer.warmup_ratio=0.5", "optimizer.decay=polynomial", "optimizer.power=2",
                                 "train.precision=fp16", "train.softmax_precision=fp16"});
  const Sets sets = {"train.epochs=2", "optimizer.warmup_steps=1", "optimizer.decay=cosine", "train.precision=bf16"};
  for (const v1::JobSpec& next : {Must(LoadText("name: job", sets)), Must(AmendJob(run, sets))}) {
    EXPECT_FALSE(next.train().has_steps() || next.optimizer().has_warmup_ratio() || next.train().has_loss_scale());
    EXPECT_EQ(next.optimizer().power(), 1);
    EXPECT_EQ(next.train().softmax_precision(), v1::PRECISION_FP32);
  }
}

TEST_F(RunValuesTest, TheLayoutIsOneKeyAndTheJobsPlaceIsItsOwn) {
  const v1::JobSpec run = Train({"parallel.tensor=2", "priority=5", "pass_env=[HOME]", "resources.labels.rack=a"});
  const v1::JobSpec next = Must(folder_.Load({"parallel.data=4"}));
  EXPECT_EQ(next.parallel().tensor(), 1);
  EXPECT_EQ(next.priority(), 0);
  EXPECT_TRUE(next.pass_env().empty() && next.resources().labels().empty());
  EXPECT_EQ(Must(AmendJob(run, {"parallel.data=4"})).parallel().tensor(), 2);
}

TEST_F(RunValuesTest, AFaultInAKeptKeySaysWhereItCameFrom) {
  Train({"optimizer.min_lr=1e-4"});
  EXPECT_THAT(folder_.Load({"optimizer.lr=1e-5"}), FailsWith(absl::StatusCode::kInvalidArgument, "the run's value"));
}

TEST_F(RunValuesTest, ALengthThatIsNewlyGivenIsNotIgnored) {
  Train({"data.chat.truncate=false"});
  EXPECT_THAT(Continues({}), FailsWith(absl::StatusCode::kFailedPrecondition, "data.chat.truncate was false"));
}

TEST_F(RunValuesTest, TheRateFollowsWhatIsTrainedUnlessTheRunHasOne) {
  const std::string from = "model.from=" + Weights("base");
  EXPECT_EQ(Must(folder_.Load()).optimizer().lr(), 1e-3);
  EXPECT_EQ(Must(folder_.Load({from})).optimizer().lr(), 2e-5);
  EXPECT_EQ(Must(folder_.Load({from, "lora.rank=2"})).optimizer().lr(), 2e-4);
  EXPECT_EQ(Must(folder_.Load({from, "lora.rank=2", "dpo.beta=0.1"})).optimizer().lr(), 1e-6);
  Train({from, "optimizer.lr=1e-3"});
  EXPECT_EQ(Must(folder_.Load({from})).optimizer().lr(), 1e-3);
}

TEST_F(RunValuesTest, TheFirstWeightsMayMoveOrGoButNotChange) {
  const std::string base = Weights("base");
  const std::string copy = Weights("copy");
  const std::string other = Weights("other", {"model.ffn=48"});
  Train({"model.from=" + (folder_ / "base").string()});
  EXPECT_FALSE(Must(Continues({"model.from=" + copy})));
  EXPECT_THAT(folder_.Load({"model.from=" + other}), FailsWith(absl::StatusCode::kInvalidArgument, "holds others"));
  std::filesystem::remove_all(base);
  EXPECT_EQ(Must(folder_.Load({"model.from=" + (folder_ / "base").string()})).model().from(), base);
}

TEST_F(RunValuesTest, AFinishedRunRefusesWhatItCannotHonour) {
  const std::string copy = Weights("copy");
  Train({"model.from=" + Weights("base")}, 10);
  EXPECT_TRUE(Must(Continues({})));
  EXPECT_TRUE(Must(Continues({"parallel.data=2", "checkpoint.keep=5", "train.micro_batch=1"})));
  EXPECT_FALSE(Must(Continues({"train.steps=11", "optimizer.lr=0.5"})));
  for (const std::string& set :
       Sets{"optimizer.lr=0.5", "optimizer.type=lamb", "train.global_batch=4", "train.steps=9", "model.from=" + copy}) {
    EXPECT_THAT(Continues({set}), FailsWith(absl::StatusCode::kFailedPrecondition, set.substr(0, set.find('='))));
    EXPECT_THAT(Continues({set}), FailsWith(absl::StatusCode::kFailedPrecondition, "runs/job holds a run"));
  }
}

TEST_F(RunValuesTest, AProjectThatWasMovedFindsItsFiles) {
  Train({"model.from=" + Weights("base")}, 10);
  folder_.Write("job.yaml", "name: job");
  const ScratchDir elsewhere;
  std::filesystem::copy(folder_.path(), elsewhere / "moved", std::filesystem::copy_options::recursive);
  for (const char* gone : {"input.txt", "base", "runs"}) std::filesystem::remove_all(folder_ / gone);
  const v1::JobSpec next = Must(LoadJobFile(elsewhere / "moved/job.yaml", {}));
  EXPECT_EQ(next.data().train(0), elsewhere / "moved/input.txt");
  EXPECT_TRUE(Must(CheckOutputDirContinues(next)));
}

TEST_F(RunValuesTest, AForkInAJobFileKeepsItsParentsValues) {
  Train({"optimizer.lr=0.5"});
  const v1::JobSpec fork = Must(LoadText("name: child\nfork_from: runs/job"));
  EXPECT_EQ(fork.optimizer().lr(), 0.5);
  EXPECT_EQ(fork.model().hidden(), 48);
}

TEST_F(RunValuesTest, KeepingTheBestNeedsAnEvaluation) {
  EXPECT_THAT(folder_.Load({"checkpoint.keep_best=1"}), FailsWith(absl::StatusCode::kInvalidArgument, "set data.eval"));
  Must(folder_.Load({"checkpoint.keep_best=1", "data.eval=" + (folder_ / "input.txt").string()}));
}

}  // namespace
}  // namespace muster
