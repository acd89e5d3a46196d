#include "client/commands/best_checkpoint.h"

#include "absl/strings/str_cat.h"
#include "client/commands/connection.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/formats/retention.h"
#include "common/job/parsed_job.h"

namespace muster::client {
namespace {

absl::StatusOr<std::string> BestInFolder(const std::string& output_dir) {
  absl::StatusOr<std::string> best = FindBestCheckpoint(output_dir);
  if (!absl::IsNotFound(best.status())) return best;
  return absl::InvalidArgumentError(
      absl::StrCat("--best: ", best.status().message(), "; leave the flag out, or train with checkpoint.keep_best"));
}

}  // namespace

absl::StatusOr<std::string> LocateBestCheckpoint(const std::string& run, const CommonArguments& common) {
  if (IsRemote(run)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--best: name the job that wrote ", run, ", or give the URL of one of its checkpoints instead"));
  }
  if (!MayNameJob(run)) return BestInFolder(AbsolutePath(run, ".").string());
  ASSIGN_OR_RETURN(const v1::JobSpec spec, FetchSpecInPlaceOf("folder", run, common));
  if (!IsRemote(spec.output_dir())) return BestInFolder(spec.output_dir());
  ASSIGN_OR_RETURN(Connection coordinator, Connection::Open(common));
  ASSIGN_OR_RETURN(const auto list, coordinator.Call(&Stub::ListCheckpoints, JobNamed(run)));
  const v1::Checkpoint* best = nullptr;
  for (const v1::Checkpoint& checkpoint : list.checkpoints()) {
    if (checkpoint.best() && (best == nullptr || checkpoint.eval_loss() < best->eval_loss())) best = &checkpoint;
  }
  if (best != nullptr) return best->path();
  return absl::InvalidArgumentError(
      absl::StrCat("--best: ", run, " has kept none as its best; leave the flag out, or set checkpoint.keep_best"));
}

}  // namespace muster::client
