// The ways to extend the model: another loss, and a branch with no backward of its own.

#include "tests/worker/engine/train/fixtures.h"
#include "worker/engine/model/autograd_branch.h"
#include "worker/engine/model/layers.h"

namespace muster {
namespace {

// Half the square of the one row's summed log-probability, so a token's weight depends on the rest of its row.
LossValue SquaredRowLoss(const at::Tensor& log_probs_N, const TokenBatch& /*rows*/) {
  const at::Tensor sum = log_probs_N.sum(0, /*keepdim=*/true);
  return {sum.square().to(at::kDouble) / 2, -sum.expand_as(log_probs_N).contiguous()};
}

TEST(LossTest, ALossOfWholeRowsFollowsTheChainRule) {
  TrainConfig config = SmallJob();
  config.batch.global_batch = config.batch.micro_batch = 1;
  const Experiment plain{.config = config, .rows = RandomRows(config), .steps = 1};
  const Trace entropy = RunExperiment(plain, {});
  const auto targets = static_cast<double>(plain.rows.measure(0).targets);
  const double summed = entropy.steps[0].loss * targets;

  Experiment squared = plain;
  squared.config.loss = {.compute = SquaredRowLoss, .of_rows = true};
  const Trace trace = RunExperiment(squared, {.tensor = 2});
  EXPECT_NEAR(trace.steps[0].loss, summed * summed / 2, 1e-5 * trace.steps[0].loss);
  for (const auto& [name, gradient] : trace.gradients) {
    EXPECT_LT(LargestDifference(gradient, entropy.gradients.at(name), summed * targets), 1e-5 * summed * targets)
        << name;
  }
}

TEST(AutogradBranchTest, AForwardAloneGivesTheGradientsOfTheFeedForward) {
  OnRanks(1, [](const LocalRank& /*local*/) {
    const TrainConfig config = SmallJob();
    const ModelDescription description(config.model);
    Mesh mesh(Layout(), 0);
    Bucket bucket({.holders = mesh.DenseHolders(), .tied = &mesh.alone()});
    const auto only_bucket = [&](const TensorSpec& /*tensor*/, bool /*trainable*/) -> Bucket& { return bucket; };
    const Scope scope{config.model, config.compute, mesh, description.Block(0).layers.back(), 0,
                      only_bucket,  "layers.#.mlp."};
    FeedForward by_hand(scope);
    AutogradBranch by_autograd({scope.Declare({"gate.weight", "up.weight"}), scope.Declare({"down.weight"})},
                               [](const at::Tensor& x_TH, at::TensorList weights, const Pass& /*pass*/) {
                                 const auto halves_TF = at::linear(x_TH, weights[0]).chunk(2, 1);
                                 return at::linear(at::silu(halves_TF[0]) * halves_TF[1], weights[1]);
                               });
    bucket.AllocateWeights(at::kCPU);
    bucket.AllocateForTraining(0);
    at::manual_seed(3);
    bucket.master().normal_(0, 0.3);
    const at::Tensor x_TH = at::randn({7, config.model.hidden});
    const at::Tensor dy_TH = at::randn_like(x_TH);

    const auto run = [&](Branch& branch) {
      const Pass pass;
      WeightGradients gradients(/*deferred=*/false);
      bucket.BeginStep({});
      const Branch::Result result = branch.forward(x_TH, pass, RecomputeMode::kNone);
      const at::Tensor dx_TH = result.backward(dy_TH.clone(), x_TH, gradients);
      return at::cat({result.output.flatten(), dx_TH.flatten(), bucket.shard_grad()});
    };
    const at::Tensor expected = run(by_hand);
    EXPECT_TRUE(at::allclose(run(by_autograd), expected, 1e-4, 1e-4));
  });
}

}  // namespace
}  // namespace muster
