#include "common/job/resolve_data.h"

#include <sys/stat.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/formats/data_files.h"
#include "tests/common/job/sample_files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

class MatchDataFilesTest : public testing::Test {
 protected:
  std::vector<std::string> Match(const std::string& entry) const {
    std::vector<std::string> names;
    for (const DataFile& file : Must(MatchDataFiles(dir_ / entry)))
      names.push_back(file.path.lexically_relative(dir_.path()));
    return names;
  }

  ScratchDir dir_;
};

TEST_F(MatchDataFilesTest, FoldersAndGlobsAreSortedAndSkipHiddenNames) {
  for (const char* name : {"d/b.txt", "d/a.jsonl", "d/sub/c.txt", "d/.DS_Store", "d/.git/x.txt"}) dir_.Write(name, "x");
  fs::create_directory_symlink(dir_ / "d", dir_ / "d/sub/loop");
  EXPECT_THAT(Match("d"), ElementsAre("d/a.jsonl", "d/b.txt", "d/sub/c.txt"));
  EXPECT_THAT(Match("d/"), ElementsAre("d/a.jsonl", "d/b.txt", "d/sub/c.txt"));
  EXPECT_THAT(Match("d/*.txt"), ElementsAre("d/b.txt"));
  EXPECT_THAT(Match("*/s?b/[a-c].txt"), ElementsAre("d/sub/c.txt"));
  EXPECT_THAT(Match("d/**/*.txt"), ElementsAre("d/b.txt", "d/sub/c.txt"));
}

TEST_F(MatchDataFilesTest, ANameThatExistsIsNoPattern) {
  dir_.Write("run [1]/a.txt", "x");
  dir_.Write("run 1/b.txt", "x");
  EXPECT_THAT(Match("run [1]/*.txt"), ElementsAre("run [1]/a.txt"));
}

TEST_F(MatchDataFilesTest, AMegatronPairCountsOnceUnderAnyName) {
  WriteMegatron<uint16_t>(dir_, "m/web.v2", TokenType::kU16, {{1}});
  for (const char* entry : {"m/web.v2", "m/web.v2.bin", "m/web.v2.idx", "m", "m/*"}) {
    EXPECT_THAT(Match(entry), ElementsAre("m/web.v2.bin")) << entry;
  }
}

TEST_F(MatchDataFilesTest, SaysWhatIsWrong) {
  for (const char* name : {"a.tar.gz", "a.xlsx", "half.bin"}) dir_.Write(name, "x");
  fs::create_directories(dir_ / "empty");
  fs::create_directories(dir_ / "links");
  fs::create_symlink(dir_ / "gone", dir_ / "links/shard.txt");
  ASSERT_EQ(mkfifo((dir_ / "pipe").c_str(), 0600), 0);
  for (const auto& [entry, fault] : {std::pair{"none.txt", "none.txt does not exist"},
                                     {"*.txt", "matches no file"},
                                     {"empty", "holds no files"},
                                     {"a.tar.gz", "unpack it"},
                                     {"a.xlsx", "convert it to JSONL"},
                                     {"half", "half.idx"},
                                     {"links", "shard.txt"},
                                     {"pipe", "not a regular file"}}) {
    EXPECT_THAT(MatchDataFiles(dir_ / entry), FailsWith(absl::StatusCode::kInvalidArgument, fault)) << entry;
  }
}

class ResolveDataTest : public testing::Test {
 protected:
  // Resolves a copy of `data_` for a model of that vocabulary.
  std::vector<std::string> Resolve(int vocab = 1 << 20) {
    resolved_ = data_;
    Diagnostics diagnostics;
    size_ = ResolveData(&resolved_, &diagnostics);
    CheckTokenIds(resolved_, size_, vocab, &diagnostics);
    std::vector<std::string> lines;
    for (const auto& fault : diagnostics.list()) lines.push_back(absl::StrCat(fault.key, ": ", fault.message));
    return lines;
  }

  ScratchDir dir_;
  v1::DataSpec data_;
  v1::DataSpec resolved_;
  int size_ = 0;
};

TEST_F(ResolveDataTest, DefaultsToBytesAndNeedsNoFiles) {
  EXPECT_THAT(Resolve(257), IsEmpty());
  EXPECT_EQ(resolved_.tokenizer(), "bytes");
  EXPECT_EQ(resolved_.eod_id(), 256);
  EXPECT_EQ(size_, 257);
  EXPECT_THAT(Resolve(256), ElementsAre(AllOf(StartsWith("model.vocab"), HasSubstr("at least 257"))));
  data_.set_eod_id(300);
  EXPECT_THAT(Resolve(300), ElementsAre(StartsWith("data.eod_id: 300 is outside")));
}

TEST_F(ResolveDataTest, ReportsEveryFault) {
  data_.add_train(dir_.Write("a.txt", "a"));
  data_.add_train(dir_ / "b.txt");
  data_.add_eval(dir_ / "c.txt");
  data_.mutable_chat()->set_user("no place for it");
  data_.mutable_chat()->set_assistant("{content}{content}");
  data_.set_tokenizer(dir_.path());
  EXPECT_THAT(Resolve(),
              ElementsAre(StartsWith("data.train[1]"), StartsWith("data.eval[0]"), StartsWith("data.chat.user"),
                          StartsWith("data.chat.assistant"), HasSubstr("holds no tokenizer.json")));
  EXPECT_EQ(size_, 0);
}

TEST_F(ResolveDataTest, FindsTheEndTokenBesideTheTokenizer) {
  const fs::path file = dir_.Write("tokenizer.json", kTinyByteLevel);
  data_.set_tokenizer(dir_.path());
  EXPECT_THAT(Resolve(), ElementsAre(StartsWith("data.eod_id")));
  EXPECT_EQ(resolved_.tokenizer(), file);
  EXPECT_EQ(size_, 70001);
  // Each outranks the one before.
  for (const auto& [name, content, id] : {std::tuple{"config.json", R"({"eos_token_id": [3, 4]})", 3},
                                          {"special_tokens_map.json", R"({"eos_token": {"content": "ab"}})", 4},
                                          {"tokenizer_config.json", R"({"eos_token": "<eos>"})", 12}}) {
    dir_.Write(name, content);
    EXPECT_THAT(Resolve(), IsEmpty());
    EXPECT_EQ(resolved_.eod_id(), id);
  }
  data_.set_eod_id(0);
  EXPECT_THAT(Resolve(), IsEmpty());
  EXPECT_EQ(resolved_.eod_id(), 0);
}

TEST_F(ResolveDataTest, RefusesWhatTheEncoderLacksByName) {
  for (const auto& [from, to, fault] :
       {std::tuple{R"("type": "BPE")", R"("type": "WordPiece")", "the model WordPiece is not supported"},
        {R"("normalizer": null)", R"("normalizer": {"type": "BertNormalizer"})", "normalizer BertNormalizer"},
        {R"("ByteLevel", "add)", R"("UnicodeScripts", "add)", "pre-tokenizer UnicodeScripts"},
        {R"({"type": "ByteLevel"})", R"({"type": "CTC"})", "decoder CTC"},
        {R"("type": "BPE")", R"("type": "BPE", "dropout": 0.1)", "BPE dropout"},
        {R"("a b")", R"("a z")", R"(lacks the piece "z")"},
        {R"("a": 0)", R"("a": -1)", R"(id "-1" is out of range)"},
        {R"("merges")", "merges", "not valid JSON: line 8"}}) {
    data_.set_tokenizer(dir_.Write("t.json", absl::StrReplaceAll(kTinyByteLevel, {{from, to}})));
    EXPECT_THAT(Resolve(), ElementsAre(AllOf(StartsWith("data.tokenizer"), HasSubstr("t.json"), HasSubstr(fault))));
  }
  data_.set_tokenizer(dir_.Write("tokenizer.model", "version https://git-lfs and so on"));
  EXPECT_THAT(Resolve(), ElementsAre(HasSubstr("Git LFS pointer")));
}

TEST_F(ResolveDataTest, FindsAnIdOutsideTheVocabularyInATokenFile) {
  data_.add_train(WriteMegatron<int32_t>(dir_, "m", TokenType::kI32, {{1, 2}, {99, 3}}));
  EXPECT_THAT(Resolve(100), IsEmpty());
  EXPECT_THAT(Resolve(99), ElementsAre(AllOf(StartsWith("data.train[0]"), HasSubstr("m.bin holds the token id 99"))));
}

TEST_F(ResolveDataTest, ScansBothEndsOfALargeTokenFile) {
  std::vector<uint8_t> ids(5'000'000);
  ids.back() = 200;
  data_.add_train(WriteMegatron<uint8_t>(dir_, "m", TokenType::kU8, {ids}));
  EXPECT_THAT(Resolve(100), ElementsAre(HasSubstr("token id 200")));
}

TEST_F(ResolveDataTest, DoesNotGuessTheEndTokenOfTokenFiles) {
  data_.add_train(WriteMegatron<uint16_t>(dir_, "m", TokenType::kU16, {{1, 2}}));
  data_.set_reset_documents(true);
  EXPECT_THAT(Resolve(), ElementsAre(StartsWith("data.eod_id")));
}

TEST_F(ResolveDataTest, RefusesDamagedTokenFiles) {
  data_.add_train(WriteMegatron<uint16_t>(dir_, "m", TokenType::kU16, {{1, 2}, {3, 4}}));
  fs::resize_file(dir_ / "m.bin", 7);
  EXPECT_THAT(Resolve(), ElementsAre(HasSubstr("m.bin has 7 bytes")));
  fs::resize_file(dir_ / "m.idx", 50);
  EXPECT_THAT(Resolve(), ElementsAre(HasSubstr("too short for its 2 sequences")));
  dir_.Write("m.idx", std::string(100, 'x'));
  EXPECT_THAT(Resolve(), ElementsAre(HasSubstr("MMIDIDX")));
}

TEST_F(ResolveDataTest, TheTemplateIsTheTokenizersIfItHasOne) {
  data_.set_tokenizer(dir_.Write("tokenizer.json", kTinyByteLevel));
  data_.set_eod_id(12);
  EXPECT_THAT(Resolve(), IsEmpty());
  EXPECT_EQ(resolved_.chat().template_(), v1::CHAT_TEMPLATE_CHATML);
  data_.mutable_chat()->set_template_(v1::CHAT_TEMPLATE_MODEL);
  EXPECT_THAT(Resolve(), ElementsAre(HasSubstr("has no chat template")));
  data_.clear_chat();
  dir_.Write("tokenizer_config.json", R"x({"chat_template": [{"name": "default", "template": "strftime_now()"}]})x");
  EXPECT_THAT(Resolve(), IsEmpty());
  EXPECT_EQ(resolved_.chat().template_(), v1::CHAT_TEMPLATE_MODEL);
  EXPECT_THAT(resolved_.chat().date(), StartsWith("20"));
  data_.mutable_chat()->set_date("2025-02-30");
  EXPECT_THAT(Resolve(), ElementsAre(StartsWith("data.chat.date")));
  data_.clear_chat();
  data_.mutable_chat()->set_separator("");
  EXPECT_THAT(Resolve(), IsEmpty());
  EXPECT_EQ(resolved_.chat().template_(), v1::CHAT_TEMPLATE_CHATML);
}

}  // namespace
}  // namespace muster
