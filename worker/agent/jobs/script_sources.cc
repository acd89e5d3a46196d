#include "worker/agent/jobs/script_sources.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/save_point.h"
#include "worker/agent/process/confinement.h"
#include "worker/agent/storage/object_files.h"

namespace muster::agent {
namespace {

constexpr std::string_view kScriptMetadataFile = ".metadata";

std::string ScriptDataFile(int rank) { return absl::StrCat("__", rank, "_0.distcp"); }

absl::StatusOr<v1::Sources> AskForSources(const NodeFacilities& node, const v1::JobDirective& job,
                                          const std::stop_token& stop) {
  v1::Sources sources;
  RETURN_IF_ERROR(node.link.Call(
      {.stop = stop}, [&](auto& stub, auto* call) { return stub.FindSources(call, job.generation(), &sources); }));
  return sources;
}

v1::ScriptReply::Sources OrderSources(const v1::Sources& found, const v1::JobSpec& spec) {
  v1::ScriptReply::Sources sources;
  const auto add = [&](v1::RestoredFrom from, const v1::SavePoint& point) {
    v1::ScriptRequest::Source& source = *sources.add_sources();
    source.set_from(from);
    *source.mutable_point() = point;
  };
  std::map<v1::SavePoint, int> ranks_held;
  for (const v1::SnapshotSource& snapshot : found.snapshots()) {
    if (++ranks_held[snapshot.point()] == spec.ranks()) add(v1::RESTORED_FROM_SNAPSHOT, snapshot.point());
  }
  for (const v1::Checkpoint& checkpoint : found.checkpoints()) {
    add(v1::RESTORED_FROM_CHECKPOINT, v1::MakeSavePoint(checkpoint.generation(), checkpoint.step()));
  }
  std::sort(sources.mutable_sources()->begin(), sources.mutable_sources()->end(), [](const auto& a, const auto& b) {
    return std::tuple(a.point().step(), b.from(), a.point().generation()) >
           std::tuple(b.point().step(), a.from(), b.point().generation());
  });
  sources.set_may_start_fresh(found.may_start_fresh());
  sources.set_checkpoint_step(found.checkpoints().empty() ? 0 : found.checkpoints(0).step());
  sources.set_checkpoint_every(spec.checkpoint().every());
  if (spec.recovery().has_snapshot_every()) sources.set_snapshot_every(spec.recovery().snapshot_every());
  sources.set_snapshot_budget(spec.recovery().snapshot_budget());
  return sources;
}

absl::StatusOr<SnapshotPtr> FetchSnapshot(const NodeFacilities& node, const v1::JobDirective& job,
                                          const v1::SavePoint& point, int rank, const std::stop_token& stop) {
  const std::string& id = job.generation().job_id();
  if (SnapshotPtr held = node.snapshots.Find(id, point, rank)) return held;
  ASSIGN_OR_RETURN(const v1::Sources sources, AskForSources(node, job, stop));
  v1::GetSnapshotRequest request;
  request.set_job_id(id);
  *request.mutable_point() = point;
  request.set_rank(rank);
  for (const v1::SnapshotSource& source : sources.snapshots()) {
    if (source.point() != point || source.rank() != rank) continue;
    for (const std::string& holder : source.holders()) {
      absl::StatusOr<SnapshotPtr> snapshot =
          node.peers.Get(holder, request, Seconds(job.spec().recovery().timeout_seconds()), {.stop = stop});
      if (snapshot.ok() || absl::IsResourceExhausted(snapshot.status())) return snapshot;
    }
  }
  return absl::NotFoundError(absl::StrCat("no node gives the snapshot of rank ", rank, " at step ", point.step()));
}

absl::StatusOr<std::string> ReadScriptFile(storage::FileSystem& files, const std::filesystem::path& folder,
                                           const v1::Manifest& manifest, std::string_view name) {
  const auto shard = std::ranges::find(manifest.shards(), name, &v1::Shard::file);
  if (shard == manifest.shards().end() || shard->slices_size() != 1) {
    return absl::DataLossError(absl::StrCat(folder.string(), " has no ", name));
  }
  ASSIGN_OR_RETURN(std::string bytes, files.Read(folder / name));
  if (Checksum(bytes) == shard->slices(0).checksum()) return bytes;
  return absl::DataLossError(absl::StrCat((folder / name).string(), " is damaged: its checksum does not match"));
}

struct ScriptShard {
  std::string data, metadata;
  int ranks = 0;
};

absl::StatusOr<ScriptShard> ReadScriptShard(const NodeFacilities& node, const v1::JobDirective& job,
                                            const v1::SavePoint& point, int rank) {
  const std::string& output_dir = job.spec().output_dir();
  ASSIGN_OR_RETURN(const auto rights, OwnerRights::Take(job.owner(), output_dir));
  storage::FileSystem& files = storage::FilesAt(output_dir, node.files);
  const std::filesystem::path folder = CheckpointPath(output_dir, point);
  files.ForgetMisses(folder);
  // A node that lacks the mount must not pass a checkpoint off as lost.
  if (const absl::Status seen = files.List(folder.parent_path()).status(); !seen.ok()) {
    return absl::UnavailableError(seen.message());
  }
  ASSIGN_OR_RETURN(const std::string text, files.Read(folder / kManifestFile));
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ParseManifest(text));
  ScriptShard shard{.ranks = manifest.spec().ranks()};
  ASSIGN_OR_RETURN(shard.data, ReadScriptFile(files, folder, manifest, ScriptDataFile(rank)));
  if (rank == 0) {
    ASSIGN_OR_RETURN(shard.metadata, ReadScriptFile(files, folder, manifest, kScriptMetadataFile));
  }
  return shard;
}

// The memory is the worker's, so it is taken with the worker's rights.
absl::StatusOr<SnapshotPtr> FetchShard(const NodeFacilities& node, const v1::JobDirective& job,
                                       const v1::SavePoint& point, int rank) {
  ASSIGN_OR_RETURN(const ScriptShard shard, ReadScriptShard(node, job, point, rank));
  const auto& [data, metadata, ranks] = shard;
  v1::ScriptRequest::Filled sizes;
  sizes.set_data_bytes(std::ssize(data));
  sizes.set_metadata_bytes(std::ssize(metadata));
  const v1::Snapshot description = DescribeScriptFiles(job.generation(), rank, ranks, sizes);
  const int64_t bytes = std::ssize(data) + std::ssize(metadata);
  ASSIGN_OR_RETURN(std::shared_ptr<SharedBuffer> buffer, node.buffers.Take(bytes, job.generation().job_id()));
  RETURN_IF_ERROR(buffer->MakeReadyUpTo(bytes));
  std::ranges::copy(metadata, std::ranges::copy(data, buffer->data()).out);
  return std::make_shared<const StoredSnapshot>(description, std::move(buffer));
}

}  // namespace

absl::StatusOr<v1::ScriptReply::Sources> ListScriptSources(const NodeFacilities& node, const v1::JobDirective& job,
                                                           const std::stop_token& stop) {
  for (Backoff backoff(Seconds(0.005), Seconds(0.2));; SleepFor(backoff.Next(), stop)) {
    ASSIGN_OR_RETURN(const v1::Sources found, AskForSources(node, job, stop));
    v1::ScriptReply::Sources sources = OrderSources(found, job.spec());
    // Until the folder has been listed, it may hold a newer checkpoint.
    const bool from_memory = !sources.sources().empty() && sources.sources(0).from() == v1::RESTORED_FROM_SNAPSHOT;
    if (found.listed() || from_memory) return sources;
  }
}

absl::StatusOr<SnapshotPtr> FetchForScript(const NodeFacilities& node, const v1::JobDirective& job,
                                           const v1::ScriptRequest::Fetch& wanted, const std::stop_token& stop) {
  const v1::SavePoint& point = wanted.source().point();
  return wanted.source().from() == v1::RESTORED_FROM_SNAPSHOT ? FetchSnapshot(node, job, point, wanted.rank(), stop)
                                                              : FetchShard(node, job, point, wanted.rank());
}

v1::Snapshot DescribeScriptFiles(const v1::GenerationId& generation, int rank, int ranks,
                                 const v1::ScriptRequest::Filled& files) {
  v1::Snapshot snapshot;
  snapshot.set_job_id(generation.job_id());
  *snapshot.mutable_point() = v1::MakeSavePoint(generation.generation(), files.step());
  snapshot.set_rank(rank);
  snapshot.set_world_size(ranks);
  snapshot.mutable_state()->set_step(files.step());
  const auto add = [&](std::string_view name, int64_t bytes) {
    const int64_t size = bytes / int64_t{sizeof(float)};
    v1::Slice& slice = *snapshot.add_slices();
    slice.set_name(name);
    slice.add_shape(size);
    slice.add_box_start(0);
    slice.add_box_size(size);
    slice.set_flat_size(size);
    slice.set_byte_offset(snapshot.bytes());
    snapshot.set_bytes(snapshot.bytes() + bytes);
  };
  add(ScriptDataFile(rank), files.data_bytes());
  if (rank == 0) add(kScriptMetadataFile, files.metadata_bytes());
  return snapshot;
}

v1::ScriptRequest::Filled ScriptFilesOf(const v1::Snapshot& snapshot) {
  v1::ScriptRequest::Filled files;
  files.set_step(snapshot.point().step());
  files.set_data_bytes(snapshot.slices_size() > 1 ? snapshot.slices(1).byte_offset() : snapshot.bytes());
  files.set_metadata_bytes(snapshot.bytes() - files.data_bytes());
  return files;
}

}  // namespace muster::agent
