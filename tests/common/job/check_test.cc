#include "common/job/check.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "common/base/json.h"
#include "common/job/continuation.h"
#include "common/job/rank_place.h"
#include "gmock/gmock.h"
#include "tests/support/small_job.h"

namespace muster {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

std::vector<std::string> SetsIn(std::string_view words) { return absl::StrSplit(words, ' ', absl::SkipEmpty()); }

TEST(CheckJobTest, EachRuleRefusesWithItsFix) {
  const SmallJobFolder folder;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"train.epochs=1", "train.epochs: train.steps is given too"},
      {"train.steps=null", "train.steps: is missing"},
      {"data.train=[]", "data.train: is missing"},
      {"optimizer.warmup_steps=0 optimizer.warmup_ratio=0.1", "warmup_steps is given too"},
      {"optimizer.min_lr=0.1", "0.1 is above optimizer.lr (0.001)"},
      {"optimizer.power=2", "means nothing to a cosine decay"},
      {"train.tokens=1e6", "train.tokens: train.steps is given too"},
      {"train.batch_ramp.from=2", "needs both keys"},
      {"train.batch_ramp.from=99 train.batch_ramp.steps=2", "99 is more than train.global_batch"},
      {"optimizer.cooldown_steps=2", "means nothing to a cosine decay"},
      {"optimizer.decay=wsd optimizer.cooldown_steps=11", "do not fit in the run's 10"},
      {"optimizer.momentum=0.9", "is Muon's, and adamw has beta1"},
      {"model.moe.experts=4 model.moe.bias_update_rate=0.1", "needs a bias to move"},
      {"parallel.tensor=4", "4 does not divide model.heads (6) or model.kv_heads (6); use 1, 2, 3 or 6"},
      {"parallel.tensor=3 model.kv_heads=2", "model.kv_heads (2); use 1, 2 or 6"},
      {"parallel.tensor=2 model.ffn=99", "model.ffn (99); use 1 or 3"},
      {"parallel.tensor=2 model.moe.experts=2 model.moe.ffn=7", "model.moe.ffn (7); use 1,"},
      {"parallel.tensor=2 parallel.sequence=true data.seq_len=9", "data.seq_len (9)"},
      {"parallel.expert=2 parallel.data=2", "needs a model with experts"},
      {"parallel.expert=2 parallel.data=3 model.moe.experts=4",
       "parallel.data (3); use 1 or 3, or make parallel.data 2 or 4"},
      {"parallel.expert=3 parallel.data=3 model.moe.experts=4", "model.moe.experts (4); use 1, 2 or 4"},
      {"parallel.data=4 parallel.zero_group=2", "means nothing at parallel.zero 0"},
      {"parallel.data=4 parallel.zero=1 parallel.zero_group=3", "3 does not divide parallel.data (4)"},
      {"parallel.virtual_stages=2", "needs schedule: interleaved, not 1f1b"},
      {"parallel.pipeline=3 parallel.schedule=interleaved", "6 stages (3 ranks of 2 virtual stages) are more than"},
      {"parallel.pipeline=2 parallel.stage_layers=[1,2]", "has 2 entries that sum to 3"},
      {"parallel.pipeline=2 parallel.stage_layers=[1,2,1]", "it needs 2 that sum to model.layers (4)"},
      {"parallel.micro_batch_pieces=3", "does not divide train.micro_batch (2)"},
      {"parallel.zero=2 parallel.keep_gathered=1e6", "parallel.keep_gathered: means nothing at parallel.zero 2"},
      {"parallel.logical_data=1 parallel.data=2", "less than parallel.data (2)"},
      {"parallel.min_data=2", "more than parallel.data (1)"},
      {"parallel.data=65536 parallel.pipeline=2", "131072 ranks"},
      {"train.softmax_precision=bf16", "neither fp32 nor train.precision (auto)"},
      {"model.positions=learned model.max_positions=16", "18 is more than the 16 rows"},
      {"model.top_query=true model.max_positions=16", "18 is more than the 16 rows"},
      {"data.weights=[1,2]", "has 2 entries and data.train has 1"},
      {"data.weights=[1] train.steps=null train.epochs=1", "a blend by data.weights has no epochs"},
      {"data.skip[0].first=3", "needs both ends"},
      {"data.skip[0].first=3 data.skip[0].last=2", "first (3) is after last (2)"},
      {"data.skip[0].first=3 data.skip[0].last=5 data.skip[1].first=5 data.skip[1].last=6", "list ranges in order"},
  };
  for (const auto& [sets, expected] : cases) {
    const absl::Status status = folder.Load(SetsIn(sets)).status();
    EXPECT_THAT(status, FailsWith(absl::StatusCode::kInvalidArgument, expected)) << sets;
    EXPECT_THAT(status.message(), Not(HasSubstr("\n"))) << sets;
  }
}

TEST(CheckJobTest, AcceptsWhatIsOddButSound) {
  const SmallJobFolder folder;
  for (const char* sets : {
           "optimizer.lr=0 optimizer.min_lr=0.1",
           "parallel.tensor=6 model.kv_heads=2",
           "parallel.sequence=true parallel.zero=3 parallel.schedule=zero_bubble",
           "parallel.schedule=interleaved parallel.virtual_stages=8",
           "parallel.pipeline=5 parallel.stage_layers=[0,1,1,2,0]",
           "parallel.data=7 train.global_batch=3",
           "train.precision=bf16 train.softmax_precision=bf16",
           "model.max_positions=16",
       }) {
    EXPECT_EQ(folder.Load(SetsIn(sets)).status(), absl::OkStatus()) << sets;
  }
}

TEST(CheckJobTest, SurvivesASpecThatWasNeverResolved) {
  v1::JobSpec spec;
  spec.mutable_parallel()->set_tensor(0);
  spec.mutable_parallel()->set_expert(0);
  spec.mutable_train()->set_precision(static_cast<v1::Precision>(9));
  const absl::Status status = CheckJob(spec);
  for (const char* key : {"parallel.tensor: 0", "train.precision: 9", "model.layers: is missing", "output_dir: "}) {
    EXPECT_THAT(status, FailsWith(absl::StatusCode::kInvalidArgument, key));
  }
}

TEST(CheckJobTest, AnyDataDegreeOfAValidLayoutIsValid) {
  const SmallJobFolder folder;
  v1::JobSpec spec =
      Must(folder.Load(SetsIn("model.moe.experts=18 parallel.data=12 parallel.expert=6 parallel.zero=2 "
                              "parallel.zero_group=4 parallel.min_data=5")));
  const v1::ParallelSpec full = spec.parallel();
  for (int data = 1; data <= 24; ++data) {
    *spec.mutable_parallel() = WithDataDegree(full, data);
    EXPECT_EQ(WorldSize(spec.parallel()), data);
    EXPECT_EQ(CheckJob(spec), absl::OkStatus());
  }
  EXPECT_EQ(ToJson(WithDataDegree(full, 12)), ToJson(full));
  EXPECT_EQ(ToJson(SingleRankLayout()), ToJson(Must(folder.Load()).parallel()));
}

TEST(CheckContinuationTest, AllowsWhatLeavesTheRunTheSame) {
  const SmallJobFolder folder;
  const std::string moved = folder.Write("moved.txt", "a");
  const v1::JobSpec next = Must(folder.Load(
      {"data.train=" + moved, "data.eval=" + moved, "data.skip=[{first: 1, last: 2}]", "model.max_positions=99",
       "train.steps=99", "optimizer.lr=0.5", "parallel.pipeline=2", "name=other"}));
  EXPECT_EQ(CheckContinuation(Must(folder.Load()), next), absl::OkStatus());
}

TEST(CheckContinuationTest, NamesEachKeyThatChanged) {
  const SmallJobFolder folder;
  const v1::JobSpec earlier = Must(folder.Load({"model.positions=learned"}));
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"seed=1 model.layers=5", "seed was 1234 and is now 1; model.layers was 4 and is now 5."},
      {"model.max_positions=99", "model.max_positions was 18 and is now 99"},
      {"model.moe.experts=2", "model.moe was absent and is now given"},
      {"data.shuffle=false", "data.shuffle was true"},
      {"data.weights=[2]", "data.weights was [] and is now [2]"},
      {"data.chat.template=llama3", "data.chat.template was chatml"},
  };
  for (const auto& [sets, expected] : cases) {
    EXPECT_THAT(CheckContinuation(earlier, Must(folder.Load(SetsIn("model.positions=learned " + sets)))),
                FailsWith(absl::StatusCode::kFailedPrecondition, expected));
  }
}

}  // namespace
}  // namespace muster
