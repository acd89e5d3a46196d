#include "worker/engine/runtime/restore.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <tuple>

#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "common/base/files.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/remote.h"
#include "common/formats/save_point.h"
#include "spdlog/spdlog.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/first_state.h"
#include "worker/engine/runtime/replicas.h"
#include "worker/engine/train/live_state.h"
#include "worker/engine/weights/open_weights.h"

namespace muster {
namespace {

// A step that some source is at, and the source that gives its scalars.
struct Candidate {
  int64_t step = 0;
  v1::RestoredFrom kind = v1::RESTORED_FROM_REPLICA;
  int64_t generation = 0;

  // The best comes first: the newest step, then the nearest kind, then the latest generation.
  bool operator<(const Candidate& other) const {
    return std::tuple(-step, kind, -generation) < std::tuple(-other.step, other.kind, -other.generation);
  }
};

// Planned reads from one source. False: the source failed.
struct PlannedRead {
  v1::RestoredFrom kind;
  std::function<bool()> run;
};

// Checkpoints as local folders. One in object storage is mirrored, and its shards hold data only once they are fetched.
class CheckpointFolders {
 public:
  explicit CheckpointFolders(Generation& generation) : generation_(generation) {}

  std::string Of(const std::string& path) {
    if (!IsRemote(path)) return path;
    std::unique_ptr<StagedCheckpoint>& staged = mirrors_[path];
    if (staged == nullptr) staged = generation_.StageCheckpoint(path, {});
    return staged->folder;
  }

  // `pieces` are of the checkpoint's source, which has the manifest's slices in order.
  void FetchShards(const std::string& path, const v1::Manifest& manifest, const std::vector<Piece>& pieces) {
    if (!IsRemote(path)) return;
    std::vector<const v1::Shard*> shard_of_slice;
    for (const v1::Shard& shard : manifest.shards()) {
      shard_of_slice.insert(shard_of_slice.end(), shard.slices_size(), &shard);
    }
    std::set<std::string> files;
    for (const Piece& piece : pieces) files.insert(shard_of_slice[piece.held]->file());
    mirrors_[path] = generation_.StageCheckpoint(path, files);
  }

 private:
  Generation& generation_;
  std::map<std::string, std::unique_ptr<StagedCheckpoint>> mirrors_;
};

class Restorer {
 public:
  Restorer(WorkerLink& link, Generation& generation, RankState& state, Trainer& target)
      : link_(link),
        generation_(generation),
        state_(state),
        target_(target),
        folders_(generation),
        world_(target.mesh().world()),
        needs_(target.State(Trainer::Part::kHeld)) {}

  Restored Run() {
    FindSources(absl::ZeroDuration());
    holdings_ = GatherHoldings(world_, state_, needs_);
    if (FinishInterruptedStep(world_, holdings_, state_)) holdings_ = GatherHoldings(world_, state_, needs_);

    for (std::set<Candidate> tried; const std::optional<Candidate> next = NextCandidate(tried);) {
      const Candidate& candidate = *tried.insert(*next).first;
      if (std::optional<Restored> restored = Try(candidate)) {
        for (const v1::Checkpoint& checkpoint : sources_.checkpoints()) {
          if (checkpoint.step() > candidate.step) continue;
          restored->checkpoint_step = std::max(restored->checkpoint_step, checkpoint.step());
        }
        v1::TrainerState& scalars = restored->scalars;
        const int64_t own = scalars.has_verified_step() ? scalars.verified_step() : scalars.step();
        scalars.set_verified_step(std::clamp(sources_.verified_step(), own, std::max(own, scalars.step())));
        return *restored;
      }
    }
    return Start();
  }

 private:
  // Waits up to `patience` for a listing of the output_dir, showing progress, since the job's status says what is
  // wrong.
  void FindSources(absl::Duration patience) {
    std::string found;
    if (world_.index() == 0) {
      const absl::Time start = absl::Now();
      for (sources_ = generation_.FindSources(); !sources_.listed() && absl::Now() - start < patience;
           sources_ = generation_.FindSources()) {
        generation_.monitor().Count();
        absl::SleepFor(std::clamp((absl::Now() - start) / 4, absl::Milliseconds(1), absl::Milliseconds(200)));
      }
      found = sources_.SerializeAsString();
    }
    TORCH_CHECK(sources_.ParseFromString(BroadcastBytes(world_, found, 0)));
  }

  // The folder may hold a newer checkpoint than any that the coordinator has heard of. Live ranks are at least as new,
  // and snapshots must serve even if the storage is away.
  std::optional<Candidate> NextCandidate(const std::set<Candidate>& tried) {
    const auto best = [&]() -> std::optional<Candidate> {
      for (const Candidate& candidate : Candidates()) {
        if (!tried.contains(candidate)) return candidate;
      }
      return std::nullopt;
    };
    if (const auto next = best(); !sources_.listed() && next && next->kind == v1::RESTORED_FROM_SNAPSHOT) {
      FindSources(std::exchange(patience_before_snapshots_, absl::ZeroDuration()));
    }
    if (const auto next = best(); !sources_.listed() && (!next || next->kind == v1::RESTORED_FROM_CHECKPOINT)) {
      FindSources(absl::InfiniteDuration());
    }
    return best();
  }

  std::set<Candidate> Candidates() const {
    std::set<Candidate> candidates;
    for (const Holding& holding : holdings_) {
      if (holding.generation > 0) candidates.insert({holding.step, v1::RESTORED_FROM_REPLICA, holding.generation});
    }
    for (const v1::SnapshotSource& snapshot : sources_.snapshots()) {
      candidates.insert({snapshot.point().step(), v1::RESTORED_FROM_SNAPSHOT, snapshot.point().generation()});
    }
    for (const v1::Checkpoint& checkpoint : sources_.checkpoints()) {
      candidates.insert({checkpoint.step(), v1::RESTORED_FROM_CHECKPOINT, checkpoint.generation()});
    }
    return candidates;
  }

  // Empty on every rank if the candidate's own source does not answer.
  std::optional<v1::TrainerState> ScalarsOf(const Candidate& candidate) {
    int root = 0;
    if (candidate.kind == v1::RESTORED_FROM_REPLICA) {
      const auto holder = std::ranges::find_if(holdings_, [&](const Holding& holding) {
        return holding.generation == candidate.generation && holding.step == candidate.step;
      });
      if (holder == holdings_.end()) return std::nullopt;
      root = static_cast<int>(holder - holdings_.begin());
    }
    const std::string bytes = BroadcastBytes(world_, world_.index() == root ? ReadScalars(candidate) : "", root);
    v1::TrainerState scalars;
    return !bytes.empty() && scalars.ParseFromString(bytes) ? std::optional(scalars) : std::nullopt;
  }

  std::string ReadScalars(const Candidate& candidate) {
    if (candidate.kind == v1::RESTORED_FROM_REPLICA) return state_.scalars.SerializeAsString();
    const v1::SavePoint point = v1::MakeSavePoint(candidate.generation, candidate.step);
    for (const v1::SnapshotSource& source : sources_.snapshots()) {
      if (candidate.kind != v1::RESTORED_FROM_SNAPSHOT || source.point() != point) continue;
      if (const auto snapshot = generation_.DescribeSnapshot(source); snapshot.ok()) {
        return snapshot->state().SerializeAsString();
      }
    }
    for (const v1::Checkpoint& checkpoint : sources_.checkpoints()) {
      if (candidate.kind != v1::RESTORED_FROM_CHECKPOINT || PointOf(checkpoint) != point) continue;
      if (const auto opened = Open(checkpoint)) return opened->manifest.state().SerializeAsString();
    }
    return "";
  }

  // With `shortcuts`, what both a replica and a snapshot on this node have comes from the snapshot's shared memory.
  std::optional<Restored> Try(const Candidate& candidate, bool shortcuts = true) {
    const std::optional<v1::TrainerState> scalars = ScalarsOf(candidate);
    if (!scalars) return std::nullopt;
    FillPlan plan(SlicesOf(needs_));
    std::vector<PlannedRead> reads;
    const bool at_step = holdings_[world_.index()].IsAt(scalars->step(), scalars->history());
    const bool in_place = &target_ == state_.trainer.get();
    if (at_step) {
      const std::vector<LiveSlice> own = state_.trainer->State(Trainer::Part::kHeld);
      const auto copy = [=, this, pieces = plan.Take(SlicesOf(own))] {
        CopyPieces(pieces, own, needs_, target_.mesh());
        return true;
      };
      if (!in_place) reads.push_back({v1::RESTORED_FROM_REPLICA, copy});
    }
    ReplicaTransfer replicas(world_, holdings_, scalars->step(), scalars->history(), state_);
    FillPlan shortened = plan;
    replicas.Plan(plan);
    const size_t without_shortcuts = reads.size();
    if (shortcuts && plan.complete()) PlanSnapshots(*scalars, /*as_replicas=*/true, shortened, reads);
    const bool takes_shortcut = reads.size() > without_shortcuts;
    if (takes_shortcut) replicas.Plan(shortened);
    PlanSnapshots(*scalars, /*as_replicas=*/false, plan, reads);
    PlanCheckpoints(*scalars, plan, reads);
    const std::vector<int64_t> counts = world_.Sum<int64_t>({plan.complete() ? 0 : 1, takes_shortcut ? 1 : 0});
    if (counts[0] > 0) return std::nullopt;

    if (in_place && !at_step) state_.generation = 0;
    // Counts the ranks that used each kind of source, at 0 those whose reads failed, and last those with corrupt state.
    std::vector<int64_t> outcome(v1::RESTORED_FROM_START + 1);
    replicas.Run(needs_, [&](bool gives) {
      for (const PlannedRead& read : reads) outcome[read.run() ? read.kind : 0] = 1;
      // State that stays where it is keeps its checksum, which the next update checks.
      if (at_step && (gives || !in_place) && DropCorruptState()) outcome.back() = 1;
    });
    outcome = world_.Sum(outcome);
    if (outcome[0] + outcome.back() > 0) {
      holdings_ = GatherHoldings(world_, state_, needs_);
      return counts[1] + outcome.back() > 0 ? Try(candidate, /*shortcuts=*/false) : std::nullopt;
    }
    Restored restored{.from = v1::RESTORED_FROM_REPLICA, .scalars = *scalars};
    if (outcome[v1::RESTORED_FROM_SNAPSHOT] > 0) restored.from = v1::RESTORED_FROM_SNAPSHOT;
    if (outcome[v1::RESTORED_FROM_CHECKPOINT] > 0) restored.from = v1::RESTORED_FROM_CHECKPOINT;
    return restored;
  }

  bool DropCorruptState() {
    if (!state_.checksum.taken() || state_.checksum.StateDiffers(*state_.trainer).item<float>() == 0) return false;
    state_.generation = 0;
    link_.Warn(fmt::format("The state that rank {} held changed in memory after step {}, and is not restored from",
                           world_.index(), state_.scalars.step()));
    return true;
  }

  bool IsHere(const v1::SnapshotSource& source) const {
    return std::ranges::count(source.holders(), generation_.assignment().peer_address()) > 0;
  }

  // Only those on this node stand in for replicas.
  void PlanSnapshots(const v1::TrainerState& scalars, bool as_replicas, FillPlan& plan,
                     std::vector<PlannedRead>& reads) {
    std::vector<v1::SnapshotSource> snapshots;
    std::ranges::copy_if(sources_.snapshots(), std::back_inserter(snapshots), [&](const v1::SnapshotSource& source) {
      return source.point().step() == scalars.step() && (!as_replicas || IsHere(source));
    });
    // In an unchanged layout, a rank's slices are in its own snapshot and those of its neighbours.
    std::ranges::sort(snapshots, {}, [&](const v1::SnapshotSource& source) {
      return std::pair(std::abs(source.rank() - world_.index()), -source.point().generation());
    });
    for (const v1::SnapshotSource& source : snapshots) {
      if (plan.complete()) return;
      const absl::StatusOr<v1::Snapshot> snapshot = generation_.DescribeSnapshot(source);
      if (!snapshot.ok() || snapshot->state().history() != scalars.history()) continue;
      const std::vector<Piece> pieces = plan.Take(OpenSnapshot(*snapshot, {})->slices());
      if (pieces.empty()) continue;
      reads.push_back({as_replicas ? v1::RESTORED_FROM_REPLICA : v1::RESTORED_FROM_SNAPSHOT,
                       [=, this] { return ReadSnapshot(source, *snapshot, pieces); }});
    }
  }

  bool ReadSnapshot(const v1::SnapshotSource& source, const v1::Snapshot& snapshot, const std::vector<Piece>& pieces) {
    std::string error;
    const absl::Status opened = generation_.WithSnapshot(
        source, [&](const v1::Buffer& buffer) { error = Copy(pieces, *OpenSnapshot(snapshot, buffer.path())); });
    if (!opened.ok()) error = opened.message();
    if (!error.empty())
      link_.Warn(fmt::format("Rank {}'s snapshot of step {} is lost: {}", source.rank(), source.point().step(), error));
    return error.empty();
  }

  void PlanCheckpoints(const v1::TrainerState& scalars, FillPlan& plan, std::vector<PlannedRead>& reads) {
    for (const v1::Checkpoint& checkpoint : sources_.checkpoints()) {
      if (plan.complete() || checkpoint.step() != scalars.step()) continue;
      const std::shared_ptr<OpenedCheckpoint> opened = Open(checkpoint);
      if (!opened || opened->manifest.state().history() != scalars.history()) continue;
      reads.push_back({v1::RESTORED_FROM_CHECKPOINT, [=, this, pieces = plan.Take(opened->source->slices())] {
                         folders_.FetchShards(checkpoint.path(), opened->manifest, pieces);
                         return ReadCheckpoint(checkpoint, pieces, *opened->source);
                       }});
    }
  }

  bool ReadCheckpoint(const v1::Checkpoint& checkpoint, const std::vector<Piece>& pieces, Source& source) {
    try {
      CopyPieces(pieces, source, needs_, target_.mesh());
      return true;
    } catch (const Interrupted&) {
      throw;
    } catch (const ChecksumError& error) {
      ReportDamage(checkpoint, error.what());
      return false;
    } catch (const std::runtime_error& error) {
      throw StorageError(error.what());
    }
  }

  // Null if it is damaged, or if this node sees its marker and so can tell that a file is gone. Any other error may
  // pass, so it fails the attempt rather than condemn the checkpoint.
  std::shared_ptr<OpenedCheckpoint> Open(const v1::Checkpoint& checkpoint) {
    const std::filesystem::path folder = folders_.Of(checkpoint.path());
    absl::StatusOr<OpenedCheckpoint> opened = OpenCheckpoint(folder);
    if (opened.ok()) return std::make_shared<OpenedCheckpoint>(*std::move(opened));
    const bool incomplete = absl::IsNotFound(opened.status()) && PathExists(folder / kMarkerFile);
    if (!incomplete && !absl::IsDataLoss(opened.status())) throw StorageError(std::string(opened.status().message()));
    ReportDamage(checkpoint, opened.status().message(), incomplete);
    return nullptr;
  }

  void ReportDamage(const v1::Checkpoint& checkpoint, std::string_view error, bool incomplete = false) {
    const std::string message = absl::StrReplaceAll(error, {{folders_.Of(checkpoint.path()), checkpoint.path()}});
    spdlog::warn("the checkpoint of step {} is {}: {}", checkpoint.step(), incomplete ? "incomplete" : "damaged",
                 message);
    link_.Update([&](v1::RankReport& report) {
      const auto same = [&](const v1::DamagedCheckpoint& known) { return known.point() == PointOf(checkpoint); };
      if (std::ranges::any_of(report.damaged(), same)) return;
      v1::DamagedCheckpoint* damaged = report.add_damaged();
      *damaged->mutable_point() = PointOf(checkpoint);
      damaged->set_message(message);
      damaged->set_incomplete(incomplete);
    });
  }

  // Returns why the source failed, or nothing.
  std::string Copy(const std::vector<Piece>& pieces, Source& source) {
    try {
      CopyPieces(pieces, source, needs_, target_.mesh());
    } catch (const Interrupted&) {
      throw;
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "";
  }

  Restored Start() {
    if (!sources_.may_start_fresh()) {
      throw FatalError("no replica, snapshot or whole checkpoint is left in " + generation_.spec().output_dir() +
                       "; put a checkpoint back, or choose another output_dir to start again");
    }
    if (&target_ == state_.trainer.get()) state_.generation = 0;
    v1::TrainerState first = FillFirstState(WithLocalParent(generation_.spec()), target_);
    // Not even a fork has anything earlier to go back to.
    first.set_verified_step(first.step());
    return {.from = v1::RESTORED_FROM_START, .scalars = first};
  }

  v1::JobSpec WithLocalParent(v1::JobSpec spec) {
    const std::string url = spec.fork_from();
    if (!IsRemote(url)) return spec;
    spec.set_fork_from(folders_.Of(url));
    const OpenedCheckpoint parent = ValueOrThrow(OpenCheckpoint(spec.fork_from()));
    folders_.FetchShards(url, parent.manifest, FillPlan(SlicesOf(needs_)).Take(parent.source->slices()));
    return spec;
  }

  WorkerLink& link_;
  Generation& generation_;
  RankState& state_;
  Trainer& target_;
  CheckpointFolders folders_;
  Group& world_;
  const std::vector<LiveSlice> needs_;
  v1::Sources sources_;
  absl::Duration patience_before_snapshots_ = absl::Seconds(1);
  std::vector<Holding> holdings_;
};

}  // namespace

Restored Restore(WorkerLink& link, Generation& generation, RankState& state, Trainer& target) {
  return Restorer(link, generation, state, target).Run();
}

}  // namespace muster
