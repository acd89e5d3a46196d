#include <ATen/ATen.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/formats/chat_format.h"
#include "worker/engine/data/chat_prompt.h"
#include "worker/engine/data/end_tokens.h"
#include "worker/engine/model/sampler.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/tokenizer/tokenizer.h"
#include "worker/engine/tools/tool.h"
#include "worker/engine/train/trainer.h"

namespace muster {
namespace {

// The prompt goes through the model in pieces of this many tokens, which bounds the logits and the attention mask.
constexpr size_t kPromptPiece = 256;

std::vector<int32_t> EncodeText(const Tokenizer& tokenizer, const std::string& prompt, const v1::DataSpec& data) {
  std::vector<int32_t> tokens = tokenizer.Encode(prompt);
  const int32_t start = data.has_bos_id() ? data.bos_id() : tokenizer.prompt_start().value_or(-1);
  if (start >= 0 && (tokens.empty() || tokens.front() != start)) tokens.insert(tokens.begin(), start);
  return tokens;
}

std::vector<int32_t> EncodePrompt(const Tokenizer& tokenizer, const std::string& prompt,
                                  const v1::GenerateRequest& request) {
  const v1::JobSpec& spec = request.spec();
  std::vector<ChatMessage> messages;
  if (request.has_system()) messages.push_back({"system", request.system()});
  messages.push_back({"user", prompt});
  std::vector<int32_t> tokens = request.chat() ? ValueOrThrow(EncodeChatPrompt(spec.data(), tokenizer, messages))
                                               : EncodeText(tokenizer, prompt, spec.data());
  // In training, a document follows the end of the one before.
  if (tokens.empty()) tokens.push_back(spec.data().eod_id());
  if (std::ssize(tokens) > spec.model().max_positions()) {
    throw FatalError(absl::StrCat("a prompt has ", tokens.size(), " tokens, but model.max_positions is ",
                                  spec.model().max_positions(), "; shorten it"));
  }
  return tokens;
}

struct Endings {
  std::vector<int32_t> tokens;
  // Of a chat format that ends a turn with ordinary text.
  std::string text;
};

Endings FindEndings(const Tokenizer& tokenizer, const v1::GenerateRequest& request) {
  if (request.has_end_token()) return {.tokens = {request.end_token()}};
  const v1::DataSpec& data = request.spec().data();
  Endings endings;
  if (request.chat()) {
    endings.tokens = ValueOrThrow(EndOfTurnTokens(data, tokenizer));
    if (endings.tokens.empty()) endings.text = ValueOrThrow(ReadChatFormat(data)).end_of_turn;
  }
  const std::filesystem::path home = std::filesystem::path(data.tokenizer()).parent_path();
  endings.tokens = ValueOrThrow(AllEndTokens(endings.tokens, data, home, request.spec().model().vocab()));
  return endings;
}

v1::GenerateResult::Sample Continue(Trainer& model, const Tokenizer& tokenizer, const Endings& endings,
                                    const v1::GenerateRequest& request, int index) {
  const v1::JobSpec& spec = request.spec();
  // A vocabulary may be padded beyond the tokenizer's ids.
  int32_t known_ids = tokenizer.size();
  for (const int32_t id : endings.tokens) known_ids = std::max(known_ids, id + 1);
  std::vector<int32_t> tokens = EncodePrompt(tokenizer, request.prompts(index), request);
  v1::GenerateResult::Sample sample;
  sample.set_prompt(request.prompts(index));
  sample.mutable_prompt_tokens()->Assign(tokens.begin(), tokens.end());
  const std::string decoded_prompt = tokenizer.Decode(tokens);

  Sampler sampler({.temperature = request.temperature(),
                   .top_k = request.top_k(),
                   .top_p = request.top_p(),
                   .frequency_penalty = request.frequency_penalty(),
                   .presence_penalty = request.presence_penalty(),
                   .seed = request.seed()});
  KeyValueCache cache;
  size_t cached = 0;
  sample.set_stopped_by("max_tokens");
  while (sample.tokens_size() < request.max_tokens()) {
    if (std::ssize(tokens) > spec.model().max_positions()) {
      sample.set_stopped_by("max_positions");
      break;
    }
    // A text that outgrows longrope's short factors is read again with the long ones.
    const Architecture& shape = model.config().model;
    if (shape.TakesLongFactors(std::ssize(tokens)) != shape.TakesLongFactors(cache.text_length)) {
      cache.blocks.clear();
      cached = 0;
    }
    cache.text_length = std::ssize(tokens);
    at::Tensor logits_TV;
    while (cached < tokens.size()) {
      const auto piece = std::span(tokens).subspan(cached, std::min(kPromptPiece, tokens.size() - cached));
      logits_TV = model.Logits(piece, static_cast<int64_t>(cached), cache);
      cached += piece.size();
    }
    const int32_t token = sampler.Next(logits_TV[-1].slice(0, 0, known_ids));
    if (std::ranges::count(endings.tokens, token) > 0) {
      sample.set_stopped_by("end_token");
      break;
    }
    tokens.push_back(token);
    sample.add_tokens(token);
    if (!endings.text.empty() && absl::StrContains(tokenizer.Decode(sample.tokens()), endings.text)) {
      sample.set_stopped_by("end_token");
      break;
    }
  }
  // Decoded with the prompt, since some tokenizers drop a space at the start of a text.
  std::string text = tokenizer.Decode(tokens);
  text = text.starts_with(decoded_prompt) ? text.substr(decoded_prompt.size()) : tokenizer.Decode(sample.tokens());
  sample.set_text(endings.text.empty() ? text : text.substr(0, text.find(endings.text)));
  return sample;
}

}  // namespace

v1::GenerateResult Generate(const v1::GenerateRequest& request) {
  const int vocab = request.spec().model().vocab();
  if (request.end_token() < 0 || request.end_token() >= vocab) {
    throw FatalError(
        absl::StrCat("--end-token is ", request.end_token(), ", but the model's ids are 0 to ", vocab - 1));
  }
  const std::unique_ptr<Tokenizer> tokenizer = ValueOrThrow(LoadTokenizer(request.spec().data()));
  const Endings endings = FindEndings(*tokenizer, request);
  const std::unique_ptr<Trainer> model = LoadForInference(request.spec());
  v1::GenerateResult result;
  for (int i = 0; i < request.prompts_size(); ++i)
    *result.add_samples() = Continue(*model, *tokenizer, endings, request, i);
  return result;
}

}  // namespace muster
