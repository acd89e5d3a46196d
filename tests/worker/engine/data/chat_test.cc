#include "worker/engine/data/chat.h"

#include "tests/common/job/sample_files.h"
#include "tests/worker/engine/data/data_fixture.h"
#include "worker/engine/data/chat_prompt.h"
#include "worker/engine/data/data_tools.h"
#include "worker/engine/data/token_cache.h"

namespace muster {
namespace {

using testing::ElementsAre;

constexpr std::string_view kTwoAnswers =
    R"({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"},)"
    R"( {"role": "assistant", "content": "A"}, {"role": "user", "content": [{"type": "text", "text": "V"}]},)"
    R"( {"role": "assistant", "content": "B"}]})";

class ChatTest : public DataFixture {
 protected:
  // The first row as text, with its supervised stretches in brackets.
  std::string Marked() {
    data_.set_seq_len(400);
    const Row row = Read(*Must(Train()), 0);
    std::string text;
    bool inside = false;
    for (size_t t = 0; t < row.tokens.size(); ++t) {
      text += static_cast<char>(row.tokens[t]);
      if (inside != (row.labels[t] >= 0)) text += inside ? ']' : '[';
      inside = row.labels[t] >= 0;
      EXPECT_EQ(row.labels[t], inside ? row.tokens[t + 1] : -1);
    }
    return text;
  }

  void UseFormats(const char* user, const char* assistant) {
    data_.mutable_chat()->set_user(user);
    data_.mutable_chat()->set_assistant(assistant);
    data_.mutable_chat()->set_separator("");
  }

  static std::string Exchange(const std::string& question, const std::string& answer) {
    return R"({"messages": [{"role": "user", "content": ")" + question + R"("}, {"role": "assistant", "content": ")" +
           answer + "\"}]}\n";
  }
};

TEST_F(ChatTest, TheLossCoversEachAnswerAndItsEndMarker) {
  AddFile("chat.jsonl", kTwoAnswers);
  EXPECT_EQ(Marked(),
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n[A<|im_end|>]\n"
            "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n[B<|im_end|>]\n");
  data_.mutable_chat()->set_template_(v1::CHAT_TEMPLATE_HUNYUAN);
  EXPECT_EQ(Marked(),
            "<｜hy_begin▁of▁sentence｜>S<｜hy_User｜>U<｜hy_Assistant｜>[A<｜hy_eos｜>]"
            "<｜hy_User｜>V<｜hy_Assistant｜>[B<｜hy_eos｜>]");
  data_.mutable_chat()->set_template_(v1::CHAT_TEMPLATE_LLAMA3);
  data_.mutable_chat()->set_system("");
  EXPECT_THROW(Resolved(), std::runtime_error);
  data_.mutable_chat()->set_system("{content}:");
  data_.mutable_chat()->set_user("({content})");
  EXPECT_EQ(Marked(),
            "<|begin_of_text|>S:(U)<|start_header_id|>assistant<|end_header_id|>\n\n[A<|eot_id|>]"
            "(V)<|start_header_id|>assistant<|end_header_id|>\n\n[B<|eot_id|>]");
}

TEST_F(ChatTest, APlaceholderInAMessageStaysText) {
  AddFile("chat.jsonl", Exchange("{content}", "{content}"));
  UseFormats("{content}?", "={content}.");
  EXPECT_EQ(Marked(), "{content}?=[{content}.]");
}

TEST_F(ChatTest, PositionsRunOnPastAnEndToken) {
  data_.set_tokenizer(dir_.Write("t.json", kTinyByteLevel));
  data_.set_eod_id(12);
  data_.set_seq_len(7);
  data_.set_reset_documents(true);
  AddFile("chat.jsonl", Exchange("a", "ba"));
  UseFormats("{content}<eos>", ":{content}<eos>");
  EXPECT_EQ(Read(*Must(Train()), 0), (Row{{0, 12, 10, 1, 0, 12}, {-1, -1, 1, 0, 12, -1}, {0, 1, 2, 3, 4, 5}}));
}

TEST_F(ChatTest, TokensAreThoseOfTheWholeText) {
  data_.set_tokenizer(dir_.Write("t.json", kTinyFallback));
  data_.set_eod_id(2);
  data_.set_seq_len(105);
  AddFile("chat.jsonl", Exchange(std::string(100, 'b'), "ab"));
  UseFormats("{content}", ": {content}</s>");
  const Row row = Read(*Must(Train()), 0);
  // The format's space and the answer make one token, and only the start of the text gets a dummy space.
  EXPECT_THAT(Ids(row.tokens.begin() + 100, row.tokens.end()), ElementsAre(7, 11, 9, 2));
  EXPECT_THAT(Ids(row.labels.begin() + 100, row.labels.end()), ElementsAre(-1, 9, 2, -1));
}

TEST_F(ChatTest, CutsOnTheRightAndCountsWhatWasLost) {
  AddFile("chat.jsonl", Exchange("qq", "abc") + Exchange("qqqq", "abc") + Exchange("qqqqq", "a"));
  AddFile("notes.txt", "123456");
  UseFormats("{content}", "{content}");
  spec_.mutable_train()->set_epochs(10);
  EXPECT_THAT(Read(*Must(Train()), 2).labels, ElementsAre(-1, -1, -1, 'a'));

  v1::PrepareDataRequest request;
  *request.mutable_spec() = Resolved();
  request.set_cache_dir(options_.cache_dir);
  const v1::PrepareDataResult result = Must(PrepareData(request));
  const auto counts = [&](int i) {
    const auto& corpus = result.corpora(i);
    return std::vector<int64_t>{corpus.documents(), corpus.tokens(),         corpus.supervised_tokens(),
                                corpus.rows(),      corpus.truncated_rows(), corpus.unsupervised_rows()};
  };
  ASSERT_EQ(result.corpora_size(), 2);
  EXPECT_THAT(counts(0), ElementsAre(4, 25, 8, 4, 2, 1));
  EXPECT_THAT(counts(1), ElementsAre(4, 25, 10, 5, 2, 1));
  EXPECT_EQ(result.total_steps(), 3);
}

TEST_F(ChatTest, SaysWhenNothingIsSupervised) {
  AddFile("chat.jsonl", Exchange("qqqqq", "a"));
  UseFormats("{content}", "{content}");
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "the earliest answer starts at token 5"));
  data_.set_seq_len(5);
  EXPECT_EQ(Must(Train())->MeasureRow(0).targets, 1);
  dir_.Write("chat.jsonl", R"({"messages": [{"role": "user", "content": "q"}]})");
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "none has an assistant's turn"));
}

TEST_F(ChatTest, APartStaysTextWhateverItHolds) {
  AddFile("chat.jsonl", Exchange("q", "a"));
  UseFormats("{{ '\"\\n\r\x01é %}{content}", "$0{content}{#");
  EXPECT_EQ(Marked(), "{{ '\"\\n\r\x01é %}q$0[a{#]");
}

TEST_F(ChatTest, AJobOfTheFirstReleaseKeepsItsTokens) {
  dir_.Write("d/README.md", "r");
  dir_.Write("d/a.csv", "text\nb");
  dir_.Write("d/chat.jsonl", R"({"system": "S", "label": false, "messages": [{"role": "user", "content": "q"},)"
                             R"( {"role": "assistant", "content": "a", "weight": 0, "reasoning_content": "r"}]})");
  AddEntry(dir_ / "d");
  UseFormats("{content}", "{content}");
  data_.mutable_chat()->set_template_(v1::CHAT_TEMPLATE_CHATML);
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "\"label\""));

  data_.set_tokenizer("bytes");
  data_.set_eod_id(256);
  const std::string stored = Must(OpenTrainData(spec_, options_))->fingerprint();
  WriteOutFirstRelease(&data_);
  EXPECT_EQ(Must(Train())->fingerprint(), stored);
  data_.Clear();
  data_.set_seq_len(4);
  UseFormats("{content}", "{content}");
  AddFile("1.txt", "r");
  AddFile("2.txt", "text\nb");
  AddFile("3.jsonl", Exchange("q", "a"));
  EXPECT_EQ(Must(Train())->fingerprint(), stored);
}

TEST_F(ChatTest, AMarkerIsATokenOrIsRefused) {
  data_.set_tokenizer(dir_.Write("t.json", kTinyByteLevel));
  data_.set_eod_id(12);
  AddFile("chat.jsonl", Exchange("a", "b"));
  UseFormats("{content}", ":{content}<|stop|>");
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, R"(["<|stop|>"], which the tokenizer lacks)"));
  const int32_t stop = Must(LoadTokenizer(data_.tokenizer()))->size();
  data_.add_added_tokens("<|stop|>");
  EXPECT_THAT(Read(*Must(Train()), 0).labels, testing::Contains(stop));

  const auto tokenizer = Must(LoadTokenizer(data_));
  const std::vector<ChatMessage> question = {{"user", "a"}};
  EXPECT_THAT(Must(EncodeChatPrompt(Resolved().data(), *tokenizer, question)), ElementsAre(0, 10));
  EXPECT_THAT(Must(EndOfTurnTokens(Resolved().data(), *tokenizer)), ElementsAre(stop));

  data_.clear_chat();
  dir_.Write("chat_template.jinja",
             "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else '<|stop|>' }}{% endfor %}");
  EXPECT_THAT(Must(EncodeChatPrompt(Resolved().data(), *tokenizer, question)), ElementsAre(0, 10));
  EXPECT_THAT(Must(EndOfTurnTokens(Resolved().data(), *tokenizer)), ElementsAre(stop));
}

TEST_F(ChatTest, AChangedTemplateIsRenderedAgain) {
  AddFile("chat.jsonl", Exchange("q", "a"));
  const std::string turns = "{{ messages[0].content }}{% generation %}{{ messages[1].content }}{% endgeneration %}";
  data_.mutable_chat()->set_jinja(dir_.Write("t.jinja", turns));
  EXPECT_EQ(Marked(), "q[a]");
  dir_.Write("t.jinja", "!" + turns);
  EXPECT_EQ(Marked(), "!q[a]");
}

TEST_F(ChatTest, APreferenceIsTwoConversations) {
  const std::vector<DataFile> files = {
      {AddFile("a.jsonl", R"({"prompt": "q", "chosen": "a", "rejected": "bc"})"), DataFile::Kind::kJsonl}};
  v1::JobSpec spec = Resolved();
  spec.mutable_dpo();
  const TokenStore store = Must(TokenCache(spec, options_).Open(files));
  ASSERT_EQ(store.file_starts().back().conversations, 2);
  for (const auto& [index, expected] : {std::pair{0, Ids{'q', 'a', 256}}, {1, Ids{'q', 'b', 'c', 256}}}) {
    const Conversation one = store.GetConversation(index);
    EXPECT_EQ(Ids(one.tokens(), one.tokens() + one.size()), expected);
    EXPECT_THAT((Ids{one.stretches(), one.stretch_start(0), one.stretch_end(0)}), ElementsAre(1, 1, one.size()));
  }
  EXPECT_THAT(Train(), FailsWith(absl::StatusCode::kInvalidArgument, "add a `dpo` section"));
}

}  // namespace
}  // namespace muster
