#include "worker/agent/storage/assets_folder.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/formats/config_json.h"

namespace muster::storage {

namespace fs = std::filesystem;

absl::StatusOr<Assets> ReadAssetsFolder(FileSystem& files, const fs::path& output_dir) {
  const fs::path folder = output_dir / kAssetsFolder;
  files.ForgetMisses(folder);
  Assets assets;
  absl::StatusOr<std::vector<std::string>> names = files.List(folder);
  if (absl::IsNotFound(names.status())) return assets;
  RETURN_IF_ERROR(names.status());
  if (std::ranges::count(*names, kConfigFile) == 0) return assets;
  if (std::ranges::count(*names, kNamedTemplatesFolder) > 0) {
    ASSIGN_OR_RETURN(const std::vector<std::string> templates, files.List(folder / kNamedTemplatesFolder));
    for (const std::string& name : templates) names->push_back(absl::StrCat(kNamedTemplatesFolder, "/", name));
  }
  for (const std::string& name : *names) {
    if (!IsAssetName(name)) continue;
    ASSIGN_OR_RETURN(assets[name], files.Read(folder / name));
  }
  return assets;
}

absl::Status WriteAssetsFolder(FileSystem& files, const fs::path& output_dir, const Assets& assets) {
  const auto marker = assets.find(std::string(kConfigFile));
  if (marker == assets.end() || !std::ranges::all_of(assets, IsAssetName, &Assets::value_type::first)) {
    return absl::InvalidArgumentError("these files are not a run's assets");
  }
  const fs::path folder = output_dir / kAssetsFolder;
  ASSIGN_OR_RETURN(const Assets earlier, ReadAssetsFolder(files, output_dir));
  if (earlier == assets) return absl::OkStatus();
  if (!earlier.empty()) {
    RETURN_IF_ERROR(files.Remove(folder / kConfigFile));
    RETURN_IF_ERROR(files.SyncFolder(folder));
  }
  RETURN_IF_ERROR(files.Remove(folder));
  RETURN_IF_ERROR(files.MakeFolder(folder));
  for (const auto& [name, content] : assets) {
    if (name == kConfigFile) continue;
    if (name.starts_with(kNamedTemplatesFolder)) RETURN_IF_ERROR(files.MakeFolder(folder / kNamedTemplatesFolder));
    RETURN_IF_ERROR(PublishBytes(files, folder / name, content));
  }
  return PublishBytes(files, folder / kConfigFile, marker->second);
}

}  // namespace muster::storage
