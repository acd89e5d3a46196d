#include "common/job/resolve_data.h"

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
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
      const auto files = MatchDataFiles(entries->Get(i));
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

int ResolveData(v1::DataSpec* data, Diagnostics* diagnostics) {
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
