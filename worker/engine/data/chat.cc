#include "worker/engine/data/chat.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/formats/chat_format.h"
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

v1::ChatSpec CompleteChat(const v1::ChatSpec& chat) {
  v1::ChatSpec complete;
  const auto use_for_each_role = [&](std::string_view before_role, std::string_view after_role) {
    complete.set_system(absl::StrCat(before_role, "system", after_role));
    complete.set_user(absl::StrCat(before_role, "user", after_role));
    complete.set_assistant(absl::StrCat(before_role, "assistant", after_role));
  };
  if (chat.template_() == v1::CHAT_TEMPLATE_LLAMA3) {
    complete.set_begin("<|begin_of_text|>");
    use_for_each_role("<|start_header_id|>", "<|end_header_id|>\n\n{content}<|eot_id|>");
  } else if (chat.template_() == v1::CHAT_TEMPLATE_HUNYUAN) {
    complete.set_begin("<｜hy_begin▁of▁sentence｜>");
    complete.set_system("{content}");
    complete.set_user("<｜hy_User｜>{content}");
    complete.set_assistant("<｜hy_Assistant｜>{content}<｜hy_eos｜>");
  } else {
    use_for_each_role("<|im_start|>", "\n{content}<|im_end|>");
    complete.set_separator("\n");
  }
  complete.MergeFrom(chat);
  return complete;
}

void Conversation::Append(std::span<const ChatTurn> turns, const v1::ChatSpec& chat, const Tokenizer& tokenizer,
                          std::vector<int32_t>& stored) {
  MarkedText text(tokenizer);
  std::string prompt = chat.begin();
  for (const ChatTurn& turn : turns) {
    const bool answers = turn.role == ChatTurn::Role::kAssistant;
    const std::string& format = answers                              ? chat.assistant()
                                : turn.role == ChatTurn::Role::kUser ? chat.user()
                                                                     : chat.system();
    const std::pair<std::string_view, std::string_view> around = absl::StrSplit(format, kChatContent);
    prompt += around.first;
    if (answers) {
      text.Append(std::exchange(prompt, ""), false);
      text.Append(absl::StrCat(turn.content, around.second), true);
    } else {
      absl::StrAppend(&prompt, turn.content, around.second);
    }
    prompt += chat.separator();
  }
  if (!prompt.empty()) text.Append(prompt, false);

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
