// Corpora and tokenizers that ask for far too much are refused, or dealt with, in little time and memory.
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/json.h"
#include "tests/common/job/sample_files.h"
#include "tests/worker/engine/data/data_fixture.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {
namespace {

std::string RepeatedText(std::string_view text, size_t times) {
  std::string result;
  while (times-- > 0) result += text;
  return result;
}

std::string RowOfText(std::string_view text) { return absl::StrCat(R"({"text": ")", text, "\"}\n"); }

class DataLimitsDeathTest : public DataFixture {
 protected:
  DataLimitsDeathTest() {
    data_.set_eod_id(12);
    options_.cpus = {sched_getcpu()};
  }

  void UseTokenizer(std::string_view from, std::string_view to) {
    data_.set_tokenizer(dir_.Write("t.json", absl::StrReplaceAll(kTinyByteLevel, {{from, to}})));
  }

  void UsePattern(std::string_view pattern) {
    UseTokenizer(R"({"type": "ByteLevel", "add_prefix_space": false})",
                 absl::StrCat(R"({"type": "Sequence", "pretokenizers": [{"type": "Split", "pattern": {"Regex": )",
                              JsonString(pattern),
                              R"(}}, {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]})"));
  }

  // Prepares the data in a process that has `mib` of memory and 20 s of CPU. `outcome` matches its status.
  void ExpectUnderCaps(rlim_t mib, const std::string& outcome) {
    EXPECT_EXIT(Prepare(mib), testing::ExitedWithCode(0), outcome);
  }

 private:
  void Prepare([[maybe_unused]] rlim_t mib) {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    // Earlier tests have left freed memory and stacks mapped.
    std::ifstream pages("/proc/self/statm");
    rlim_t mapped = 0;
    for (int field = 0; field < 6; ++field) pages >> mapped;
    const rlimit memory{mapped * getpagesize() + (mib << 20), RLIM_INFINITY};
    const rlimit seconds{20, 20};
    if (setrlimit(RLIMIT_DATA, &memory) != 0 || setrlimit(RLIMIT_CPU, &seconds) != 0) _exit(1);
#endif
    std::cerr << Train().status() << '\n';
    _exit(0);
  }
};

TEST_F(DataLimitsDeathTest, ALineIsNotReadPastItsLimit) {
  std::ofstream file(AddFile("a.jsonl", RowOfText("fine") + R"({"text": ")"), std::ios::app);
  const std::string block(1 << 20, 'a');
  for (int i = 0; i < 257; ++i) file << block;
  file.close();
  ExpectUnderCaps(900, "INVALID_ARGUMENT.*a.jsonl line 2: the line is longer than 256 MiB");
}

TEST_F(DataLimitsDeathTest, RowsAreRefusedBeforeTheyAreParsed) {
  const auto nested = [](int depth) {
    return absl::StrCat(R"({"text": "fine [[{", "more": )", std::string(depth - 1, '['), std::string(depth - 1, ']'),
                        "}");
  };
  AddFile("a.jsonl", nested(128));
  ExpectUnderCaps(128, "^OK");
  dir_.Write("a.jsonl", nested(129));
  ExpectUnderCaps(128, "INVALID_ARGUMENT.*line 1: the row is nested more than 128 deep");
  dir_.Write("a.jsonl", nested(5'000'000));
  ExpectUnderCaps(128, "INVALID_ARGUMENT.*line 1: the row is nested more than 128 deep");
  const std::string objects = RepeatedText("{},", 4'000'000);
  dir_.Write("a.jsonl", absl::StrCat(R"({"text": "fine", "more": [)", objects, "0]}"));
  ExpectUnderCaps(128, "INVALID_ARGUMENT.*line 1: the row has more than 4194304 values");
  dir_.Write("a.jsonl", absl::StrCat(R"([{"id": 1},)", objects, "0]"));
  ExpectUnderCaps(128, "INVALID_ARGUMENT.*row 1: the row has no");
}

TEST_F(DataLimitsDeathTest, AConversationHasALimit) {
  AddFile("a.jsonl",
          absl::StrCat(R"({"messages": [{"role": "user", "content": ")", std::string(17 << 20, 'a'), "\"}]}"));
  ExpectUnderCaps(256, "INVALID_ARGUMENT.*line 1: the conversation is longer than 16 MiB");
}

TEST_F(DataLimitsDeathTest, AGiantWordIsMergedInParts) {
  UseTokenizer("", "");
  AddFile("a.jsonl", RowOfText(std::string(8 << 20, 'a')));
  ExpectUnderCaps(192, "^OK");
}

TEST_F(DataLimitsDeathTest, ATextThatNoCutLeavesAloneIsStillCutAndKeptWhole) {
  // 512 letters end in a lone "a", which is "aa" once more follow. Digits are taken in threes like this.
  UsePattern("a{1,7}");
  const std::string text(1'500'000, 'a');
  AddFile("a.txt", text);
  ExpectUnderCaps(128, "^OK");
  data_.set_seq_len(10000);
  EXPECT_TRUE(Must(LoadTokenizer(data_.tokenizer()))->Decode(AllTokens()) == text + "<eos>");
}

TEST_F(DataLimitsDeathTest, ARunOfAccentsIsSortedQuickly) {
  UseTokenizer(R"("normalizer": null)", R"("normalizer": {"type": "NFC"})");
  AddFile("a.txt", "a b a b a" + RepeatedText("\u0301\u0316", 200'000));
  ExpectUnderCaps(128, "^OK");
}

TEST_F(DataLimitsDeathTest, APatternThatBacktracksIsStopped) {
  AddFile("a.jsonl", "");
  // Exponential in three ways, on many short runs; then quadratic by backtracking, and by scanning alone.
  const std::string short_runs = RepeatedText(std::string(19, 'a') + " ", 100);
  const std::string long_run(200'000, 'a');
  for (const auto& [pattern, text] : {std::pair<std::string, std::string>{"(a+)+[b:]|.", short_runs},
                                      {RepeatedText("(?:a|a)", 19) + "[b:]|.", short_runs},
                                      {RepeatedText("a?", 19) + "a{19}[b:]|.", short_runs},
                                      {"a*[ab]:|.", long_run},
                                      {"a*+[b:]|.", long_run}}) {
    SCOPED_TRACE(pattern);
    UsePattern(pattern);
    dir_.Write("a.jsonl", RowOfText("b") + RowOfText(text));
    ExpectUnderCaps(128, "INVALID_ARGUMENT.*a.jsonl line 2: the tokenizer's Split pattern .* backtracks too much");
  }
}

TEST_F(DataLimitsDeathTest, APatternsMemoryIsBounded) {
  UsePattern("(?:(a)|(b)|(c)|(d)|(e)|(f)|(g)|(h))+[x:]|.");
  AddFile("a.txt", std::string(1'000'000, 'a'));
  ExpectUnderCaps(640, "INVALID_ARGUMENT.*a.txt from line 1: .*heap limit");
}

TEST_F(DataLimitsDeathTest, PublishedPatternsPassOnLongRuns) {
  UsePattern(R"((?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
  AddFile("a.jsonl", RowOfText(std::string(1'000'000, ' ') + "a"));
  ExpectUnderCaps(128, "^OK");
  UsePattern(R"(\s+$)");
  dir_.Write("a.jsonl", RowOfText(std::string(3000, ' ') + "a"));
  ExpectUnderCaps(128, "^OK");
}

}  // namespace
}  // namespace muster
