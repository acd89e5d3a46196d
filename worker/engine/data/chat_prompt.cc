#include "worker/engine/data/chat_prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/status.h"
#include "common/formats/chat_format.h"
#include "worker/engine/data/chat_renderer.h"

namespace muster {
namespace {

absl::StatusOr<nlohmann::json> AskRendererOnce(const v1::DataSpec& data, const Tokenizer& tokenizer,
                                               const nlohmann::json& request) {
  ASSIGN_OR_RETURN(ChatRenderer renderer, ChatRenderer::Start(data, /*preferences=*/false, tokenizer));
  RETURN_IF_ERROR(
      renderer.Ask(request.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace) + "\n"));
  return renderer.NextAnswer();
}

}  // namespace

absl::StatusOr<std::vector<int32_t>> EncodeChatPrompt(const v1::DataSpec& data, const Tokenizer& tokenizer,
                                                      std::span<const ChatMessage> messages) {
  nlohmann::json list = nlohmann::json::array();
  for (const ChatMessage& message : messages) list.push_back({{"role", message.role}, {"content", message.content}});
  ASSIGN_OR_RETURN(const nlohmann::json answer,
                   AskRendererOnce(data, tokenizer, nlohmann::json::array({"prompt", list})));
  if (data.chat().add_markers()) {
    RETURN_IF_ERROR(RefuseLackingMarkers(answer.at("markers").get<std::vector<std::string>>()));
  }
  return tokenizer.Encode(answer.at("texts").at(0).at(0).get<std::string>());
}

absl::StatusOr<std::vector<int32_t>> EndOfTurnTokens(const v1::DataSpec& data, const Tokenizer& tokenizer) {
  ASSIGN_OR_RETURN(const ChatFormat format, ReadChatFormat(data));
  std::vector<std::string> endings = {format.end_of_turn};
  if (format.source != ChatFormat::Source::kParts) {
    ASSIGN_OR_RETURN(const nlohmann::json answer, AskRendererOnce(data, tokenizer, nlohmann::json::array({"stops"})));
    answer.at("stops").get_to(endings);
  }
  std::vector<int32_t> ends;
  for (const std::string& ending : endings) {
    std::vector<int32_t> ids = tokenizer.Encode(ending);
    std::erase_if(ids, [&](int32_t id) {
      const auto token = std::ranges::find(tokenizer.added(), id, &AddedToken::id);
      return token == tokenizer.added().end() || token->text.find_first_not_of(" \t\n") == std::string::npos;
    });
    if (!ids.empty()) ends.push_back(ids.back());
  }
  return ends;
}

}  // namespace muster
