// cancel, pause, resume, resize and delete.
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/local/mirrors.h"
#include "client/ui/job_view.h"
#include "client/ui/terminal.h"
#include "common/base/status.h"
#include "common/job/job_file.h"
#include "common/job/step_samples.h"

namespace muster::client {
namespace {

struct ControlArguments {
  std::string job;
  bool no_wait = false;
  std::optional<double> timeout;
  std::vector<std::string> sets;
};

template <auto kCancelOrPause>
absl::Status StopJob(const ControlArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(v1::Job job, coordinator.Call(kCancelOrPause, JobNamed(arguments.job)));
  if (!arguments.no_wait && !IsAtRest(job)) {
    Note(absl::StrCat(job.name(), " stops after this step and saves a checkpoint."));
    const v1::JobRequest request = JobNamed(job.id());
    RETURN_IF_ERROR(coordinator.PollUntil("the job to stop", arguments.timeout, [&]() -> absl::StatusOr<bool> {
      ASSIGN_OR_RETURN(job, coordinator.Call(&Stub::GetJob, request));
      return IsAtRest(job);
    }));
  }
  if (job.state() == v1::JOB_STATE_FAILED) return ReportOutcome(coordinator, job, json);
  PrintJobBriefly(job, json);
  return absl::OkStatus();
}

absl::StatusOr<v1::Job> ContinueJob(const ControlArguments& arguments, Connection& coordinator) {
  ASSIGN_OR_RETURN(const v1::Job before, coordinator.Call(&Stub::GetJob, JobNamed(arguments.job)));
  ASSIGN_OR_RETURN(const v1::JobSpec stored, coordinator.Call(&Stub::GetJobSpec, JobNamed(before.id())));
  v1::ContinueJobRequest request;
  request.set_job(before.id());
  ASSIGN_OR_RETURN(*request.mutable_spec(), AmendJob(stored, arguments.sets, FetchMirror));
  if (const absl::Status continues = CheckOutputDirContinues(request.spec(), FetchMirror).status(); !continues.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("output_dir: ", continues.message()));
  }
  RETURN_IF_ERROR(CheckSkipLiesAhead(WithMirroredCheckpoints(request.spec())));
  return coordinator.Call(&Stub::ContinueJob, request);
}

absl::Status ResumeJob(const ControlArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const v1::Job job, arguments.sets.empty()
                                          ? coordinator.Call(&Stub::ResumeJob, JobNamed(arguments.job))
                                          : ContinueJob(arguments, coordinator));
  PrintJobBriefly(job, json);
  return absl::OkStatus();
}

absl::Status ResizeJob(const ControlArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const v1::Job before, coordinator.Call(&Stub::GetJob, JobNamed(arguments.job)));
  ASSIGN_OR_RETURN(const v1::JobSpec spec, coordinator.Call(&Stub::GetJobSpec, JobNamed(before.id())));
  v1::ResizeJobRequest request;
  request.set_job(before.id());
  ASSIGN_OR_RETURN(*request.mutable_parallel(), AmendLayout(spec, arguments.sets));
  ASSIGN_OR_RETURN(const v1::Job job, coordinator.Call(&Stub::ResizeJob, request));
  PrintJobBriefly(job, json);
  return absl::OkStatus();
}

absl::Status DeleteJob(const ControlArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const v1::Job job, coordinator.Call(&Stub::GetJob, JobNamed(arguments.job)));
  ASSIGN_OR_RETURN(const v1::DeleteJobResponse deleted, coordinator.Call(&Stub::DeleteJob, JobNamed(job.id())));
  json ? PrintJson(deleted)
       : Print(
             Harmless(absl::StrCat("Deleted ", job.name(), " (", job.id(), "). Its files stay in ", job.output_dir())));
  return absl::OkStatus();
}

}  // namespace

void AddControlCommands(CLI::App& app) {
  const auto args = std::make_shared<ControlArguments>();
  CLI::App* cancel = AddConnectedCommand(app, "cancel", "Ends a job after this step, with a checkpoint",
                                         {"muster cancel shakespeare"}, WithArguments(args, StopJob<&Stub::CancelJob>));
  CLI::App* pause = AddConnectedCommand(app, "pause", "Saves a checkpoint and frees the job's slots",
                                        {"muster pause shakespeare"}, WithArguments(args, StopJob<&Stub::PauseJob>));
  CLI::App* resume =
      AddConnectedCommand(app, "resume", "Continues a paused, failed or cancelled job",
                          {"muster resume shakespeare", "muster resume shakespeare --set train.steps=3000"},
                          WithArguments(args, ResumeJob));
  CLI::App* resize =
      AddConnectedCommand(app, "resize", "Moves a job to another layout, with no step lost",
                          {"muster resize shakespeare --set parallel.data=3",
                           "muster resize shakespeare --set parallel.pipeline=1 --set parallel.tensor=2"},
                          WithArguments(args, ResizeJob));
  CLI::App* forget = AddConnectedCommand(app, "delete", "Forgets a job that has ended; its output_dir stays",
                                         {"muster delete shakespeare"}, WithArguments(args, DeleteJob));
  for (CLI::App* command : {cancel, pause, resume, resize, forget}) AddJobArgument(command, args->job);
  for (CLI::App* command : {cancel, pause}) {
    AddNoWaitFlag(command, args->no_wait);
    AddTimeoutFlag(command, args->timeout);
  }
  AddSetFlag(resume, args->sets, "Changes a key, or makes a completed job longer. May be repeated");
  AddSetFlag(resize, args->sets, "Changes a key of the layout. May be repeated")
      ->type_name("parallel.KEY=VALUE")
      ->required();
}

}  // namespace muster::client
