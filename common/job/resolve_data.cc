#include "common/job/resolve_data.h"

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/chat_format.h"
#include "common/formats/data_files.h"
#include "common/formats/megatron.h"
#include "common/formats/tokenizer_files.h"

namespace muster {
namespace {

// The scan at submit reads at most this many stretches of ids, however large the corpus. Training checks every id.
constexpr int64_t kScannedStretches = 1024;
constexpr int64_t kScannedStretchIds = 4096;

struct ListedFile {
  std::string key;
  DataFile file;

  bool holds_ids() const { return file.kind == DataFile::Kind::kMegatron; }
};

std::vector<ListedFile> ListDataFiles(const v1::DataSpec& data, Diagnostics* diagnostics) {
  std::vector<ListedFile> listed;
  for (const auto& [name, entries] : {std::pair{"train", &data.train()}, std::pair{"eval", &data.eval()}}) {
    for (int i = 0; i < entries->size(); ++i) {
      const std::string key = absl::StrCat("data.", name, "[", i, "]");
      const auto files = MatchDataFiles(entries->Get(i), data, entries == &data.train());
      if (!files.ok()) {
        diagnostics->Add(key, files.status().message());
        continue;
      }
      for (const DataFile& file : *files) listed.push_back({key, file});
    }
  }
  return listed;
}

absl::StatusOr<TokenizerDescription> ResolveTokenizer(v1::DataSpec* data) {
  if (data->tokenizer().empty()) data->set_tokenizer(kBytesTokenizer);
  const std::string given = data->tokenizer();
  std::error_code ignored;
  if (given != kBytesTokenizer && !std::filesystem::is_regular_file(given, ignored)) {
    const auto file = FindTokenizerFile(given);
    if (!file) {
      return absl::InvalidArgumentError(absl::StrCat(
          given,
          std::filesystem::exists(given, ignored) ? " holds no tokenizer.json or tokenizer.model" : " does not exist",
          "; give `bytes`, a tokenizer.json, a SentencePiece model, or a folder on this machine with one"));
    }
    data->set_tokenizer(file->string());
  }
  return DescribeTokenizer(*data);
}

// Token files need no tokenizer, so `bytes` beside them alone says nothing of their ids.
bool IgnoresTokenizer(const v1::DataSpec& data, const std::vector<ListedFile>& files) {
  return data.tokenizer() == kBytesTokenizer && !files.empty() && std::ranges::all_of(files, &ListedFile::holds_ids);
}

void CheckChatFormats(const v1::ChatSpec& chat, Diagnostics* diagnostics) {
  const auto check = [&](const char* key, bool given, const std::string& format) {
    if (!given ||
        (format.find(kChatContent) != std::string::npos && format.find(kChatContent) == format.rfind(kChatContent)))
      return;
    diagnostics->Add(key,
                     absl::StrCat("\"", absl::Utf8SafeCEscape(format), "\" must hold ", kChatContent, " exactly once"));
  };
  check("data.chat.system", chat.has_system(), chat.system());
  check("data.chat.user", chat.has_user(), chat.user());
  check("data.chat.assistant", chat.has_assistant(), chat.assistant());
}

// With the tokenizer resolved.
void ResolveChat(v1::DataSpec* data, Diagnostics* diagnostics) {
  v1::ChatSpec& chat = *data->mutable_chat();
  const bool bytes = data->tokenizer() == kBytesTokenizer;
  const bool has_parts = HasChatParts(chat);
  if (!chat.has_template_()) {
    const bool jinja = chat.has_jinja() || (!has_parts && HasChatTemplate(data->tokenizer()));
    chat.set_template_(jinja ? v1::CHAT_TEMPLATE_MODEL : v1::CHAT_TEMPLATE_CHATML);
  }
  if (!chat.has_add_markers()) chat.set_add_markers(!bytes);
  if (bytes && chat.add_markers()) {
    diagnostics->Add("data.chat.add_markers", "`bytes` takes no tokens; remove the key, or name a tokenizer");
  }
  const bool named = chat.template_() != v1::CHAT_TEMPLATE_MODEL;
  if (chat.has_jinja() && named) {
    return diagnostics->Add("data.chat.jinja", "takes the place of data.chat.template; unset one of the two");
  }
  if (has_parts && !named) {
    return diagnostics->Add("data.chat",
                            "begin, system, user, assistant and separator are parts of a named template, and a Jinja "
                            "template has none; remove them, or use only them");
  }
  // A tokenizer's broken template is no fault of a job that has no conversations, so those will tell.
  const absl::StatusOr<ChatFormat> format = ReadChatFormat(*data);
  if (!format.ok() && (chat.has_jinja() || !HasChatTemplate(data->tokenizer()))) {
    diagnostics->Add(chat.has_jinja() ? "data.chat.jinja" : "data.chat.template", format.status().message());
  }
  const auto tells_the_day = [](const auto& entry) { return absl::StrContains(entry.second, "strftime_now"); };
  if (!chat.has_date() && format.ok() && std::ranges::any_of(format->templates, tells_the_day)) {
    chat.set_date(absl::FormatCivilTime(absl::ToCivilDay(absl::Now(), absl::LocalTimeZone())));
  }
  absl::CivilDay day;
  if (chat.has_date() && (chat.date().size() != 10 || !absl::ParseCivilTime(chat.date(), &day) ||
                          absl::FormatCivilTime(day) != chat.date())) {
    diagnostics->Add("data.chat.date", absl::StrCat(Quoted(chat.date()), " is not a day; write it as 2025-01-31"));
  }
}

absl::Status ScanTokenFile(const std::filesystem::path& path, int64_t stretches, int vocab) {
  const absl::StatusOr<MegatronFile> file = OpenMegatron(path);
  // ResolveData has reported that.
  if (!file.ok()) return absl::OkStatus();
  std::vector<int32_t> ids;
  for (const TokenSpan& span : SampleSpans(*file, stretches, kScannedStretchIds)) {
    ids.resize(span.size);
    RETURN_IF_ERROR(span.Read(0, span.size, vocab, path, ids.data()));
  }
  return absl::OkStatus();
}

}  // namespace

bool KeepsFirstRelease(const v1::DataSpec& data) {
  const v1::ChatSpec& chat = data.chat();
  return IsOfFirstRelease(data) && chat.has_truncate() && chat.truncate() && chat.has_add_markers() &&
         !chat.add_markers() && data.bos_id() == -1;
}

void WriteOutFirstRelease(v1::DataSpec* data) {
  if (!IsOfFirstRelease(*data)) return;
  data->mutable_chat()->set_truncate(true);
  data->mutable_chat()->set_add_markers(false);
  data->set_bos_id(-1);
}

int ResolveData(v1::DataSpec* data, Diagnostics* diagnostics) {
  if (!KeepsFirstRelease(*data)) data->mutable_chat()->set_train_on(data->chat().train_on());
  const std::vector<ListedFile> files = ListDataFiles(*data, diagnostics);
  for (const ListedFile& listed : files) {
    if (!listed.holds_ids()) continue;
    if (const auto file = OpenMegatron(listed.file.path); !file.ok())
      diagnostics->Add(listed.key, file.status().message());
  }

  CheckChatFormats(data->chat(), diagnostics);

  const bool named_tokenizer = !data->tokenizer().empty();
  const absl::StatusOr<TokenizerDescription> tokenizer = ResolveTokenizer(data);
  if (!tokenizer.ok()) {
    diagnostics->Add("data.tokenizer", tokenizer.status().message());
    return 0;
  }
  if (!diagnostics->Doubts("data.chat")) ResolveChat(data, diagnostics);
  if (!data->has_bos_id()) data->set_bos_id(tokenizer->prompt_start.value_or(-1));
  if (data->has_eod_id()) return tokenizer->size;
  if (data->reset_documents() && !named_tokenizer && IgnoresTokenizer(*data, files)) {
    diagnostics->Add(
        "data.eod_id",
        "data.reset_documents needs the id that ends a document in the token files; set it, or data.tokenizer");
  } else if (tokenizer->end_token) {
    data->set_eod_id(*tokenizer->end_token);
  } else {
    diagnostics->Add("data.eod_id",
                     absl::StrCat("no tokenizer_config.json, special_tokens_map.json or config.json beside ",
                                  data->tokenizer(), " names an end token; set this to the id that ends a document"));
  }
  return tokenizer->size;
}

void CheckTokenIds(const v1::DataSpec& data, int tokenizer_size, int vocab, Diagnostics* diagnostics) {
  Diagnostics reported_already;
  const std::vector<ListedFile> files = ListDataFiles(data, &reported_already);
  const bool tokenizes = !IgnoresTokenizer(data, files);
  if (tokenizes && tokenizer_size > vocab) {
    diagnostics->Add("model.vocab", absl::StrCat(vocab, " is too small for the tokenizer ", data.tokenizer(),
                                                 ", whose ids go up to ", tokenizer_size - 1, "; use at least ",
                                                 tokenizer_size, ", or the model's own tokenizer"));
  } else if ((tokenizes || data.reset_documents()) && data.eod_id() >= vocab) {
    diagnostics->Add("data.eod_id", absl::StrCat(data.eod_id(), " is outside the vocabulary of ", vocab,
                                                 "; use an id below that, or raise model.vocab"));
  }

  if (tokenizes && data.bos_id() >= vocab && tokenizer_size <= vocab) {
    diagnostics->Add("data.bos_id", absl::StrCat(data.bos_id(), " is outside the vocabulary of ", vocab,
                                                 "; use an id below that, or -1 for none"));
  }

  // Each file gets a few stretches at least, so among very many only every so many is read.
  const int64_t token_files = std::ranges::count_if(files, &ListedFile::holds_ids);
  const int64_t stride = 1 + token_files * 4 / kScannedStretches;
  int64_t seen = 0;
  std::string faulty_key;
  for (const ListedFile& listed : files) {
    if (!listed.holds_ids() || seen++ % stride != 0 || listed.key == faulty_key) continue;
    const absl::Status status = ScanTokenFile(listed.file.path, kScannedStretches * stride / token_files, vocab);
    if (status.ok()) continue;
    diagnostics->Add(listed.key, status.message());
    faulty_key = listed.key;
  }
}

}  // namespace muster
