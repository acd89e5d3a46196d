// Context ranks share out a micro-batch's tokens, evenly, and give one process's results.

#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <set>

#include "tests/worker/engine/model/shapes.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/parallel/context_split.h"

namespace muster {
namespace {

TEST(ContextSplitTest, EveryTokenIsTakenOnceAndCausalWorkIsEven) {
  constexpr int64_t kTokens = 262'144;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    std::set<int64_t> cuts = {0, kTokens};
    for (uint64_t i = 0; i < seed % 3 * (1 + seed % 20); ++i)
      cuts.insert(static_cast<int64_t>(RandomBits(seed, i) % kTokens));
    const std::vector<int64_t> starts(cuts.begin(), cuts.end());
    const int ranks = 2 + static_cast<int>(RandomBits(seed, 100) % 31);
    const int64_t window = seed % 4 == 0 ? 4096 : 0;
    const int64_t all_pairs = CountPairs({{0, kTokens}}, starts, window);
    std::map<int64_t, int64_t> runs;
    for (const TokenRuns& own : SplitTokens(starts, ranks, window)) {
      int64_t tokens = 0;
      for (const Range& run : own) tokens += runs[run.start] = run.size;
      EXPECT_NEAR(static_cast<double>(tokens), 1.0 * kTokens / ranks, 0.01 * kTokens / ranks) << seed;
      EXPECT_LE(CountPairs(own, starts, window) * ranks, all_pairs * 11 / 10) << seed;
    }
    int64_t next = 0;
    for (const auto& [start, size] : runs) EXPECT_EQ(start, std::exchange(next, start + size)) << seed;
    EXPECT_EQ(next, kTokens);
  }
}

TEST(ContextSplitTest, PairsAreThoseOfTheMask) {
  const std::vector<int64_t> starts = {0, 4, 7};
  EXPECT_EQ(CountPairs({{0, 7}}, starts, 0), (1 + 2 + 3 + 4) + (1 + 2 + 3));
  EXPECT_EQ(CountPairs({{2, 3}, {6, 1}}, starts, 2), (2 + 2 + 1) + 2);
}

// Three ranks divide neither the heads nor the tokens, and some get no token of a short piece.
TEST(ContextTest, WindowsLatentAttentionAndDropoutMatchOneProcess) {
  for (const auto& [name, model] : NewerShapes()) {
    TrainConfig config = SmallJob();
    config.model = model;
    config.model.attention_dropout = name == "windows" ? 0.1 : 0;
    config.batch.micro_batch = 1;
    config.z_weight = 0.01;
    const Experiment experiment{.config = config, .rows = RandomRows(config, /*documents=*/true), .steps = 2};
    EXPECT_TRUE(Matches(RunExperiment(experiment, {.context = 3}), experiment)) << name;
  }
}

class PeakOfTensors : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void* /*ptr*/, int64_t change, size_t /*allocated*/, size_t /*reserved*/,
                         c10::Device /*device*/) override {
    peak_ = std::max(peak_.load(), held_ += change);
  }
  bool memoryProfilingEnabled() const override { return true; }
  int64_t peak() const { return peak_; }

 private:
  std::atomic<int64_t> held_ = 0, peak_ = 0;
};

// Of the busiest rank, beyond what it holds between steps.
double BytesOfActivations(const TrainConfig& config, int context) {
  const at::Tensor shared = SharedZeros({context}, at::kLong);
  const std::span peaks(shared.mutable_data_ptr<int64_t>(), context);
  WithTrainers(config, {.context = context}, [&](Trainer& trainer) {
    const auto tensors = std::make_shared<PeakOfTensors>();
    const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, tensors);
    trainer.ComputeGradients(RandomRows(config));
    peaks[trainer.mesh().rank()] = tensors->peak();
    trainer.Apply(trainer.AllReduceStep({}));
  });
  return static_cast<double>(std::ranges::max(peaks));
}

TEST(ContextTest, ActivationsFallWithTheDegreeAndHoldNoScoreMatrix) {
  if (CountGpus() > 0) GTEST_SKIP() << "it counts the host's memory";
  TrainConfig config = SmallJob();
  config.model = {.layers = 6, .hidden = 64, .heads = 8, .kv_heads = 4, .head_dim = 8, .ffn = 176, .vocab = 64};
  config.batch = {.seq_len = 4096, .global_batch = 1, .micro_batch = 1};
  config.model.max_positions = static_cast<int>(config.batch.seq_len);
  const double whole = BytesOfActivations(config, 1);
  EXPECT_GT(whole, 4096.0 * 6 * 176 * sizeof(float));
  for (const int context : {2, 4}) {
    const double share = BytesOfActivations(config, context) / whole;
    EXPECT_LT(share, 1.25 / context);
    RecordProperty(c10::str("share_at_", context), c10::str(share));
  }
}

}  // namespace
}  // namespace muster
