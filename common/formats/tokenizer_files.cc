#include "common/formats/tokenizer_files.h"

#include <sentencepiece_processor.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/json_file.h"
#include "common/base/outside_files.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "muster/v1/job.pb.h"

// Like the JSON library, the readers in this file throw; DescribeTokenizer turns that into a status.
namespace muster {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kAddedTokensFile = "added_tokens.json";
// The limit of model.vocab.
constexpr int64_t kMaxTokenIds = 1 << 24;
// Tables are as long as the highest id, so a small file may not name a huge one.
constexpr size_t kMaxUnusedTokenIds = 1 << 18;
constexpr size_t kMaxSentencePieceBytes = 128 << 20;
constexpr size_t kMaxComponentSteps = 32;
// Matching costs this much at each byte of a text.
constexpr size_t kLongestAddedToken = 1024;
// How many times longer the normalizers and pre-tokenizers may make a text. A space that becomes a word mark is 3.
constexpr double kMaxTextGrowth = 256;

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(std::string(result.status().message()));
  return *std::move(result);
}

[[noreturn]] void RefuseComponent(std::string_view what) {
  throw std::runtime_error(absl::StrCat(what,
                                        " is not supported; Muster reads byte-level BPE, BPE with byte fallback "
                                        "and SentencePiece models, or Megatron files that you tokenised yourself"));
}

template <typename T>
T JsonMemberOr(const json& object, const char* key, T fallback) {
  const json& value = JsonAt(object, key);
  return value.is_null() ? std::move(fallback) : value.get<T>();
}

std::string ComponentType(const json& component) { return component.at("type").get<std::string>(); }

int32_t CheckedTokenId(const json& id) {
  if (id.is_number_unsigned() && id.get<uint64_t>() < kMaxTokenIds) return id.get<int32_t>();
  throw std::runtime_error(
      absl::StrCat("the token id ", Quoted(id.dump()), " is out of range; ids are whole numbers below ", kMaxTokenIds));
}

void CheckUnusedIds(size_t size, size_t tokens) {
  if (size <= tokens + kMaxUnusedTokenIds) return;
  throw std::runtime_error(absl::StrCat("its ids go up to ", size - 1, ", but it has only ", tokens, " tokens"));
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
  if (steps.size() > kMaxComponentSteps) {
    throw std::runtime_error(absl::StrCat("it has more than ", kMaxComponentSteps, " ", key));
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
  const auto& vocab = model.at("vocab").get_ref<const json::object_t&>();
  for (const auto& [piece, value] : vocab) {
    const int32_t id = CheckedTokenId(value);
    CheckUnusedIds(id + 1, vocab.size());
    if (id >= bpe.pieces.size()) bpe.pieces.resize(id + 1);
    bpe.pieces[id] = piece;
    ids[piece] = id;
  }
  const auto id_of = [&](const std::string& piece) {
    const auto found = ids.find(piece);
    if (found == ids.end()) throw std::runtime_error(absl::StrCat("the vocabulary lacks the piece ", Quoted(piece)));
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
  if (const json& unknown = JsonAt(model, "unk_token");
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
    if (const json& first = JsonAt(step->at("single").at(0), "SpecialToken"); !first.is_null()) {
      return CheckedTokenId(step->at("special_tokens").at(first.at("id").get<std::string>()).at("ids").at(0));
    }
  }
  return std::nullopt;
}

// Keeps the first token that claims each text, and makes the size cover them.
void SettleAddedTokens(TokenizerDescription& description, size_t pieces) {
  absl::flat_hash_set<std::string> texts = {""};
  std::erase_if(description.added, [&](const AddedToken& token) { return !texts.insert(token.text).second; });
  for (const AddedToken& token : description.added) {
    if (token.text.size() > kLongestAddedToken) {
      throw std::runtime_error(
          absl::StrCat("the added token ", Quoted(token.text), " is longer than ", kLongestAddedToken, " bytes"));
    }
    description.size = std::max(description.size, token.id + 1);
  }
  CheckUnusedIds(description.size, pieces + description.added.size());
}

// Steps that each lengthen a text multiply.
void CheckTextGrowth(const BpeDescription& bpe) {
  double growth = 1;
  for (const NormalizerStep& step : bpe.normalizers) {
    growth *= step.from.empty() ? 1.0 + step.to.size() : std::max(1.0, 1.0 * step.to.size() / step.from.size());
  }
  for (const SplitStep& step : bpe.splits) {
    growth *= std::max<size_t>(1, step.space.size()) * (step.prefix == SplitStep::Prefix::kAlways ? 2 : 1);
  }
  if (growth <= kMaxTextGrowth) return;
  throw std::runtime_error(absl::StrCat("its steps can make a text more than ", kMaxTextGrowth, " times longer"));
}

AddedToken ReadAddedToken(const json& token, const json& id) {
  return {.text = token.at("content"),
          .id = CheckedTokenId(id),
          .single_word = JsonMemberOr(token, "single_word", false),
          .strip_left = JsonMemberOr(token, "lstrip", false),
          .strip_right = JsonMemberOr(token, "rstrip", false),
          .normalized = JsonMemberOr(token, "normalized", false)};
}

absl::StatusOr<std::string> ReadSentencePieceFile(const fs::path& path) {
  RETURN_IF_ERROR(RefuseSpecialFile(path));
  ASSIGN_OR_RETURN(std::string bytes, ReadFileUpTo(path, kMaxSentencePieceBytes));
  RETURN_IF_ERROR(RefuseLfsPointer(bytes, path));
  return bytes;
}

// Null where there is no such file.
json ReadBeside(const fs::path& tokenizer, const char* name) {
  const fs::path path = tokenizer.parent_path() / name;
  return fs::exists(path) ? ValueOrThrow(ReadJsonObject(path)) : json();
}

void AddConfiguredTokens(const json& config, TokenizerDescription& description) {
  for (const auto& [id, token] : JsonAt(config, "added_tokens_decoder").items()) {
    uint64_t number = 0;
    description.added.push_back(ReadAddedToken(token, absl::SimpleAtoi(id, &number) ? json(number) : json(id)));
  }
}

// The id of the token that a configuration names under `key`, such as "eos_token".
std::optional<int32_t> NamedToken(const json& config, const char* key, const TokenizerDescription& description,
                                  const std::vector<std::string>& pieces) {
  const json& named = JsonAt(config, key);
  const json& text = named.is_object() ? JsonAt(named, "content") : named;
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
  const json& ids = JsonAt(model, "eos_token_id");
  const json& id = ids.is_array() && !ids.empty() ? ids.front() : ids;
  return id.is_number_unsigned() ? std::optional(CheckedTokenId(id)) : std::nullopt;
}

TokenizerDescription DescribeBpe(const fs::path& path, const json& config) {
  const json file = ValueOrThrow(ReadJsonObject(path));
  if (!file.contains("model")) throw std::runtime_error("it has no \"model\", so it is not a tokenizer.json");
  TokenizerDescription description;
  auto& bpe = description.model.emplace<BpeDescription>();
  ReadBpeModel(file.at("model"), bpe);
  for (const json* step : ComponentSteps(JsonAt(file, "normalizer"), "normalizers")) {
    bpe.normalizers.push_back(ReadNormalizer(*step));
  }
  for (const json* step : ComponentSteps(JsonAt(file, "pre_tokenizer"), "pretokenizers")) {
    if (bpe.byte_level) RefuseComponent("the pre-tokenizer " + ComponentType(*step) + " after ByteLevel");
    bpe.splits.push_back(ReadSplit(*step));
    bpe.byte_level = ComponentType(*step) == "ByteLevel";
  }
  for (const json* step : ComponentSteps(JsonAt(file, "decoder"), "decoders")) ReadDecoder(*step, bpe);
  description.size = static_cast<int>(bpe.pieces.size());
  for (const json& token : JsonAt(file, "added_tokens")) {
    description.added.push_back(ReadAddedToken(token, token.at("id")));
  }
  AddConfiguredTokens(config, description);
  SettleAddedTokens(description, bpe.pieces.size());
  CheckTextGrowth(bpe);
  description.prompt_start = ReadPromptStart(JsonAt(file, "post_processor"));
  description.end_token = FindEndToken(path, config, description, bpe.pieces);
  return description;
}

TokenizerDescription DescribeSentencePiece(const fs::path& path, const json& config) {
  TokenizerDescription description;
  const auto& described = description.model.emplace<SentencePieceDescription>(
      SentencePieceDescription{ValueOrThrow(ReadSentencePieceFile(path)), JsonMemberOr(config, "legacy", false)});
  sentencepiece::SentencePieceProcessor processor;
  if (!processor.LoadFromSerializedProto(described.model).ok()) {
    throw std::runtime_error("it is not a SentencePiece model, and its name does not end in .json");
  }
  description.size = processor.GetPieceSize();
  AddConfiguredTokens(config, description);
  const json added = ReadBeside(path, kAddedTokensFile);
  for (const auto& [text, id] : added.items()) description.added.push_back({text, CheckedTokenId(id)});
  std::vector<std::string> pieces;
  for (int id = 0; id < processor.GetPieceSize(); ++id) {
    pieces.push_back(processor.IdToPiece(id));
    if (processor.IsControl(id) || processor.IsUnknown(id)) description.added.push_back({pieces.back(), id});
  }
  SettleAddedTokens(description, pieces.size());
  description.end_token = FindEndToken(path, config, description, pieces);
  if (!description.end_token && processor.eos_id() >= 0) description.end_token = processor.eos_id();
  if (JsonMemberOr(config, "add_bos_token", false)) {
    description.prompt_start = NamedToken(config, "bos_token", description, pieces);
    if (!description.prompt_start && processor.bos_id() >= 0) description.prompt_start = processor.bos_id();
  }
  return description;
}

// By their text.
absl::flat_hash_map<std::string, int32_t> VocabularyOf(const TokenizerDescription& description) {
  absl::flat_hash_map<std::string, int32_t> ids;
  if (const auto* bpe = std::get_if<BpeDescription>(&description.model)) {
    for (int32_t id = 0; id < std::ssize(bpe->pieces); ++id) ids.emplace(bpe->pieces[id], id);
    return ids;
  }
  sentencepiece::SentencePieceProcessor processor;
  if (!processor.LoadFromSerializedProto(std::get<SentencePieceDescription>(description.model).model).ok()) return ids;
  for (int32_t id = 0; id < processor.GetPieceSize(); ++id) ids.emplace(processor.IdToPiece(id), id);
  return ids;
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
    const std::string_view cause = absl::StripPrefix(error.what(), tokenizer + ": ");
    return absl::InvalidArgumentError(absl::StrCat("cannot use the tokenizer ", tokenizer, ": ", cause));
  }
}

absl::StatusOr<TokenizerDescription> DescribeTokenizer(const v1::DataSpec& data) {
  ASSIGN_OR_RETURN(TokenizerDescription description, DescribeTokenizer(data.tokenizer()));
  if (data.added_tokens().empty()) return description;
  if (data.tokenizer() == kBytesTokenizer) {
    return absl::InvalidArgumentError("`bytes` takes no data.added_tokens; remove them, or name a tokenizer");
  }
  const auto vocabulary = VocabularyOf(description);
  absl::flat_hash_set<std::string> added;
  for (const AddedToken& token : description.added) added.insert(token.text);
  for (const std::string& text : data.added_tokens()) {
    if (text.empty() || text.size() > kLongestAddedToken) {
      return absl::InvalidArgumentError(
          absl::StrCat("data.added_tokens has ", Quoted(text), "; a token takes 1 to ", kLongestAddedToken, " bytes"));
    }
    if (!added.insert(text).second) continue;
    const auto piece = vocabulary.find(text);
    description.added.push_back({text, piece == vocabulary.end() ? description.size++ : piece->second});
  }
  return description;
}

}  // namespace muster
