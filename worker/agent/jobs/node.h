// Keeps the node in line with the coordinator's latest directive. Only the event loop's thread uses it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/host/threads.h"
#include "worker/agent/jobs/engine_job.h"
#include "worker/agent/jobs/hosted_job.h"
#include "worker/agent/jobs/node_selftest.h"
#include "worker/agent/jobs/node_task_runner.h"
#include "worker/agent/process/engine_pool.h"
#include "worker/agent/snapshot/buffer_pool.h"

namespace muster::agent {

class Node {
 public:
  Node(v1::NodeInfo info, NodeFacilities facilities, NodeTaskRunner& node_tasks);

  void Follow(const v1::NodeDirective& directive);
  // Acts on all that has changed, and on deadlines.
  void Reconcile();
  v1::NodeReport Report();

  // NOT_FOUND: no such engine is waited for.
  absl::StatusOr<std::shared_ptr<EngineOutbox>> Attach(const std::string& engine_id);
  void Hear(const std::string& engine_id, const v1::EngineReport& report);
  absl::Status Lend(const std::string& engine_id, std::shared_ptr<SharedBuffer> buffer);

  // Of the engine that would start now.
  void NoteBuild(const std::string& build);

  // Asks the coordinator to move all work away.
  void Leave();
  // Set once the worker should exit. An error means that work is left on it.
  std::optional<absl::Status> Departure() const;
  // Drops all work and kills every process.
  void Close();

 private:
  // Null unless the engine holds a rank.
  EngineJob* JobOf(const Engine* engine);
  SlotUse TotalSlotUse() const;
  std::set<std::string> SteppingJobs() const;
  void KeepStandbys(const SlotUse& use);
  void GiveUpIfLate();

  v1::NodeInfo info_;
  NodeFacilities node_;
  NodeTaskRunner& node_tasks_;
  std::map<std::string, std::unique_ptr<HostedJob>> jobs_;
  NodeSelftest selftest_{node_};
  Seconds heartbeat_ = kFirstHeartbeat;
  int64_t standby_bytes_ = 0;
  // The latest times, on the loop's clock, at which each of these held.
  Seconds last_calm_{0};
  Seconds last_busy_{0};
  Seconds last_connected_{0};
  std::optional<Seconds> leaving_since_;
  // Why it no longer waits for its work to be moved.
  std::optional<absl::Status> given_up_;
};

}  // namespace muster::agent
