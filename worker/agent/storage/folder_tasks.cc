#include "worker/agent/storage/folder_tasks.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/job/check.h"
#include "common/job/continuation.h"

namespace muster::storage {

namespace fs = std::filesystem;

namespace {

// Long enough for the coordinator to notice that the renewing node is lost, and to choose another.
double LeaseSeconds(const NodeTask& task) { return std::clamp(3 * task.timeout_seconds(), 6.0, 120.0); }

// Turns what CheckHolder found into a result.
NodeTaskOutcome FolderFault(const absl::Status& status) {
  if (!absl::IsNotFound(status) && !absl::IsAborted(status)) return status;
  NodeTaskResult result;
  result.set_error(status.message());
  result.set_fault(absl::IsAborted(status) ? v1::FOLDER_FAULT_TAKEN : v1::FOLDER_FAULT_MISSING);
  return result;
}

// Against the newest manifest that can be read. The result has an `error` if the job cannot continue that run.
NodeTaskOutcome CompareWithRun(FileSystem& files, const NodeTask& task, const std::vector<v1::SavePoint>& points) {
  NodeTaskResult result = NodeTaskDone();
  for (const v1::SavePoint& point : std::views::reverse(points)) {
    const fs::path file = CheckpointPath(task.output_dir(), point) / kManifestFile;
    const absl::StatusOr<std::string> text = files.Read(file);
    if (absl::IsNotFound(text.status()) || absl::IsFailedPrecondition(text.status())) continue;
    RETURN_IF_ERROR(text.status());
    const absl::StatusOr<v1::Manifest> manifest = ParseManifest(*text);
    if (absl::IsDataLoss(manifest.status())) continue;
    if (!manifest.ok()) return NodeTaskDone(WithContext(manifest.status(), file.string()).message());
    const bool is_model = manifest->spec().command().empty();
    if (is_model) result.set_precision(PrecisionOn(manifest->spec(), /*gpu=*/false));
    if (is_model && manifest->has_platform()) *result.mutable_platform() = manifest->platform();
    result.set_error(CheckContinuation(*manifest, task.survey().spec()).message());
    break;
  }
  return result;
}

// With `folder_id` set once the job holds the folder.
NodeTaskOutcome TakeFolder(FileSystem& files, const NodeTask& task, const std::string& node, ClaimAttempt& attempt,
                           const std::optional<v1::Claim>& last, const std::vector<v1::SavePoint>& points) {
  const fs::path output_dir = task.output_dir();
  const std::string& owner = last ? last->owner() : task.survey().earlier_owner();
  const bool inherited = !points.empty() && !owner.empty();
  if (inherited && owner != task.owner().name() && !task.owner().admin()) {
    return NodeTaskDone(absl::StrCat(task.output_dir(), " holds a run of ", owner,
                                     ", which only they or an admin may continue; choose another output_dir, and set "
                                     "fork_from to go on from its checkpoint"));
  }
  ASSIGN_OR_RETURN(NodeTaskResult result, CompareWithRun(files, task, points));
  if (!result.error().empty()) return result;
  RETURN_IF_ERROR(files.MakeRoot(output_dir));
  const absl::Status fit = files.CheckFitForCheckpoints(output_dir);
  if (absl::IsUnimplemented(fit)) return NodeTaskDone(fit.message());
  RETURN_IF_ERROR(fit);

  v1::Claim wanted;
  wanted.set_job_id(task.job_id());
  wanted.set_job_name(task.survey().spec().name());
  wanted.set_folder_id(last ? last->folder_id() : FormatChecksum(absl::Uniform<uint64_t>(absl::BitGen())));
  wanted.set_owner(inherited ? owner : task.owner().name());
  wanted.set_epoch(last ? last->epoch() : 0);
  wanted.set_generation(last ? last->generation() : 0);
  wanted.set_node(node);
  const absl::StatusOr<std::optional<v1::Claim>> granted = attempt.Try(files, output_dir, wanted);
  if (absl::IsAlreadyExists(granted.status())) return NodeTaskDone(granted.status().message());
  RETURN_IF_ERROR(granted.status());
  result.set_done(granted->has_value());
  result.done() ? result.set_folder_id(wanted.folder_id()) : result.set_waiting_for(attempt.waiting_for());
  return result;
}

}  // namespace

NodeTaskResult NodeTaskDone(std::string_view error) {
  NodeTaskResult result;
  result.set_done(true);
  result.set_error(error);
  return result;
}

double RenewalSeconds(const NodeTask& task) { return std::clamp(task.timeout_seconds() / 4, 0.5, 2.0); }

NodeTaskOutcome Survey(FileSystem& files, const NodeTask& task, const std::string& node, ClaimAttempt& attempt,
                       CheckpointKeeper& keeper) {
  const fs::path output_dir = task.output_dir();
  files.ForgetMisses(output_dir);
  ASSIGN_OR_RETURN(std::optional<v1::Claim> claim, ReadHolder(files, output_dir));
  ASSIGN_OR_RETURN(std::vector<v1::SavePoint> points, ListCheckpointFolders(files, output_dir));
  const bool is_known = claim && claim->folder_id() == task.folder_id();
  if (!is_known && points.empty() && !task.survey().may_create()) {
    return FolderFault(NotTheRunsFolder(files, output_dir));
  }
  if (!claim || claim->job_id() != task.job_id()) {
    ASSIGN_OR_RETURN(NodeTaskResult taken, TakeFolder(files, task, node, attempt, claim, points));
    if (taken.folder_id().empty()) return taken;
    ASSIGN_OR_RETURN(claim, CheckHolder(files, output_dir, task.job_id()));
    ASSIGN_OR_RETURN(points, ListCheckpointFolders(files, output_dir));
  }

  // No generation has this number, so the keeper commits what any has left, and prunes nothing.
  v1::KeepCheckpoints everything;
  everything.set_generation(std::numeric_limits<int64_t>::max());
  everything.mutable_policy()->set_keep_best(task.survey().spec().checkpoint().keep_best());
  const absl::Status refreshed = keeper.Refresh(everything);
  ASSIGN_OR_RETURN(NodeTaskResult result, CompareWithRun(files, task, points));
  if (!result.error().empty()) return result;
  RETURN_IF_ERROR(refreshed);
  result.set_folder_id(claim->folder_id());
  result.set_highest_generation(std::max(claim->generation(), points.empty() ? 0 : points.back().generation()));
  result.mutable_checkpoints()->Add(keeper.listed().begin(), keeper.listed().end());
  return result;
}

NodeTaskOutcome HoldFolder(FileSystem& files, const NodeTask& task, const std::string& node, bool idle) {
  const v1::HoldFolder& hold = task.hold_folder();
  absl::StatusOr<v1::Claim> claim = CheckHolder(files, task.output_dir(), task.job_id(), task.folder_id());
  // A claim that cannot be given up runs out by itself.
  if (!claim.ok()) return hold.release() ? NodeTaskDone() : FolderFault(claim.status());
  claim->set_generation(std::max(claim->generation(), hold.generation()));
  claim->set_lease_seconds(hold.release() ? 0 : idle ? kIdleLeaseSeconds : LeaseSeconds(task));
  const absl::Status renewed = RenewClaim(files, task.output_dir(), *std::move(claim), node);
  if (hold.release()) return NodeTaskDone();
  RETURN_IF_ERROR(renewed);
  return NodeTaskResult();
}

NodeTaskOutcome CheckFolder(FileSystem& files, const NodeTask& task) {
  const absl::Status held = CheckHolder(files, task.output_dir(), task.job_id(), task.folder_id()).status();
  if (!held.ok()) return FolderFault(held);
  RETURN_IF_ERROR(files.CheckWritable(task.output_dir()));
  return NodeTaskDone();
}

NodeTaskOutcome KeepCheckpoints(FileSystem& files, const NodeTask& task, CheckpointKeeper& keeper,
                                const std::function<void(const NodeTaskResult&)>& report) {
  const v1::KeepCheckpoints& order = task.keep_checkpoints();
  const auto check = [&] { return CheckHolder(files, task.output_dir(), task.job_id(), task.folder_id()); };
  const absl::StatusOr<v1::Claim> claim = check();
  if (!claim.ok()) return FolderFault(claim.status());
  // This node has yet to hear that its generation is over.
  if (claim->generation() > order.generation()) return NodeTaskResult();
  RETURN_IF_ERROR(keeper.Refresh(order));

  NodeTaskResult result;
  result.mutable_checkpoints()->Add(keeper.listed().begin(), keeper.listed().end());
  result.set_listing(Checksum(result.SerializeAsString()));
  result.set_lost_reason(keeper.lost_reason());
  result.set_error(keeper.commit_error().message());
  if (result.listing() == order.known_listing()) result.clear_checkpoints();
  if (result.listing() != order.known_listing() || !result.lost_reason().empty()) {
    // Nothing may be concluded from a folder that was unmounted or taken over meanwhile.
    if (const absl::Status held = check().status(); !held.ok()) return FolderFault(held);
    report(result);
  }
  const absl::StatusOr<bool> pruned = keeper.Prune();
  if (result.error().empty()) result.set_error(pruned.status().message());
  result.set_done(order.last() && pruned.value_or(false) && result.error().empty());
  return result;
}

}  // namespace muster::storage
