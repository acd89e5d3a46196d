#include "worker/data/chunk_tokens.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/status.h"
#include "proto/text_file.h"
#include "worker/data/chat.h"
#include "worker/data/unicode.h"

namespace muster {
namespace {

using nlohmann::json;

template <typename... Arguments>
absl::Status BadRow(const absl::FormatSpec<Arguments...>& format, const Arguments&... arguments) {
  return absl::InvalidArgumentError(absl::StrFormat(format, arguments...));
}

// Short, and safe to print on a terminal.
std::string Excerpt(std::string_view text) {
  constexpr size_t kShown = 60;
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(RepairUtf8(text.substr(0, kShown))),
                      text.size() > kShown ? "...\"" : "\"");
}

absl::StatusOr<json> ParseRow(std::string_view line) {
  try {
    json row = json::parse(line);
    if (row.is_object()) return row;
    return BadRow("the row is a JSON %s; put one object on each line", row.type_name());
  } catch (const json::parse_error& error) {
    if (error.byte > line.size())
      return BadRow("the JSON in %s is not finished; put one object on each line", Excerpt(line));
    const size_t at = std::max<size_t>(error.byte, 1) - 1;
    return BadRow("the JSON is not valid at byte %d, near %s; put one object on each line", at + 1,
                  Excerpt(line.substr(at - TextTail(line.substr(0, at), 30).size())));
  } catch (const json::exception&) {
    return BadRow("a number in %s is too large", Excerpt(line));
  }
}

// A string, or a list of {"type": "text", "text": ...}.
absl::StatusOr<std::string> ReadContent(const json& content) {
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array()) return BadRow("its \"content\" is %s, not a string", content.type_name());
  std::string text;
  for (const json& part : content) {
    const auto found = part.find("text");
    if (found == part.end() || !found->is_string()) return BadRow("a part of its \"content\" has no \"text\"");
    text += found->get_ref<const std::string&>();
  }
  return text;
}

absl::StatusOr<ChatTurn> ReadTurn(const json& message) {
  const auto role = message.find("role");
  const auto content = message.find("content");
  if (role == message.end() || !role->is_string() || content == message.end()) {
    return BadRow(R"(it must look like {"role": "user", "content": "..."})");
  }
  if (const auto calls = message.find("tool_calls"); calls != message.end() && !calls->empty()) {
    return BadRow(R"(no template renders "tool_calls"; write them into its "content")");
  }
  ChatTurn turn;
  const auto& name = role->get_ref<const std::string&>();
  if (name == "system") {
    turn.role = ChatTurn::Role::kSystem;
  } else if (name == "assistant") {
    turn.role = ChatTurn::Role::kAssistant;
  } else if (name != "user") {
    return BadRow("its role is %s; use system, user or assistant", Excerpt(name));
  }
  ASSIGN_OR_RETURN(turn.content, ReadContent(*content));
  return turn;
}

class ChunkTokenizer {
 public:
  ChunkTokenizer(const v1::DataSpec& data, const Tokenizer& tokenizer)
      : data_(data), chat_(CompleteChat(data.chat())), tokenizer_(tokenizer) {}

  void AddText(std::string_view text, size_t context_bytes, bool ends_document) {
    const std::vector<int32_t> ids = tokenizer_.Encode(text);
    const size_t known = context_bytes == 0 ? 0 : tokenizer_.Encode(text.substr(0, context_bytes)).size();
    tokens.text.insert(tokens.text.end(), ids.begin() + std::min(known, ids.size()), ids.end());
    if (!ends_document) return;
    tokens.text.push_back(data_.eod_id());
    ++tokens.documents;
  }

  absl::Status AddRow(std::string_view line) {
    ASSIGN_OR_RETURN(const json row, ParseRow(line));
    auto value = row.find(data_.column());
    // A column that the job names must be there: a misspelt one is not answered with `messages`.
    if (value == row.end() && data_.column() == v1::DataSpec::default_instance().column()) value = row.find("messages");
    if (value == row.end()) {
      std::vector<std::string> keys;
      for (auto it = row.begin(); it != row.end() && keys.size() < 12; ++it) keys.push_back(Excerpt(it.key()));
      return BadRow(
          "the row has no %s, and its keys are [%s]; set data.column to the one with the text or the messages",
          Excerpt(data_.column()), absl::StrJoin(keys, ", "));
    }
    if (value->is_array()) return AddConversation(*value);
    if (value.key() == "messages") return BadRow("\"messages\" is a JSON %s; it must be a list", value->type_name());
    if (!value->is_string())
      return BadRow("%s is a JSON %s; it must be a string", Excerpt(value.key()), value->type_name());
    AddText(value->get_ref<const std::string&>(), 0, true);
    return absl::OkStatus();
  }

  ChunkTokens tokens;

 private:
  absl::Status AddConversation(const json& messages) {
    if (messages.empty()) return BadRow("the conversation has no messages; remove the row");
    std::vector<ChatTurn> turns;
    for (const json& message : messages) {
      absl::StatusOr<ChatTurn> turn = ReadTurn(message);
      if (!turn.ok()) return WithContext(turn.status(), absl::StrCat("message ", turns.size() + 1));
      turns.push_back(*std::move(turn));
    }
    tokens.conversation_starts.push_back(static_cast<int64_t>(tokens.conversations.size()));
    Conversation::Append(turns, chat_, tokenizer_, tokens.conversations);
    return absl::OkStatus();
  }

  const v1::DataSpec& data_;
  v1::ChatSpec chat_;
  const Tokenizer& tokenizer_;
};

}  // namespace

absl::StatusOr<ChunkTokens> TokenizeChunk(const Chunk& chunk, const DataFile& file, const v1::DataSpec& data,
                                          const Tokenizer& tokenizer) {
  const auto at_line = [&](int64_t line, const absl::Status& status) {
    return WithContext(status, absl::StrCat(file.path.string(), " line ", line));
  };
  const std::string_view text = chunk.text;
  const size_t valid = ValidUtf8Length(text);
  const auto bad_byte = [&] {
    return at_line(chunk.first_line + std::ranges::count(text.substr(0, valid), '\n'),
                   BadRow("the byte 0x%02X is not UTF-8; save the file as UTF-8", static_cast<uint8_t>(text[valid])));
  };
  ChunkTokenizer chunk_tokenizer(data, tokenizer);
  if (file.kind == DataFile::Kind::kText) {
    if (valid < text.size()) return bad_byte();
    chunk_tokenizer.AddText(text, chunk.context_bytes, chunk.ends_file);
    return std::move(chunk_tokenizer.tokens);
  }
  int64_t number = chunk.first_line;
  for (std::string_view line : absl::StrSplit(text, '\n')) {
    if (line.data() + line.size() > text.data() + valid) return bad_byte();
    line = absl::StripTrailingAsciiWhitespace(line);
    if (const absl::Status status = line.empty() ? absl::OkStatus() : chunk_tokenizer.AddRow(line); !status.ok()) {
      return at_line(number, status);
    }
    ++number;
  }
  return std::move(chunk_tokenizer.tokens);
}

}  // namespace muster
