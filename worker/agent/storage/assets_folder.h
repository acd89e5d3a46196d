// The copy of a run's assets in its output_dir, which common/formats/run_assets.h describes.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "common/formats/run_assets.h"
#include "worker/agent/storage/file_system.h"

namespace muster::storage {

// Empty if there is no whole copy.
absl::StatusOr<Assets> ReadAssetsFolder(FileSystem& files, const std::filesystem::path& output_dir);

// Replaces any earlier copy. A crash leaves that one, this one or none.
absl::Status WriteAssetsFolder(FileSystem& files, const std::filesystem::path& output_dir, const Assets& assets);

}  // namespace muster::storage
