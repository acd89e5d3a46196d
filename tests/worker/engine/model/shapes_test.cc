// tests/interop/test_families.py holds these parts to transformers. Here they meet the options that it leaves out.
#include "tests/worker/engine/model/shapes.h"

namespace muster {
namespace {

TEST(ShapesTest, NoLayoutChangesTheirGradients) {
  // On four tensor ranks, two hold each head of keys.
  const std::vector<std::pair<Layout, RecomputeMode>> ways = {
      {{.tensor = 4, .sequence = true, .micro_batch_pieces = 2}, RecomputeMode::kSelective},
      {{.data = 2, .pipeline = 2, .zero = 3, .schedule = ScheduleKind::kZeroBubble}, RecomputeMode::kFull}};
  for (const auto& [name, model] : NewerShapes()) {
    for (const auto& [layout, recompute] : ways) {
      Experiment experiment{.config = SmallJob(), .steps = 1};
      experiment.config.model = model;
      experiment.config.compute.recompute = recompute;
      experiment.rows = RandomRows(experiment.config, /*documents=*/true);
      const Trace trace = RunExperiment(experiment, layout);
      experiment.config.compute.recompute = RecomputeMode::kNone;
      EXPECT_TRUE(Matches(trace, experiment)) << name << " on " << layout.tensor << " tensor ranks";
    }
  }
}

TEST(ShapesTest, AdaptersOfLatentAttentionGetTheSameGradientsOnTensorRanks) {
  Experiment experiment{.config = SmallJob(), .steps = 3};
  Architecture& model = experiment.config.model = NewerShapes().at("latent");
  model.tuning = {.rank = 3, .scale = 2, .dropout = 0.1};
  for (const char* map : {"q_a", "q_b", "kv_a", "kv_b"}) {
    model.tuning.targets.insert(std::string("layers.#.attention.") + map + ".weight");
  }
  experiment.rows = RandomRows(experiment.config, /*documents=*/true);
  EXPECT_TRUE(Matches(RunExperiment(experiment, {.tensor = 2}), experiment));
}

TEST(ShapesTest, LongropeFollowsEachDocumentsOwnLength) {
  const auto loss_of = [](const std::vector<int32_t>& lengths, const std::vector<double>& long_factors) {
    Experiment experiment{.config = SmallJob(), .steps = 1};
    Architecture& model = experiment.config.model = NewerShapes().at("norms_after");
    model.rope_scaling->long_factors = long_factors;
    // Only the first document is supervised.
    experiment.rows = RowsMadeBy([&](int64_t /*number*/) {
      Row row;
      for (const int32_t length : lengths) {
        const bool first = row.tokens.empty();
        for (int32_t position = 0; position < length; ++position) {
          row.tokens.push_back(position + 1);
          row.labels.push_back(first ? position : -1);
          row.positions.push_back(position);
        }
      }
      return row;
    });
    return RunExperiment(experiment, Layout()).steps[0].loss;
  };
  EXPECT_EQ(loss_of({4, 8}, {2, 7}), loss_of({4, 8}, {9, 9}));
  EXPECT_NE(loss_of({5, 4}, {2, 7}), loss_of({5, 4}, {9, 9}));
}

}  // namespace
}  // namespace muster
