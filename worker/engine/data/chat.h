// Conversations as tokens, with the assistant's turns marked for the loss.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {

// A conversation as the cache holds it: the number of tokens, the number of supervised stretches, the start and end
// of each stretch, then the tokens.
class Conversation {
 public:
  // Ids to put around the text. The last is supervised, and is not repeated if the text ends with it.
  struct Ends {
    std::optional<int32_t> first;
    std::optional<int32_t> last;
  };

  // `stretches` are by turns context and targets. The tokens are those of their whole text; one that straddles the edge
  // of a target is supervised.
  static void Append(std::span<const std::string> stretches, const Ends& ends, const Tokenizer& tokenizer,
                     std::vector<int32_t>& stored);

  explicit Conversation(const int32_t* stored) : stored_(stored) {}

  int32_t size() const { return stored_[0]; }
  const int32_t* tokens() const { return stored_ + 2 + 2 * stretches(); }
  int32_t stretches() const { return stored_[1]; }
  // Token 0 is never supervised, since nothing predicts it.
  int32_t stretch_start(int32_t i) const { return stored_[2 + 2 * i]; }
  int32_t stretch_end(int32_t i) const { return stored_[3 + 2 * i]; }

 private:
  const int32_t* stored_;
};

}  // namespace muster
