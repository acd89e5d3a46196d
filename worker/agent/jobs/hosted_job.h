// One job's part on this node: a runner for each of its ranks. This is what all jobs share; engine_job.h and
// command_job.h give the two kinds. Only the event loop's thread uses these.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/host/event_loop.h"
#include "worker/agent/host/slots.h"
#include "worker/agent/host/threads.h"
#include "worker/agent/jobs/row_queue.h"
#include "worker/agent/link/coordinator_link.h"
#include "worker/agent/process/engine_pool.h"
#include "worker/agent/process/environment.h"
#include "worker/agent/process/program_pool.h"
#include "worker/agent/snapshot/peers.h"
#include "worker/agent/snapshot/snapshot_store.h"
#include "worker/agent/storage/file_system.h"

namespace muster::agent {

// How long a row may wait for others to share its report.
inline constexpr Seconds kRowBatchDelay{0.1};

// What the node gives to every job.
struct NodeFacilities {
  const SlotPlan& plan;
  const NodeEnvironment& environment;
  std::string cache_dir;
  EventLoop& loop;
  TaskGroup& tasks;
  EnginePool& engines;
  ProgramPool& programs;
  SnapshotStore& snapshots;
  BufferPool& buffers;
  RowQueue& rows;
  CoordinatorLink& link;
  PeerClient& peers;
  storage::FileSystem& files;
  v1::Platform platform;
  // Where other workers reach it.
  std::string address;
};

struct SlotUse {
  SlotUse& operator+=(const SlotUse& other);

  int ranks = 0;
  // Ranks that need an engine, and those that have one.
  int engine_ranks = 0;
  int engines = 0;
  // Some rank is between generations, or on its way into one.
  bool recovering = false;
  bool stepping = false;
};

class HostedJob;

// A slot that holds a rank of the current generation.
class RankRunner {
 public:
  RankRunner(const HostedJob& job, int slot);
  RankRunner(const RankRunner&) = delete;
  virtual ~RankRunner() = default;

  void Assign(int rank, bool new_generation);
  // Acts on exits and deadlines, and starts the rank once the job is `ready`.
  void Reconcile(const absl::StatusOr<bool>& ready);
  // Kills its process at once if that is `pid`, without a failure.
  void EvictIfBlamed(int pid);

  v1::RankReport Report() const;
  virtual SlotUse use() const;

 protected:
  int slot() const { return slot_; }
  int rank() const { return rank_; }
  Program::Place place() const;

  // Pins a new process, and makes its output this rank's log.
  void Welcome(RankProcess& process);
  // Kills its process at once, without a failure.
  virtual void Evict(std::string_view why);
  // These end the rank for the rest of the generation. The first is for a process that has ended, called `subject`.
  void ReapExited(std::string_view subject, std::string_view circumstance = "");
  void Reap(v1::FailureKind kind, std::string_view message);

  const HostedJob& job_;
  const NodeFacilities& node_;

 private:
  // Null while the rank has no process.
  virtual RankProcess* process() const = 0;
  // Lets go of the process, and has it end.
  virtual void Vacate() = 0;
  virtual void BeginGeneration() = 0;
  // Acts on what its process did and on the directive. Only called while there is one.
  virtual void ReconcileProcess() = 0;
  virtual absl::Status Fill() = 0;
  // The rank has no process, and should have.
  virtual bool WantsProcess() const = 0;
  virtual v1::Phase LivePhase() const = 0;
  // What only this kind of runner knows.
  virtual v1::RankReport Account() const = 0;

  v1::Phase phase() const { return exit_reason_ ? v1::PHASE_FAILED : LivePhase(); }
  absl::Status FillWhenClear();
  void Refuse(const absl::Status& why);
  void MeasureMemory();

  const int slot_;
  int rank_ = 0;
  // Its last report, once it has failed for good.
  std::optional<v1::RankReport> exit_reason_;
  int64_t memory_bytes_ = 0;
  int64_t peak_memory_bytes_ = 0;
  Seconds next_measure_{0};
  // The kernel's count of OOM kills at the last two times that the process was seen unharmed. The older one counts,
  // since a wrapper script outlives the victim for a moment.
  int64_t older_oom_kills_ = 0;
  int64_t oom_kills_ = 0;
};

class HostedJob {
 public:
  // Follow it next.
  HostedJob(const NodeFacilities& node, const v1::JobDirective& directive);
  HostedJob(const HostedJob&) = delete;
  // Has its processes end.
  virtual ~HostedJob();

  // One of an older generation is ignored.
  void Follow(const v1::JobDirective& directive);
  // Brings the ranks in line with the directive.
  void Reconcile(Seconds heartbeat);
  virtual void AddTo(v1::NodeReport& report) const;
  SlotUse slot_use() const;

  const NodeFacilities& node() const { return node_; }
  const v1::JobDirective& directive() const { return directive_; }
  const std::string& id() const { return directive_.generation().job_id(); }
  int64_t generation() const { return directive_.generation().generation(); }
  bool aborted() const { return directive_.command() == v1::COMMAND_ABORT; }
  Seconds timeout() const { return Seconds(directive_.spec().recovery().timeout_seconds()); }
  // How long a process may take to leave its generation: short enough to come before the coordinator's own deadline.
  Seconds abort_deadline() const { return timeout() / 2; }
  Seconds heartbeat() const { return heartbeat_; }
  // Only for a runner that has a process, or is about to.
  const JobEnvironment& environment() const { return *environment_; }

 private:
  virtual std::unique_ptr<RankRunner> MakeRankRunner(int slot) = 0;
  virtual void NoticeDirective(bool new_generation) = 0;
  // Works towards what all of the job's ranks here need before they start, and says whether that is there. After
  // INVALID_ARGUMENT no other generation can succeed.
  virtual absl::StatusOr<bool> Prepare() = 0;

  void AssignRanks(bool new_generation);
  absl::StatusOr<bool> GetReady();

  const NodeFacilities& node_;
  v1::JobDirective directive_;
  Seconds heartbeat_ = kFirstHeartbeat;
  // Of this generation.
  absl::StatusOr<JobEnvironment> environment_;
  // By slot.
  std::map<int, std::unique_ptr<RankRunner>> runners_;
};

}  // namespace muster::agent
