// One step of a Hugging Face pre-tokenizer.
#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/data/tokenizer_files.h"

struct pcre2_real_code_8;

namespace muster {

class Splitter {
 public:
  // Gets a piece, and whether it starts the whole text.
  using Sink = absl::FunctionRef<void(std::string_view piece, bool first)>;

  static absl::StatusOr<Splitter> Make(const SplitStep& step);

  // `text` is valid UTF-8. No piece is empty.
  void Split(std::string_view text, bool first, Sink sink) const;

 private:
  // The next match that is not empty, or an empty one at the end of the text.
  std::pair<size_t, size_t> NextMatch(std::string_view text, size_t from) const;
  void SplitAtMatches(std::string_view text, bool first, Sink sink) const;

  SplitStep step_;
  std::shared_ptr<pcre2_real_code_8> pattern_;
  bool compiled_to_machine_code_ = false;
};

}  // namespace muster
