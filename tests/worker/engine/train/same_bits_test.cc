// Fewer ranks give the bits of more, and hardware that does not is found.
#include "tests/worker/engine/train/fixtures.h"
#include "worker/engine/train/replay.h"
#include "worker/engine/train/state_checksum.h"

namespace muster {
namespace {

using testing::ElementsAre;

// The weights' digest, the hash of all losses and norms, and the bits of an evaluation. The last batch is short.
std::vector<int64_t> BitsOfRun(const TrainConfig& config, const Layout& layout) {
  const at::Tensor shared = SharedZeros({3}, at::kLong);
  int64_t* bits = shared.mutable_data_ptr<int64_t>();
  SampleSource rows = RandomRows(config, /*documents=*/true);
  rows.size = 2 * config.batch.global_batch + 2;
  WithTrainers(config, layout, [&](Trainer& trainer) {
    TakeStep(trainer, rows);
    EXPECT_FALSE(ComputeGradientsTwice(trainer, rows, /*swaps=*/true));
    trainer.Apply(trainer.AllReduceStep({}));
    TakeStep(trainer, rows);
    const std::vector<int64_t> own = {static_cast<int64_t>(WeightsDigest(trainer)), trainer.counters().history,
                                      std::bit_cast<int64_t>(trainer.Evaluate(rows).loss)};
    if (trainer.mesh().rank() == 0) std::ranges::copy(own, bits);
  });
  return {bits, bits + 3};
}

void ExpectSameBitsWhenShrunk(const TrainConfig& config, const Layout& full, std::initializer_list<int> sizes) {
  const std::vector<int64_t> expected = BitsOfRun(config, full);
  for (const int data : sizes) {
    Layout shrunk = full;
    shrunk.logical_data = std::exchange(shrunk.data, data);
    EXPECT_EQ(BitsOfRun(config, shrunk), expected) << data << " for " << full.data << " at ZeRO " << full.zero;
  }
}

TrainConfig SmallTiedJob() {
  TrainConfig config = SmallJob();
  config.model.layers = 2;
  config.model.tie_embeddings = true;
  config.batch.global_batch = 17;
  return config;
}

TEST(ShrinkTest, EveryZeroStageKeepsItsBits) {
  for (int zero = 0; zero <= 3; ++zero) ExpectSameBitsWhenShrunk(SmallTiedJob(), {.data = 3, .zero = zero}, {2, 1});
}

TEST(ShrinkTest, ZeroGroupsKeepTheirBits) {
  TrainConfig config = SmallTiedJob();
  config.optimizer.type = "lamb";
  ExpectSameBitsWhenShrunk(config, {.data = 4, .zero = 1, .zero_group = 2}, {3});
  config.compute.type = at::kBFloat16;
  ExpectSameBitsWhenShrunk(config, {.data = 4, .zero = 3, .zero_group = 2, .offload = true}, {3});
}

TEST(ShrinkTest, OtherAxesAndExpertsKeepTheirBits) {
  TrainConfig config = SmallTiedJob();
  ExpectSameBitsWhenShrunk(config, {.data = 3, .pipeline = 2, .zero = 1, .schedule = ScheduleKind::kZeroBubble}, {2});
  config.model.moe = SmallExperts();
  config.model.moe.balance_loss_weight = 0.01;
  ExpectSameBitsWhenShrunk(config, {.data = 2, .tensor = 2, .zero = 2, .sequence = true}, {1});
}

TEST(ShrinkTest, ContextRanksMuonAndARecipeKeepTheirBits) {
  TrainConfig config = SmallTiedJob();
  config.optimizer.type = "muon";
  for (const int zero : {0, 3}) ExpectSameBitsWhenShrunk(config, {.data = 3, .zero = zero}, {2});
  config.z_weight = 0.01;
  config.batch.ramp_from = 4;
  config.batch.ramp_steps = 2;
  config.model.moe = SmallExperts();
  config.model.moe.selection_bias = true;
  config.model.moe.bias_update_rate = 0.01;
  for (const int zero : {0, 2}) ExpectSameBitsWhenShrunk(config, {.data = 3, .zero = zero, .context = 2}, {2, 1});
}

// Who is suspected when `culprit` scales its gradients by a little: always by the same, or by more each time.
void ExpectSuspects(const Layout& layout, int culprit, bool erratic, const std::vector<int>& suspects) {
  WithTrainers(SmallTiedJob(), layout, [&](Trainer& trainer) {
    if (trainer.mesh().rank() == culprit) {
      trainer.mesh().audit().sabotage = [erratic, calls = 0](const at::Tensor& gradient) mutable {
        gradient.mul_(1 + 1e-6 * (erratic ? ++calls : 1));
      };
    }
    const std::optional<Corruption> found = ComputeGradientsTwice(trainer, RandomRows(SmallTiedJob()), /*swaps=*/true);
    ASSERT_TRUE(found);
    EXPECT_EQ(found->suspects, suspects);
  });
}

TEST(ReplayTest, AThirdComputationNamesTheCulprit) {
  ExpectSuspects({.data = 3, .zero = 2}, 1, /*erratic=*/false, {1});
  ExpectSuspects({.data = 3, .logical_data = 4}, 2, /*erratic=*/false, {2});
  ExpectSuspects({.data = 2}, 1, /*erratic=*/true, {1});
  ExpectSuspects({.pipeline = 2}, 1, /*erratic=*/true, {1});
}

TEST(ReplayTest, TwoThatAlwaysDisagreeAreBothSuspects) { ExpectSuspects({.data = 2}, 0, /*erratic=*/false, {0, 1}); }

TEST(StateChecksumTest, AnyFlippedBitIsFoundBeforeAnotherRankUsesIt) {
  TrainConfig config = SmallTiedJob();
  config.compute.type = at::kBFloat16;
  const SampleSource rows = RandomRows(config);
  WithTrainers(config, {.data = 2, .zero = 1}, [&](Trainer& trainer) {
    StateChecksum checksum;
    const auto step_is_flagged = [&] {
      trainer.ComputeGradients(rows);
      const StepReduction reduction = trainer.AllReduceStep({}, checksum.Flags(trainer));
      const bool flagged = StateChecksum::AreRaised(reduction.control_flags);
      if (!flagged) checksum.FollowUpdate(trainer, trainer.Apply(reduction));
      return flagged;
    };
    const Bucket& bucket = trainer.buckets().front();
    for (const at::Tensor& values :
         {bucket.master(), bucket.optimizer_state()[0], bucket.optimizer_state()[1], bucket.compute_copy()}) {
      trainer.StateChanged();
      checksum.Take(trainer);
      EXPECT_FALSE(step_is_flagged());
      EXPECT_FALSE(checksum.FindCorruption(trainer, /*thorough=*/true));
      if (trainer.mesh().rank() == 1) values.view(at::kByte)[4].bitwise_xor_(1);
      const std::optional<Corruption> found = checksum.FindCorruption(trainer, /*thorough=*/true);
      ASSERT_TRUE(found);
      EXPECT_THAT(found->suspects, ElementsAre(1));
      // The update finds a change in what only it reads, and the next step tells the others.
      EXPECT_TRUE(step_is_flagged() || (values.scalar_type() == at::kFloat && step_is_flagged()));
    }
  });
}

TEST(StateChecksumTest, StateThatOtherRanksUseIsCheckedFirst) {
  TrainConfig config = SmallTiedJob();
  for (const char* type : {"lamb", "muon"}) {
    config.optimizer.type = type;
    WithTrainers(config, {.data = 2}, [&](Trainer& trainer) {
      StateChecksum checksum;
      checksum.Take(trainer);
      if (trainer.mesh().rank() == 1) trainer.buckets().at(1).optimizer_state()[0][0] = 1;
      trainer.ComputeGradients(RandomRows(config));
      EXPECT_TRUE(StateChecksum::AreRaised(trainer.AllReduceStep({}, checksum.Flags(trainer)).control_flags));
    });
  }
}

}  // namespace
}  // namespace muster
