// A run's assets are what its weights need beside them: the tokenizer, chat templates and generation settings. The run
// keeps a copy in OUTPUT_DIR/run-assets, laid out as in a Hugging Face folder, so that it depends on no other folder.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"

namespace muster {

// Its config.json is written last and removed first, and a copy without one does not count.
inline constexpr std::string_view kAssetsFolder = "run-assets";

inline constexpr std::string_view kTokenizerJsonFile = "tokenizer.json";
inline constexpr std::string_view kSentencePieceFile = "tokenizer.model";
inline constexpr std::string_view kGenerationConfigFile = "generation_config.json";
inline constexpr std::string_view kDefaultTemplateFile = "chat_template.jinja";
inline constexpr std::string_view kNamedTemplatesFolder = "additional_chat_templates";
// The copy of data.chat.jinja.
inline constexpr std::string_view kJobTemplateFile = "job_template.jinja";

// Each file's content, by its path within the folder.
using Assets = std::map<std::string, std::string>;

// Whether a path within the folder is that of an asset. No other file is ever copied.
bool IsAssetName(std::string_view name);

// The assets of a resolved `data` section with local paths. `home` is the folder that describes the tokenizer, and by
// default the one that it lies in. Of a config.json there, only the model's type and its special ids are taken.
absl::StatusOr<Assets> CollectAssets(const v1::DataSpec& data, std::filesystem::path home = {});

// Of those that decide the tokens.
std::string DigestOfAssets(const Assets& assets);

// What the copy's config.json says of the run, which its job does not.
struct RunOrigin {
  // The type in which the weights that it began with were stored.
  v1::Precision precision = v1::PRECISION_FP32;
  // It trains on conversations, or a run that it began from did.
  bool chats = false;
};
RunOrigin ParseRunOrigin(std::string_view config_text);
void SetRunOrigin(const RunOrigin& origin, Assets& assets);

// As config.json spells it.
std::string_view DtypeName(v1::Precision precision);

// The output_dir that a checkpoint's path or URL lies in. Empty if it lies in none.
std::string RunOfCheckpoint(const std::string& checkpoint);

// The copy that belongs to a local checkpoint. Empty if there is none, as in a run of release 0.1.
std::filesystem::path FindAssets(const std::filesystem::path& checkpoint);

// Makes the paths of the run's own `data` section name those in a copy.
void PointAtAssets(const std::filesystem::path& copy, v1::DataSpec* data);

}  // namespace muster
