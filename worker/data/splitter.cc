#include "worker/data/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <stdexcept>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace muster {
namespace {

std::string PcreMessage(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

absl::StatusOr<Splitter> Splitter::Make(const SplitStep& step) {
  Splitter splitter;
  splitter.step_ = step;
  if (step.pattern.empty()) return splitter;
  // The patterns were written for Oniguruma, whose \s, unlike PCRE2's, leaves out U+180E.
  const std::string pattern = absl::StrReplaceAll(
      step.pattern, {{R"(\\)", R"(\\)"}, {R"(\s)", R"(\p{White_Space})"}, {R"(\S)", R"(\P{White_Space})"}});
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr);
  if (code == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("the Split pattern ", step.pattern, " is not supported: ", PcreMessage(error)));
  }
  splitter.pattern_.reset(code, pcre2_code_free);
  splitter.compiled_to_machine_code_ = pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0;
  return splitter;
}

std::pair<size_t, size_t> Splitter::NextMatch(std::string_view text, size_t from) const {
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const auto* subject = reinterpret_cast<PCRE2_SPTR>(text.data());
  int result = PCRE2_ERROR_JIT_STACKLIMIT;
  if (compiled_to_machine_code_) {
    result = pcre2_jit_match(pattern_.get(), subject, text.size(), from, PCRE2_NOTEMPTY, match.get(), nullptr);
  }
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
    result = pcre2_match(pattern_.get(), subject, text.size(), from, PCRE2_NOTEMPTY | PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT,
                         match.get(), nullptr);
  }
  if (result == PCRE2_ERROR_NOMATCH) return {text.size(), text.size()};
  if (result < 0) throw std::runtime_error("the tokenizer's pattern gave up on the text: " + PcreMessage(result));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  return {bounds[0], bounds[1]};
}

void Splitter::SplitAtMatches(std::string_view text, bool first, Sink sink) const {
  using enum SplitStep::Matches;
  size_t piece_start = 0;
  bool previous_matched = false;
  const auto end_piece = [&](size_t end) {
    if (end > piece_start && !(step_.matches == kRemoved && previous_matched)) {
      sink(text.substr(piece_start, end - piece_start), first && piece_start == 0);
    }
    piece_start = end;
  };
  // Takes the next stretch of the text, which either joins the piece before it or starts one.
  const auto take = [&](size_t start, bool matched) {
    const bool joins = (step_.matches == kMergedWithPrevious && matched && !previous_matched) ||
                       (step_.matches == kMergedWithNext && !matched && previous_matched) ||
                       (step_.matches == kContiguous && matched == previous_matched);
    if (!joins) end_piece(start);
    previous_matched = matched;
  };
  for (size_t at = 0; at < text.size();) {
    const auto [start, end] = NextMatch(text, at);
    if (start > at) take(at, step_.invert);
    if (end > start) take(start, !step_.invert);
    at = end;
  }
  end_piece(text.size());
}

void Splitter::Split(std::string_view text, bool first, Sink sink) const {
  std::string changed;
  if (step_.space != " ") text = changed = absl::StrReplaceAll(text, {{" ", step_.space}});
  const bool prefixed =
      step_.prefix == SplitStep::Prefix::kAlways || (step_.prefix == SplitStep::Prefix::kFirst && first);
  if (prefixed && !text.starts_with(step_.space)) text = changed = absl::StrCat(step_.space, text);
  if (pattern_) {
    SplitAtMatches(text, first, sink);
  } else if (!text.empty()) {
    sink(text, first);
  }
}

}  // namespace muster
