#include "proto/data/tokenizer_files.h"

#include <sentencepiece_processor.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/files.h"

// Like the JSON library, the readers in this file throw; DescribeTokenizer turns that into a status.
namespace muster {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kAddedTokensFile = "added_tokens.json";
// The limit of model.vocab.
constexpr int64_t kMostTokenIds = 1 << 24;

[[noreturn]] void RefuseComponent(std::string_view what) {
  throw std::runtime_error(absl::StrCat(what,
                                        " is not supported; Muster reads byte-level BPE, BPE with byte fallback "
                                        "and SentencePiece models, or Megatron files that you tokenised yourself"));
}

// Null where the key is missing.
const json& JsonMember(const json& object, const char* key) {
  static const json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

template <typename T>
T JsonMemberOr(const json& object, const char* key, T fallback) {
  const json& value = JsonMember(object, key);
  return value.is_null() ? std::move(fallback) : value.get<T>();
}

std::string ComponentType(const json& component) { return component.at("type").get<std::string>(); }

int32_t CheckedTokenId(int64_t id) {
  if (id < 0 || id >= kMostTokenIds) throw std::runtime_error(absl::StrCat("the token id ", id, " is out of range"));
  return static_cast<int32_t>(id);
}

// The steps of a component, which may be null or a Sequence with its steps under `key`.
std::vector<const json*> ComponentSteps(const json& component, const char* key) {
  std::vector<const json*> steps;
  std::vector<const json*> pending = {&component};
  while (!pending.empty()) {
    const json* step = pending.back();
    pending.pop_back();
    if (step->is_null()) continue;
    if (ComponentType(*step) != "Sequence") {
      steps.push_back(step);
      continue;
    }
    const json& inner = step->at(key);
    for (auto it = inner.rbegin(); it != inner.rend(); ++it) pending.push_back(&*it);
  }
  return steps;
}

std::string LiteralPattern(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (absl::ascii_ispunct(c)) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

NormalizerStep ReadNormalizer(const json& step) {
  using enum NormalizerStep::Kind;
  const std::string type = ComponentType(step);
  if (type == "NFC") return {kNfc};
  if (type == "NFD") return {kNfd};
  if (type == "NFKC") return {kNfkc};
  if (type == "NFKD") return {kNfkd};
  if (type == "Prepend") return {kPrepend, "", step.at("prepend")};
  if (type != "Replace") RefuseComponent("the normalizer " + type);
  if (!step.at("pattern").contains("String")) RefuseComponent("the normalizer Replace with a Regex");
  return {kReplace, step.at("pattern").at("String"), step.at("content")};
}

SplitStep::Prefix ReadMetaspacePrefix(const json& step) {
  const auto scheme = JsonMemberOr<std::string>(step, "prepend_scheme", "always");
  if (scheme == "never" || !JsonMemberOr(step, "add_prefix_space", true)) return SplitStep::Prefix::kNever;
  return scheme == "first" ? SplitStep::Prefix::kFirst : SplitStep::Prefix::kAlways;
}

SplitStep ReadSplit(const json& step) {
  using enum SplitStep::Matches;
  static const std::map<std::string, SplitStep::Matches> kBehaviors = {{"Isolated", kIsolated},
                                                                       {"Removed", kRemoved},
                                                                       {"MergedWithPrevious", kMergedWithPrevious},
                                                                       {"MergedWithNext", kMergedWithNext},
                                                                       {"Contiguous", kContiguous}};
  const std::string type = ComponentType(step);
  const auto behavior = JsonMemberOr<std::string>(step, "behavior", "Isolated");
  if (!kBehaviors.contains(behavior)) RefuseComponent("the split behavior " + behavior);
  SplitStep split{.matches = kBehaviors.at(behavior), .invert = JsonMemberOr(step, "invert", false)};
  if (type == "Split") {
    const json& pattern = step.at("pattern");
    split.pattern = pattern.contains("Regex") ? pattern.at("Regex").get<std::string>()
                                              : LiteralPattern(pattern.at("String").get<std::string>());
  } else if (type == "Digits") {
    split.pattern = JsonMemberOr(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)";
  } else if (type == "Punctuation") {
    split.pattern = R"([\p{P}!-/:-@\[-`{-~])";
  } else if (type == "ByteLevel") {
    if (JsonMemberOr(step, "add_prefix_space", true)) split.prefix = SplitStep::Prefix::kAlways;
    if (JsonMemberOr(step, "use_regex", true)) {
      split.pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
    }
  } else if (type == "Metaspace") {
    split.space = step.at("replacement");
    split.prefix = ReadMetaspacePrefix(step);
    split.matches = kMergedWithNext;
    if (JsonMemberOr(step, "split", true)) split.pattern = LiteralPattern(split.space);
  } else {
    RefuseComponent("the pre-tokenizer " + type);
  }
  return split;
}

void ReadDecoder(const json& step, BpeDescription& bpe) {
  const std::string type = ComponentType(step);
  if (type == "Metaspace") {
    bpe.decoded_space = step.at("replacement");
    bpe.drop_first_space = ReadMetaspacePrefix(step) != SplitStep::Prefix::kNever;
  } else if (type == "Replace" && step.at("content") == " " && step.at("pattern").contains("String")) {
    bpe.decoded_space = step.at("pattern").at("String");
  } else if (type == "Strip" && step.at("content") == " " && step.at("start") <= 1 && step.at("stop") == 0) {
    bpe.drop_first_space = step.at("start") == 1;
  } else if (type != "ByteLevel" && type != "ByteFallback" && type != "Fuse") {
    RefuseComponent("the decoder " + type);
  }
}

void ReadBpeModel(const json& model, BpeDescription& bpe) {
  // Files from before the `type` key are told apart by their content.
  const auto type = JsonMemberOr<std::string>(model, "type", model.contains("merges") ? "BPE" : "without merges");
  if (type != "BPE") RefuseComponent("the model " + type);
  if (JsonMemberOr(model, "dropout", 0.0) > 0) RefuseComponent("BPE dropout");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!JsonMemberOr<std::string>(model, key, "").empty()) RefuseComponent(absl::StrCat("BPE with ", key));
  }
  bpe.byte_fallback = JsonMemberOr(model, "byte_fallback", false);
  bpe.fuse_unknown = JsonMemberOr(model, "fuse_unk", false);
  bpe.ignore_merges = JsonMemberOr(model, "ignore_merges", false);

  absl::flat_hash_map<std::string_view, int32_t> ids;
  for (const auto& [piece, value] : model.at("vocab").get_ref<const json::object_t&>()) {
    const int32_t id = CheckedTokenId(value.get<int64_t>());
    if (id >= bpe.pieces.size()) bpe.pieces.resize(id + 1);
    bpe.pieces[id] = piece;
    ids[piece] = id;
  }
  const auto id_of = [&](const std::string& piece) {
    const auto found = ids.find(piece);
    if (found == ids.end()) throw std::runtime_error(absl::StrCat("the vocabulary lacks the piece \"", piece, "\""));
    return found->second;
  };
  for (const json& merge : model.at("merges")) {
    std::pair<std::string, std::string> pair;
    if (merge.is_string()) {
      pair = absl::StrSplit(merge.get_ref<const std::string&>(), absl::MaxSplits(' ', 1));
    } else {
      merge.get_to(pair);
    }
    bpe.merges.push_back({id_of(pair.first), id_of(pair.second), id_of(pair.first + pair.second)});
  }
  if (const json& unknown = JsonMember(model, "unk_token");
      unknown.is_string() && ids.contains(unknown.get<std::string>())) {
    bpe.unknown = id_of(unknown);
  }
}

std::optional<int32_t> ReadPromptStart(const json& post_processor) {
  for (const json* step : ComponentSteps(post_processor, "processors")) {
    const std::string type = ComponentType(*step);
    if (type == "ByteLevel") continue;
    if (type == "RobertaProcessing" || type == "BertProcessing") return CheckedTokenId(step->at("cls").at(1));
    if (type != "TemplateProcessing") RefuseComponent("the post-processor " + type);
    if (const json& first = JsonMember(step->at("single").at(0), "SpecialToken"); !first.is_null()) {
      return CheckedTokenId(step->at("special_tokens").at(first.at("id").get<std::string>()).at("ids").at(0));
    }
  }
  return std::nullopt;
}

// The first to claim a text keeps it.
void AddToken(AddedToken token, TokenizerDescription& description) {
  if (token.text.empty() || std::ranges::count(description.added, token.text, &AddedToken::text) > 0) return;
  description.size = std::max(description.size, token.id + 1);
  description.added.push_back(std::move(token));
}

AddedToken ReadAddedToken(const json& token, int64_t id) {
  return {.text = token.at("content"),
          .id = CheckedTokenId(id),
          .single_word = JsonMemberOr(token, "single_word", false),
          .strip_left = JsonMemberOr(token, "lstrip", false),
          .strip_right = JsonMemberOr(token, "rstrip", false),
          .normalized = JsonMemberOr(token, "normalized", false)};
}

std::string ReadTokenizerFile(const fs::path& path) {
  absl::StatusOr<std::string> bytes = ReadFile(path);
  if (!bytes.ok()) throw std::runtime_error(std::string(bytes.status().message()));
  if (bytes->starts_with("version https://git-lfs")) {
    throw std::runtime_error("it is a Git LFS pointer; fetch the file itself with `git lfs pull`");
  }
  return *std::move(bytes);
}

// Null where there is no such file.
json ReadBeside(const fs::path& tokenizer, const char* name) {
  const fs::path path = tokenizer.parent_path() / name;
  if (!fs::exists(path)) return nullptr;
  json parsed = json::parse(ReadTokenizerFile(path), nullptr, /*allow_exceptions=*/false);
  if (parsed.is_discarded()) throw std::runtime_error(absl::StrCat(name, " beside it is not valid JSON"));
  return parsed;
}

void AddConfiguredTokens(const json& config, TokenizerDescription& description) {
  for (const auto& [id, token] : JsonMember(config, "added_tokens_decoder").items()) {
    AddToken(ReadAddedToken(token, std::stoll(id)), description);
  }
}

// The id of the token that a configuration names under `key`, such as "eos_token".
std::optional<int32_t> NamedToken(const json& config, const char* key, const TokenizerDescription& description,
                                  const std::vector<std::string>& pieces) {
  const json& named = JsonMember(config, key);
  const json& text = named.is_object() ? JsonMember(named, "content") : named;
  if (!text.is_string()) return std::nullopt;
  const auto added = std::ranges::find(description.added, text.get<std::string>(), &AddedToken::text);
  if (added != description.added.end()) return added->id;
  const auto piece = std::ranges::find(pieces, text.get<std::string>());
  return piece == pieces.end() ? std::nullopt : std::optional<int32_t>(piece - pieces.begin());
}

std::optional<int32_t> FindEndToken(const fs::path& path, const json& config, const TokenizerDescription& description,
                                    const std::vector<std::string>& pieces) {
  if (auto id = NamedToken(config, "eos_token", description, pieces)) return id;
  if (auto id = NamedToken(ReadBeside(path, "special_tokens_map.json"), "eos_token", description, pieces)) return id;
  const json model = ReadBeside(path, "config.json");
  const json& ids = JsonMember(model, "eos_token_id");
  const json& id = ids.is_array() && !ids.empty() ? ids.front() : ids;
  return id.is_number_unsigned() ? std::optional(CheckedTokenId(id)) : std::nullopt;
}

TokenizerDescription DescribeBpe(const fs::path& path, const json& config) {
  const json file = json::parse(ReadTokenizerFile(path));
  if (!file.contains("model")) throw std::runtime_error("it has no \"model\", so it is not a tokenizer.json");
  TokenizerDescription description;
  auto& bpe = description.model.emplace<BpeDescription>();
  ReadBpeModel(file.at("model"), bpe);
  for (const json* step : ComponentSteps(JsonMember(file, "normalizer"), "normalizers")) {
    bpe.normalizers.push_back(ReadNormalizer(*step));
  }
  for (const json* step : ComponentSteps(JsonMember(file, "pre_tokenizer"), "pretokenizers")) {
    if (bpe.byte_level) RefuseComponent("the pre-tokenizer " + ComponentType(*step) + " after ByteLevel");
    bpe.splits.push_back(ReadSplit(*step));
    bpe.byte_level = ComponentType(*step) == "ByteLevel";
  }
  for (const json* step : ComponentSteps(JsonMember(file, "decoder"), "decoders")) ReadDecoder(*step, bpe);
  description.size = static_cast<int>(bpe.pieces.size());
  for (const json& token : JsonMember(file, "added_tokens"))
    AddToken(ReadAddedToken(token, token.at("id")), description);
  AddConfiguredTokens(config, description);
  description.prompt_start = ReadPromptStart(JsonMember(file, "post_processor"));
  description.end_token = FindEndToken(path, config, description, bpe.pieces);
  return description;
}

TokenizerDescription DescribeSentencePiece(const fs::path& path, const json& config) {
  TokenizerDescription description;
  const auto& described = description.model.emplace<SentencePieceDescription>(
      SentencePieceDescription{ReadTokenizerFile(path), JsonMemberOr(config, "legacy", false)});
  sentencepiece::SentencePieceProcessor processor;
  if (!processor.LoadFromSerializedProto(described.model).ok()) {
    throw std::runtime_error("it is not a SentencePiece model, and its name does not end in .json");
  }
  description.size = processor.GetPieceSize();
  AddConfiguredTokens(config, description);
  const json added = ReadBeside(path, kAddedTokensFile);
  for (const auto& [text, id] : added.items()) AddToken({text, CheckedTokenId(id)}, description);
  std::vector<std::string> pieces;
  for (int id = 0; id < processor.GetPieceSize(); ++id) {
    pieces.push_back(processor.IdToPiece(id));
    if (processor.IsControl(id) || processor.IsUnknown(id)) AddToken({pieces.back(), id}, description);
  }
  description.end_token = FindEndToken(path, config, description, pieces);
  if (!description.end_token && processor.eos_id() >= 0) description.end_token = processor.eos_id();
  if (JsonMemberOr(config, "add_bos_token", false)) {
    description.prompt_start = NamedToken(config, "bos_token", description, pieces);
    if (!description.prompt_start && processor.bos_id() >= 0) description.prompt_start = processor.bos_id();
  }
  return description;
}

}  // namespace

std::optional<fs::path> FindTokenizerFile(const fs::path& folder) {
  for (const char* name : {"tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.model"}) {
    std::error_code ignored;
    if (fs::is_regular_file(folder / name, ignored)) return folder / name;
  }
  return std::nullopt;
}

std::vector<fs::path> TokenizerSources(const std::string& tokenizer) {
  if (tokenizer == kBytesTokenizer) return {};
  const fs::path folder = fs::path(tokenizer).parent_path();
  return {tokenizer, folder / kTokenizerConfig, folder / kAddedTokensFile};
}

absl::StatusOr<TokenizerDescription> DescribeTokenizer(const std::string& tokenizer) {
  if (tokenizer == kBytesTokenizer)
    return TokenizerDescription{.size = kBytesEndToken + 1, .end_token = kBytesEndToken};
  try {
    const json config = ReadBeside(tokenizer, kTokenizerConfig);
    return tokenizer.ends_with(".json") ? DescribeBpe(tokenizer, config) : DescribeSentencePiece(tokenizer, config);
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("cannot use the tokenizer ", tokenizer, ": ", error.what()));
  }
}

}  // namespace muster
