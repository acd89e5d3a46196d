// A run's chat format as one who generates needs it. Both functions take a resolved `data` and LoadTokenizer(data).
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {

struct ChatMessage {
  std::string role;
  std::string content;
};

// The ids of `messages` and the generation prompt, with data.chat.variables. It runs the ingest helper.
absl::StatusOr<std::vector<int32_t>> EncodeChatPrompt(const v1::DataSpec& data, const Tokenizer& tokenizer,
                                                      std::span<const ChatMessage> messages);

// The added tokens that can end an assistant's turn, that of a plain answer first. Empty if the format ends a turn with
// ordinary text. It runs the ingest helper, unless the format is made of parts.
absl::StatusOr<std::vector<int32_t>> EndOfTurnTokens(const v1::DataSpec& data, const Tokenizer& tokenizer);

}  // namespace muster
