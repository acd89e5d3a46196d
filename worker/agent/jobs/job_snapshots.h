// One job's snapshots on this node, on their way to the buddy and to storage. Only the event loop's thread uses it.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "worker/agent/jobs/hosted_job.h"
#include "worker/agent/snapshot/snapshot_sinks.h"

namespace muster::agent {

class JobSnapshots {
 public:
  // It must outlive this, which frees the job's snapshots as it ends.
  explicit JobSnapshots(const HostedJob& job);
  JobSnapshots(const JobSnapshots&) = delete;
  ~JobSnapshots();

  void NoticeDirective(bool new_generation);
  // Filling a new buddy waits until the ranks are back, since it would take cores from them. A node that has lost its
  // ranks finishes the copies that it began.
  void FollowBuddy();
  // Older snapshots may go.
  void NoteSecured(const v1::SavePoint& point);
  // With `checkpoint`, it is written as a shard too.
  absl::Status Keep(const v1::Snapshot& description, std::shared_ptr<SharedBuffer> buffer, bool checkpoint);

  std::optional<BuddySender::Held> HeldOf(int rank) const { return buddy_.HeldOf(rank); }
  // Null if the rank has had no shard in this generation.
  const ShardQueue* ShardsOf(int rank) const;
  void AddTo(v1::NodeReport& report) const;

 private:
  const HostedJob& job_;
  const NodeFacilities& node_;
  // As it was when the generation began, since its engines stay when the build changes.
  v1::Platform platform_;
  // By rank. They outlive a rank's process, but not its generation.
  std::map<int, ShardQueue> shards_;
  BuddySender buddy_;
};

}  // namespace muster::agent
