// One job's part on this node: the ranks on its slots, and their snapshots on the way to the buddy and to storage.
// Only the event loop's thread uses it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/coordinator_link.h"
#include "worker/agent/engine_pool.h"
#include "worker/agent/event_loop.h"
#include "worker/agent/peers.h"
#include "worker/agent/slots.h"
#include "worker/agent/snapshot_sinks.h"
#include "worker/agent/snapshot_store.h"
#include "worker/agent/threads.h"
#include "worker/storage/file_system.h"

namespace muster::agent {

// What the node gives to every job.
struct NodeFacilities {
  const SlotPlan& plan;
  // The address that collectives listen on.
  std::string host;
  std::string cache_dir;
  EventLoop& loop;
  TaskGroup& tasks;
  EnginePool& engines;
  SnapshotStore& snapshots;
  RowQueue& rows;
  CoordinatorLink& link;
  PeerClient& peers;
  storage::FileSystem& files;
};

struct SlotUse {
  int ranks = 0;
  // Ranks that have an engine.
  int engines = 0;
  // Some rank is between generations, or on its way into one.
  bool recovering = false;
};

class HostedJob {
 public:
  HostedJob(const NodeFacilities& node, const v1::JobDirective& directive);
  // Ends its engines and frees its snapshots.
  ~HostedJob();

  // One of an older generation is ignored.
  void Follow(const v1::JobDirective& directive);
  void Hear(Engine& engine, const v1::EngineReport& report);
  absl::Status Lend(Engine& engine, std::shared_ptr<SharedBuffer> buffer);
  // Brings the engines in line with the directive, and acts on exits and deadlines.
  void Reconcile(Seconds heartbeat);

  void AddTo(v1::NodeReport& report) const;
  SlotUse slot_use() const;

 private:
  // A slot that holds a rank of the current generation.
  struct Seat {
    int rank = 0;
    std::shared_ptr<Engine> engine;
    // Its last report, once its engine has ended. The seat stays empty for the rest of the generation.
    std::optional<v1::RankReport> epitaph;
    // The latest directive that the engine was sent, without its spec.
    std::string told;
    // How much of the abort deadline the engine has used, and when that was counted.
    Seconds lateness{0};
    Seconds counted{0};
  };

  const std::string& id() const { return directive_.generation().job_id(); }
  int64_t generation() const { return directive_.generation().generation(); }
  bool aborted() const { return directive_.command() == v1::COMMAND_ABORT; }
  Seconds timeout() const { return Seconds(directive_.spec().recovery().timeout_seconds()); }

  void Reseat(bool new_generation);
  void Fill(int slot, Seat& seat);
  void Bury(int slot, Seat& seat, v1::FailureKind kind, const std::string& message);
  void EnforceAbortDeadline(Seat& seat);
  void Evict(Seat& seat, std::string_view why);
  void Direct(int slot, Seat& seat, Seconds heartbeat);
  absl::Status KeepSnapshot(Engine& engine, const v1::FilledSnapshot& filled);
  v1::Phase PhaseOf(const Seat& seat) const;
  v1::RankReport ReportOf(int slot, const Seat& seat) const;

  const NodeFacilities& node_;
  v1::JobDirective directive_;
  // By slot.
  std::map<int, Seat> seats_;
  // By rank. They outlive a rank's engine, but not its generation.
  std::map<int, ShardQueue> shards_;
  BuddySender buddy_;
};

}  // namespace muster::agent
