#include "worker/agent/storage/shard.h"

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/fault_point.h"
#include "common/base/outside_files.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/safetensors.h"
#include "common/job/platform.h"

namespace muster::storage {

namespace fs = std::filesystem;

namespace {

// Small enough that an abandoned shard stops soon.
constexpr size_t kShardBlockBytes = 8 << 20;
// Slow storage then shows progress, where one long sync at the end would look like storage that hangs.
constexpr size_t kBlocksBetweenDrains = 8;

int64_t SliceBytes(const v1::Slice& slice) { return slice.flat_size() * int64_t{sizeof(float)}; }

StoredTensor AsStoredTensor(const v1::Slice& slice) {
  const auto& box = slice.box_size();
  const bool whole = slice.flat_size() == std::accumulate(box.begin(), box.end(), int64_t{1}, std::multiplies());
  return {.name = slice.name(),
          .type = "F32",
          .shape = whole ? std::vector<int64_t>(box.begin(), box.end()) : std::vector<int64_t>{slice.flat_size()},
          .byte_offset = slice.byte_offset(),
          .bytes = SliceBytes(slice)};
}

absl::Status WriteBlocks(FileWriter& writer, std::string_view bytes, const std::stop_token& stop,
                         absl::FunctionRef<void()> tick) {
  for (size_t start = 0; start < bytes.size(); start += kShardBlockBytes) {
    if (stop.stop_requested()) return absl::CancelledError("the shard is no longer wanted");
    RETURN_IF_ERROR(writer.Write(bytes.substr(start, kShardBlockBytes)));
    if ((start / kShardBlockBytes + 1) % kBlocksBetweenDrains == 0) RETURN_IF_ERROR(writer.Drain());
    tick();
  }
  return absl::OkStatus();
}

// A job's own program has whole files as its slices.
absl::Status WriteSlicesAsFiles(FileSystem& files, const fs::path& checkpoint, const v1::Snapshot& snapshot,
                                std::string_view bytes, const std::stop_token& stop, absl::FunctionRef<void()> tick,
                                v1::Manifest& description) {
  for (v1::Slice slice : snapshot.slices()) {
    const std::string_view content = bytes.substr(slice.byte_offset(), SliceBytes(slice));
    const auto fill = [&](FileWriter& out) {
      out.Reserve(std::ssize(content));
      return WriteBlocks(out, content, stop, tick);
    };
    RETURN_IF_ERROR(files.Publish(checkpoint / slice.name(), fill).status());
    slice.set_byte_offset(0);
    slice.set_checksum(Checksum(content));
    v1::Shard& shard = *description.add_shards();
    shard.set_file(slice.name());
    shard.set_bytes(std::ssize(content));
    shard.set_header_checksum(Checksum(""));
    *shard.add_slices() = std::move(slice);
  }
  return absl::OkStatus();
}

absl::Status WriteSafetensors(FileSystem& files, const fs::path& checkpoint, const v1::Snapshot& snapshot,
                              std::string_view bytes, const std::stop_token& stop, absl::FunctionRef<void()> tick,
                              v1::Manifest& description) {
  std::vector<StoredTensor> tensors;
  for (const v1::Slice& slice : snapshot.slices()) tensors.push_back(AsStoredTensor(slice));
  const std::string header = FormatSafetensorsHeader(tensors);

  v1::Shard& shard = *description.add_shards();
  shard.set_file(ShardName(snapshot.rank(), ".safetensors"));
  shard.set_bytes(header.size() + bytes.size());
  shard.set_header_bytes(header.size());
  shard.set_header_checksum(Checksum(header));
  *shard.mutable_slices() = snapshot.slices();

  const fs::path file = checkpoint / shard.file();
  const auto fill = [&](FileWriter& out) {
    out.Reserve(shard.bytes());
    RETURN_IF_ERROR(out.Write(header));
    RETURN_IF_ERROR(WriteBlocks(out, bytes.substr(0, bytes.size() / 2), stop, tick));
    if (FaultPoint("shard_write")) return absl::ErrnoToStatus(ENOSPC, absl::StrCat("cannot write ", file.string()));
    return WriteBlocks(out, bytes.substr(bytes.size() / 2), stop, tick);
  };
  RETURN_IF_ERROR(files.Publish(file, fill).status());
  // Only now, so that a try on a full disk costs no hashing.
  for (v1::Slice& slice : *shard.mutable_slices()) {
    const std::string checksum = Checksum(bytes.substr(slice.byte_offset(), SliceBytes(slice)));
    if (!slice.checksum().empty() && slice.checksum() != checksum) {
      return absl::DataLossError(absl::StrCat(slice.name(), " has changed in memory since the engine copied it"));
    }
    slice.set_checksum(checksum);
    tick();
  }
  return absl::OkStatus();
}

}  // namespace

std::string ShardName(int rank, std::string_view suffix) { return absl::StrFormat("rank-%05d%s", rank, suffix); }

v1::Manifest DescribeWriter(v1::JobSpec spec, const v1::Platform& platform) {
  v1::Manifest writer;
  *writer.mutable_platform() = PlatformFor(spec, platform);
  spec.clear_env();
  *writer.mutable_spec() = std::move(spec);
  return writer;
}

absl::Status CheckSnapshot(const v1::Snapshot& snapshot) {
  if (snapshot.rank() < 0 || snapshot.rank() >= snapshot.world_size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("a snapshot is of rank ", snapshot.rank(), " among ", snapshot.world_size()));
  }
  int64_t end = 0;
  for (const v1::Slice& slice : snapshot.slices()) {
    const int64_t room = (snapshot.bytes() - end) / int64_t{sizeof(float)};
    if (slice.byte_offset() != end || slice.flat_size() < 0 || slice.flat_size() > room) {
      return absl::InvalidArgumentError(absl::StrCat("a snapshot of ", snapshot.bytes(), " bytes has ",
                                                     slice.flat_size(), " values of ", slice.name(), " at byte ",
                                                     slice.byte_offset(), ", and the slice before ends at byte ", end));
    }
    end += SliceBytes(slice);
  }
  if (end == snapshot.bytes()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the slices of a snapshot fill ", end, " of ", snapshot.bytes(), " bytes"));
}

absl::Status CheckSnapshotBytes(const v1::Snapshot& snapshot, std::string_view bytes) {
  for (const v1::Slice& slice : snapshot.slices()) {
    if (slice.checksum().empty() || slice.checksum() == Checksum(bytes.substr(slice.byte_offset(), SliceBytes(slice))))
      continue;
    return absl::DataLossError(absl::StrCat("the checksum of ", slice.name(), " does not match"));
  }
  return absl::OkStatus();
}

absl::Status WriteShard(FileSystem& files, const fs::path& output_dir, const v1::Snapshot& snapshot,
                        std::string_view bytes, const v1::Manifest& writer, const std::stop_token& stop,
                        const std::function<void(int64_t)>& on_progress) {
  int64_t ticks = 0;
  const auto tick = [&] { on_progress(++ticks); };
  const fs::path checkpoint = CheckpointPath(output_dir, snapshot.point());
  RETURN_IF_ERROR(files.MakeFolder(checkpoint.parent_path()));
  RETURN_IF_ERROR(files.MakeFolder(checkpoint));

  v1::Manifest description = snapshot.rank() == 0 ? writer : v1::Manifest();
  *description.mutable_point() = snapshot.point();
  *description.mutable_state() = snapshot.state();
  const auto write = writer.spec().command().empty() ? WriteSafetensors : WriteSlicesAsFiles;
  RETURN_IF_ERROR(write(files, checkpoint, snapshot, bytes, stop, tick, description));
  return PublishBytes(files, checkpoint / ShardName(snapshot.rank(), kDescriptionSuffix),
                      description.SerializeAsString());
}

absl::StatusOr<v1::Manifest> ReadShardDescription(FileSystem& files, const fs::path& checkpoint, int rank) {
  const fs::path file = checkpoint / ShardName(rank, kDescriptionSuffix);
  ASSIGN_OR_RETURN(const std::string bytes, files.Read(file));
  v1::Manifest description;
  if (!description.ParseFromString(bytes) || description.shards().empty() ||
      !std::ranges::all_of(description.shards(), IsPlainFileName, &v1::Shard::file)) {
    return absl::DataLossError(absl::StrCat(file.string(), " is damaged"));
  }
  return description;
}

}  // namespace muster::storage
