// Which of an output_dir's checkpoints stay. It follows from what the folder holds, so it needs no coordinator.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/save_point.h"
#include "muster/v1/node.pb.h"

namespace muster {

// A committed checkpoint, with what retention needs of its manifest.
struct StoredCheckpoint {
  void TakeFrom(const v1::Manifest& manifest);

  // `milestone` is set if the folder says so.
  v1::Checkpoint description;
  // That of the job which wrote it.
  int64_t keep_every = 0;
  v1::LossTrend trend;
  int64_t verified_step = 0;
  // Where its job would go back to for a spike that began next, or has begun. 0 if it never goes back.
  int64_t step_before_spike = 0;
  // Says what its `eval_loss` was measured on.
  std::string eval_data;
  // Its manifest fails its checksum or is gone.
  bool damaged = false;
};

struct RetentionPlan {
  // Oldest first, with `milestone`, `last_good`, `best` and `verified` set.
  std::vector<v1::Checkpoint> listed;
  // Superseded, but further on than any that is listed, so they stay until the run has caught up with them.
  std::vector<v1::SavePoint> ahead;
  // Everything else before the newest may go, unfinished folders included.
  bool prunes = false;
};

// By one of KeepCheckpoints.rollbacks.
bool IsRolledBack(const google::protobuf::RepeatedPtrField<v1::SavePoint>& rollbacks, const v1::SavePoint& point);

// A checkpoint is superseded once a later generation has a sound one of the same step or an earlier one. Nothing is
// pruned by a stale generation, nor by one that may still have to fall back on an older checkpoint.
RetentionPlan PlanRetention(const std::map<v1::SavePoint, StoredCheckpoint>& stored, const v1::KeepCheckpoints& task);

// The checkpoint of a local output_dir with the lowest evaluation loss. NOT_FOUND: none was evaluated.
absl::StatusOr<std::string> FindBestCheckpoint(const std::filesystem::path& output_dir);

}  // namespace muster
