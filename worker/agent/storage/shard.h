// One rank's snapshot as a file of a checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "muster/v1/state.pb.h"
#include "worker/agent/storage/file_system.h"

namespace muster::storage {

inline constexpr std::string_view kDescriptionSuffix = ".description";

// Such as rank-00003.safetensors.
std::string ShardName(int rank, std::string_view suffix);

// What a checkpoint records of the job that wrote it: a manifest with only `spec` and `platform`. The job's `env` is
// left out, since it may hold secrets and checkpoints are shared.
v1::Manifest DescribeWriter(v1::JobSpec spec, const v1::Platform& platform);

// INVALID_ARGUMENT unless the slices lie back to back and fill the snapshot's bytes.
absl::Status CheckSnapshot(const v1::Snapshot& snapshot);
// DATA_LOSS unless each slice's bytes have its checksum. REQUIRES: CheckSnapshot passes.
absl::Status CheckSnapshotBytes(const v1::Snapshot& snapshot, std::string_view bytes);

// Writes the shard and then its description, both synced. It never makes `output_dir`, whose absence may mean that the
// storage is not mounted. Rank 0's description includes `writer`, so that a whole set of shards needs nothing else to
// become a checkpoint. DATA_LOSS, and no description, if the snapshot fails its own checksums. CANCELLED once `stop` is
// requested. `on_progress` gets a count that rises through a try.
absl::Status WriteShard(
    FileSystem& files, const std::filesystem::path& output_dir, const v1::Snapshot& snapshot, std::string_view bytes,
    const v1::Manifest& writer, const std::stop_token& stop = {},
    const std::function<void(int64_t)>& on_progress = [](int64_t) {});

// What WriteShard left for the manifest's writer: a manifest with this one shard.
absl::StatusOr<v1::Manifest> ReadShardDescription(FileSystem& files, const std::filesystem::path& checkpoint, int rank);

}  // namespace muster::storage
