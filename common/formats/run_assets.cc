#include "common/formats/run_assets.h"

#include <algorithm>
#include <array>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/files.h"
#include "common/base/json_file.h"
#include "common/base/outside_files.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/config_json.h"
#include "common/formats/remote.h"
#include "common/formats/tokenizer_files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// So that they fit one message to the worker.
constexpr size_t kMaxAssetsBytes = 192 << 20;
constexpr size_t kMaxAssetFiles = 64;

constexpr std::array<std::string_view, 5> kAssetsBesideTokenizer = {"tokenizer_config.json", "special_tokens_map.json",
                                                                    "added_tokens.json", kDefaultTemplateFile,
                                                                    kGenerationConfigFile};
// Other forms of a folder's own tokenizer, which some converters read.
constexpr std::array<std::string_view, 3> kOtherTokenizerForms = {kSentencePieceFile, "vocab.json", "merges.txt"};

// transformers reads JSON only as plain UTF-8.
absl::StatusOr<std::string> ReadAsset(const fs::path& file) {
  if (file.extension() == ".json") return ReadJsonText(file);
  RETURN_IF_ERROR(RefuseSpecialFile(file));
  return ReadFileUpTo(file, kMaxAssetsBytes);
}

// The files that `home` holds, by their names in the copy.
std::map<std::string, fs::path> ListAssetsIn(const fs::path& home, bool with_other_forms) {
  std::vector<std::string> names(kAssetsBesideTokenizer.begin(), kAssetsBesideTokenizer.end());
  if (with_other_forms) names.insert(names.end(), kOtherTokenizerForms.begin(), kOtherTokenizerForms.end());
  std::error_code error;
  for (fs::directory_iterator it(home / kNamedTemplatesFolder, error), end; !error && it != end; it.increment(error)) {
    names.push_back(kNamedTemplatesFolder / it->path().filename());
  }
  std::map<std::string, fs::path> files;
  for (const std::string& name : names) {
    if (IsAssetName(name) && fs::is_regular_file(home / name, error)) files[name] = home / name;
  }
  return files;
}

// A config.json beside a tokenizer may be anything, and hold anything.
json KeysForTokenizer(const fs::path& home) {
  json kept = json::object();
  const json config = home.empty() ? kept : ReadJsonObject(home / kConfigFile).value_or(kept);
  for (const char* key : {"model_type", "bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (config.contains(key)) kept[key] = config[key];
  }
  return kept;
}

}  // namespace

bool IsAssetName(std::string_view name) {
  if (absl::ConsumePrefix(&name, absl::StrCat(kNamedTemplatesFolder, "/"))) {
    return IsPlainFileName(name) && name.ends_with(".jinja") && ValidUtf8Length(name) == name.size();
  }
  return name == kTokenizerJsonFile || name == kConfigFile || name == kJobTemplateFile ||
         std::ranges::count(kAssetsBesideTokenizer, name) > 0 || std::ranges::count(kOtherTokenizerForms, name) > 0;
}

absl::StatusOr<Assets> CollectAssets(const v1::DataSpec& data, fs::path home) {
  const fs::path tokenizer = data.tokenizer() == kBytesTokenizer ? "" : data.tokenizer();
  if (home.empty()) home = tokenizer.parent_path();
  std::map<std::string, fs::path> files;
  if (!home.empty()) files = ListAssetsIn(home, tokenizer.empty() || FindTokenizerFile(home) == tokenizer);
  if (!tokenizer.empty()) {
    files[std::string(tokenizer.extension() == ".json" ? kTokenizerJsonFile : kSentencePieceFile)] = tokenizer;
  }
  if (data.chat().has_jinja()) files[std::string(kJobTemplateFile)] = data.chat().jinja();

  Assets assets = {{std::string(kConfigFile), KeysForTokenizer(home).dump(2) + "\n"}};
  size_t bytes = 0;
  for (const auto& [name, file] : files) {
    ASSIGN_OR_RETURN(assets[name], ReadAsset(file));
    bytes += assets[name].size();
    if (bytes > kMaxAssetsBytes || assets.size() > kMaxAssetFiles) {
      return absl::InvalidArgumentError(absl::StrCat("with ", file.string(), ", the tokenizer and its templates are ",
                                                     "more than ", kMaxAssetFiles, " files or ", kMaxAssetsBytes >> 20,
                                                     " MiB; remove those that the model does not need"));
    }
  }
  return assets;
}

std::string DigestOfAssets(const Assets& assets) {
  std::string list;
  for (const auto& [name, content] : assets) {
    if (name != kConfigFile && name != kGenerationConfigFile) absl::StrAppend(&list, name, "/", Checksum(content));
  }
  return Checksum(list);
}

std::string_view DtypeName(v1::Precision precision) {
  return precision == v1::PRECISION_BF16 ? "bfloat16" : precision == v1::PRECISION_FP16 ? "float16" : "float32";
}

RunOrigin ParseRunOrigin(std::string_view config_text) {
  const json config = ParseJson(config_text).value_or(json());
  RunOrigin origin{.chats = JsonAt(config, "trained_on_chats") == true};
  for (const v1::Precision precision : {v1::PRECISION_BF16, v1::PRECISION_FP16}) {
    if (JsonAt(config, "dtype") == DtypeName(precision)) origin.precision = precision;
  }
  return origin;
}

void SetRunOrigin(const RunOrigin& origin, Assets& assets) {
  std::string& text = assets[std::string(kConfigFile)];
  json config = ParseJson(text).value_or(json::object());
  config["dtype"] = DtypeName(origin.precision);
  config["trained_on_chats"] = origin.chats;
  text = config.dump(2) + "\n";
}

std::string RunOfCheckpoint(const std::string& checkpoint) {
  fs::path path = checkpoint;
  if (!path.has_filename()) path = path.parent_path();
  // It may be a link, such as one named `best`.
  std::error_code ignored;
  if (!IsRemote(checkpoint) && fs::is_symlink(path, ignored)) path = fs::canonical(path, ignored);
  const fs::path run = path.parent_path().parent_path();
  return CheckpointPath(run, {}).parent_path() == path.parent_path() ? run.string() : "";
}

fs::path FindAssets(const fs::path& checkpoint) {
  const fs::path run = RunOfCheckpoint(checkpoint);
  return !run.empty() && PathExists(run / kAssetsFolder / kConfigFile) ? run / kAssetsFolder : fs::path();
}

void PointAtAssets(const fs::path& copy, v1::DataSpec* data) {
  if (data->has_tokenizer() && data->tokenizer() != kBytesTokenizer) {
    data->set_tokenizer(
        (copy / (data->tokenizer().ends_with(".json") ? kTokenizerJsonFile : kSentencePieceFile)).string());
  }
  if (data->chat().has_jinja()) data->mutable_chat()->set_jinja((copy / kJobTemplateFile).string());
}

}  // namespace muster
