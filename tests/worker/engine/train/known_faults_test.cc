// Ways in which other trainers have gone silently wrong, each with a small case and its right value.

#include <cmath>
#include <limits>

#include "tests/worker/engine/train/fixtures.h"

namespace muster {
namespace {

using Part = Trainer::Part;
using Tensors = std::map<std::string, at::Tensor>;

// A model whose blocks add nothing, so that its logits are the same at every position.
TrainConfig FixedLogitsJob(int64_t vocab, int64_t seq_len, int64_t global_batch) {
  TrainConfig config = SmallJob();
  config.model = {.layers = 2,
                  .hidden = 2,
                  .heads = 2,
                  .kv_heads = 2,
                  .head_dim = 2,
                  .ffn = 2,
                  .vocab = vocab,
                  .norm_eps = 1e-20,
                  .init_std = 0};
  config.batch = {.seq_len = seq_len, .global_batch = global_batch, .micro_batch = 1};
  config.optimizer = {};
  return config;
}

// Label i gets the loss `losses[i]`, and one more id takes the probability that is left.
void FixLosses(Trainer& trainer, const std::vector<double>& losses) {
  const at::Tensor probabilities = (-at::tensor(losses)).exp();
  const at::Tensor logits = at::cat({probabilities, 1 - probabilities.sum(0, true)}).log().to(at::kFloat);
  SetState(trainer,
           {{"embedding.weight", at::ones({logits.numel(), 2})}, {"head.weight", at::stack({logits, logits}, 1) / 2}});
}

// Replaces the reduced gradients, which are zero wherever `gradients` is silent, and finishes the step.
StepResult StepWithGradients(Trainer& trainer, const Tensors& gradients) {
  trainer.ComputeGradients(RandomRows(trainer.config()));
  for (const LiveSlice& live : trainer.Gradients(Part::kHeld)) live.data.zero_();
  Overwrite(trainer, trainer.Gradients(Part::kHeld), gradients);
  return trainer.Apply(trainer.AllReduceStep({}));
}

at::Tensor OfNorm(at::IntArrayRef shape, double norm) {
  return at::full(shape, norm / std::sqrt(c10::multiply_integers(shape)), at::kFloat);
}

bool Same(const Tensors& a, const Tensors& b) {
  return std::ranges::all_of(a, [&](const auto& entry) { return entry.second.equal(b.at(entry.first)); });
}

TEST(LossTest, IsTheMeanOverTokensNotOverMicroBatchesOrRanks) {
  for (const int data : {1, 2}) {
    WithTrainers(FixedLogitsJob(3, 3, 2), {.data = data}, [](Trainer& trainer) {
      FixLosses(trainer, {4, 1});
      EXPECT_NEAR(TakeStep(trainer, RowsOfLabels({{0, -1, -1}, {1, 1, 1}})).loss, 1.75, 1e-6);
    });
  }
}

TEST(LossTest, AShortLastBatchIsNotDividedByTheFullCount) {
  WithTrainers(FixedLogitsJob(3, 2, 2), {}, [](Trainer& trainer) {
    FixLosses(trainer, {4, 1});
    const SampleSource rows = RowsOfLabels(std::vector<std::vector<int32_t>>(5, {0, 1}));
    const StepResult first = TakeStep(trainer, rows);
    for (const int64_t targets : {4, 2}) {
      const StepResult later = TakeStep(trainer, rows);
      EXPECT_EQ(later.targets, targets);
      EXPECT_NEAR(later.loss, first.loss, 1e-6);
      EXPECT_NEAR(later.grad_norm, first.grad_norm, 1e-6);
    }
    EXPECT_EQ(trainer.counters().sample_cursor, 5);
  });
}

TEST(LossTest, NothingToSuperviseGivesNoNanAndAnEmptyStep) {
  TrainConfig config = FixedLogitsJob(2, 2, 2);
  config.optimizer = SmallJob().optimizer;
  WithTrainers(config, {.data = 2}, [](Trainer& trainer) {
    FixLosses(trainer, {2});
    const SampleSource rows = RowsOfLabels({{-1, -1}, {0, 0}, {-1, -1}, {-1, -1}});
    EXPECT_NEAR(TakeStep(trainer, rows).loss, 2, 1e-6);
    const Tensors before = WholeState(trainer);
    EXPECT_FALSE(TakeStep(trainer, rows).overflow);
    EXPECT_TRUE(Same(WholeState(trainer), before));
    EXPECT_EQ(trainer.counters().empty_steps, 1);
    EXPECT_EQ(trainer.counters().updates, 1);
  });
}

TEST(LossTest, AVocabularyThatTensorRanksDoNotDivideIsNotPadded) {
  WithTrainers(FixedLogitsJob(5, 2, 1), {.tensor = 2}, [](Trainer& trainer) {
    EXPECT_NEAR(TakeStep(trainer, RowsOfLabels({{4, 0}})).loss, 1.609438, 1e-6);
    EXPECT_EQ(WholeState(trainer).at("head.weight").size(0), 5);
  });
}

TEST(LossTest, AShardedSoftmaxSeesTheWholeVocabulary) {
  WithTrainers(FixedLogitsJob(4, 1, 1), {.tensor = 2}, [](Trainer& trainer) {
    FixLosses(trainer, {-std::log(0.1), -std::log(0.2), -std::log(0.3)});
    EXPECT_NEAR(TakeStep(trainer, RowsOfLabels({{3}})).loss, 0.916291, 1e-6);
  });
}

TEST(LossTest, UnevenEvaluationDataCountsEachTokenOnce) {
  for (const Layout& layout : {Layout{.data = 2, .zero = 3}, {.data = 4}, {.data = 2, .pipeline = 2}}) {
    WithTrainers(FixedLogitsJob(4, 1, 2), layout, [](Trainer& trainer) {
      FixLosses(trainer, {1, 2, 6});
      const Evaluation evaluation = trainer.Evaluate(RowsOfLabels({{0}, {1}, {2}}));
      EXPECT_NEAR(evaluation.loss, 3, 1e-6);
      EXPECT_EQ(evaluation.targets, 3);
    });
  }
}

// With nothing learnt, the head's gradient for an id is its probability less its share of the labels.
TEST(AccumulationTest, EveryMicroBatchReachesTheOptimizerAtEveryZeroStage) {
  for (const int zero : {0, 1, 2, 3}) {
    WithTrainers(FixedLogitsJob(2, 12, 4), {.data = 2, .zero = zero, .offload = true}, [](Trainer& trainer) {
      FixLosses(trainer, {-std::log(0.5)});
      std::vector<std::vector<int32_t>> rows;
      for (const int ones : {7, 8, 9, 12, 7, 8, 9, 12}) std::fill_n(rows.emplace_back(12, 0).begin(), ones, 1);
      for (int step = 0; step < 2; ++step) {
        TakeStep(trainer, RowsOfLabels(rows));
        EXPECT_NEAR(WholeGradients(trainer).at("head.weight")[0][0].item<double>() * 12, 3, 1e-5);
      }
    });
  }
}

TEST(AccumulationTest, APipelineScalesNoGradient) {
  Experiment experiment{.config = SmallJob(), .rows = RandomRows(SmallJob())};
  experiment.config.model.tie_embeddings = true;
  for (const Layout& layout : {Layout{.data = 2}, {.pipeline = 2}, {.pipeline = 3}, {.data = 2, .pipeline = 2}}) {
    EXPECT_TRUE(Matches(RunExperiment(experiment, layout), experiment));
  }
}

TEST(NormTest, ClippingUsesTheNormOfAllStages) {
  TrainConfig config = SmallJob();
  config.optimizer = {.beta1 = 0, .clip_norm = 1};
  WithTrainers(config, {.pipeline = 2}, [](Trainer& trainer) {
    const Tensors gradients = {{"embedding.weight", OfNorm({53, 20}, 3)}, {"head.weight", OfNorm({53, 20}, 4)}};
    EXPECT_NEAR(StepWithGradients(trainer, gradients).grad_norm, 5, 1e-6);
    const Tensors state = WholeState(trainer);
    EXPECT_NEAR(state.at("optimizer.m.embedding.weight").norm().item<double>(), 0.6, 1e-5);
    EXPECT_NEAR(state.at("optimizer.m.head.weight").norm().item<double>(), 0.8, 1e-5);
  });
}

TEST(NormTest, CopiesCountOnce) {
  TrainConfig config = SmallJob();
  config.model.tie_embeddings = true;
  for (const Layout& layout : {Layout{.pipeline = 2},
                               {.tensor = 2, .replicate_embedding = true},
                               {.data = 2},
                               {.data = 4, .zero = 2, .zero_group = 2}}) {
    WithTrainers(config, layout, [](Trainer& trainer) {
      const Tensors gradients = {{"embedding.weight", OfNorm({53, 20}, 3)},
                                 {"layers.1.mlp.up.weight", OfNorm({28, 20}, 4)}};
      EXPECT_NEAR(StepWithGradients(trainer, gradients).grad_norm, 5, 1e-6);
    });
  }
}

TEST(NormTest, ExpertsOnDifferentRanksAllCount) {
  TrainConfig config = SmallJob();
  config.model.moe = SmallExperts();
  for (const int tensor : {1, 2}) {
    WithTrainers(config, {.data = 2, .tensor = tensor, .expert = 2}, [](Trainer& trainer) {
      const Tensors gradients = {{"final_norm.weight", OfNorm({20}, 1)},
                                 {"layers.0.moe.experts.0.up.weight", OfNorm({12, 20}, 2)},
                                 {"layers.0.moe.experts.2.up.weight", OfNorm({12, 20}, 2)}};
      EXPECT_NEAR(StepWithGradients(trainer, gradients).grad_norm, 3, 1e-6);
    });
  }
}

// RunExperiment also fails unless all copies are bit-identical at the end.
TEST(ReplicaTest, ASharedKeyValueHeadAndItsNormStayIdenticalAndRight) {
  Experiment experiment{.config = SmallJob(), .rows = RandomRows(SmallJob())};
  experiment.config.model.kv_heads = 1;
  experiment.config.model.qk_norm = true;
  EXPECT_TRUE(Matches(RunExperiment(experiment, {.tensor = 2}), experiment));
}

TEST(ReplicaTest, DriftIsFoundAndTheOddOneOutIsNamed) {
  WithTrainers(SmallJob(), {.data = 3}, [](Trainer& trainer) {
    EXPECT_FALSE(FindDrift(trainer));
    if (trainer.mesh().rank() == 1) trainer.State(Part::kHeld).front().data.view(at::kInt)[7] += 1;
    const std::optional<Corruption> drift = FindDrift(trainer);
    ASSERT_TRUE(drift);
    EXPECT_EQ(drift->message, "embedding.weight differs between rank 1 and rank 0");
    EXPECT_EQ(drift->suspects, std::vector{1});
  });
}

TEST(ReplicaTest, InitialShardsEqualTheReferenceAndNoTwoAreAlike) {
  WithTrainers(SmallJob(), {.tensor = 2, .pipeline = 2}, [](Trainer& trainer) {
    Trainer reference(SmallJob(), {}, 0);
    reference.Allocate(at::kCPU);
    FillInitialState(reference, nullptr);
    const Tensors state = WholeState(trainer);
    EXPECT_TRUE(Same(state, WholeState(reference)));
    const at::Tensor& up = state.at("layers.0.mlp.up.weight");
    EXPECT_FALSE(up.chunk(2)[0].equal(up.chunk(2)[1]));
    EXPECT_FALSE(up.equal(state.at("layers.2.mlp.up.weight")));
    for (const LiveSlice& live : trainer.State(Part::kHeld)) {
      EXPECT_THAT(live.slice.name,
                  testing::Not(testing::HasSubstr(trainer.mesh().stage() == 0 ? "layers.2" : "layers.0")));
    }
  });
}

TEST(UpdateTest, OneInfinityOnOneRankSkipsTheStepEverywhere) {
  TrainConfig config = SmallJob();
  config.compute.type = at::kBFloat16;
  WithTrainers(config, {.data = 2, .pipeline = 2, .zero = 1}, [&](Trainer& trainer) {
    TakeStep(trainer, RandomRows(config));
    const Tensors before = WholeState(trainer);
    trainer.ComputeGradients(RandomRows(config));
    if (trainer.mesh().rank() == 3)
      trainer.Gradients(Part::kOwned).back().data[0] = std::numeric_limits<float>::infinity();
    EXPECT_TRUE(trainer.Apply(trainer.AllReduceStep({})).overflow);
    EXPECT_EQ(trainer.FindNonFinite(), "first on rank 3 in head.weight");
    EXPECT_TRUE(Same(WholeState(trainer), before));
    EXPECT_EQ(trainer.counters().skipped_steps, 1);
    EXPECT_EQ(trainer.counters().skipped_in_a_row, 1);
    EXPECT_EQ(TakeStep(trainer, RandomRows(config)).lr, config.optimizer.lr.At(1));
    EXPECT_EQ(trainer.counters().skipped_in_a_row, 0);
  });
}

TEST(UpdateTest, Fp16LowersAScaleThatOverflowsUntilItTrains) {
  TrainConfig config = SmallJob();
  config.compute.type = at::kHalf;
  config.optimizer.scaling = {.initial = 0x1p32, .factor = 2};
  WithTrainers(config, {.pipeline = 2}, [&](Trainer& trainer) {
    while (trainer.counters().updates == 0 && trainer.counters().step < 32) {
      const double expected = 0x1p32 / std::exp2(trainer.counters().step);
      EXPECT_EQ(TakeStep(trainer, RandomRows(config)).loss_scale, expected);
    }
    EXPECT_EQ(trainer.counters().updates, 1);
    EXPECT_GT(trainer.counters().skipped_steps, 5);
    EXPECT_EQ(trainer.counters().skipped_in_a_row, 0);
  });
}

TEST(UpdateTest, DecayGoesByRoleEvenWithinOneShard) {
  TrainConfig config = SmallJob();
  config.model.qk_norm = config.model.mlp_bias = true;
  config.optimizer = {.weight_decay = 0.1, .lr = {.peak = 0.1}};
  WithTrainers(config, {.data = 2, .zero = 3}, [](Trainer& trainer) {
    for (const LiveSlice& live : trainer.State(Part::kHeld)) live.data.fill_(IsWeight(live.slice) ? 1 : 0);
    trainer.StateChanged();
    StepWithGradients(trainer, {});
    for (const auto& [name, tensor] : WholeState(trainer)) {
      if (name.starts_with("optimizer.")) continue;
      EXPECT_TRUE(at::allclose(tensor, at::full_like(tensor, tensor.dim() == 2 ? 0.99 : 1.0), 1e-6)) << name;
    }
  });
}

// With both betas 0 and a gradient of ones, a weight moves by exactly the rate.
TEST(UpdateTest, TheRateFollowsTheUpdatesAcrossARestart) {
  TrainConfig config = SmallJob();
  config.optimizer = {.beta1 = 0, .beta2 = 0, .lr = {.peak = 1e-3, .floor = 1e-4, .decay_steps = 10}};
  WithTrainers(config, {}, [](Trainer& trainer) {
    trainer.counters() = {.step = 5, .updates = 5};
    for (const double rate : {5.5e-4, 4.10942e-4}) {
      SetState(trainer, {{"final_norm.weight", at::zeros({20})}});
      StepWithGradients(trainer, {{"final_norm.weight", at::ones({20})}});
      EXPECT_NEAR(WholeState(trainer).at("final_norm.weight")[0].item<double>(), -rate, 1e-9);
    }
  });
}

TEST(UpdateTest, LambMovesEachWholeTensorByTheRateTimesItsNorm) {
  TrainConfig config = SmallJob();
  config.optimizer.type = "lamb";
  WithTrainers(config, {.data = 2, .tensor = 2, .zero = 3}, [&](Trainer& trainer) {
    const Tensors before = WholeState(trainer);
    TakeStep(trainer, RandomRows(config));
    for (const auto& [name, after] : WholeState(trainer)) {
      if (name.starts_with("optimizer.")) continue;
      EXPECT_NEAR(((after - before.at(name)).norm() / before.at(name).norm()).item<double>(), 1e-3, 1e-6) << name;
    }
  });
}

TEST(ExpertTest, ExpertParallelismScalesNoGradient) {
  Experiment experiment{.config = SmallJob(), .rows = RandomRows(SmallJob())};
  experiment.config.model.moe = SmallExperts();
  experiment.config.model.moe.balance_loss_weight = 0.5;
  const Trace trace = RunExperiment(experiment, {.data = 2, .expert = 2});
  experiment.config.batch.micro_batch = 1;
  EXPECT_TRUE(Matches(trace, experiment));
}

TEST(ExpertTest, AnEvenRouterHasABalanceLossOfOneWithOrWithoutRecompute) {
  for (const RecomputeMode recompute : {RecomputeMode::kNone, RecomputeMode::kFull}) {
    TrainConfig config = SmallJob();
    config.model.moe = SmallExperts();
    config.model.moe.dense_layers = 2;
    config.model.moe.balance_loss_weight = 0.01;
    config.compute.recompute = recompute;
    WithTrainers(config, {.data = 2, .tensor = 2}, [&](Trainer& trainer) {
      SetState(trainer, {{"layers.2.moe.router.weight", at::zeros({4, 20})}});
      EXPECT_NEAR(TakeStep(trainer, RandomRows(config)).balance_loss, 1, 1e-6);
    });
  }
}

TEST(ExpertTest, IdleExpertsGetZeroGradientsAndHangNothing) {
  TrainConfig config = SmallJob();
  config.model.moe = {.experts = 4, .top_k = 1, .ffn = 12, .dense_layers = 2, .selection_bias = true};
  for (const Layout& layout : {Layout{.data = 2, .expert = 2}, {.data = 4, .expert = 2, .zero = 3}}) {
    WithTrainers(config, layout, [&](Trainer& trainer) {
      const at::Tensor bias = at::tensor({9.0F, 0.0F, 0.0F, 0.0F});
      SetState(trainer, {{"layers.2.moe.selection_bias", bias}});
      EXPECT_THAT(TakeStep(trainer, RandomRows(config)).expert_tokens, testing::ElementsAre(11 * 12, 0, 0, 0));
      const Tensors gradients = WholeGradients(trainer);
      EXPECT_GT(gradients.at("layers.2.moe.experts.0.down.weight").norm().item<double>(), 0);
      EXPECT_EQ(gradients.at("layers.2.moe.experts.3.down.weight").norm().item<double>(), 0);
      EXPECT_TRUE(WholeState(trainer).at("layers.2.moe.selection_bias").equal(bias));
    });
  }
}

TEST(ResumeTest, FourStepsEqualTwoAndTwoBitForBit) {
  TrainConfig config = SmallJob();
  config.model.moe = SmallExperts();
  WithTrainers(config, {.data = 2, .expert = 2, .zero = 1}, [&](Trainer& trainer) {
    const auto two_steps = [&] {
      for (int step = 0; step < 2; ++step) TakeStep(trainer, RandomRows(config));
      return WholeState(trainer);
    };
    const Tensors halfway = two_steps();
    const Counters counters = trainer.counters();
    const Tensors undisturbed = two_steps();
    SetState(trainer, halfway);
    trainer.counters() = counters;
    trainer.Evaluate(RowsOfLabels({std::vector<int32_t>(12, 1)}));
    EXPECT_TRUE(Same(two_steps(), undisturbed));
  });
}

// A packed row holds document A and then B, and only B is supervised.
TEST(DocumentTest, PackedDocumentsDoNotSeeEachOther) {
  const auto loss_of = [](Trainer& trainer, std::vector<int32_t> tokens, std::vector<int32_t> labels,
                          std::vector<int32_t> positions) {
    return trainer.Evaluate(RowsMadeBy([&](int64_t /*row*/) { return Row{tokens, labels, positions}; }, 1)).loss;
  };
  TrainConfig config = SmallJob();
  config.batch.seq_len = 5;
  WithTrainers(config, {}, [&](Trainer& trainer) {
    const double packed = loss_of(trainer, {1, 2, 7, 8, 9}, {-1, -1, 8, 9, 3}, {0, 1, 0, 1, 2});
    EXPECT_EQ(loss_of(trainer, {5, 2, 7, 8, 9}, {-1, -1, 8, 9, 3}, {0, 1, 0, 1, 2}), packed);
    EXPECT_NEAR(loss_of(trainer, {7, 8, 9, 0, 0}, {8, 9, 3, -1, -1}, {0, 1, 2, 3, 4}), packed, 1e-5);
    EXPECT_GT(std::abs(loss_of(trainer, {1, 2, 7, 8, 9}, {-1, -1, 8, 9, 3}, {0, 1, 2, 3, 4}) - packed), 1e-3);
  });
}

}  // namespace
}  // namespace muster
