// The Jinja template by which a job's conversations become text.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"

namespace muster {

// Stands for a turn's text in the formats of data.chat.
inline constexpr std::string_view kChatContent = "{content}";

struct ChatFormat {
  enum class Source { kParts, kTokenizer, kFile };

  Source source = Source::kParts;
  // By name. "default" is always there, and a tokenizer's "tool_use" is for conversations with tools.
  std::map<std::string, std::string> templates;
  // What the tokenizer's files call "bos_token" and the like. A template sees them as variables.
  std::map<std::string, std::string> special_tokens;
  // Only of kParts: the text that ends an assistant's turn. That of any other template shows only when it is rendered,
  // so EndOfTurnTokens in worker/engine/data/chat_prompt.h gives the ids for every source.
  std::string end_of_turn;
};

// Of a resolved `data`: the file data.chat.jinja, the tokenizer's templates, or one made from the named format and the
// job's parts. data.chat.variables are not in it. Every error is INVALID_ARGUMENT.
absl::StatusOr<ChatFormat> ReadChatFormat(const v1::DataSpec& data);

// The files, present or not, that ReadChatFormat reads.
std::vector<std::filesystem::path> ChatFormatSources(const v1::DataSpec& data);

// Whether a resolved data.tokenizer comes with a template.
bool HasChatTemplate(const std::string& tokenizer);

// Whether it sets `begin`, `separator` or a role's format.
bool HasChatParts(const v1::ChatSpec& chat);

}  // namespace muster
