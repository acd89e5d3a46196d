// Rows of any length are packed end to end, and learn what they would if each were padded.

#include "worker/engine/train/batch.h"

#include "tests/worker/engine/train/fixtures.h"

namespace muster {
namespace {

SampleSource Padded(const SampleSource& source, int64_t length) {
  return RowsMadeBy([=](int64_t number) {
    Row row = source.read(number);
    row.tokens.resize(length, 0);
    row.labels.resize(length, -1);
    while (std::ssize(row.positions) < length) row.positions.push_back(row.positions.back() + 1);
    return row;
  });
}

TEST(PackingTest, TheLossAndGradientsAreThoseOfPaddedRows) {
  TrainConfig dense = SmallJob();
  TrainConfig unfused = dense;
  unfused.model.attention_dropout = 0.1;
  unfused.model.learned_positions = true;
  TrainConfig sparse = dense;
  sparse.model.moe = SmallExperts();
  // Padding would come before second choices, but never before first ones.
  sparse.model.moe.top_k = 1;
  sparse.model.moe.normalize = false;
  sparse.model.moe.capacity_factor = 0.7;
  const std::vector<std::pair<TrainConfig, Layout>> cases = {
      {dense, {.data = 2, .pipeline = 2, .zero = 3, .micro_batch_pieces = 2}},
      {unfused, {.tensor = 2, .pipeline = 2, .sequence = true}},
      {sparse, {.data = 4, .expert = 2}}};
  for (const auto& [config, layout] : cases) {
    const SampleSource rows = RandomRows(config, /*documents=*/true);
    EXPECT_TRUE(Matches(RunExperiment({.config = config, .rows = rows}, layout),
                        {.config = config, .rows = Padded(rows, config.batch.seq_len)}));
  }
}

TEST(PackingTest, ABatchHoldsOnlyItsTokensWhateverTheLongestRowMayBe) {
  TrainConfig config = SmallJob();
  const SampleSource rows = RandomRows(config, /*documents=*/true);
  config.batch.seq_len = 1 << 24;
  Mesh mesh({}, 0);
  const Batch batch = ReadBatch(rows, 0, config.batch, mesh);
  int64_t tokens = 0, targets = 0;
  for (const std::vector<TokenBatch>& pieces : batch.micro_batches) {
    tokens += pieces[0].tokens_T.numel();
    targets += pieces[0].targets_N.numel();
  }
  EXPECT_EQ(tokens, batch.tokens);
  EXPECT_EQ(targets, batch.targets);
  EXPECT_LT(targets, tokens);
}

TEST(PackingTest, EveryRowIsUsedOnceAndTokensAreBalanced) {
  std::vector<int64_t> lengths;
  for (int row = 0; row < 63; ++row) lengths.push_back(static_cast<int64_t>(20 + RandomBits(5, row) % 700));
  const Layout layout{.data = 4, .micro_batch_pieces = 2};
  std::vector<int64_t> used, of_ranks, of_pieces;
  for (int rank = 0; rank < layout.data; ++rank) {
    of_ranks.push_back(0);
    for (const std::vector<int64_t>& piece : ShareRows(lengths, 8, layout, rank)) {
      used.insert(used.end(), piece.begin(), piece.end());
      of_pieces.push_back(0);
      for (const int64_t row : piece) of_pieces.back() += lengths[row];
      of_ranks.back() += of_pieces.back();
    }
  }
  std::ranges::sort(used);
  EXPECT_TRUE(std::ranges::equal(used, std::views::iota(0, 63)));
  EXPECT_EQ(of_pieces.size(), 16);
  EXPECT_LT(std::ranges::max(of_ranks), 1.02 * std::ranges::min(of_ranks));
  EXPECT_LT(std::ranges::max(of_pieces), 1.2 * std::ranges::min(of_pieces));
}

TEST(ReadAheadTest, TheNextStepReadsNothingAndABrokenRowFailsOnlyTheStepThatNeedsIt) {
  const TrainConfig config = SmallJob();
  WithTrainers(config, {}, [&](Trainer& trainer) {
    int reads = 0;
    SampleSource rows = RandomRows(config, /*documents=*/true);
    rows.read = [&, read = rows.read](int64_t row) {
      if (row == 25) throw std::runtime_error("row 25");
      ++reads;
      return read(row);
    };
    const auto step = [&] {
      reads = 0;
      trainer.ComputeGradients(rows);
      const int needed = reads;
      trainer.ReadAhead(rows);
      trainer.Apply(trainer.AllReduceStep({}));
      return needed;
    };
    EXPECT_EQ(step(), 11);
    // A rollback.
    trainer.counters().sample_cursor = 0;
    EXPECT_EQ(step(), 11);
    EXPECT_EQ(step(), 0);
    EXPECT_THAT(step, testing::ThrowsMessage<std::runtime_error>(testing::StrEq("row 25")));
  });
}

}  // namespace
}  // namespace muster
