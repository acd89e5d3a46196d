// Models of all that surrounds the coordinator: workers that follow node.proto, their engines, and a shared disk.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/retention.h"
#include "muster/v1/node.pb.h"

namespace muster::coordinator::model {

struct CheckpointFolder {
  std::string job;
  int shards = 0;
  int world_size = 0;
  bool marked = false;
  // In a shard, so that only a restore finds it.
  bool damaged = false;
  StoredCheckpoint stored;

  bool whole() const { return shards > 0 && shards == world_size; }
};

struct Claim {
  std::string job;
  std::string folder_id;
  std::string owner;
  int64_t generation = 0;
  // By the disk's clock.
  double expires = 0;
  int renewals = 0;
};

struct OutputFolder {
  Claim claim;
  std::map<v1::SavePoint, CheckpointFolder> checkpoints;
  // The steps in metrics.jsonl.
  std::vector<int64_t> metrics;
  // That of a script's own checkpoint, which it writes every ten steps.
  int64_t script_step = 0;
};

struct Disk {
  std::map<std::string, OutputFolder> folders;
  // Symbolic links, and where they lead.
  std::map<std::string, std::string> links;
  double time = 0;
  // While one is set, that kind of work fails with it.
  std::string shard_error;
  std::string manifest_error;
  std::string survey_error;
  // A mistake that the simulator must expose.
  bool keepers_ignore_the_loss = false;

  OutputFolder& At(const std::string& path) { return folders[links.contains(path) ? links.at(path) : path]; }
};

// How a worker sees the shared disk. Without the mount it has a disk of its own at the same paths.
enum class Mount { kShared, kMissing, kHung };

struct Engine {
  struct LiveState {
    int64_t generation = 0;
    int64_t step = 0;
    // It has all that this pipeline stage needs. -1 under a layout whose state the model does not piece together.
    int stage = -1;
  };

  std::string job;
  v1::RankReport report;
  std::optional<LiveState> state;
  // The step of the last checkpoint that it knows of.
  int64_t saved_step = 0;
  // The ticks that a script has run for.
  int age = 0;
  // The ticks that it has waited for a listing of the output_dir.
  int waited = 0;
  bool dead = false;
  bool hung = false;
  double slowness = 1;
};

struct Worker {
  v1::NodeInfo info;
  bool alive = true;
  bool frozen = false;
  bool leaving = false;
  Mount mount = Mount::kShared;
  v1::NodeDirective directive;
  // By slot.
  std::map<int, Engine> engines;
  std::vector<v1::HeldSnapshot> snapshots;
  std::vector<v1::ShardReport> shards;
  std::vector<v1::StepRow> rows;
  std::map<std::string, v1::ChoreResult> results;
  v1::SelftestOutcome selftest;
  int64_t last_report = 0;
  int64_t last_row = 0;
  // On the current stream.
  int64_t last_row_sent = 0;
  int32_t last_pid = 0;

  bool working() const { return alive && !frozen; }
  const v1::JobDirective* FindJob(const std::string& id) const;
  void Apply(const v1::NodeUpdate& update);
  v1::NodeReport Report();
};

class Machines {
 public:
  Disk disk;
  std::map<std::string, Worker> workers;
  std::set<std::pair<std::string, std::string>> broken_links;
  // The calls that workers make besides Connect. They fail while the coordinator is down.
  std::function<absl::StatusOr<v1::Sources>(const v1::GenerationId&)> find_sources;
  std::function<absl::StatusOr<std::vector<int64_t>>(const std::string& job)> read_metrics;
  // Called when a set of shards has become whole on the shared disk, and when a generation has restored.
  std::function<void(const v1::JobDirective&, const v1::SavePoint&)> on_whole = [](const auto&, const auto&) {};
  std::function<void(const v1::JobDirective&, const v1::RankReport&)> on_restore = [](const auto&, const auto&) {};

  // Each generation whose ranks are all there restores, takes one step or stops.
  void Train(double seconds);
  // Writes the worker's shards and does its tasks.
  void Work(Worker& worker);

 private:
  struct Member {
    Worker* worker;
    Engine* engine;
    const v1::JobDirective* directive;
  };
  using Group = std::vector<Member>;

  bool Linked(const Worker& a, const Worker& b) const;
  Worker* FindByAddress(const std::string& address);
  void TrainGroup(const Group& group, double seconds);
  void RunScript(const Group& group, double seconds);
  void Restore(const Group& group);
  void Step(const Group& group, double seconds);
  void Snapshot(const Group& group, bool checkpoint);
  OutputFolder& FolderOn(const Worker& worker, const std::string& path);
  void WriteShard(const Worker& worker, v1::ShardReport& shard);
  // These return the folder if the task's job holds it, and otherwise say why not in the result.
  OutputFolder* HeldFolder(const Worker& worker, const v1::Chore& task, v1::ChoreResult& result);
  OutputFolder* Survey(const Worker& worker, const v1::Chore& task, v1::ChoreResult& result);
  void Keep(OutputFolder& folder, const std::string& path, const v1::KeepCheckpoints& task, v1::ChoreResult& result);
  void CopyMetrics(OutputFolder& folder, const v1::Chore& task, v1::ChoreResult& result);
  void DoNodeTask(const Worker& worker, const v1::Chore& task, v1::ChoreResult& result);

  // By task: a follower only appends.
  std::map<std::string, int64_t> copied_through_;
  // By survey: the renewals of another job's claim when it first saw that.
  std::map<std::string, int> first_seen_;
  // By worker.
  std::map<std::string, Disk> own_disks_;
  int folders_made_ = 0;
};

// A job whose `env` has DIVERGES_AT has a steady loss before that step, and a huge one from there on.
bool HasDivergedBy(const v1::JobSpec& spec, int64_t step);

std::string CheckpointPathOf(const std::string& output_dir, const v1::SavePoint& point);

}  // namespace muster::coordinator::model
