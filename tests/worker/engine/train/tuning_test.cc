// Frozen weights, LoRA and DPO. The layout matrix has them under more layouts, and tests/interop has PEFT and TRL.

#include "tests/worker/engine/train/tuning.h"

#include <numbers>

namespace muster {
namespace {

std::map<std::string, at::Tensor> FirstGradients(const TrainConfig& config, const Layout& layout) {
  return RunExperiment({.config = config, .rows = RandomRows(config), .steps = 1}, layout).gradients;
}

TEST(FrozenTest, AFrozenWeightHasNoStateAndTheOthersLearnAsBefore) {
  TrainConfig config = SmallJob();
  config.model.tie_embeddings = config.model.qkv_bias = true;
  config.model.moe = SmallExperts();
  config.model.moe.dense_layers = 2;
  const auto all = FirstGradients(config, {});
  // Some are parts of one GEMM, and the first stage has nothing left.
  config.model.tuning.freeze = {"embedding.*", "layers.0.*", "layers.1.attention*",
                                "*.k.weight",  "*.v.bias",   "*.gate.*"};
  for (const Layout& layout : {Layout(), Layout{.data = 2, .tensor = 2, .expert = 2, .zero = 3},
                               Layout{.data = 2, .pipeline = 3, .zero = 1, .schedule = ScheduleKind::kZeroBubble}}) {
    const auto gradients = FirstGradients(config, layout);
    for (const auto& [name, expected] : all) {
      const auto names = [&](const std::string& glob) { return MatchesGlob(glob, name); };
      ASSERT_NE(gradients.contains(name), std::ranges::any_of(config.model.tuning.freeze, names)) << name;
      EXPECT_LT(gradients.contains(name) ? LargestDifference(gradients.at(name), expected, 1) : 0, 1e-6) << name;
    }
    EXPECT_EQ(Trainer(config, Layout(), 0).State(Trainer::Part::kHeld).size(), 3 * gradients.size());
  }
}

TEST(FrozenTest, NoBackwardRunsBelowWhatTrains) {
  TrainConfig config = SmallJob();
  config.model.tuning.freeze = {"embedding.*", "layers.[01].*", "layers.2.attention*"};
  WithTrainers(config, {.tensor = 2, .pipeline = 2, .stage_layers = {1, 2}}, [&](Trainer& trainer) {
    Timeline& timeline = trainer.mesh().timeline();
    SampleSource rows = RandomRows(config);
    rows.size = 1;
    timeline.StartRecording();
    trainer.ComputeGradients(rows);
    EXPECT_EQ(std::ranges::count(timeline.StopRecording(), Activity::kBackward, &Timeline::Span::activity),
              trainer.mesh().stage());
  });
  Mesh mesh({}, 0);
  Transformer model(config.model, config.compute, mesh);
  std::vector<size_t> layers_with_backward;
  for (const Unit& unit : model.stages().at(0))
    layers_with_backward.push_back(unit.layers.size() - unit.first_backward);
  EXPECT_THAT(layers_with_backward, testing::ElementsAre(0, 0, 0, 1, 2));
}

TEST(FrozenTest, TheChecksumIsTheSameInEveryLayoutAndTellsAnotherBase) {
  const at::Tensor memory = SharedZeros({3}, at::kLong);
  auto* sums = memory.mutable_data_ptr<int64_t>();
  Experiment lora{.config = SmallJob()};
  lora.config.model.tie_embeddings = true;
  UseLora(lora);
  const auto record = [&](int i, const Layout& layout) {
    WithTrainers(lora.config, layout,
                 [&](Trainer& trainer) { sums[i] = static_cast<int64_t>(FrozenChecksum(trainer).value()); });
  };
  record(0, {});
  lora.config.compute.type = at::kBFloat16;
  record(1, {.data = 2, .tensor = 2, .pipeline = 2, .zero = 1});
  ++lora.config.compute.seed;
  record(2, {});
  EXPECT_EQ(sums[0], sums[1]);
  EXPECT_NE(sums[0], sums[2]);
}

TEST(LoraTest, AFreshAdapterChangesNothing) {
  Experiment plain{.config = SmallJob(), .rows = RandomRows(SmallJob()), .steps = 1};
  Experiment lora = plain;
  UseLora(lora);
  lora.start = nullptr;
  EXPECT_EQ(RunExperiment(lora, {}).steps[0].loss, RunExperiment(plain, {}).steps[0].loss);
}

TEST(DpoTest, TheFirstLossIsLnTwoAndThenFalls) {
  Experiment experiment{.config = SmallJob(), .steps = 1};
  experiment.config.model.dropout = 0;
  UseDpo(experiment);
  WithTrainers(experiment.config, {.data = 2, .pipeline = 2}, [&](Trainer& trainer) {
    experiment.start(trainer);
    const StepResult first = TakeStep(trainer, experiment.rows);
    EXPECT_DOUBLE_EQ(first.loss, std::numbers::ln2);
    EXPECT_THAT(first.loss_details, testing::ElementsAre(0, 0));
    trainer.counters().sample_cursor = 0;
    const StepResult again = TakeStep(trainer, experiment.rows);
    EXPECT_LT(again.loss, first.loss);
    EXPECT_THAT(again.loss_details, testing::ElementsAre(testing::Gt(0), testing::Gt(0.5)));
  });
}

TEST(DpoTest, AFrozenHeadGivesTheSameGradientsInOnePass) {
  Experiment whole{.config = SmallJob(), .steps = 1};
  UseDpo(whole);
  Experiment frozen = whole;
  frozen.config.model.tuning.freeze = {"head.*"};
  const Trace expected = RunExperiment(whole, {});
  for (const auto& [name, gradient] : RunExperiment(frozen, {.tensor = 2}).gradients) {
    EXPECT_LT(LargestDifference(gradient, expected.gradients.at(name), 1), 1e-5) << name;
  }
}

}  // namespace
}  // namespace muster
