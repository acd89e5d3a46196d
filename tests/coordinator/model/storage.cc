// What model workers do on the disk. Retention and the loss's trend are the real ones.
#include <algorithm>
#include <limits>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "common/formats/loss_trend.h"
#include "common/job/rank_place.h"
#include "tests/coordinator/model/machines.h"

namespace muster::coordinator::model {
namespace {

constexpr double kLeaseSeconds = 6;
constexpr double kIdleLeaseSeconds = 1;

v1::LossTrend TrendAt(const v1::JobSpec& spec, int64_t step) {
  v1::LossTrend trend;
  // As if the run were well under way at its first step.
  for (int64_t at = -20; at <= step; ++at) FollowLoss(at, HasDivergedBy(spec, at) ? 1000 : 3, &trend);
  return trend;
}

void Fault(v1::ChoreResult& result, v1::FolderFault fault, std::string_view error) {
  result.set_fault(fault);
  result.set_error(error);
}

}  // namespace

bool HasDivergedBy(const v1::JobSpec& spec, int64_t step) {
  return spec.env().contains("DIVERGES_AT") && step >= std::stoi(spec.env().at("DIVERGES_AT"));
}

OutputFolder& Machines::FolderOn(const Worker& worker, const std::string& path) {
  return (worker.mount == Mount::kMissing ? own_disks_[worker.info.name()] : disk).At(path);
}

void Machines::WriteShard(const Worker& worker, v1::ShardReport& shard) {
  const v1::JobDirective& job = *worker.FindJob(shard.job_id());
  OutputFolder& folder = FolderOn(worker, job.spec().output_dir());
  shard.set_error(folder.claim.job == shard.job_id() ? disk.shard_error : "the folder is missing, or another job's");
  if (folder.claim.generation > shard.point().generation()) shard.set_error("its generation is over");
  if (!shard.error().empty()) return;
  shard.set_written(true);
  shard.set_progress(1);
  CheckpointFolder& checkpoint = folder.checkpoints[shard.point()];
  if (!checkpoint.job.empty() && checkpoint.job != shard.job_id())
    throw std::logic_error("two jobs wrote one checkpoint");
  checkpoint.job = shard.job_id();
  checkpoint.world_size = WorldSize(job.spec().parallel());
  if (++checkpoint.shards < checkpoint.world_size) return;
  checkpoint.stored.keep_every = job.spec().checkpoint().keep_every();
  if (!disk.keepers_ignore_the_loss) checkpoint.stored.trend = TrendAt(job.spec(), shard.point().step());
  if (worker.mount == Mount::kShared) on_whole(job, shard.point());
}

void Machines::Work(Worker& worker) {
  for (v1::ShardReport& shard : worker.shards) {
    if (!shard.written() && worker.mount != Mount::kHung) WriteShard(worker, shard);
  }
  for (const v1::Chore& task : worker.directive.chores()) {
    v1::ChoreResult& result = worker.results[task.id()];
    if (result.done()) continue;
    result.Clear();
    result.set_id(task.id());
    DoNodeTask(worker, task, result);
  }
}

OutputFolder* Machines::HeldFolder(const Worker& worker, const v1::Chore& task, v1::ChoreResult& result) {
  OutputFolder& folder = FolderOn(worker, task.output_dir());
  if (folder.claim.folder_id != task.folder_id()) {
    Fault(result, v1::FOLDER_FAULT_MISSING, task.output_dir() + " is missing there");
  } else if (!task.folder_id().empty() && folder.claim.job != task.job_id()) {
    Fault(result, v1::FOLDER_FAULT_TAKEN, "it was taken over by " + folder.claim.job);
  }
  return result.error().empty() ? &folder : nullptr;
}

OutputFolder* Machines::Survey(const Worker& worker, const v1::Chore& task, v1::ChoreResult& result) {
  OutputFolder& folder = FolderOn(worker, task.output_dir());
  Claim& claim = folder.claim;
  const bool is_known = !claim.job.empty() && claim.folder_id == task.folder_id();
  if (!is_known && folder.checkpoints.empty() && !task.survey().may_create()) {
    Fault(result, v1::FOLDER_FAULT_MISSING, task.output_dir() + " is missing there");
    return nullptr;
  }
  result.set_error(disk.survey_error);
  if (claim.job != task.job_id() && result.error().empty()) {
    if (!folder.checkpoints.empty() && claim.owner != task.owner().name() && !task.owner().admin()) {
      result.set_error("it holds a run of " + claim.owner);
    } else if (claim.expires <= disk.time) {
      if (claim.job.empty()) claim.folder_id = absl::StrCat("folder-", ++folders_made_);
      if (folder.checkpoints.empty()) claim.owner = task.owner().name();
      claim.job = task.job_id();
      claim.expires = disk.time + kIdleLeaseSeconds;
    } else if (claim.renewals >= first_seen_.try_emplace(task.id(), claim.renewals).first->second + 2) {
      result.set_error("it is in use by " + claim.job);
    } else {
      result.set_waiting_for("waiting to see whether " + claim.job + " still uses it");
      return nullptr;
    }
  }
  result.set_done(true);
  return result.error().empty() ? &folder : nullptr;
}

void Machines::Keep(OutputFolder& folder, const std::string& path, const v1::KeepCheckpoints& task,
                    v1::ChoreResult& result) {
  v1::SavePoint newest;
  for (const auto& [point, checkpoint] : folder.checkpoints) {
    if (checkpoint.marked) newest = point;
  }
  std::map<v1::SavePoint, StoredCheckpoint> stored;
  for (auto& [point, checkpoint] : folder.checkpoints) {
    const bool counts = task.known_listing().empty() ? point.generation() <= task.generation()
                                                     : point.generation() == task.generation();
    checkpoint.marked |= counts && checkpoint.whole() && point > newest && disk.manifest_error.empty();
    if (!checkpoint.marked) continue;
    v1::Checkpoint& description = (stored[point] = checkpoint.stored).description;
    description.set_generation(point.generation());
    description.set_step(point.step());
    description.set_path(CheckpointPathOf(path, point));
  }
  const v1::SavePoint awaited = v1::MakeSavePoint(task.generation(), task.written_step());
  if (task.written_step() > 0 && awaited > newest && !stored.contains(awaited)) {
    result.set_lost_reason("a shard is missing");
  }
  const RetentionPlan plan = PlanRetention(stored, task);
  std::string listing = "of";
  for (const v1::Checkpoint& checkpoint : plan.listed) {
    absl::StrAppend(&listing, " ", checkpoint.generation(), "/", checkpoint.step(), checkpoint.last_good() ? "!" : "");
    folder.checkpoints[PointOf(checkpoint)].stored.description.set_milestone(checkpoint.milestone());
  }
  result.set_listing(listing);
  if (listing != task.known_listing()) result.mutable_checkpoints()->Add(plan.listed.begin(), plan.listed.end());
  std::erase_if(folder.checkpoints, [&](const auto& entry) {
    if (IsRolledBack(task.rollbacks(), entry.first))
      return task.went_back() && std::ranges::count(task.in_use(), entry.first) == 0;
    return plan.prunes && entry.first < PointOf(plan.listed.back()) &&
           std::ranges::count(plan.ahead, entry.first) == 0 &&
           std::ranges::count(plan.listed, entry.first, v1::PointOf<v1::Checkpoint>) == 0;
  });
}

void Machines::CopyMetrics(OutputFolder& folder, const v1::Chore& task, v1::ChoreResult& result) {
  const absl::StatusOr<std::vector<int64_t>> steps = read_metrics(task.job_id());
  result.set_done(steps.ok() && !task.copy_metrics().follow());
  if (!steps.ok()) return;
  // The coordinator's rows follow the last one of the file's that is to stay.
  const auto end = std::ranges::upper_bound(folder.metrics, task.copy_metrics().keep_through_step());
  int64_t& kept = copied_through_.try_emplace(task.id(), end == folder.metrics.begin() ? 0 : end[-1]).first->second;
  const auto copied = [&](int64_t step) { return step > kept; };
  std::erase_if(folder.metrics, copied);
  std::ranges::copy_if(*steps, std::back_inserter(folder.metrics), copied);
  if (!steps->empty()) kept = std::max(kept, steps->back());
}

void Machines::DoNodeTask(const Worker& worker, const v1::Chore& task, v1::ChoreResult& result) {
  if (task.has_probe_links()) {
    for (const std::string& address : task.probe_links().addresses()) {
      const Worker* target = FindByAddress(address);
      if (target == nullptr || !Linked(worker, *target)) result.add_unreachable(address);
    }
    return result.set_done(true);
  }
  // A script's folder is its own business.
  if (task.has_copy_metrics() && task.folder_id().empty()) return CopyMetrics(disk.At(task.output_dir()), task, result);
  if (worker.mount == Mount::kHung) {
    if (task.has_copy_metrics() || task.has_keep_checkpoints()) return;
    return Fault(result, v1::FOLDER_FAULT_SILENT, "the storage does not answer");
  }
  OutputFolder* folder = task.has_survey() ? Survey(worker, task, result) : HeldFolder(worker, task, result);
  if (task.hold_folder().release()) {
    result.clear_fault();
    result.clear_error();
    result.set_done(true);
  }
  if (folder == nullptr) return;
  Claim& claim = folder->claim;
  if (task.has_survey()) {
    v1::KeepCheckpoints everything;
    everything.set_generation(std::numeric_limits<int64_t>::max());
    Keep(*folder, task.output_dir(), everything, result);
    result.set_folder_id(claim.folder_id);
    result.set_highest_generation(
        std::max(claim.generation, folder->checkpoints.empty() ? 0 : folder->checkpoints.rbegin()->first.generation()));
  } else if (task.has_hold_folder()) {
    claim.generation = std::max(claim.generation, task.hold_folder().generation());
    claim.expires = task.hold_folder().release() ? 0 : disk.time + kLeaseSeconds;
    ++claim.renewals;
  } else if (task.has_keep_checkpoints()) {
    if (claim.generation > task.keep_checkpoints().generation()) return;
    Keep(*folder, task.output_dir(), task.keep_checkpoints(), result);
    result.set_done(task.keep_checkpoints().last());
  } else if (task.has_copy_metrics()) {
    CopyMetrics(*folder, task, result);
  } else {
    result.set_done(true);
  }
}

}  // namespace muster::coordinator::model
