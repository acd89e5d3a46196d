// What a step and a restore cost a GPU, counted on the stand-in.

#include <ATen/Parallel.h>

#include "tests/stand_in/stand_in.h"
#include "tests/worker/engine/model/shapes.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/device/host_copy.h"

namespace muster {
namespace {

using namespace std::chrono_literals;
using stand_in::TakeCounts;

// With sizes that the grouped product and FlashAttention take.
TrainConfig GpuJob(bool sparse) {
  TrainConfig config = SmallJob();
  config.compute.type = at::kBFloat16;
  config.model.hidden = 24;
  config.model.head_dim = 8;
  if (sparse) config.model.moe = {.experts = 4, .top_k = 2, .ffn = 16, .shared_experts = 1, .dense_layers = 1};
  return config;
}

void ExpectOneSynchronization(const TrainConfig& config, const Layout& layout) {
  WithTrainers(config, layout, [&](Trainer& trainer) {
    for (int step = 0; step < 2; ++step) {
      TakeCounts();
      EXPECT_FALSE(TakeStep(trainer, RandomRows(config, /*documents=*/step == 1)).overflow);
      trainer.mesh().timeline().TakeSeconds();
      EXPECT_EQ(TakeCounts().synchronizations, 1);
    }
  });
}

TEST(GpuStepTest, WaitsForTheDeviceOnceInEveryLayoutButExpertParallelism) {
  for (const bool sparse : {false, true}) {
    for (const Layout& layout : {Layout(),
                                 {.data = 2},
                                 {.data = 2, .zero = 1},
                                 {.data = 2, .zero = 3},
                                 {.zero = 1, .context = 2},
                                 {.tensor = 2, .sequence = true, .micro_batch_pieces = 2},
                                 {.data = 2, .pipeline = 2, .zero = 2, .schedule = ScheduleKind::kZeroBubble}}) {
      ExpectOneSynchronization(GpuJob(sparse), layout);
    }
  }
}

TEST(GpuStepTest, SoDoesOneWithLambRecomputeAndAnExpertsCapacity) {
  TrainConfig config = GpuJob(/*sparse=*/true);
  config.optimizer.type = "lamb";
  config.compute.recompute = RecomputeMode::kFull;
  config.model.moe.capacity_factor = 1.1;
  config.model.moe.balance_loss_weight = 0.05;
  ExpectOneSynchronization(config, {.data = 2});
}

TEST(GpuStepTest, SoDoesOneWithWindowsLatentsOrNormsAcrossRanks) {
  for (const auto& [name, model] : NewerShapes()) {
    TrainConfig config = GpuJob(/*sparse=*/false);
    config.model = model;
    config.model.hidden = 24;
    ExpectOneSynchronization(config, {.tensor = 2});
  }
}

TEST(GpuStepTest, GroupedExpertsGiveTheGradientsOfTheCpu) {
  // Every token takes all the experts, so that rounding tips no choice. The rows of padding belong to no group.
  Experiment experiment{.config = GpuJob(/*sparse=*/true)};
  experiment.config.model.moe.top_k = 4;
  experiment.rows = RandomRows(experiment.config, /*documents=*/true);
  const Trace on_gpu = RunExperiment(experiment, Layout());
  const Trace in_parallel = RunExperiment(experiment, {.data = 2, .expert = 2});
  experiment.ranks.use_gpus = false;
  EXPECT_TRUE(Matches(on_gpu, experiment));
  EXPECT_TRUE(Matches(in_parallel, experiment));
}

TEST(GpuStepTest, TheUpdateIsOneLaunchForEachFlatBuffer) {
  const TrainConfig config = GpuJob(/*sparse=*/false);
  WithTrainers(config, Layout(), [&](Trainer& trainer) {
    trainer.ComputeGradients(RandomRows(config));
    const StepReduction reduction = trainer.AllReduceStep({});
    TakeCounts();
    trainer.Apply(reduction);
    // The embedding, each block, the final norm and the head.
    EXPECT_EQ(TakeCounts().launches, config.model.layers + 3);
  });
}

TEST(GpuStepTest, EachResidualSumIsPartOfTheNextNorm) {
  TrainConfig config = GpuJob(/*sparse=*/false);
  config.model.dropout = 0;
  config.batch.global_batch = config.batch.micro_batch;
  WithTrainers(config, Layout(), [&](Trainer& trainer) {
    SampleSource rows = RandomRows(config);
    rows.size = config.batch.global_batch;
    TakeCounts();
    trainer.Evaluate(rows);
    // In a block two norms, RoPE of queries and of keys, and SwiGLU. Then the final norm and the logits' summary.
    EXPECT_EQ(TakeCounts().launches, 5 * config.model.layers + 2);
  });
}

TEST(GpuStepTest, ComparingReplicasTakesLittleMemory) {
  TrainConfig config = SmallJob();
  config.model.vocab = 50'000;
  WithTrainers(config, {.data = 2}, [&](Trainer& trainer) {
    const int64_t before = TheAccelerator().MemoryOn(trainer.device()).peak_bytes;
    EXPECT_FALSE(FindDrift(trainer));
    EXPECT_LT(TheAccelerator().MemoryOn(trainer.device()).peak_bytes - before, 16 << 10);
  });
}

TEST(GpuStepTest, TimeIsSplitByTheDevicesClock) {
  WithTrainers(SmallJob(), Layout(), [](Trainer& trainer) {
    Timeline& timeline = trainer.mesh().timeline();
    timeline.StartRecording();
    {
      const auto doing = trainer.mesh().Doing(Activity::kBackward, "an hour's work, queued in no time");
      stand_in::PretendToWork(1h);
    }
    EXPECT_LT(timeline.TakeSeconds()[static_cast<size_t>(Activity::kBackward)], 3600);
    trainer.mesh().world().ToHost(at::zeros({1}, trainer.device()));
    EXPECT_GE(timeline.TakeSeconds()[static_cast<size_t>(Activity::kBackward)], 3600);
    const std::vector<Timeline::Span> spans = timeline.StopRecording();
    ASSERT_EQ(spans.size(), 1);
    EXPECT_GE(spans[0].end - spans[0].start, 1h);
  });
}

// Holds a matrix as its left and its right half, each element being its own index in the whole.
class Halves : public Source {
 public:
  static constexpr int64_t kRows = 2100, kColumns = 4096, kHalf = kColumns / 2;

  const std::vector<Slice>& slices() const override { return slices_; }
  void Read(size_t index, int64_t start, std::span<float> out) override {
    for (float& value : out) {
      const int64_t place = start / kHalf * kColumns + start % kHalf + static_cast<int64_t>(index) * kHalf;
      value = static_cast<float>(place);
      ++start;
    }
  }

 private:
  std::vector<Slice> slices_ = {{"w", {kRows, kColumns}, {0, 0}, {kRows, kHalf}, 0, kRows * kHalf},
                                {"w", {kRows, kColumns}, {0, kHalf}, {kRows, kHalf}, 0, kRows * kHalf}};
};

TEST(GpuRestoreTest, EachByteCrossesOnceAndNoneComesBack) {
  static_assert(Halves::kRows * Halves::kHalf > kCopyPiece);
  OnRanks(1, [](const LocalRank& local) {
    const std::vector<LiveSlice> needs = {{WholeTensor("w", {Halves::kRows, Halves::kColumns}),
                                           at::empty({Halves::kRows * Halves::kColumns}, local.device)}};
    Halves source;
    TakeCounts();
    CopyPieces(FillPlan(SlicesOf(needs)).Take(source.slices()), source, needs, Mesh(Layout(), 0));
    const stand_in::Counts counts = TakeCounts();
    EXPECT_EQ(counts.bytes_uploaded, needs[0].data.nbytes());
    EXPECT_EQ(counts.bytes_downloaded, 0);
    EXPECT_TRUE(needs[0].data.cpu().equal(at::arange(needs[0].data.numel(), at::kFloat)));
  });
}

TEST(AllCoresTest, AGpuRankBorrowsItsCoresAndACpuRankDoesNot) {
  OnRanks(1, [](const LocalRank& local) {
    for (const at::Device device : {local.device, at::Device(at::kCPU)}) {
      const AllCores all_cores(device);
      EXPECT_EQ(at::get_num_threads(), device.is_cpu() ? 1 : CountOwnCpus());
    }
  });
}

}  // namespace
}  // namespace muster
