#include "worker/engine/runtime/job_assets.h"

#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/formats/config_json.h"
#include "common/formats/remote.h"
#include "common/formats/weights_folder.h"
#include "spdlog/spdlog.h"
#include "worker/engine/runtime/errors.h"

namespace muster {
namespace {

Assets ExchangeOrThrow(Generation& generation, const std::string& output_dir, const Assets& assets = {}) {
  const absl::StatusOr<v1::RunAssets> stored = generation.ExchangeAssets(output_dir, assets);
  if (!stored.ok()) throw StorageError(std::string(stored.status().message()));
  return {stored->files().begin(), stored->files().end()};
}

// Other ranks of the node do the same at once, and a file that changed under one would void the tokens that it makes.
absl::Status PutAssetsInCache(const Assets& assets, const std::filesystem::path& folder) {
  if (PathExists(folder)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolders(folder.parent_path()));
  std::string draft = folder.string() + ".XXXXXX";
  if (mkdtemp(draft.data()) == nullptr) return FileError("cannot make", draft);
  const absl::Cleanup remove_draft = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(draft, ignored);
  };
  for (const auto& [name, content] : assets) {
    const std::filesystem::path file = std::filesystem::path(draft) / name;
    RETURN_IF_ERROR(MakeFolders(file.parent_path()));
    RETURN_IF_ERROR(ReplaceFile(file, content));
  }
  return rename(draft.c_str(), folder.c_str()) == 0 || PathExists(folder) ? absl::OkStatus()
                                                                          : FileError("cannot make", folder);
}

// A run that has no copy yet may have lost its first weights, which only leaves its exports in fp32.
RunOrigin OriginOfFirstWeights(Generation& generation) {
  const v1::JobSpec& spec = generation.spec();
  const std::string& source = spec.has_fork_from() ? spec.fork_from() : spec.model().from();
  if (spec.has_fork_from() && IsRemote(source) && !RunOfCheckpoint(source).empty()) {
    return ParseRunOrigin(ExchangeOrThrow(generation, RunOfCheckpoint(source))[std::string(kConfigFile)]);
  }
  if (source.empty()) return {};
  const absl::StatusOr<WeightsFolder> folder = DescribeWeights(source, spec.model().base());
  return folder.ok() ? OriginOf(*folder) : RunOrigin();
}

}  // namespace

std::string JobAssets::FindSaved(Generation& generation) {
  const Assets saved = ExchangeOrThrow(generation, generation.spec().output_dir());
  return saved.empty() ? "" : DigestOfAssets(saved);
}

v1::JobSpec JobAssets::SpecWith(Generation& generation, const std::string& digest) {
  v1::JobSpec spec = generation.spec();
  if (digest.empty()) return spec;
  if (!cached_.ends_with(digest)) {
    const absl::StatusOr<Assets> own = CollectAssets(spec.data());
    if (own.ok() && DigestOfAssets(*own) == digest) return spec;
    const Assets saved = ExchangeOrThrow(generation, spec.output_dir());
    // The pin then tells whether the job's own files still give the run's tokens.
    if (saved.empty()) return spec;
    const auto folder = std::filesystem::path(generation.assignment().cache_dir()) / "assets" / DigestOfAssets(saved);
    ThrowIfError(PutAssetsInCache(saved, folder));
    cached_ = folder;
    if (own.ok()) {
      link_.Warn(absl::StrCat("The tokenizer or a chat template has changed since the run began, so it uses its own ",
                              "copy in ", spec.output_dir(), "/", kAssetsFolder));
    } else {
      spdlog::info("the run uses its own copy of the tokenizer and the templates: {}", own.status().message());
    }
  }
  PointAtAssets(cached_, spec.mutable_data());
  return spec;
}

std::string JobAssets::Settle(Generation& generation, const std::string& saved, bool has_conversations) {
  unsaved_.clear();
  if (!saved.empty()) return saved;
  unsaved_ = ValueOrThrow(CollectAssets(generation.spec().data()));
  RunOrigin origin = OriginOfFirstWeights(generation);
  origin.chats |= has_conversations;
  SetRunOrigin(origin, unsaved_);
  return DigestOfAssets(unsaved_);
}

void JobAssets::Save(Generation& generation) {
  if (!unsaved_.empty()) ExchangeOrThrow(generation, generation.spec().output_dir(), std::exchange(unsaved_, {}));
}

}  // namespace muster
