#include "worker/engine/data/dataset.h"

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/job/kept_samples.h"
#include "tests/common/job/sample_files.h"
#include "tests/worker/engine/data/data_fixture.h"
#include "worker/engine/data/data_tools.h"
#include "worker/engine/data/sample_order.h"

namespace muster {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using testing::UnorderedElementsAreArray;

constexpr auto kBadData = absl::StatusCode::kInvalidArgument;

class DatasetTest : public DataFixture {
 protected:
  // Records of two tokens, each starting with its own number.
  void AddNumberedRecords(int first, int count) {
    std::vector<int32_t> ids;
    for (int i = 0; i < 2 * count; ++i) ids.push_back(first + i / 2);
    AddEntry(WriteMegatron<int32_t>(dir_, absl::StrCat("from", first), TokenType::kI32, {ids}));
    data_.set_seq_len(1);
  }

  Ids Records(const Dataset& dataset, int64_t first, int64_t count) const {
    Ids records;
    for (int64_t i = 0; i < count; ++i) records.push_back(Read(dataset, first + i).tokens[0]);
    return records;
  }

  void Skip(int64_t first, int64_t last) {
    v1::SampleRange& range = *data_.add_skip();
    range.set_first(first);
    range.set_last(last);
  }
};

Ids Sequence(int count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

TEST_F(DatasetTest, PacksDocumentsAndDropsTheTail) {
  AddFile("a.txt", "abc");
  AddFile("b.jsonl", R"({"text": "de"})"
                     "\n"
                     R"({"id": 1, "text": "fghi"})"
                     "\n");
  const auto train = Must(Train());
  EXPECT_EQ(train->size(), std::nullopt);
  EXPECT_EQ(Read(*train, 0), (Row{{'a', 'b', 'c', 256}, {'b', 'c', 256, 'd'}, {0, 1, 2, 3}}));
  EXPECT_EQ(Read(*train, 1), (Row{{'e', 256, 'f', 'g'}, {256, 'f', 'g', 'h'}, {0, 1, 2, 3}}));
  EXPECT_EQ(Read(*train, 2), Read(*train, 0));
}

TEST_F(DatasetTest, PositionsRestartAfterEachEndToken) {
  AddEntry(WriteMegatron<uint16_t>(dir_, "m", TokenType::kU16, {{5, 7, 9}, {4, 9}, {8, 1}}));
  data_.set_seq_len(6);
  data_.set_eod_id(9);
  data_.set_reset_documents(true);
  EXPECT_EQ(Read(*Must(Train()), 0), (Row{{5, 7, 9, 4, 9, 8}, {7, 9, 4, 9, 8, 1}, {0, 1, 2, 0, 1, 0}}));
}

TEST_F(DatasetTest, TooLittleDataIsAnError) {
  AddFile("a.txt", "abc");
  EXPECT_THAT(Train(), FailsWith(kBadData, "lower data.seq_len to 3"));
  EXPECT_EQ(Must(Eval())->size(), 1);
  dir_.Write("a.txt", "");
  EXPECT_THAT(Train(), FailsWith(kBadData, "no text"));
  EXPECT_THAT(Eval(), FailsWith(kBadData, "data.eval"));
}

// Known fault: a resume in the second epoch goes back to the first epoch's order.
TEST_F(DatasetTest, AResumeSeesTheSameSamples) {
  AddNumberedRecords(0, 10);
  data_.set_shuffle(true);
  const Ids whole = Records(*Must(Train()), 0, 30);
  EXPECT_EQ(Records(*Must(Train()), 14, 16), Ids(whole.begin() + 14, whole.end()));
  std::set<Ids> orders = {Sequence(10)};
  for (auto epoch = whole.begin(); epoch != whole.end(); epoch += 10) {
    EXPECT_THAT(Ids(epoch, epoch + 10), UnorderedElementsAreArray(Sequence(10)));
    orders.emplace(epoch, epoch + 10);
  }
  spec_.set_seed(7);
  orders.insert(Records(*Must(Train()), 0, 10));
  EXPECT_EQ(orders.size(), 5);
}

// Known fault: a change of size skips or repeats samples.
TEST_F(DatasetTest, EverySampleIsUsedOnceWhileTheLayoutShrinks) {
  AddNumberedRecords(0, 72);
  data_.set_shuffle(true);
  const Ids reference = Records(*Must(Train()), 0, 72);
  Ids seen;
  for (const int ranks : {4, 4, 3, 3, 2, 2}) {
    spec_.mutable_parallel()->set_data(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      std::ranges::copy(Records(*Must(Train()), seen.size(), 12 / ranks), std::back_inserter(seen));
    }
  }
  EXPECT_EQ(seen, reference);
  EXPECT_THAT(seen, UnorderedElementsAreArray(Sequence(72)));
}

TEST_F(DatasetTest, EpochsStartAndSkipsSetTheSamples) {
  AddNumberedRecords(0, 10);
  spec_.mutable_train()->set_epochs(1.55);
  spec_.mutable_train()->set_global_batch(4);
  data_.set_start_sample(2);
  Skip(0, 2);
  Skip(5, 7);
  Skip(14, std::numeric_limits<int64_t>::max());
  const auto train = Must(Train());
  ASSERT_EQ(train->size(), 8);
  EXPECT_THAT(Records(*train, 0, 8), ElementsAre(3, 4, 8, 9, 0, 1, 2, 3));
  EXPECT_EQ(TotalSteps(spec_, *train), 2);
  EXPECT_EQ(Read(*Must(Eval()), 0).tokens[0], 0);
  data_.set_start_sample(15);
  EXPECT_THAT(Train(), FailsWith(kBadData, "leave no sample"));
}

TEST_F(DatasetTest, EpochsAreReadAsDecimals) {
  AddNumberedRecords(0, 100);
  spec_.mutable_train()->set_epochs(0.29);
  const auto train = Must(Train());
  EXPECT_EQ(train->size(), 29);
  EXPECT_EQ(TotalSteps(spec_, *train), 2);
}

TEST_F(DatasetTest, EachCorpusOfABlendKeepsItsOwnEpochs) {
  AddNumberedRecords(0, 3);
  AddNumberedRecords(100, 10);
  data_.add_weights(3);
  data_.add_weights(1);
  data_.set_shuffle(true);
  std::map<int32_t, int> uses;
  for (const int32_t record : Records(*Must(Train()), 0, 40)) ++uses[record];
  EXPECT_EQ(uses.size(), 13);
  for (const auto& [record, count] : uses) EXPECT_EQ(count, record < 100 ? 10 : 1) << record;
}

TEST_F(DatasetTest, AHeldOutFractionIsNeverTrainedOnAndFollowsTheSeed) {
  AddNumberedRecords(0, 53);
  data_.clear_eval();
  spec_.mutable_train()->set_epochs(2);
  std::set<Ids> splits;
  for (const auto& [fraction, held, seed] : {std::tuple{0.1, 5, 1}, {0.1, 5, 2}, {0.001, 1, 1}, {0.999, 52, 1}}) {
    data_.set_eval_fraction(fraction);
    spec_.set_seed(seed);
    data_.set_shuffle(false);
    ASSERT_EQ(Must(Eval())->size(), held);
    ASSERT_EQ(Must(Train())->size(), 2 * (53 - held));
    const Ids eval = *splits.insert(Records(*Must(Eval()), 0, held)).first;
    Ids rest;
    std::ranges::set_difference(Sequence(53), eval, std::back_inserter(rest));
    EXPECT_EQ(Records(*Must(Train()), 0, 53 - held), rest);
    data_.set_shuffle(true);
    EXPECT_THAT(Records(*Must(Train()), 53 - held, 53 - held), UnorderedElementsAreArray(rest));
    EXPECT_EQ(Records(*Must(Eval()), 0, held), eval);
  }
  EXPECT_EQ(splits.size(), 4);
}

TEST_F(DatasetTest, EachCorpusOfABlendHoldsItsShareOut) {
  AddNumberedRecords(0, 10);
  AddNumberedRecords(100, 20);
  data_.clear_eval();
  data_.set_eval_fraction(0.1);
  data_.add_weights(1);
  data_.add_weights(1);
  const Ids eval = Records(*Must(Eval()), 0, *Must(Eval())->size());
  EXPECT_THAT(eval, ElementsAre(testing::Lt(10), testing::Ge(100), testing::Ge(110)));
  EXPECT_THAT(Records(*Must(Train()), 0, 80), testing::Each(testing::Not(testing::AnyOfArray(eval))));
  AddNumberedRecords(200, 1);
  data_.add_weights(1);
  EXPECT_THAT(Train(), FailsWith(kBadData, "gives one record"));
}

// Known fault: uneven evaluation data is padded with repeats.
TEST_F(DatasetTest, EvaluationCountsEachTokenOnce) {
  AddFile("a.txt", "abc");
  data_.set_shuffle(true);
  for (int seq_len = 1; seq_len <= 5; ++seq_len) {
    data_.set_seq_len(seq_len);
    EXPECT_THAT(AllTokens(), ElementsAre('a', 'b', 'c', 256)) << seq_len;
  }
  data_.set_seq_len(1);
  EXPECT_EQ(Must(Eval())->size(), 3);
  spec_.mutable_eval()->set_max_rows(2);
  EXPECT_EQ(Must(Eval())->size(), 2);
}

// Known faults: the end token is masked with the padding, ids wrap in 16 bits, and offsets overflow.
TEST_F(DatasetTest, TheEndTokenIsATarget) {
  AddFile("a.txt", "xab");
  data_.set_seq_len(5);
  EXPECT_EQ(Read(*Must(Eval()), 0), (Row{{'x', 'a', 'b'}, {'a', 'b', 256}, {0, 1, 2}}));
}

TEST_F(DatasetTest, LargeIdsReadBackUnchanged) {
  data_.set_tokenizer(dir_.Write("t.json", kTinyByteLevel));
  data_.set_eod_id(12);
  AddFile("a.txt", "a<far>");
  AddEntry(WriteMegatron<int32_t>(dir_, "m", TokenType::kI32, {{70000, 1}}));
  AddFile("b.txt", "b");
  EXPECT_THAT(AllTokens(), ElementsAre(0, 70000, 12, 70000, 1, 1, 12));
  data_.set_tokenizer("bytes");
  data_.set_eod_id(70000);
  EXPECT_EQ(AllTokens().back(), 70000);
}

TEST_F(DatasetTest, ReadsASequencePastFourGibibytes) {
  AddEntry(WriteMegatron<uint16_t>(dir_, "m", TokenType::kU16, {{1, 2, 3}, {4, 65535}}, int64_t{5} << 30));
  EXPECT_THAT(AllTokens(), ElementsAre(1, 2, 3, 4, 65535));
}

TEST_F(DatasetTest, ReadsARecordPastFourGibibytes) {
  constexpr int64_t kZeros = 1'500'000'000;
  const std::string prefix = WriteMegatron<int32_t>(dir_, "m", TokenType::kI32, {{0}, {1, 2, 3, 4, 5}}, 4 * kZeros - 4);
  // The first sequence grows over the hole.
  std::fstream(prefix + ".idx", std::ios::in | std::ios::out | std::ios::binary).seekp(34)
      << AsBytes<int32_t>({kZeros});
  AddEntry(prefix);
  EXPECT_THAT(Read(*Must(Train()), kZeros / 5).labels, ElementsAre(2, 3, 4, 5));
}

TEST_F(DatasetTest, AnIdOutsideTheVocabularyNamesItsFile) {
  AddEntry(WriteMegatron<int64_t>(dir_, "m", TokenType::kI64, {{1, 2, 3, 4, (int64_t{1} << 32) + 1}}));
  spec_.mutable_model()->set_vocab(10);
  const auto train = Must(Train());
  EXPECT_THAT([&] { Read(*train, 0); },
              ThrowsMessage<std::runtime_error>(HasSubstr("m.bin holds the token id 4294967297")));
}

TEST_F(DatasetTest, TheFingerprintFollowsTheTokens) {
  const auto fingerprint = [&](const std::string& folder, std::string_view text, uint16_t id) {
    data_.clear_train();
    AddFile(folder + "/a.txt", text);
    AddEntry(WriteMegatron<uint16_t>(dir_, folder + "/m", TokenType::kU16, {{1, id}}));
    return Must(Train())->fingerprint();
  };
  const std::string first = fingerprint("here", "abcdef", 2);
  EXPECT_EQ(fingerprint("moved", "abcdef", 2), first);
  EXPECT_NE(fingerprint("text", "abcdeg", 2), first);
  EXPECT_NE(fingerprint("ids", "abcdef", 3), first);
}

TEST_F(DatasetTest, ShowsTheSamplesOfAStep) {
  AddFile("a.txt", "abcdefg");
  const std::string second = AddFile("b.txt", "hijklm");
  spec_.mutable_train()->set_epochs(2);
  spec_.mutable_train()->set_global_batch(3);
  Skip(0, 0);
  v1::ShowDataRequest request;
  *request.mutable_spec() = Resolved();
  request.set_cache_dir(options_.cache_dir);
  const auto show = [&](int64_t step) {
    request.set_step(step);
    return ShowData(request);
  };
  EXPECT_EQ(Must(show(1)).samples(0).text(), "fg<eod>h");
  const v1::ShowDataResult last = Must(show(2));
  ASSERT_EQ(last.samples_size(), 2);
  EXPECT_EQ(last.samples(1).sample(), 5);
  EXPECT_EQ(last.samples(1).epoch(), 1);
  EXPECT_EQ(last.samples(1).record(), 2);
  EXPECT_EQ(last.samples(1).file(), second);
  EXPECT_THAT(last.samples(1).labels(), ElementsAre('k', 'l', 'm', 256));
  EXPECT_THAT(show(3), FailsWith(kBadData, "from 1 to 2"));
}

TEST(SampleOrderTest, PermutesEverySize) {
  for (const int size : {1, 2, 3, 63, 64, 65, 257, 1000}) {
    Ids places;
    for (int i = 0; i < size; ++i) places.push_back(Permute(i, size, ShuffleKey(1, 0, size)));
    std::ranges::sort(places);
    EXPECT_EQ(places, Sequence(size));
  }
}

TEST(SampleOrderTest, EachRecordIsEquallyLikelyAtEachPlace) {
  std::map<std::pair<int, int64_t>, int> counts;
  for (int epoch = 0; epoch < 2000; ++epoch) {
    for (int i = 0; i < 5; ++i) ++counts[{i, Permute(i, 5, ShuffleKey(1234, 0, epoch))}];
  }
  EXPECT_EQ(counts.size(), 25);
  // Four deviations of a binomial with n = 2000 and p = 0.2.
  for (const auto& [cell, count] : counts) EXPECT_NEAR(count, 400, 72);
}

// Checkpoints hold only a cursor, so a change here would silently reorder the data of every resumed job.
TEST(SampleOrderTest, TheOrderIsTheSameInEveryRelease) {
  Ids places;
  for (int i = 0; i < 10; ++i) places.push_back(Permute(i, 10, ShuffleKey(1234, 0, 0)));
  EXPECT_THAT(places, ElementsAre(4, 1, 8, 9, 2, 6, 5, 3, 7, 0));
  EXPECT_EQ(Permute(5'000'000'000, 10'000'000'000, ShuffleKey(1234, 1, 2)), 5144464291);
}

TEST(SampleOrderTest, ABlendKeepsItsSharesAtEveryLength) {
  const std::vector<double> weights = {5, 0.01, 2, 1.99, 1};
  const Blend blend(weights);
  std::vector<int64_t> counts(weights.size());
  for (int64_t sample = 0; sample < 3000; ++sample) {
    const Blend::Draw draw = blend.At(sample);
    ASSERT_EQ(draw.index, counts[draw.corpus]++);
    for (size_t i = 0; i < weights.size(); ++i) ASSERT_NEAR(counts[i], (sample + 1) * weights[i] / 10, 1.5);
  }
  const Blend::Draw far = blend.At(1'000'000'000'000);
  EXPECT_NEAR(far.index, 1e11 * weights[far.corpus], 2);
}

TEST(SampleOrderTest, SkipsAgreeWithAPlainList) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    v1::DataSpec data;
    data.set_start_sample(random() % 10);
    Ids kept = Sequence(50);
    std::erase_if(kept, [&](int sample) { return sample < data.start_sample(); });
    for (int i = random() % 5; i > 0; --i) {
      v1::SampleRange& range = *data.add_skip();
      range.set_first(random() % 30);
      range.set_last(range.first() + random() % 8);
      std::erase_if(kept, [&](int sample) { return sample >= range.first() && sample <= range.last(); });
    }
    const KeptSamples samples(data);
    for (size_t i = 0; i < kept.size(); ++i) ASSERT_EQ(samples.SampleAt(i), kept[i]);
    for (int end = 0; end <= 50; ++end)
      ASSERT_EQ(samples.CountBelow(end), std::ranges::lower_bound(kept, end) - kept.begin());
  }
}

}  // namespace
}  // namespace muster
