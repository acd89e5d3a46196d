#include <cmath>

#include "tests/worker/engine/model/shapes.h"
#include "worker/engine/model/sampler.h"

namespace muster {
namespace {

TEST(DecodingTest, TheCacheGivesTheLogitsOfTheWholeSequence) {
  TrainConfig pangu = SmallJob();
  pangu.model.learned_positions = pangu.model.top_query = true;
  std::vector configs = {SmallJob(), pangu};
  for (const auto& [name, model] : NewerShapes()) configs.emplace_back(SmallJob()).model = model;
  for (const TrainConfig& config : configs) {
    WithTrainers(config, {}, [](Trainer& trainer) {
      const std::vector<int32_t> tokens = {0, 5, 52, 0, 17, 9, 30};
      KeyValueCache once;
      const at::Tensor expected = trainer.Logits(tokens, 0, once);
      KeyValueCache cache{.text_length = std::ssize(tokens)};
      std::vector<at::Tensor> parts;
      for (const auto& [first, count] : {std::pair{0, 3}, {3, 1}, {4, 2}, {6, 1}}) {
        parts.push_back(trainer.Logits(std::span(tokens).subspan(first, count), first, cache));
      }
      EXPECT_TRUE(at::allclose(at::cat(parts), expected, 1e-4, 1e-5));
    });
  }
}

std::vector<double> Shares(const SamplerOptions& options) {
  constexpr int kDraws = 4000;
  const at::Tensor logits = at::tensor({0.1, 0.4, 0.2, 0.3}).log();
  Sampler sampler(options);
  std::vector<double> shares(4);
  for (int i = 0; i < kDraws; ++i) shares[sampler.Next(logits)] += 1.0 / kDraws;
  return shares;
}

auto Near(const std::vector<double>& shares) { return testing::Pointwise(testing::DoubleNear(0.025), shares); }

TEST(SamplerTest, FollowsTemperatureTopKAndTopP) {
  OnRanks(1, [](const LocalRank& /*local*/) {
    EXPECT_THAT(Shares({}), Near({0.1, 0.4, 0.2, 0.3}));
    EXPECT_THAT(Shares({.temperature = 0.5}), Near({1.0 / 30, 16.0 / 30, 4.0 / 30, 9.0 / 30}));
    EXPECT_THAT(Shares({.temperature = 0}), Near({0, 1, 0, 0}));
    EXPECT_THAT(Shares({.top_k = 2}), Near({0, 4.0 / 7, 0, 3.0 / 7}));
    EXPECT_THAT(Shares({.top_p = 0.75}), Near({0, 4.0 / 9, 2.0 / 9, 3.0 / 9}));
    EXPECT_NE(Shares({.seed = 1}), Shares({.seed = 2}));
  });
}

TEST(SamplerTest, PenaltiesCountWhatWasGenerated) {
  const auto greedy = [](SamplerOptions options) {
    options.temperature = 0;
    Sampler sampler(options);
    std::vector<int32_t> tokens(5);
    for (int32_t& token : tokens) token = sampler.Next(at::tensor({2.5, 1.0, 0.0}));
    return tokens;
  };
  EXPECT_THAT(greedy({.frequency_penalty = 1}), testing::ElementsAre(0, 0, 1, 0, 1));
  EXPECT_THAT(greedy({.presence_penalty = 2}), testing::ElementsAre(0, 1, 0, 0, 0));
}

}  // namespace
}  // namespace muster
