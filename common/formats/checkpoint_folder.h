// The layout of checkpoints in an output_dir, and reading their manifests.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/files.h"
#include "muster/v1/state.pb.h"

namespace muster {

inline constexpr int kCheckpointFormatVersion = 2;
inline constexpr std::string_view kManifestFile = "manifest.json";
// Commits a checkpoint. It is written last, and removed first.
inline constexpr std::string_view kMarkerFile = "COMMITTED";
inline constexpr std::string_view kMilestoneFile = "MILESTONE";

// OUTPUT_DIR/checkpoints/step-00000050-gen-3. An s3:// URL stays one. The functions that read take local paths.
std::filesystem::path CheckpointPath(const std::filesystem::path& output_dir, const v1::SavePoint& point);
std::optional<v1::SavePoint> ParseCheckpointName(std::string_view name);

// The folders that have a marker, oldest first. None if the output_dir is missing.
absl::StatusOr<std::vector<v1::SavePoint>> ListMarkedCheckpoints(const std::filesystem::path& output_dir);

// `path` itself if it is a marked checkpoint, or its newest if it is an output_dir. NOT_FOUND: it is neither.
absl::StatusOr<std::filesystem::path> FindCheckpoint(const std::filesystem::path& path);

// The text of manifest.json, which ends with a checksum of the rest.
std::string FormatManifest(const v1::Manifest& manifest);

// Checks the version first (FAILED_PRECONDITION if it is newer), then the checksum, that each file name stays in the
// folder, and that each slice lies inside its tensor and its shard (DATA_LOSS).
absl::StatusOr<v1::Manifest> ParseManifest(std::string_view text);
absl::StatusOr<v1::Manifest> ReadManifest(const std::filesystem::path& checkpoint);

// NOT_FOUND: the shard's file is missing. DATA_LOSS: it lacks the size or the header that the manifest gives.
absl::Status CheckShardFile(const std::filesystem::path& checkpoint, const v1::Shard& shard);

// A shared flock on the manifest. Retention leaves a checkpoint alone while anyone holds one.
absl::StatusOr<Fd> HoldCheckpoint(const std::filesystem::path& checkpoint);

// XXH3-64 as 16 hex digits.
std::string Checksum(std::string_view bytes);
std::string FormatChecksum(uint64_t hash);

}  // namespace muster
