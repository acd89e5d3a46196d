// run, check and submit.
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/command.h"
#include "client/connection.h"
#include "client/local_run.h"
#include "client/terminal.h"
#include "proto/job/job_file.h"
#include "proto/job/keys.h"
#include "proto/layout.h"
#include "proto/model/resolve_model.h"
#include "proto/status.h"

namespace muster::client {
namespace {

constexpr int64_t kMostLocalWorkers = 256;

struct StartArguments {
  JobFileArguments job;
  std::optional<int64_t> workers;
};

absl::StatusOr<v1::JobSpec> LoadJobToStart(const JobFileArguments& job) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobFile(job.file, job.sets));
  if (const absl::Status continues = CheckOutputDirContinues(spec); !continues.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(job.file, ": output_dir: ", continues.message()));
  }
  return spec;
}

absl::Status Run(const StartArguments& arguments, const CommonArguments& common) {
  ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJobToStart(arguments.job));
  return RunLocally(spec, static_cast<int>(arguments.workers.value_or(1)), common.json);
}

absl::Status Check(const StartArguments& arguments, const CommonArguments& common) {
  ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJobToStart(arguments.job));
  const int64_t parameters = CountParameters(spec.model());
  if (common.json) {
    const std::string object = ToJson(spec, JsonStyle::kIndented);
    PrintJson(absl::StrCat(absl::StripSuffix(object, "\n}"), ",\n  \"parameters\": ", parameters, "\n}"));
    return absl::OkStatus();
  }
  const int ranks = WorldSize(spec.parallel());
  Print(absl::StrCat(ToYaml(spec), "# ", FormatCount(parameters), " parameters, on ", ranks,
                     ranks == 1 ? " rank" : " ranks"));
  return absl::OkStatus();
}

absl::Status Submit(const StartArguments& arguments, const CommonArguments& common) {
  ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJobToStart(arguments.job));
  ASSIGN_OR_RETURN(Connection coordinator, Connection::Open(common));
  const v1::SubmitJobRequest submission = NewSubmission(spec);
  v1::Job job;
  const absl::Status submitted = coordinator.PollUntil("the submit", std::nullopt, [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(job, coordinator.Call(&Stub::SubmitJob, submission));
    return true;
  });
  RETURN_IF_ERROR(submitted);
  common.json ? PrintJson(job) : Print(job.id());
  return absl::OkStatus();
}

}  // namespace

std::vector<Command> StartCommands() {
  const auto arguments = std::make_shared<StartArguments>();
  const Flag workers = IntegerFlag("--workers", "How many workers share out the job's slots. Default: 1", 1,
                                   kMostLocalWorkers, &arguments->workers);
  return {
      {.name = "run",
       .summary = "Trains on this machine, in the foreground; running it again continues",
       .examples = {"muster run job.yaml", "muster run job.yaml --set parallel.data=2 --workers 2"},
       .flags = arguments->job.Flags({workers}),
       .run = WithArguments(arguments, Run)},
      {.name = "check",
       .summary = "Reports every fault of a job, or prints it with its defaults",
       .examples = {"muster check job.yaml", "muster check job.yaml --set model.layers=12 --json"},
       .flags = arguments->job.Flags(),
       .run = WithArguments(arguments, Check)},
      {.name = "submit",
       .summary = "Hands a job to the cluster, and prints its id",
       .examples = {"muster submit job.yaml", "muster submit job.yaml --set name=lr-low --set optimizer.lr=3e-4"},
       .flags = arguments->job.Flags(),
       .calls_coordinator = true,
       .run = WithArguments(arguments, Submit)},
  };
}

}  // namespace muster::client
