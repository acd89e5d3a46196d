#include "worker/agent/storage/checkpoint_keeper.h"

#include <algorithm>
#include <cerrno>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/job/rank_place.h"
#include "worker/agent/storage/in_parallel.h"
#include "worker/agent/storage/shard.h"

namespace muster::storage {

namespace fs = std::filesystem;

namespace {

bool IsNotWhole(const absl::Status& status) { return absl::IsNotFound(status) || absl::IsDataLoss(status); }

absl::Status CheckShardSize(FileSystem& files, const fs::path& folder, const v1::Shard& shard) {
  ASSIGN_OR_RETURN(const FileInfo info, files.Stat(folder / shard.file()));
  if (info.bytes == shard.bytes()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat((folder / shard.file()).string(), " has ", info.bytes, " bytes, not ", shard.bytes()));
}

absl::StatusOr<v1::Manifest> ReadManifestAt(FileSystem& files, const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::string text, files.Read(folder / kManifestFile));
  return ParseManifest(text);
}

}  // namespace

absl::StatusOr<std::vector<v1::SavePoint>> ListCheckpointFolders(FileSystem& files, const fs::path& output_dir) {
  std::vector<v1::SavePoint> points;
  const auto names = files.List(CheckpointPath(output_dir, {}).parent_path());
  if (absl::IsNotFound(names.status())) return points;
  RETURN_IF_ERROR(names.status());
  for (const std::string& name : *names) {
    if (std::optional<v1::SavePoint> point = ParseCheckpointName(name)) points.push_back(*std::move(point));
  }
  std::ranges::sort(points);
  return points;
}

CheckpointKeeper::CheckpointKeeper(FileSystem& files, fs::path output_dir, std::function<void()> on_progress)
    : files_(files), output_dir_(std::move(output_dir)), on_progress_(std::move(on_progress)) {}

absl::Status CheckpointKeeper::Refresh(const v1::KeepCheckpoints& task) {
  ASSIGN_OR_RETURN(const std::vector<v1::SavePoint> points, ListCheckpointFolders(files_, output_dir_));
  std::erase_if(committed_, [&](const auto& entry) { return !std::ranges::binary_search(points, entry.first); });
  // What an earlier generation finishes after this look is stale work.
  const bool first_look = generation_ != task.generation();
  // The generation may restore from the newest, which someone may have changed since.
  if (first_look && !committed_.empty()) committed_.erase(std::prev(committed_.end()));
  unfinished_.clear();
  keeps_best_ = task.policy().keep_best() > 0;
  bool newest = true;
  for (auto point = points.rbegin(); point != points.rend(); ++point) {
    if (!committed_.contains(*point)) RETURN_IF_ERROR(Load(*point, newest));
    newest &= !committed_.contains(*point);
  }

  const v1::SavePoint awaited = v1::MakeSavePoint(task.generation(), task.written_step());
  if (task.written_step() > 0 && !committed_.contains(awaited)) unfinished_.insert(awaited);
  commit_error_ = absl::OkStatus();
  lost_reason_.clear();
  for (const v1::SavePoint& point : std::set(unfinished_)) {
    const bool counts = first_look ? point.generation() <= task.generation() : point.generation() == task.generation();
    if (IsRolledBack(task.rollbacks(), point)) continue;
    if (!counts || (!committed_.empty() && point < committed_.rbegin()->first)) continue;
    absl::Status status = Commit(point);
    if (status.ok()) status = Load(point, /*newest=*/true);
    if (!IsNotWhole(status)) {
      commit_error_.Update(status);
    } else if (point == awaited) {
      lost_reason_ = absl::StrCat("a shard is missing or damaged: ", status.message());
    }
  }
  if (commit_error_.ok()) generation_ = task.generation();
  plan_ = PlanRetention(committed_, task);
  abandoned_.clear();
  for (const v1::SavePoint& point : points) {
    if (IsRolledBack(task.rollbacks(), point))
      abandoned_[point] = task.went_back() && std::ranges::count(task.in_use(), point) == 0;
  }
  return absl::OkStatus();
}

absl::Status CheckpointKeeper::Load(const v1::SavePoint& point, bool newest) {
  const fs::path folder = CheckpointPath(output_dir_, point);
  const absl::StatusOr<std::vector<std::string>> names = files_.List(folder);
  on_progress_();
  // It has just been removed, or it is no folder.
  if (absl::IsNotFound(names.status()) || absl::IsFailedPrecondition(names.status())) return absl::OkStatus();
  RETURN_IF_ERROR(names.status());
  if (!std::ranges::binary_search(*names, kMarkerFile)) {
    unfinished_.insert(point);
    return absl::OkStatus();
  }
  // The marker's writer may have failed or died before it did these, and older checkpoints go on the strength of it.
  if (newest) RETURN_IF_ERROR(files_.SyncFolder(folder));
  std::vector<FileInfo> infos(names->size());
  RETURN_IF_ERROR(InParallel(std::ssize(*names), files_.threads(), [&](int64_t index) -> absl::Status {
    const std::string& name = (*names)[index];
    on_progress_();
    if (name.ends_with(kDescriptionSuffix) || name.ends_with(kDraftSuffix)) return files_.Remove(folder / name);
    const absl::StatusOr<FileInfo> info = files_.Stat(folder / name);
    infos[index] = info.value_or(FileInfo());
    return absl::IsNotFound(info.status()) ? absl::OkStatus() : info.status();
  }));

  StoredCheckpoint stored;
  v1::Checkpoint& checkpoint = stored.description;
  checkpoint.set_generation(point.generation());
  checkpoint.set_step(point.step());
  checkpoint.set_path(folder.string());
  checkpoint.set_milestone(std::ranges::binary_search(*names, kMilestoneFile));
  for (size_t i = 0; i < infos.size(); ++i) {
    checkpoint.set_bytes(checkpoint.bytes() + infos[i].bytes);
    if ((*names)[i] == kMarkerFile) checkpoint.set_time(infos[i].modified);
  }
  if (newest || !checkpoint.milestone() || keeps_best_) {
    const absl::StatusOr<v1::Manifest> manifest = ReadManifestAt(files_, folder);
    stored.damaged = IsNotWhole(manifest.status());
    if (!stored.damaged) {
      RETURN_IF_ERROR(WithContext(manifest.status(), folder.string()));
      stored.TakeFrom(*manifest);
    }
  }
  unfinished_.erase(point);
  committed_[point] = std::move(stored);
  return absl::OkStatus();
}

absl::StatusOr<v1::Manifest> CheckpointKeeper::GatherShards(const fs::path& folder, const v1::SavePoint& point) {
  // Listing also makes a network file system notice files that other nodes made.
  ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(folder));
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadShardDescription(files_, folder, 0));
  if (!manifest.has_spec()) return absl::DataLossError(absl::StrCat(folder.string(), " does not describe its job"));
  const int ranks = WorldSize(manifest.spec().parallel());
  for (int rank = 0; rank < ranks; ++rank) {
    if (std::ranges::binary_search(names, ShardName(rank, kDescriptionSuffix))) continue;
    return absl::NotFoundError(absl::StrCat(folder.string(), " lacks ", ShardName(rank, "")));
  }
  std::vector<v1::Manifest> descriptions(ranks);
  RETURN_IF_ERROR(InParallel(ranks, files_.threads(), [&](int64_t rank) -> absl::Status {
    ASSIGN_OR_RETURN(descriptions[rank], ReadShardDescription(files_, folder, rank));
    on_progress_();
    for (const v1::Shard& shard : descriptions[rank].shards()) RETURN_IF_ERROR(CheckShardSize(files_, folder, shard));
    return absl::OkStatus();
  }));
  manifest.set_format_version(kCheckpointFormatVersion);
  manifest.clear_shards();
  for (int rank = 0; rank < ranks; ++rank) {
    const v1::TrainerState& state = descriptions[rank].state();
    if (state.step() != point.step() || state.history() != manifest.state().history()) {
      return absl::DataLossError(absl::StrCat("the shard of rank ", rank, " in ", folder.string(),
                                              " holds the state of another step or history"));
    }
    for (v1::Shard& shard : *descriptions[rank].mutable_shards()) *manifest.add_shards() = std::move(shard);
  }
  return manifest;
}

absl::Status CheckpointKeeper::Commit(const v1::SavePoint& point) {
  const fs::path folder = CheckpointPath(output_dir_, point);
  const absl::StatusOr<v1::Manifest> gathered = GatherShards(folder, point);
  if (gathered.ok()) {
    const auto fill = [&](FileWriter& writer) {
      RETURN_IF_ERROR(writer.Write(FormatManifest(*gathered)));
      if (!FaultPoint("manifest_write")) return absl::OkStatus();
      return absl::ErrnoToStatus(ENOSPC, absl::StrCat("cannot write ", (folder / kManifestFile).string()));
    };
    RETURN_IF_ERROR(files_.Publish(folder / kManifestFile, fill).status());
  } else {
    // The descriptions are gone once a manifest has taken their place.
    if (!IsNotWhole(gathered.status())) return gathered.status();
    const absl::StatusOr<v1::Manifest> manifest = ReadManifestAt(files_, folder);
    if (!manifest.ok()) return absl::IsNotFound(manifest.status()) ? gathered.status() : manifest.status();
    for (const v1::Shard& shard : manifest->shards()) RETURN_IF_ERROR(CheckShardSize(files_, folder, shard));
  }
  return PublishBytes(files_, folder / kMarkerFile, "");
}

absl::StatusOr<bool> CheckpointKeeper::Remove(const v1::SavePoint& point) {
  const fs::path folder = CheckpointPath(output_dir_, point);
  ASSIGN_OR_RETURN(const bool exists, Exists(files_, folder));
  if (exists) {
    const absl::StatusOr<std::optional<Fd>> lock = files_.TryLock(folder / kManifestFile);
    if (lock.ok() && !lock->has_value()) return false;
    if (!absl::IsNotFound(lock.status())) RETURN_IF_ERROR(lock.status());
    committed_.erase(point);
    // Synced first, so that no crash leaves a marker on half a checkpoint.
    RETURN_IF_ERROR(files_.Remove(folder / kMarkerFile));
    RETURN_IF_ERROR(files_.SyncFolder(folder));
    RETURN_IF_ERROR(files_.Remove(folder / kManifestFile));
  }
  // With the manifest closed, since NFS cannot remove a folder in which a file is open.
  RETURN_IF_ERROR(files_.Remove(folder));
  return true;
}

absl::StatusOr<bool> CheckpointKeeper::Prune() {
  std::set<v1::SavePoint> doomed = unfinished_;
  for (const auto& [point, stored] : committed_) doomed.insert(point);
  for (const v1::SavePoint& point : plan_.ahead) doomed.erase(point);
  for (const v1::Checkpoint& checkpoint : plan_.listed) {
    doomed.erase(PointOf(checkpoint));
    v1::Checkpoint& known = committed_.at(PointOf(checkpoint)).description;
    if (!checkpoint.milestone() || known.milestone()) continue;
    RETURN_IF_ERROR(PublishBytes(files_, fs::path(known.path()) / kMilestoneFile, ""));
    known.set_milestone(true);
  }
  absl::Status status;
  bool all_gone = true;
  const auto remove = [&](const v1::SavePoint& point) {
    const absl::StatusOr<bool> gone = Remove(point);
    status.Update(gone.status());
    all_gone &= gone.value_or(false);
  };
  // Milestones too, or the next job in the folder would go on from one.
  for (const auto& [point, may_go] : abandoned_) {
    doomed.erase(point);
    if (may_go) remove(point);
  }
  for (const v1::SavePoint& point : doomed) {
    if (!plan_.prunes || point > PointOf(plan_.listed.back())) break;
    // Someone may have made it a milestone since it was listed.
    if (const auto known = committed_.find(point);
        known != committed_.end() && !known->second.description.milestone()) {
      ASSIGN_OR_RETURN(const bool marked, Exists(files_, CheckpointPath(output_dir_, point) / kMilestoneFile));
      if (marked) continue;
    }
    remove(point);
  }
  RETURN_IF_ERROR(status);
  return all_gone;
}

}  // namespace muster::storage
