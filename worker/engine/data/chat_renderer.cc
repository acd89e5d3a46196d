#include "worker/engine/data/chat_renderer.h"

#include "absl/strings/str_cat.h"
#include "common/base/free_form.h"
#include "common/base/json.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/formats/chat_format.h"
#include "common/formats/data_files.h"

namespace muster {
namespace {

absl::StatusOr<std::string> RendererSettings(const v1::DataSpec& data, bool preferences, const Tokenizer& tokenizer) {
  ASSIGN_OR_RETURN(ChatFormat format, ReadChatFormat(data));
  // Some tokenizers leave these to their class in transformers.
  format.special_tokens.emplace("eos_token", tokenizer.Decode(std::vector{data.eod_id()}));
  if (const auto start = tokenizer.prompt_start()) {
    format.special_tokens.emplace("bos_token", tokenizer.Decode(std::vector{*start}));
  }
  std::vector<std::string> added;
  for (const AddedToken& token : tokenizer.added()) added.push_back(token.text);
  const nlohmann::ordered_json settings = {{"templates", format.templates},
                                           {"special_tokens", format.special_tokens},
                                           {"variables", FreeFormToJson(data.chat().variables())},
                                           {"added_tokens", added},
                                           {"date", data.chat().date()},
                                           {"train_on", EnumName(data.chat().train_on())},
                                           {"column", data.column()},
                                           {"preferences", preferences},
                                           {"first_release", IsOfFirstRelease(data)}};
  return settings.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace

absl::StatusOr<ChatRenderer> ChatRenderer::Start(const v1::DataSpec& data, bool preferences, const Tokenizer& tokenizer,
                                                 std::stop_token stop) {
  ASSIGN_OR_RETURN(const std::string settings, RendererSettings(data, preferences, tokenizer));
  ChatRenderer renderer;
  ASSIGN_OR_RETURN(renderer.process_, IngestProcess::Start({"render"}, Fd(), "the chat template", std::move(stop)));
  RETURN_IF_ERROR(renderer.process_->Send(settings));
  ASSIGN_OR_RETURN(const nlohmann::json ready, renderer.NextAnswer());
  ready.at("unread_variables").get_to(renderer.unread_variables_);
  return renderer;
}

absl::Status ChatRenderer::Ask(std::string_view requests) {
  RETURN_IF_ERROR(process_->Send(requests));
  return process_->Send("\n");
}

absl::StatusOr<nlohmann::json> ChatRenderer::NextAnswer() {
  size_t end = received_.find('\n', next_);
  while (end == std::string::npos) {
    received_.erase(0, std::exchange(next_, 0));
    const size_t searched = received_.size();
    ASSIGN_OR_RETURN(const bool more, process_->Receive(received_));
    if (!more) return absl::FailedPreconditionError("muster-ingest ended before it had answered");
    end = received_.find('\n', searched);
  }
  const std::string_view line = std::string_view(received_).substr(next_, end - next_);
  next_ = end + 1;
  nlohmann::json answer = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!answer.is_object()) return absl::FailedPreconditionError("muster-ingest gave an answer that is not JSON");
  if (const nlohmann::json& error = JsonAt(answer, "error"); error.is_string()) {
    return absl::InvalidArgumentError(error.get<std::string>());
  }
  return answer;
}

absl::Status RefuseLackingMarkers(const std::vector<std::string>& markers) {
  if (markers.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the chat format has the markers ", nlohmann::json(markers).dump(),
                   ", which the tokenizer lacks; list them in data.added_tokens, or set data.chat.add_markers to false "
                   "to keep them as ordinary text"));
}

}  // namespace muster
