#include "worker/engine/data/chunk_tokens.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "worker/engine/data/chat.h"
#include "worker/engine/data/jsonl_rows.h"
#include "worker/engine/tokenizer/text_cuts.h"

namespace muster {
namespace {

using nlohmann::json;

// A longer document is tokenised in parts, since merging a word takes some 30 times its size in memory.
constexpr size_t kDocumentPartBytes = 1 << 20;
// The helper allows 16 MiB of content, which takes more room as JSON.
constexpr size_t kLongestConversationRow = 64 << 20;

template <typename... Arguments>
absl::Status BadRow(const absl::FormatSpec<Arguments...>& format, const Arguments&... arguments) {
  return absl::InvalidArgumentError(absl::StrFormat(format, arguments...));
}

absl::Status BadByte(char byte) {
  return BadRow("the byte 0x%02X is not UTF-8; save the file as UTF-8", static_cast<uint8_t>(byte));
}

}  // namespace

absl::Status LongestConversation::CheckFits(const v1::JobSpec& spec, std::span<const DataFile> files) const {
  const int64_t positions = spec.model().max_positions();
  // The last token is only a target, and needs no position.
  if (spec.data().chat().truncate() || !spec.model().has_max_positions() || tokens <= positions + 1) {
    return absl::OkStatus();
  }
  return BadRow(
      "%s: the conversation has %d tokens, and model.max_positions is %d; shorten or remove it, or cut all such ones "
      "with data.seq_len: %d and data.chat.truncate: true",
      PlaceInFile(files[file], line, counts_rows != 0), tokens, positions, positions);
}

ChunkTokenizer::ChunkTokenizer(const v1::JobSpec& spec, const Tokenizer& tokenizer, std::stop_token stop,
                               std::vector<std::string>* lacking)
    : data_(spec.data()),
      preferences_(spec.has_dpo()),
      tokenizer_(tokenizer),
      stop_(std::move(stop)),
      lacking_(lacking) {}

absl::StatusOr<ChunkTokens> ChunkTokenizer::Tokenize(const Chunk& chunk, const DataFile& file) {
  tokens_ = {};
  line_ = chunk.first_line;
  const auto located = [&](const absl::Status& status) {
    return WithContext(status, PlaceInFile(file, line_, chunk.counts_rows));
  };
  try {
    if (chunk.holds_rows) {
      const absl::Status rows = AddRows(chunk);
      const int64_t last_line = line_;
      // These lie before that fault, if there is one.
      RETURN_IF_ERROR(located(AddWaitingConversations(chunk)));
      line_ = last_line;
      RETURN_IF_ERROR(located(rows));
    } else if (preferences_) {
      return BadRow(R"(%s is plain text, but `dpo` needs rows with "chosen" and "rejected")", file.path.string());
    } else if (const size_t valid = ValidUtf8Length(chunk.text); valid < chunk.text.size()) {
      line_ = chunk.LineAt(valid);
      return located(BadByte(chunk.text[valid]));
    } else {
      AddText(chunk.text, chunk.context_bytes, chunk.starts_file, chunk.ends_file);
    }
    return std::move(tokens_);
  } catch (const TokenizerGaveUp& error) {
    if (chunk.holds_rows) return located(absl::InvalidArgumentError(error.what()));
    return BadRow("%s from line %d: %s", file.path.string(), line_, error.what());
  }
}

absl::Status ChunkTokenizer::AddRows(const Chunk& chunk) {
  const std::string_view text = chunk.text;
  const size_t valid = ValidUtf8Length(text);
  for (const std::string_view rows : absl::StrSplit(text, '\n')) {
    if (rows.data() + rows.size() > text.data() + valid) return BadByte(text[valid]);
    RETURN_IF_ERROR(
        ForEachJsonRow(rows, [&](const json& row, std::string_view written) { return AddRow(row, written); }));
    ++line_;
  }
  return absl::OkStatus();
}

void ChunkTokenizer::AddText(std::string_view text, size_t context_bytes, bool starts_document, bool ends_document) {
  if (starts_document && data_.has_bos_id() && data_.bos_id() >= 0) tokens_.text.push_back(data_.bos_id());
  const std::vector<int32_t> ids = tokenizer_.Encode(text);
  const size_t known = context_bytes == 0 ? 0 : tokenizer_.Encode(text.substr(0, context_bytes)).size();
  tokens_.text.insert(tokens_.text.end(), ids.begin() + std::min(known, ids.size()), ids.end());
  if (!ends_document) return;
  tokens_.text.push_back(data_.eod_id());
  ++tokens_.documents;
}

void ChunkTokenizer::AddDocument(std::string_view text) {
  size_t context_bytes = 0;
  bool first = true;
  while (const std::optional<TextCut> cut = FindTextCut(tokenizer_, text, kDocumentPartBytes)) {
    AddText(text.substr(0, cut->at), context_bytes, std::exchange(first, false), false);
    context_bytes = cut->context_bytes;
    text.remove_prefix(cut->at - context_bytes);
  }
  AddText(text, context_bytes, first, true);
}

bool ChunkTokenizer::IsConversation(const json& row) const {
  const auto has = [&](std::string_view key) { return !JsonAt(row, key).is_null(); };
  const json& value = JsonAt(row, data_.column());
  if (preferences_ || value.is_array()) return true;
  const bool by_default = data_.column() == v1::DataSpec::default_instance().column();
  // A column that the job names must be there: a misspelt one is not answered with `messages`.
  if (!by_default && data_.column() != "messages") return false;
  // Such rows come with a `text` that only repeats their other columns in one format.
  if (by_default && !value.is_null()) {
    return !IsOfFirstRelease(data_) && (has("conversations") || (has("prompt") && has("completion")) ||
                                        (has("instruction") && (has("output") || has("response"))));
  }
  return has("messages") || has("conversations") || has("instruction") || has("prompt") || has("chosen");
}

absl::Status ChunkTokenizer::AddRow(const json& row, std::string_view text) {
  // As in a table.
  const auto is_empty = [](const json& value) {
    return value.is_null() || (value.is_string() && value.get_ref<const std::string&>().empty());
  };
  if (!IsOfFirstRelease(data_) && std::all_of(row.begin(), row.end(), is_empty)) return absl::OkStatus();
  if (IsConversation(row)) {
    if (text.size() > kLongestConversationRow) {
      return BadRow("the conversation's row is longer than 64 MiB; shorten it to what the model can read");
    }
    absl::StrAppend(&waiting_rows_, text, "\n");
    waiting_lines_.push_back(line_);
    return absl::OkStatus();
  }
  const auto value = row.find(data_.column());
  if (value == row.end()) {
    std::vector<std::string> keys;
    for (auto it = row.begin(); it != row.end() && keys.size() < 12; ++it) keys.push_back(Quoted(it.key()));
    return BadRow(
        "the row has no %s, and its keys are [%s]. For a question and its answer, name them \"instruction\" and "
        "\"output\"; otherwise set data.column to the key of the text or the messages",
        Quoted(data_.column()), absl::StrJoin(keys, ", "));
  }
  if (!value->is_string()) {
    return BadRow("%s is a JSON %s; it must be a string", Quoted(value.key()), value->type_name());
  }
  AddDocument(value->get_ref<const std::string&>());
  return absl::OkStatus();
}

absl::Status ChunkTokenizer::NoteMarkers(const std::vector<std::string>& markers) {
  if (!data_.chat().add_markers()) return absl::OkStatus();
  if (lacking_ == nullptr) return RefuseLackingMarkers(markers);
  for (const std::string& marker : markers) {
    if (std::ranges::count(*lacking_, marker) == 0) lacking_->push_back(marker);
  }
  return absl::OkStatus();
}

absl::Status ChunkTokenizer::AddWaitingConversations(const Chunk& chunk) {
  if (waiting_lines_.empty()) return absl::OkStatus();
  line_ = waiting_lines_.front();
  if (!renderer_) {
    ASSIGN_OR_RETURN(renderer_, ChatRenderer::Start(data_, preferences_, tokenizer_, stop_));
  }
  RETURN_IF_ERROR(renderer_->Ask(std::exchange(waiting_rows_, {})));
  for (const int64_t line : std::exchange(waiting_lines_, {})) {
    line_ = line;
    ASSIGN_OR_RETURN(const json answer, renderer_->NextAnswer());
    // A prompt and a completion that are plain text start and end as a document does.
    const bool plain = answer.contains("plain");
    Conversation::Ends ends;
    if (plain && data_.has_bos_id() && data_.bos_id() >= 0) ends.first = data_.bos_id();
    if (plain) ends.last = data_.eod_id();
    if (!plain) RETURN_IF_ERROR(NoteMarkers(answer.at("markers").get<std::vector<std::string>>()));
    for (const json& stretches : answer.at(plain ? "plain" : "texts")) {
      const auto start = static_cast<int64_t>(tokens_.conversations.size());
      tokens_.conversation_starts.push_back(start);
      Conversation::Append(stretches.get<std::vector<std::string>>(), ends, tokenizer_, tokens_.conversations);
      const int64_t size = Conversation(&tokens_.conversations[start]).size();
      if (size <= tokens_.longest.tokens) continue;
      tokens_.longest = {size, static_cast<int64_t>(chunk.file), line, chunk.counts_rows ? 1 : 0};
    }
  }
  return absl::OkStatus();
}

}  // namespace muster
