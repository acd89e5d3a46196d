// Does the tasks that the directive lists. Each output_dir's checkpoints have a thread, as have its claim, its metrics
// file and each probe, so that storage which blocks holds up nothing else.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/locks.h"
#include "muster/v1/node.pb.h"
#include "worker/agent/host/threads.h"
#include "worker/agent/jobs/row_queue.h"
#include "worker/agent/link/coordinator_link.h"
#include "worker/agent/snapshot/peers.h"
#include "worker/agent/storage/file_system.h"
#include "worker/agent/storage/folder_tasks.h"

namespace muster::agent {

// Thread-safe, and no call waits for a task.
class NodeTaskRunner {
 public:
  NodeTaskRunner(std::string node, storage::FileSystem& files, CoordinatorLink& link, PeerClient& peers,
                 RowQueue& rows);
  ~NodeTaskRunner();

  void Follow(const v1::NodeDirective& directive);
  // While the coordinator is away, a job that no longer trains may never do so again, and must not block its folder.
  // Nothing: all listed claims are renewed.
  void HoldOnlyFor(std::optional<std::set<std::string>> jobs);
  // A checkpoint of the job is about to be written, and should not outlive the rows before it.
  void FlushMetrics(const std::string& job_id);
  std::vector<NodeTaskResult> Results() const;
  bool empty() const;

 private:
  struct Entry;
  struct Lane {
    Task thread;
    // Since when its thread has waited for an answer. Nothing while it is idle.
    std::optional<Clock::time_point> waiting_since;
  };

  void NoteWaiting(const std::string& lane, bool waiting);
  bool MayHold(const NodeTask& task) const;
  storage::CheckpointKeeper& KeeperOf(storage::FileSystem& files, Entry& entry);
  void RunLane(const std::string& lane, const std::stop_token& stop);
  // The lane's task whose turn comes first. Null if it has none left.
  std::shared_ptr<Entry> NextOf(const std::string& lane) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  storage::NodeTaskOutcome Try(Entry& entry);
  storage::NodeTaskOutcome CopyMetrics(storage::FileSystem& files, Entry& entry);
  void Record(Entry& entry, const storage::NodeTaskOutcome& outcome);

  const std::string node_;
  storage::FileSystem& files_;
  CoordinatorLink& link_;
  PeerClient& peers_;
  RowQueue& rows_;

  mutable absl::Mutex mutex_;
  std::condition_variable_any changed_;
  int64_t changes_ ABSL_GUARDED_BY(mutex_) = 0;
  // In the directive's order.
  std::vector<std::shared_ptr<Entry>> listed_ ABSL_GUARDED_BY(mutex_);
  // A lane's thread takes its own entry out when it finds nothing to do.
  std::map<std::string, Lane> lanes_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::set<std::string>> may_hold_ ABSL_GUARDED_BY(mutex_);
  TaskGroup tasks_;
};

}  // namespace muster::agent
