#include "client/selftest/trial.h"

#include <fcntl.h>

#include "absl/strings/str_cat.h"
#include "client/local/engine_tool.h"
#include "client/ui/job_view.h"
#include "common/base/json.h"
#include "common/job/check.h"
#include "common/job/job_file.h"
#include "common/job/keys/keys.h"
#include "common/job/rank_place.h"

namespace muster::client {
namespace {

// Dropout is on and the rate decays, so that a wrong resume shows.
constexpr std::string_view kSmallJob = R"(
model: {family: llama, layers: 2, hidden: 96, heads: 4, kv_heads: 2, dropout: 0.02}
train: {steps: 120, global_batch: 16, micro_batch: 4}
optimizer: {lr: 6e-3, min_lr: 6e-4, warmup_steps: 20}
checkpoint: {every: 0}
recovery: {max_program_errors: 1}
)";

// What the job last said of itself, to follow a message about it.
std::string DescribeTrouble(const v1::Job& job) {
  std::string text = absl::StrCat("the job is ", EnumName(job.state()), " at step ", job.step());
  if (!job.reason().empty()) absl::StrAppend(&text, ": ", job.reason());
  if (job.incidents().empty()) return text;
  const v1::Incident& last = *job.incidents().rbegin();
  absl::StrAppend(&text, "\n", last.detail());
  for (const std::string& line : last.log_tail()) absl::StrAppend(&text, "\n  ", line);
  return text;
}

}  // namespace

absl::StatusOr<v1::JobSpec> Trial::Job(const std::string& name, const std::vector<std::string>& sets) const {
  const std::filesystem::path file = folder / (name + ".yaml");
  RETURN_IF_ERROR(ReplaceFile(file, absl::StrCat(kSmallJob, "data: {train: [", JsonString(text.string()),
                                                 "], seq_len: 64}\nresources: {device: ", EnumName(device()), "}\n")));
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobFile(file, sets));
  SettlePrecision(&spec, PrecisionOn(spec, !gpus.empty()));
  RETURN_IF_ERROR(ReplaceFile(file, ToYaml(spec)));
  return spec;
}

absl::StatusOr<v1::ToolResponse> Trial::RunTool(const v1::ToolRequest& request) const {
  const std::filesystem::path log = folder / "engine.log";
  ASSIGN_OR_RETURN(const Fd output, OpenFile(log, O_WRONLY | O_CREAT | O_APPEND));
  absl::StatusOr<v1::ToolResponse> response = RunEngineTool(request, deadline, output.get());
  if (response.ok()) return response;
  return absl::Status(response.status().code(), absl::StrCat(response.status().message(), EndOfLog(log)));
}

absl::StatusOr<TrialRun> TrialRun::Start(const Trial& trial, const v1::JobSpec& spec, int spare_workers) {
  const Patience patience{trial.deadline};
  const LocalNodes nodes{.workers = WorldSize(spec.parallel()) + spare_workers, .gpus = trial.gpus};
  ASSIGN_OR_RETURN(std::unique_ptr<LocalCluster> cluster, LocalCluster::Claim(spec.output_dir()));
  ASSIGN_OR_RETURN(Connection coordinator, cluster->Start(spec.parallel(), nodes, patience));
  TrialRun run(std::move(cluster), std::move(coordinator), patience);
  ASSIGN_OR_RETURN(run.job_, run.cluster_->Submit(run.coordinator_, spec, patience));
  return run;
}

absl::StatusOr<TrialRun> TrialRun::Undisturbed(const Trial& trial, const std::vector<std::string>& sets,
                                               const std::string& name) {
  ASSIGN_OR_RETURN(const v1::JobSpec spec, trial.Job(name, sets));
  ASSIGN_OR_RETURN(TrialRun run, Start(trial, spec));
  RETURN_IF_ERROR(run.UntilCompleted());
  if (run.job().incidents().empty()) return run;
  return absl::AbortedError(absl::StrCat("an undisturbed job had to recover: ", run.job().incidents(0).detail()));
}

absl::Status TrialRun::Until(std::string_view what, const std::function<bool(const v1::Job&)>& holds) {
  const absl::Status status = cluster_->Await(what, patience_, [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(job_, coordinator_.Call(&Stub::GetJob, JobNamed(job_.id())));
    if (holds(job_)) return true;
    if (IsAtRest(job_)) return absl::AbortedError(absl::StrCat("it ended before ", what));
    return false;
  });
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(status.message(), "; ", DescribeTrouble(job_)));
}

absl::Status TrialRun::UntilCompleted() {
  return Until("its last step", [](const v1::Job& job) { return job.state() == v1::JOB_STATE_COMPLETED; });
}

absl::StatusOr<v1::ListMetricsResponse> TrialRun::Metrics() {
  v1::ListMetricsRequest request;
  request.set_job(job_.id());
  return coordinator_.CallPatiently(&Stub::ListMetrics, request);
}

}  // namespace muster::client
