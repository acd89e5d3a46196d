// Raw files as people save them, and the cache of their tokens.
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <future>
#include <random>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "tests/common/job/sample_files.h"
#include "tests/worker/engine/data/data_fixture.h"
#include "worker/engine/data/chunk_reader.h"
#include "worker/engine/data/token_cache.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

class PrepareTest : public DataFixture {
 protected:
  std::vector<fs::path> CacheEntries() const {
    std::vector<fs::path> entries;
    for (fs::recursive_directory_iterator entry(options_.cache_dir), end; entry != end; ++entry) {
      if (entry.depth() == 1 && entry->is_directory()) entries.push_back(*entry);
    }
    return entries;
  }

  // Replaces the only file.
  void UseFile(const std::string& name, std::string_view bytes) {
    data_.clear_train();
    data_.clear_eval();
    AddFile(absl::StrCat(files_++, name), bytes);
  }

  int files_ = 0;
};

std::string Utf16Bytes(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST_F(PrepareTest, JsonlIsTheSameHoweverItWasSaved) {
  data_.set_column("body");
  const std::u16string wide = u"{\"body\": \"é\"}\r\n{\"body\": \"😀\"}\r\n";
  for (const std::string& bytes : std::vector<std::string>{
           "{\"body\": \"é\"}\n{\"body\": \"😀\"}\n", "\xEF\xBB\xBF{\"body\": \"é\"}\r\n\r\n  \n{\"body\": \"😀\"}",
           "\n{\"body\": \"\\u00e9\"}\n\xEF\xBB\xBF{\"body\": \"\\ud83d\\ude00\"}\n\n",
           " \t{\"body\": \"é\"} \r{\"body\": \"😀\"}\r", "{\"body\": \"é\"}\uFEFF{\"body\": \"😀\"}\n\uFEFF\r\n",
           R"({"a": [NaN, -Infinity], "b": "NaN\"}\\", "body": "é", "c": Infinity} {"body": "😀"})",
           Utf16Bytes(u"\uFEFF" + wide, false), Utf16Bytes(u"\uFEFF" + wide, true)}) {
    UseFile(".JSONL", bytes);
    EXPECT_THAT(AllTokens(), ElementsAre(0xC3, 0xA9, 256, 0xF0, 0x9F, 0x98, 0x80, 256)) << files_;
  }
}

TEST_F(PrepareTest, TextIsTheSameHoweverItWasSaved) {
  // The first line's ending straddles two blocks of the reader.
  const std::string line((1 << 16) - 1, 'a');
  const std::u16string wide = std::u16string(line.begin(), line.end()) + u"\r\n\r\n文 \r\n";
  Ids expected = BytesOf(line + "\n\n文 \n");
  expected.push_back(256);
  data_.set_seq_len(10000);
  for (const std::string& bytes : {line + "\r\n\r\n文 \r\n", "\uFEFF" + line + "\r\r文 \r", line + "\n\r\n文 \n",
                                   Utf16Bytes(u"\uFEFF" + wide, false), Utf16Bytes(u"\uFEFF" + wide, true)}) {
    UseFile("我的 语料/第 1 章.txt", bytes);
    EXPECT_TRUE(AllTokens() == expected) << files_;
  }
}

TEST_F(PrepareTest, Utf16WithNoMarkIsRefusedWithACommandThatConvertsIt) {
  UseFile(".txt", Utf16Bytes(u"文 a\r\n", false));
  const std::string message(Train().status().message());
  ASSERT_THAT(message, testing::HasSubstr("UTF-16 or UTF-32 with no byte order mark"));
  const std::vector<std::string> parts = absl::StrSplit(message, '`');
  ASSERT_THAT(parts, SizeIs(3));
  const std::string converted = dir_ / "converted.txt";
  const std::string command = absl::StrReplaceAll(parts[1], {{"NEW_FILE", converted}, {"FILE", data_.train(0)}});
  ASSERT_EQ(std::system(command.c_str()), 0) << command;  // NOLINT(bugprone-command-processor)
  UseFile(".txt", Must(ReadFile(converted)));
  EXPECT_THAT(AllTokens(), ElementsAre(0xE6, 0x96, 0x87, ' ', 'a', '\n', 256));
}

TEST_F(PrepareTest, RolesMayHaveCapitalsAndSpaces) {
  data_.set_seq_len(100);
  UseFile(".jsonl", R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})");
  const Row clean = Read(*Must(Train()), 0);
  UseFile(".jsonl", R"({"messages": [{"role": " user ", "content": "a"}, {"role": "Assistant", "content": "b"}]})");
  EXPECT_EQ(Read(*Must(Train()), 0), clean);
}

TEST_F(PrepareTest, SurrogatePairsSurviveTheEdgesOfBlocks) {
  std::u16string wide = u"\uFEFF";
  std::string text;
  for (int i = 0; i < 40000; ++i) {
    wide += u"😀";
    text += "😀";
  }
  UseFile(".txt", "\xEF\xBB\xBF" + text);
  const std::string fingerprint = Must(Train())->fingerprint();
  for (const bool big_endian : {false, true}) {
    UseFile(".txt", Utf16Bytes(wide, big_endian));
    EXPECT_EQ(Must(Train())->fingerprint(), fingerprint);
  }
}

TEST_F(PrepareTest, ThreadsAndCutsLeaveTheTokensAlone) {
  std::mt19937 random(1);
  const std::vector<std::string> parts = {"a", "b", "ab", " ", "  ", "\n", ":", "é", "<eos>", "</s>"};
  std::string text;
  while (text.size() < 20000) text += parts[random() % parts.size()];
  AddFile("a.txt", text);
  data_.set_seq_len(1000);
  data_.set_bos_id(-1);
  data_.set_eod_id(2);
  for (const std::string_view json : {kTinyByteLevel, kTinyFallback}) {
    data_.set_tokenizer(dir_.Write("t.json", json));
    Ids expected = Must(LoadTokenizer(data_.tokenizer()))->Encode(text);
    expected.push_back(2);
    for (const auto& [threads, chunk_bytes] : {std::pair{1, 1 << 20}, {1, 777}, {5, 1}}) {
      fs::remove_all(options_.cache_dir);
      options_.cpus.assign(threads, sched_getcpu());
      options_.chunk_bytes = chunk_bytes;
      EXPECT_EQ(AllTokens(), expected) << chunk_bytes;
    }
  }
}

TEST_F(PrepareTest, ALongDocumentInJsonlIsCutWithoutChangingItsTokens) {
  std::mt19937 random(1);
  std::string text;
  while (text.size() < 2'200'000) text += std::array{"a", "b", " ", "  ", ":"}[random() % 5];
  AddFile("a.jsonl", absl::StrCat(R"({"text": ")", text, "\"}"));
  data_.set_seq_len(10000);
  data_.set_eod_id(2);
  data_.set_tokenizer(dir_.Write("t.json", kTinyFallback));
  Ids expected = Must(LoadTokenizer(data_.tokenizer()))->Encode(text);
  expected.insert(expected.begin(), 1);
  expected.push_back(2);
  EXPECT_TRUE(AllTokens() == expected);
}

TEST_F(PrepareTest, ATextWithoutWordsIsStillCutIntoChunks) {
  const std::vector<DataFile> files = {{AddFile("genome.txt", std::string(1'100'000, 'A'))}};
  const auto bytes = Must(LoadTokenizer("bytes"));
  ChunkReader reader(files, *bytes, 1);
  const Chunk first = *Must(reader.Next());
  const Chunk second = *Must(reader.Next());
  EXPECT_EQ(first.text.size() + second.text.size() - second.context_bytes, 1'100'000);
  EXPECT_TRUE(second.ends_file);
}

TEST_F(PrepareTest, ABadRowIsReportedWithItsLine) {
  std::string good;
  for (int i = 0; i < 40; ++i) good += "{\"text\": \"fine\"}\n\n";
  options_.chunk_bytes = 50;
  options_.cpus.assign(4, sched_getcpu());
  for (const auto& [row, fault] :
       {std::pair{R"({"text": "cut)", "the JSON in"},
        {R"({'text': 1})", "the JSON is not valid at byte 2"},
        {R"({"text": "a"},)", R"("," is not a JSON object)"},
        {R"({"text": NaN, "id": 1})", R"("text" is a JSON null)"},
        {R"({"text": "\ud83d"})",
         R"(the JSON is not valid at byte 17, near "{\"text\": \"\\ud83d\"}" (invalid string: surrogate)"},
        {R"(["text"])", "the row is a JSON array"},
        {R"({"body": "a"})", R"(the row has no "text", and its keys are ["body"])"},
        {R"({"text": null, "id": 1})", R"("text" is a JSON null)"},
        {"{\"text\": \"caf\xE9\"}", "the byte 0xE9 is not UTF-8"},
        {R"({"messages": []})", "the conversation has no messages"},
        {R"({"messages": ["hi"]})", "message 1: it must look like"},
        {R"({"messages": [{"role": "\u001b[2J", "content": ""}]})", R"(message 1: its role is "\u001b[2J")"},
        {R"({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]})",
         "message 1: the tool call {} must look like"}}) {
    UseFile("rows.jsonl", absl::StrCat(good, row, "\n", good, "a later fault\n"));
    EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, absl::StrCat("rows.jsonl line 81: ", fault)));
  }
  EXPECT_THAT(CacheEntries(), IsEmpty());
}

TEST_F(PrepareTest, TextMustBeText) {
  options_.chunk_bytes = 1;
  std::string lines;
  for (int i = 0; i < 500; ++i) lines += "a line\n";
  UseFile("a.txt", lines + "caf\xE9\n" + lines);
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "a.txt line 501: the byte 0xE9"));
  UseFile("a.png", std::string("\x89PNG\r\n\x1A\n\0\0\0\r", 12));
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "it is not text"));
  UseFile("appended.txt", lines + Utf16Bytes(u"more\r\n", false));
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "appended.txt line 501: there is a zero byte"));
  UseFile("wide.txt", Utf16Bytes(u"\uFEFFa\r\nb\r\n\xD83Dz", false));
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "wide.txt line 3: U+D83D is not a character"));
  UseFile("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "git lfs pull"));
}

TEST_F(PrepareTest, ACachedCorpusIsNotTokenisedAgain) {
  AddFile("a.txt", "abcde");
  const Row row = Read(*Must(Train()), 0);
  options_.on_progress = [](int64_t, int64_t) { return false; };
  EXPECT_EQ(Read(*Must(Train()), 0), row);
}

TEST_F(PrepareTest, AChangedFileReplacesTheEntriesThatAreNotOpen) {
  const fs::path file = AddFile("a.txt", "abcde");
  const auto before = Must(Train());
  const auto time = fs::last_write_time(file);
  for (const char* text : {"fghij", "vwxyz"}) {
    // Longer than a tick of the kernel's clock.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    dir_.Write(file, text);
    fs::last_write_time(file, time);
    EXPECT_EQ(Read(*Must(Train()), 0).tokens, BytesOf({text, 4}));
    EXPECT_THAT(CacheEntries(), SizeIs(2));
  }
  EXPECT_EQ(Read(*before, 0).tokens, BytesOf("abcd"));
}

TEST_F(PrepareTest, AFileThatChangesMeanwhileIsNotCached) {
  AddFile("a.txt", "abcde");
  options_.on_progress = [&, written = false](int64_t, int64_t) mutable {
    if (!std::exchange(written, true)) dir_.Write("a.txt", "abcdef");
    return true;
  };
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kAborted, "changed"));
  EXPECT_THAT(CacheEntries(), IsEmpty());
}

TEST_F(PrepareTest, ADamagedEntryIsMadeAgain) {
  AddFile("a.txt", "abcde");
  const Ids tokens = AllTokens();
  for (const char* name : {"text", "summary"}) {
    fs::resize_file(CacheEntries().at(0) / name, 4);
    EXPECT_EQ(AllTokens(), tokens);
  }
}

TEST_F(PrepareTest, OneWorksWhileOthersWaitOrGiveUp) {
  AddFile("a.txt", "abcde");
  const v1::JobSpec spec = Resolved();
  PrepareOptions waiter = options_;
  std::future<absl::StatusOr<std::unique_ptr<Dataset>>> waiting;
  std::promise<void> is_waiting;
  // The first report comes with the lock held.
  options_.on_progress = [&](int64_t, int64_t total) {
    if (waiting.valid()) return true;
    EXPECT_EQ(total, 5);
    waiter.on_progress = [](int64_t, int64_t) { return false; };
    EXPECT_THAT(OpenTrainData(spec, waiter), FailsWith(absl::StatusCode::kCancelled, "cancelled"));
    waiter.on_progress = [&, told = false](int64_t, int64_t) mutable {
      if (!std::exchange(told, true)) is_waiting.set_value();
      return true;
    };
    waiting = std::async(std::launch::async, [&] { return OpenTrainData(spec, waiter); });
    EXPECT_EQ(is_waiting.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
    return true;
  };
  const auto worker = Must(Train());
  EXPECT_EQ(Read(*Must(waiting.get()), 0), Read(*worker, 0));
  EXPECT_THAT(CacheEntries(), SizeIs(1));
}

TEST_F(PrepareTest, CancellingLeavesNoDraft) {
  AddFile("a.txt", "abcde");
  options_.on_progress = [](int64_t, int64_t) { return false; };
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kCancelled, "cancelled"));
  EXPECT_THAT(CacheEntries(), IsEmpty());
}

TEST_F(PrepareTest, ATokenizerThatChangesWithinABlendIsLoadedAgain) {
  data_.set_tokenizer(dir_.Write("t.json", kTinyByteLevel));
  data_.set_eod_id(2);
  const std::vector<DataFile> first = {{dir_.Write("a.txt", "a")}};
  const std::vector<DataFile> second = {{dir_.Write("b.txt", "a")}};
  TokenCache cache(spec_, options_);
  EXPECT_EQ(*Must(cache.Open(first)).Text(0).data, 0);
  dir_.Write("t.json", kTinyFallback);
  EXPECT_EQ(*Must(cache.Open(second)).Text(0).data, 8);
}

TEST_F(PrepareTest, AFullDiskCostsOnlyTheEntryThatWasBeingMade) {
  fs::create_directory(options_.cache_dir);
  if (unshare(CLONE_NEWNS) != 0 || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
      mount("tmpfs", options_.cache_dir.c_str(), "tmpfs", 0, "size=16k") != 0) {
    GTEST_SKIP() << "mounting a small disk needs root";
  }
  const absl::Cleanup unmount = [&] { umount2(options_.cache_dir.c_str(), MNT_DETACH); };
  AddFile("kept.txt", "abcde");
  const v1::JobSpec kept = Resolved();
  const Row row = Read(*Must(Train()), 0);
  const std::vector<fs::path> entries = CacheEntries();

  // Each page more lets the writing get further, until at last the summary fits too.
  UseFile(".txt", std::string(9999, 'a'));
  int failures = 0;
  for (int pages = 4; !Train().ok(); ++pages) {
    ASSERT_LT(++failures, 20);
    EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kResourceExhausted, "No space left on device; the token cache"));
    EXPECT_EQ(CacheEntries(), entries);
    EXPECT_EQ(Read(*Must(OpenTrainData(kept, options_)), 0), row);
    const std::string size = absl::StrCat("size=", 4 * (pages + 1), "k");
    ASSERT_EQ(mount(nullptr, options_.cache_dir.c_str(), nullptr, MS_REMOUNT, size.c_str()), 0);
  }
  EXPECT_GE(failures, 5);
  EXPECT_THAT(AllTokens(), SizeIs(10000));
}

// A limit on the size of files stops the writing half way: by a signal, or with an error as a full disk does.
class PrepareDeathTest : public PrepareTest {
 protected:
  void PrepareWithLittleRoom(sighandler_t on_limit) {
    const rlimit little_room{4096, 4096};
    const rlimit no_core{0, 0};
    setrlimit(RLIMIT_FSIZE, &little_room);
    setrlimit(RLIMIT_CORE, &no_core);
    signal(SIGXFSZ, on_limit);
    _exit(Train().status().message().find("cannot write") != std::string::npos ? 3 : 4);
  }
};

TEST_F(PrepareDeathTest, AKillOrAFullDiskLeavesNothingThatIsTakenForAnEntry) {
  AddFile("a.txt", std::string(9999, 'a'));
  EXPECT_EXIT(PrepareWithLittleRoom(SIG_IGN), testing::ExitedWithCode(3), "");
  EXPECT_THAT(CacheEntries(), IsEmpty());
  EXPECT_EXIT(PrepareWithLittleRoom(SIG_DFL), testing::KilledBySignal(SIGXFSZ), "");
  EXPECT_THAT(CacheEntries(), SizeIs(1));
  EXPECT_THAT(AllTokens(), SizeIs(10000));
  EXPECT_THAT(CacheEntries(), SizeIs(1));
}

TEST_F(PrepareTest, EachDocumentStartsOnceAsTheTokenizerStartsIt) {
  data_.set_tokenizer(dir_.Write("t.json", kTinyFallback));
  data_.set_eod_id(2);
  options_.chunk_bytes = 1;
  AddFile("a.txt", "a b a b");
  AddFile("b.json", R"([{"text": "a"}, {"text": "b"}])");
  const Ids ids = AllTokens();
  EXPECT_EQ(ids.front(), 1);
  EXPECT_EQ(std::ranges::count(ids, 1), 3);
  data_.set_bos_id(-1);
  EXPECT_EQ(std::ranges::count(AllTokens(), 1), 0);
}

TEST_F(PrepareTest, AJsonArrayIsTheSameWhereverItsBlocksEnd) {
  const std::string_view array = "\n [{\"a\": \"]\\\\\",\n\"b\": [\"\\\"}\"]},\n {}\n]\n";
  for (size_t cut = 0; cut < array.size(); ++cut) {
    JsonArraySplitter splitter;
    std::string lines;
    Must(splitter.Append(array.substr(0, cut), false, lines));
    Must(splitter.Append(array.substr(cut), true, lines));
    EXPECT_EQ(lines, "{\"a\": \"]\\\\\",\t\"b\": [\"\\\"}\"]}\n{}\n") << cut;
  }
}

}  // namespace
}  // namespace muster
