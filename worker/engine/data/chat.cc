#include "worker/engine/data/chat.h"

#include <algorithm>
#include <string_view>

#include "worker/engine/tokenizer/unicode.h"

namespace muster {
namespace {

// Keeps the ids of a growing text, and which of them are supervised.
class MarkedText {
 public:
  explicit MarkedText(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  // New text can change the last few ids before it, so a short tail is tokenised again with it.
  void Append(std::string_view more, bool supervise) {
    const size_t old_size = text_.size();
    text_ += more;
    for (size_t context = 64;; context *= 8) {
      const std::string_view tail = TextTail(std::string_view(text_).substr(0, old_size), context);
      const std::vector<int32_t> before = tail.size() == old_size ? ids : tokenizer_.Encode(tail);
      const std::vector<int32_t> after = tokenizer_.Encode(std::string_view(text_).substr(old_size - tail.size()));
      const auto [changed, fresh] = std::ranges::mismatch(before, after);
      const size_t dropped = before.end() - changed;
      // The tail is long enough once it has fallen into step with the real ids some way before the change.
      const size_t agreeing =
          std::mismatch(before.rbegin(), before.rend(), ids.rbegin(), ids.rend()).first - before.rbegin();
      if (tail.size() < old_size && agreeing < dropped + 2) continue;
      const size_t kept = ids.size() - dropped;
      const bool straddles = dropped > 0 && supervised[kept];
      ids.resize(kept);
      ids.insert(ids.end(), fresh, after.end());
      supervised.resize(kept);
      supervised.resize(ids.size(), supervise);
      if (straddles && kept < ids.size()) supervised[kept] = true;
      return;
    }
  }

  std::vector<int32_t> ids;
  std::vector<bool> supervised;

 private:
  const Tokenizer& tokenizer_;
  std::string text_;
};

}  // namespace

void Conversation::Append(std::span<const std::string> stretches, const Ends& ends, const Tokenizer& tokenizer,
                          std::vector<int32_t>& stored) {
  MarkedText text(tokenizer);
  for (size_t i = 0; i < stretches.size(); ++i) {
    if (!stretches[i].empty()) text.Append(stretches[i], i % 2 == 1);
  }
  if (ends.first) {
    text.ids.insert(text.ids.begin(), *ends.first);
    text.supervised.insert(text.supervised.begin(), false);
  }
  if (ends.last && (text.ids.empty() || text.ids.back() != *ends.last || !text.supervised.back())) {
    text.ids.push_back(*ends.last);
    text.supervised.push_back(true);
  }

  const auto size = static_cast<int32_t>(text.ids.size());
  const auto is_target = [&](int32_t at) { return at > 0 && at < size && text.supervised[at]; };
  std::vector<int32_t> edges;
  for (int32_t at = 1; at <= size; ++at) {
    if (is_target(at) != is_target(at - 1)) edges.push_back(at);
  }
  stored.insert(stored.end(), {size, static_cast<int32_t>(edges.size() / 2)});
  stored.insert(stored.end(), edges.begin(), edges.end());
  stored.insert(stored.end(), text.ids.begin(), text.ids.end());
}

}  // namespace muster
