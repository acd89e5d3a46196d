// Commits, lists and prunes an output_dir's checkpoints, from nothing but what the folder holds.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/retention.h"
#include "worker/agent/storage/file_system.h"

namespace muster::storage {

// Committed or not, oldest first.
absl::StatusOr<std::vector<v1::SavePoint>> ListCheckpointFolders(FileSystem& files,
                                                                 const std::filesystem::path& output_dir);

// It remembers what it has read, so that a look at a folder in which nothing has changed costs one listing. Two keepers
// may work on one folder at once. REQUIRES: the job holds the folder.
class CheckpointKeeper {
 public:
  // `on_progress` is called, on any thread, each time that the storage has answered.
  CheckpointKeeper(FileSystem& files, std::filesystem::path output_dir, std::function<void()> on_progress = [] {});

  // Lists the folder, and commits each whole set of shards that is newer than every checkpoint: those of the task's
  // generation, and at that generation's first look those of earlier ones.
  absl::Status Refresh(const v1::KeepCheckpoints& task);
  // These three are as of the last Refresh that succeeded.
  const std::vector<v1::Checkpoint>& listed() const { return plan_.listed; }
  // A commit that failed and may yet succeed.
  const absl::Status& commit_error() const { return commit_error_; }
  // Why the shards of the task's `written_step` make no checkpoint, if they do not.
  const std::string& lost_reason() const { return lost_reason_; }

  // Records the milestones, and removes what is not listed. False: something is left, since it is being read.
  absl::StatusOr<bool> Prune();

 private:
  // NOT_FOUND or DATA_LOSS: a shard is missing or wrong.
  absl::Status Commit(const v1::SavePoint& point);
  absl::StatusOr<v1::Manifest> GatherShards(const std::filesystem::path& folder, const v1::SavePoint& point);
  absl::Status Load(const v1::SavePoint& point, bool newest);
  absl::StatusOr<bool> Remove(const v1::SavePoint& point);

  FileSystem& files_;
  const std::filesystem::path output_dir_;
  const std::function<void()> on_progress_;
  int64_t generation_ = 0;
  // Then the manifests of milestones matter too.
  bool keeps_best_ = false;
  std::map<v1::SavePoint, StoredCheckpoint> committed_;
  std::set<v1::SavePoint> unfinished_;
  RetentionPlan plan_;
  // Those that a rollback has abandoned, and whether each may go.
  std::map<v1::SavePoint, bool> abandoned_;
  absl::Status commit_error_;
  std::string lost_reason_;
};

}  // namespace muster::storage
