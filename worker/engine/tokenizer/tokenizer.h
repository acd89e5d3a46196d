// Text to token ids and back.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/tokenizer_files.h"

namespace muster {

// Encode throws it when a text would take the tokenizer's pattern too long.
class TokenizerGaveUp : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Safe to use from several threads.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // Adds no start or end token. Special tokens that are spelled out in the text are recognised.
  virtual std::vector<int32_t> Encode(std::string_view text) const = 0;

  // Always valid UTF-8: broken characters become U+FFFD, and ids without a text are left out. Tokenizers that put a
  // space before a text take it off again, so decode a continuation together with its prompt.
  std::string Decode(std::span<const int32_t> ids) const;

  // One more than the highest id.
  int size() const { return static_cast<int>(decoded_.size()); }

  // The added tokens, which are never cut up.
  const std::vector<AddedToken>& added() const { return added_tokens_; }

  // The id that transformers would put before a prompt.
  std::optional<int32_t> prompt_start() const { return prompt_start_; }

 protected:
  // The bytes that each id decodes to.
  std::vector<std::string> decoded_;
  bool drop_first_space_ = false;
  std::optional<int32_t> prompt_start_;

 private:
  friend absl::StatusOr<std::unique_ptr<Tokenizer>> LoadTokenizer(const v1::DataSpec& resolved);

  std::vector<AddedToken> added_tokens_;
};

// Every error is INVALID_ARGUMENT.
absl::StatusOr<std::unique_ptr<Tokenizer>> LoadTokenizer(const std::string& resolved_data_tokenizer);
// With data.added_tokens.
absl::StatusOr<std::unique_ptr<Tokenizer>> LoadTokenizer(const v1::DataSpec& resolved);

// For a description whose model is of that kind.
absl::StatusOr<std::unique_ptr<Tokenizer>> MakeBpeTokenizer(const TokenizerDescription& description);
absl::StatusOr<std::unique_ptr<Tokenizer>> MakeSentencePieceTokenizer(const TokenizerDescription& description);

}  // namespace muster
