#include "worker/engine/weights/export_tokenizer.h"

#include <sentencepiece_processor.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/formats/tokenizer_files.h"

namespace muster {
namespace {

using nlohmann::json;

constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
constexpr const char* kBytesEndText = "<|endoftext|>";

// Any other class puts its own normalizer and pre-tokenizer in place of those in tokenizer.json.
constexpr std::string_view kPlainTokenizerClass = "PreTrainedTokenizerFast";
constexpr std::string_view kQwenSplitPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

json AddedTokenJson(const AddedToken& token, bool special) {
  return {{"content", token.text},      {"special", special},          {"single_word", token.single_word},
          {"lstrip", token.strip_left}, {"rstrip", token.strip_right}, {"normalized", token.normalized}};
}

// Byte-level BPE with no merges. Its alphabet keeps the printable bytes, and numbers the others from U+0100.
json BytesTokenizerJson() {
  json vocab;
  int next_stand_in = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const int code = printable ? byte : next_stand_in++;
    const std::string utf8 =
        code < 0x80 ? std::string(1, static_cast<char>(code))
                    : std::string{static_cast<char>(0xc0 | code >> 6), static_cast<char>(0x80 | (code & 0x3f))};
    vocab[utf8] = byte;
  }
  const json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  return {{"version", "1.0"},
          {"added_tokens", json::array()},
          {"pre_tokenizer", byte_level},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", vocab}, {"merges", json::array()}}}};
}

json PostProcessorThatStartsWith(const std::string& text, int32_t id) {
  const auto piece = [](const char* kind, const std::string& name, int type) {
    return json{{kind, {{"id", name}, {"type_id", type}}}};
  };
  json special_tokens;
  special_tokens[text] = {{"id", text}, {"ids", json::array({id})}, {"tokens", json::array({text})}};
  const json start = piece("SpecialToken", text, 0);
  const json first = piece("Sequence", "A", 0);
  return {{"type", "TemplateProcessing"},
          {"single", json::array({start, first})},
          {"pair", json::array({start, first, piece("SpecialToken", text, 1), piece("Sequence", "B", 1)})},
          {"special_tokens", special_tokens}};
}

bool SplitsAsQwenDoes(const TokenizerDescription& description) {
  const auto* bpe = std::get_if<BpeDescription>(&description.model);
  return bpe != nullptr && bpe->byte_level && !bpe->ignore_merges && bpe->normalizers.size() == 1 &&
         bpe->normalizers[0].kind == NormalizerStep::Kind::kNfc && bpe->splits.size() == 2 &&
         bpe->splits[0].pattern == kQwenSplitPattern && bpe->splits[1].pattern.empty();
}

// BPE, whose scores are ranks, on text that is left as it is.
bool SplitsAsLlama2Does(const SentencePieceDescription& description) {
  sentencepiece::SentencePieceProcessor processor;
  if (!processor.LoadFromSerializedProto(description.model).ok()) return false;
  for (int id = 0; id < processor.GetPieceSize(); ++id) {
    if (processor.GetScore(id) != std::round(processor.GetScore(id))) return false;
  }
  return processor.Normalize("a  ½\n") == "▁a▁▁½\n";
}

class TokenizerExport {
 public:
  TokenizerExport(const v1::DataSpec& data, TokenizerDescription description, Assets& files)
      : data_(data), description_(std::move(description)), files_(files) {}

  absl::Status Write(const ServedTokenizer& served) {
    ASSIGN_OR_RETURN(config_, JsonOfAsset(files_, kTokenizerConfigFile));
    ASSIGN_OR_RETURN(special_tokens_, JsonOfAsset(files_, kSpecialTokensFile));
    ASSIGN_OR_RETURN(tokenizer_, JsonOfAsset(files_, kTokenizerJsonFile));
    if (data_.tokenizer() == kBytesTokenizer) StartFromBytes();
    // Files of their own hold the templates, and the code that `auto_map` names is not exported.
    if (files_.contains(std::string(kDefaultTemplateFile))) config_.erase("chat_template");
    config_.erase("auto_map");
    AddTokens();
    SetStartToken();
    NameToken("bos_token", served.start, /*replace=*/false);
    NameToken("eos_token", data_.has_eod_id() ? data_.eod_id() : description_.end_token, /*replace=*/false);
    NameToken("eos_token", served.end_of_turn, /*replace=*/true);
    ChooseClass(served.model_type);

    files_[kTokenizerConfigFile] = JsonFileText(config_);
    if (!special_tokens_.empty()) files_[kSpecialTokensFile] = JsonFileText(special_tokens_);
    if (tokenizer_changed_) files_[std::string(kTokenizerJsonFile)] = JsonFileText(tokenizer_);
    return absl::OkStatus();
  }

 private:
  bool has_json() const { return !tokenizer_.empty(); }

  void StartFromBytes() {
    tokenizer_ = BytesTokenizerJson();
    description_.added.push_back({kBytesEndText, kBytesEndToken});
    // To `bytes` the end token's spelling is ordinary text.
    config_ = {{"eos_token", kBytesEndText}, {"split_special_tokens", true}, {"clean_up_tokenization_spaces", false}};
  }

  // The tokenizers library numbers added tokens in their order, so tokenizer.json must list all before the job's.
  void AddTokens() {
    if (has_json() && data_.added_tokens().empty() && data_.tokenizer() != kBytesTokenizer) return;
    const bool has_decoder = !has_json() || config_.contains("added_tokens_decoder");
    std::set<json> listed;
    for (const json& token : JsonAt(tokenizer_, "added_tokens")) listed.insert(JsonAt(token, "content"));
    std::ranges::stable_sort(description_.added, {}, &AddedToken::id);
    for (const AddedToken& token : description_.added) {
      const std::string id = absl::StrCat(token.id);
      const json& configured = JsonAt(JsonAt(config_, "added_tokens_decoder"), id);
      const bool is_configured = !configured.is_null();
      json entry = AddedTokenJson(token, JsonAt(configured, "special") != false);
      if (has_decoder && !is_configured && !listed.contains(token.text)) config_["added_tokens_decoder"][id] = entry;
      if (!has_json() || listed.contains(token.text)) continue;
      entry["id"] = token.id;
      tokenizer_["added_tokens"].push_back(entry);
      tokenizer_changed_ = true;
    }
  }

  // Empty unless it is an added token. To name any other would make it one, and change the ids of texts.
  std::string AddedText(std::optional<int32_t> id) const {
    const auto added = std::ranges::find(description_.added, id.value_or(-1), &AddedToken::id);
    return added == description_.added.end() ? "" : added->text;
  }

  // A template sees these names as variables, so one that it reads stays as it was in training.
  void NameToken(const char* key, std::optional<int32_t> id, bool replace) {
    const std::string text = AddedText(id);
    const auto reads_it = [&](const auto& file) {
      return file.first.ends_with(".jinja") && file.second.find(key) != std::string::npos;
    };
    if (text.empty() || std::ranges::any_of(files_, reads_it)) return;
    if (JsonAt(config_, "chat_template").dump().find(key) != std::string::npos) return;
    if (!replace && !(JsonAt(config_, key).is_null() && JsonAt(special_tokens_, key).is_null())) return;
    config_[key] = text;
    if (!special_tokens_.empty()) special_tokens_[key] = text;
  }

  void SetStartToken() {
    if (!data_.has_bos_id() || data_.bos_id() == description_.prompt_start.value_or(-1)) return;
    const bool starts = data_.bos_id() >= 0;
    config_["add_bos_token"] = starts;
    NameToken("bos_token", data_.bos_id(), /*replace=*/true);
    if (!has_json()) return;
    // The post-processor takes the id as it is given, so the text only labels it.
    const std::string text = AddedText(data_.bos_id());
    tokenizer_["post_processor"] =
        starts ? PostProcessorThatStartsWith(text.empty() ? "<start>" : text, data_.bos_id()) : json();
    tokenizer_changed_ = true;
  }

  void ChooseClass(std::string_view model_type) {
    const auto* pieces = std::get_if<SentencePieceDescription>(&description_.model);
    if (pieces != nullptr && !SplitsAsLlama2Does(*pieces)) {
      spdlog::warn("transformers may give other ids than the run had; split text with the sentencepiece library and {}",
                   kSentencePieceFile);
      return;
    }
    if (pieces != nullptr) config_["legacy"] = pieces->prefix_after_added;
    const std::string_view name = pieces != nullptr ? "LlamaTokenizer" : kPlainTokenizerClass;
    config_["tokenizer_class"] = name;
    const bool is_heeded =
        pieces != nullptr ? model_type == "llama" : model_type != "qwen2" || SplitsAsQwenDoes(description_);
    if (is_heeded) return;
    // For some types of model, AutoTokenizer heeds the class only of a folder that has an `auto_map`. It runs the file
    // that this names only under trust_remote_code.
    config_["auto_map"] = {{"AutoTokenizer", json::array({nullptr, "tokenization_run.RunTokenizer"})}};
    files_["tokenization_run.py"] =
        absl::StrCat("from transformers import ", name, "\n\n\nclass RunTokenizer(", name, "):\n    pass\n");
  }

  const v1::DataSpec& data_;
  TokenizerDescription description_;
  Assets& files_;
  json config_;
  json special_tokens_;
  // Empty beside a SentencePiece model. Unless it has changed, its file is copied as it is.
  json tokenizer_;
  bool tokenizer_changed_ = false;
};

}  // namespace

absl::Status ExportTokenizer(const v1::DataSpec& data, const ServedTokenizer& served, Assets& files) {
  ASSIGN_OR_RETURN(TokenizerDescription description, DescribeTokenizer(data));
  return TokenizerExport(data, std::move(description), files).Write(served);
}

std::string JsonFileText(const json& value) { return value.dump(2, ' ', false, json::error_handler_t::replace) + "\n"; }

absl::StatusOr<json> JsonOfAsset(const Assets& files, std::string_view name) {
  const auto file = files.find(std::string(name));
  return file == files.end() ? json::object() : ParseJsonObject(file->second, name);
}

}  // namespace muster
