#include "worker/engine/weights/export_files.h"

#include <spdlog/spdlog.h>

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/chat_format.h"
#include "common/formats/run_assets.h"
#include "common/formats/tokenizer_files.h"
#include "worker/engine/data/chat_prompt.h"
#include "worker/engine/data/end_tokens.h"
#include "worker/engine/weights/export_template.h"
#include "worker/engine/weights/export_tokenizer.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// What vLLM and llama.cpp's converter read, and transformers' classes do without.
void AddServingKeys(const v1::ModelSpec& model, json& config) {
  if (config["model_type"] == "gpt2") config["n_ctx"] = model.max_positions();
  if (config["model_type"] == "hy_v3") {
    config["first_k_dense_replace"] = model.moe().dense_layers();
    config["expert_hidden_dim"] = model.moe().ffn();
    config["route_norm"] = model.moe().normalize();
    config["qk_norm"] = model.qk_norm();
  }
  // With no version, transformers takes any large tokenizer for an old one of Mistral's, and warns of wrong ids.
  config["transformers_version"] = "5.0.0";
}

struct ServedFormat {
  std::vector<int32_t> turn_ends;
  // What a later run needs besides the template, to read conversations as this one did.
  v1::ChatSpec kept;
};

absl::StatusOr<ServedFormat> ExportChatFormat(const v1::DataSpec& data, Assets& files) {
  ASSIGN_OR_RETURN(const ChatFormat format, ReadChatFormat(data));
  RETURN_IF_ERROR(ExportTemplates(format, data.chat(), files));
  ASSIGN_OR_RETURN(const std::unique_ptr<Tokenizer> tokenizer, LoadTokenizer(data));
  ServedFormat served;
  const absl::StatusOr<std::vector<int32_t>> ends = EndOfTurnTokens(data, *tokenizer);
  if (ends.ok()) {
    served.turn_ends = *ends;
  } else if (format.source == ChatFormat::Source::kTokenizer) {
    // The run may never have used this template.
    spdlog::warn("the end tokens are only those that came with the model: {}", ends.status().message());
  } else {
    return ends.status();
  }
  if (format.source == ChatFormat::Source::kParts && served.turn_ends.empty()) {
    spdlog::warn("a turn ends with the ordinary text {}, so give that as a stop string when you serve the model",
                 Quoted(format.end_of_turn));
    served.kept = data.chat();
  }
  if (!data.chat().add_markers()) served.kept.set_add_markers(false);
  return served;
}

}  // namespace

absl::StatusOr<NamedTexts> DescribingFiles(const WeightsFolder& from, const OutsideFormat* format,
                                           v1::Precision precision) {
  const v1::DataSpec& data = from.config.data;
  const v1::ModelSpec& model = from.config.model;
  if (from.manifest) {
    RETURN_IF_ERROR(CheckTokenizerIsThere(from));
    // A manifest may name any file on this machine, and an export is made to be handed on.
    if (!data.tokenizer().empty()) RETURN_IF_ERROR(DescribeTokenizer(data.tokenizer()).status());
    if (data.chat().has_jinja() && !data.chat().jinja().ends_with(".jinja")) {
      return absl::InvalidArgumentError(absl::StrCat(from.path.string(), " names the chat template ",
                                                     data.chat().jinja(), "; put it in `checkpoints` beside its run's ",
                                                     kAssetsFolder, ", which has a copy"));
    }
  }
  const bool bytes = data.tokenizer() == kBytesTokenizer;
  // The folder that the tokenizer came with knows the special tokens and the sampling settings.
  const fs::path home = bytes                           ? fs::path()
                        : from.manifest || from.adapter ? fs::path(data.tokenizer()).parent_path()
                                                        : from.path;
  ASSIGN_OR_RETURN(Assets files, CollectAssets(data, home));
  ASSIGN_OR_RETURN(const json home_config, JsonOfAsset(files, kConfigFile));
  ASSIGN_OR_RETURN(json generation, JsonOfAsset(files, kGenerationConfigFile));
  ServedFormat chat;
  if (NamesChatFormat(data.chat())) {
    ASSIGN_OR_RETURN(chat, ExportChatFormat(data, files));
  } else {
    chat.kept = data.chat();
  }

  ModelConfig own{.model = model, .format = format, .data = data};
  *own.data.mutable_chat() = chat.kept;
  json config = ModelConfigJson(own);
  config["dtype"] = config["torch_dtype"] = DtypeName(precision);
  AddServingKeys(model, config);
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    // An explicit null keeps the class's own default, which is for another tokenizer, from applying.
    const json& id = JsonAt(home_config, key);
    config[key] = id.is_number_unsigned() && id < model.vocab() ? id : json();
    if (!config[key].is_null() && !generation.contains(key)) generation[key] = id;
  }
  if (data.has_bos_id() && data.bos_id() >= 0) config["bos_token_id"] = generation["bos_token_id"] = data.bos_id();
  ASSIGN_OR_RETURN(const std::vector<int32_t> ends, AllEndTokens(chat.turn_ends, data, home, model.vocab()));
  config["eos_token_id"] = generation["eos_token_id"] = ends.empty()       ? json()
                                                        : ends.size() == 1 ? json(ends[0])
                                                                           : json(ends);

  const auto model_type = config["model_type"].get<std::string>();
  ServedTokenizer served{.model_type = model_type};
  if (config["bos_token_id"].is_number()) served.start = config["bos_token_id"].get<int32_t>();
  if (!chat.turn_ends.empty() && (data.chat().has_jinja() || data.chat().template_() != v1::CHAT_TEMPLATE_MODEL)) {
    served.end_of_turn = chat.turn_ends.front();
  }
  // The files of a tokenizer that Muster cannot read go along as they are.
  if (bytes ? model.vocab() > kBytesEndToken : from.manifest || DescribeTokenizer(data.tokenizer()).ok()) {
    RETURN_IF_ERROR(ExportTokenizer(data, served, files));
  }
  files[std::string(kGenerationConfigFile)] = JsonFileText(generation);
  files.erase(std::string(kConfigFile));
  NamedTexts ordered(files.begin(), files.end());
  ordered.emplace_back(kConfigFile, JsonFileText(config));
  return ordered;
}

std::string FormatWeightsIndex(const std::map<std::string, std::string>& file_of_tensor, int64_t tensor_bytes) {
  return JsonFileText({{"metadata", {{"total_size", tensor_bytes}}}, {"weight_map", file_of_tensor}});
}

}  // namespace muster
