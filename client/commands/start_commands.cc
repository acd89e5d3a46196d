// run, check, submit and fork.
#include <fcntl.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/commands/sweep.h"
#include "client/local/data_check.h"
#include "client/local/hardware.h"
#include "client/local/local_run.h"
#include "client/local/mirrors.h"
#include "client/ui/job_view.h"
#include "client/ui/terminal.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/lora_targets.h"
#include "common/formats/remote.h"
#include "common/formats/run_assets.h"
#include "common/job/check_launch.h"
#include "common/job/continuation.h"
#include "common/job/job_file.h"
#include "common/job/job_files.h"
#include "common/job/keys/keys.h"
#include "common/job/rank_place.h"
#include "common/job/resolve_model.h"
#include "common/job/run_values.h"
#include "common/job/step_samples.h"
#include "common/job/user_variables.h"
#include "common/model/tuning.h"

namespace muster::client {
namespace {

constexpr int64_t kMaxLocalWorkers = 256;
constexpr int kMaxForksOfAStep = 100;
constexpr int64_t kLastStep = std::numeric_limits<int64_t>::max();

// Both ends are included.
struct StepRange {
  int64_t first = 0;
  int64_t last = 0;
};

struct StartArguments {
  JobFileArguments job;
  std::vector<std::string> sweeps;
  int64_t workers = 1;
  std::string parent;
  std::optional<int64_t> from_step;
  std::optional<StepRange> skip_steps;
};

absl::StatusOr<v1::JobSpec> LoadJobToStart(const JobText& file, const SweepPoint& point, v1::JobSpec* given = nullptr) {
  v1::JobSpec written;
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobText(file, point.sets, FetchMirror, &written, point.label));
  if (given != nullptr) *given = written;
  // For SettleLayout.
  if (LeavesScheduleOpen(written)) spec.mutable_parallel()->clear_schedule();
  const absl::StatusOr<bool> complete = CheckOutputDirContinues(spec, FetchMirror);
  if (!complete.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(file.source, ": output_dir: ", complete.status().message()));
  }
  if (*complete) {
    Note(absl::StrCat("The run in ", spec.output_dir(), " is already complete. Raise ", LengthKey(spec.train()),
                      " to train on."));
  }
  RETURN_IF_ERROR(WithContext(CheckSkipLiesAhead(WithMirroredCheckpoints(spec)), file.source));
  absl::StatusOr<v1::JobSpec> checked = CheckFirstRows(std::move(spec));
  RETURN_IF_ERROR(WithContext(checked.status(), file.source));
  return checked;
}

// Keeps another run's retention from removing the weights that this one cannot do without.
void KeepFirstWeights(const v1::JobSpec& spec) {
  const std::filesystem::path weights =
      spec.model().has_base() && !spec.has_dpo() ? spec.model().base() : spec.model().from();
  if (!NeedsFirstWeights(spec) || RunOfCheckpoint(weights).empty() || PathExists(weights / kMilestoneFile)) return;
  if (!IsRemote(weights.native()) && OpenFile(weights / kMilestoneFile, O_WRONLY | O_CREAT).ok()) {
    return Note(
        absl::StrCat(weights.string(), " is now a milestone, since this run needs it for as long as it is used."));
  }
  Note(absl::StrCat("This run needs ", weights.string(),
                    " for as long as it is used, and its own run may prune it. Put an empty file ", kMilestoneFile,
                    " there, or start from an export."),
       Colour::kYellow);
}

// With its layout settled for this machine.
absl::StatusOr<v1::JobSpec> LoadJobForHere(const StartArguments& arguments, const LocalMachine& machine,
                                           v1::JobSpec* given = nullptr) {
  const auto workers = static_cast<int>(arguments.workers);
  ASSIGN_OR_RETURN(const JobText file, ReadJobText(arguments.job.file));
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobToStart(file, {.sets = arguments.job.sets}, given));
  RETURN_IF_ERROR(WithContext(CollectJobFiles(spec).status(), file.source));
  ASSIGN_OR_RETURN(spec, SettleLayout(spec, LocalHardware(spec, workers, machine)));
  WarnOfSize(spec, LocalHardware(spec, workers, machine), "on this machine");
  return spec;
}

absl::Status Run(const StartArguments& arguments, const CommonArguments& common) {
  const auto workers = static_cast<int>(arguments.workers);
  const LocalMachine machine = ProbeLocalMachine();
  v1::JobSpec given;
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobForHere(arguments, machine, &given));
  if (!given.resources().has_threads_per_rank()) {
    spec.mutable_resources()->set_threads_per_rank(CoresOfSlot(spec.parallel(), workers, machine));
  }
  if (!spec.resources().pins().empty() || !spec.resources().labels().empty()) {
    return absl::InvalidArgumentError(
        "resources.hostfile, resources.pins and resources.labels choose among a cluster's nodes, and `run` has only "
        "its own; use `muster submit`, or unset the key, as in --set resources.hostfile=null");
  }
  const bool gpu = LocalHardware(spec, workers, machine).gpu;
  if (gpu && !machine.gpus.usable()) {
    return absl::InvalidArgumentError(absl::StrCat("resources.device is cuda, but ", machine.gpus.trouble));
  }
  if (!gpu && machine.gpus.present && spec.resources().device() == v1::DEVICE_AUTO) {
    const std::string too_few =
        absl::StrCat("it has more slots than this machine has GPUs (", machine.gpus.devices.size(),
                     "), which they share with --set resources.device=cuda");
    Note(absl::StrCat("The job runs on the CPU: ", machine.gpus.usable() ? too_few : machine.gpus.trouble, "."),
         Colour::kYellow);
  }
  RETURN_IF_ERROR(DownloadFromHub(spec));
  KeepFirstWeights(spec);
  return RunLocally(spec, {.workers = workers, .gpus = gpu ? machine.gpus.devices : std::vector<GpuInfo>()},
                    common.json);
}

absl::Status Check(const StartArguments& arguments, const CommonArguments& common) {
  ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJobForHere(arguments, ProbeLocalMachine()));
  const int64_t parameters = RunsCommand(spec) ? 0 : CountParameters(spec.model());
  if (common.json) {
    const std::string object = ToJson(spec, JsonStyle::kIndented);
    PrintJson(absl::StrCat(absl::StripSuffix(object, "\n}"), ",\n  \"parameters\": ", parameters, "\n}"));
    return absl::OkStatus();
  }
  const int ranks = WorldSize(spec.parallel());
  std::string what = RunsCommand(spec) ? "A command" : FormatCount(parameters) + " parameters";
  if (FreezesWeights(spec))
    what += ", with " + FormatCount(std::llround(CountTrained(TunedArchitecture(spec)))) + " that train";
  Print(absl::StrCat(ToYaml(spec), DescribeDataFolders(spec), "# ", what, ", on ", ranks,
                     ranks == 1 ? " rank" : " ranks"));
  return absl::OkStatus();
}

absl::StatusOr<v1::ListJobsResponse> SubmitToCluster(Connection& coordinator, std::vector<v1::JobSpec> specs) {
  ASSIGN_OR_RETURN(const auto nodes, coordinator.CallPatiently(&Stub::ListNodes, v1::ListNodesRequest()));
  for (v1::JobSpec& spec : specs) {
    const std::optional<Hardware> hardware = ClusterHardware(spec, nodes);
    if (!hardware && spec.parallel().auto_()) {
      return absl::FailedPreconditionError(
          "parallel: auto finds no ready node that suits the job; see `muster nodes`, or give a layout");
    }
    // With no memory to count on, the leanest schedule is taken.
    ASSIGN_OR_RETURN(spec, SettleLayout(spec, hardware.value_or(Hardware())));
    if (hardware) WarnOfSize(spec, *hardware, "on the cluster's smallest slot");
  }
  ASSIGN_OR_RETURN(const v1::SubmitJobsRequest submission, NewSubmission(specs));
  std::ranges::for_each(specs, KeepFirstWeights);
  return coordinator.CallPatiently(&Stub::SubmitJobs, submission);
}

absl::Status Submit(const StartArguments& arguments, const CommonArguments& common) {
  ASSIGN_OR_RETURN(const std::vector<SweepPoint> points, ExpandSweep(arguments.sweeps, arguments.job.sets));
  ASSIGN_OR_RETURN(const JobText file, ReadJobText(arguments.job.file));
  std::vector<v1::JobSpec> specs;
  for (const SweepPoint& point : points) {
    absl::StatusOr<v1::JobSpec> spec = LoadJobToStart(file, point);
    if (!spec.ok() && !point.label.empty()) Note(absl::StrCat("Nothing is submitted, because of ", point.label, ":"));
    ASSIGN_OR_RETURN(specs.emplace_back(), std::move(spec));
  }
  ASSIGN_OR_RETURN(Connection coordinator, Connection::Open(common));
  ASSIGN_OR_RETURN(const v1::ListJobsResponse submitted, SubmitToCluster(coordinator, std::move(specs)));
  if (common.json) arguments.sweeps.empty() ? PrintJson(submitted.jobs(0)) : PrintJsonArray(submitted.jobs());
  for (const v1::Job& job : submitted.jobs()) {
    if (!common.json) Print(job.id());
  }
  return absl::OkStatus();
}

bool SetsKey(const StartArguments& arguments, std::string_view key) {
  return std::ranges::any_of(arguments.job.sets,
                             [&](std::string_view set) { return set.substr(0, set.find_first_of("=[")) == key; });
}

// The job's newest checkpoint that is of --from-step and lies before --skip-steps.
absl::StatusOr<v1::Checkpoint> CheckpointToFork(const StartArguments& arguments, Connection& coordinator,
                                                const v1::Job& job) {
  const std::optional<int64_t>& wanted = arguments.from_step;
  const int64_t first_skipped = arguments.skip_steps ? arguments.skip_steps->first : kLastStep;
  if (wanted >= first_skipped) {
    return absl::InvalidArgumentError(
        absl::StrCat("--from-step: choose a step before the first to skip, ", first_skipped));
  }
  ASSIGN_OR_RETURN(const auto list, coordinator.Call(&Stub::ListCheckpoints, JobNamed(job.id())));
  std::set<int64_t> steps;
  for (const v1::Checkpoint& checkpoint : list.checkpoints() | std::views::reverse) {
    if (wanted ? checkpoint.step() == *wanted : checkpoint.step() < first_skipped) return checkpoint;
    steps.insert(checkpoint.step());
  }
  if (steps.empty()) return absl::FailedPreconditionError(absl::StrCat(job.name(), " has no checkpoint to fork from"));
  const std::string others = absl::StrCat("; it has those of steps ", absl::StrJoin(steps, ", "));
  return absl::InvalidArgumentError(
      wanted ? absl::StrCat("--from-step: ", job.name(), " has no checkpoint of step ", *wanted, others)
             : absl::StrCat("--skip-steps: ", job.name(), " has no checkpoint before step ", first_skipped, others,
                            ". checkpoint.keep_every keeps older ones"));
}

absl::Status Fork(const StartArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const v1::Job parent, coordinator.Call(&Stub::GetJob, JobNamed(arguments.parent)));
  ASSIGN_OR_RETURN(v1::JobSpec inherited, coordinator.Call(&Stub::GetJobSpec, JobNamed(parent.id())));
  ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, CheckpointToFork(arguments, coordinator, parent));
  for (const auto& [name, value] : std::map(inherited.env().begin(), inherited.env().end())) {
    if (value != kHiddenValue) continue;
    inherited.mutable_env()->erase(name);
    Note(absl::StrCat("The fork does not inherit env.", name, ", which only ", parent.owner(), " and admins may see."));
  }
  std::string leaving_out;
  if (const std::optional<StepRange>& steps = arguments.skip_steps) {
    if (SetsKey(arguments, "data") || SetsKey(arguments, "data.skip")) {
      return absl::InvalidArgumentError("--skip-steps adds to data.skip; give either it or a --set of that key");
    }
    const v1::SampleRange samples = SamplesOfSteps(WithMirroredCheckpoints(inherited), steps->first, steps->last);
    *inherited.mutable_data()->add_skip() = samples;
    leaving_out = absl::StrCat(" without samples ", samples.first(), " to ", samples.last(), ",");
  }
  const bool folder_chosen = SetsKey(arguments, "name") || SetsKey(arguments, "output_dir");
  // Earlier forks of this step may have taken the first names.
  absl::StatusOr<v1::ListJobsResponse> forks = absl::AlreadyExistsError("");
  for (int attempt = 1; absl::IsAlreadyExists(forks.status()) && attempt <= (folder_chosen ? 1 : kMaxForksOfAStep);
       ++attempt) {
    const auto spec =
        ForkJob(inherited, checkpoint.path(), checkpoint.step(), attempt, arguments.job.sets, FetchMirror);
    if (spec.ok()) RETURN_IF_ERROR(CheckSkipLiesAhead(WithMirroredCheckpoints(*spec)));
    forks = spec.ok() ? SubmitToCluster(coordinator, {*spec}) : spec.status();
  }
  RETURN_IF_ERROR(forks.status());
  const v1::Job& job = forks->jobs(0);
  Note(absl::StrCat(job.name(), " goes on from step ", checkpoint.step(), " of ", parent.name(), ",", leaving_out,
                    " in ", job.output_dir()));
  json ? PrintJson(job) : Print(job.id());
  return absl::OkStatus();
}

// Reads "1230-1250", or "1230" for one step. Like any CLI11 validator, it returns what is wrong.
std::string ReadStepRange(const std::string& text, std::optional<StepRange>& range) {
  if (range) return "takes one range; give one that covers all the steps";
  auto& [first, last] = range.emplace(StepRange());
  const size_t dash = text.find('-');
  const bool numbers = absl::SimpleAtoi(text.substr(0, dash), &first) &&
                       absl::SimpleAtoi(dash == std::string::npos ? text : text.substr(dash + 1), &last);
  return numbers && first >= 1 && last >= first
             ? ""
             : absl::StrCat("'", text, "' is not a step, or a range such as 1230-1250");
}

}  // namespace

void AddStartCommands(CLI::App& app) {
  const auto args = std::make_shared<StartArguments>();
  CLI::App* run = AddCommand(app, "run", "Trains on this machine, in the foreground; running it again continues",
                             {"muster run job.yaml", "muster run job.yaml --set parallel.data=2 --workers 2"},
                             WithArguments(args, Run));
  CLI::App* check = AddCommand(app, "check", "Reports every fault of a job, or prints it with its defaults",
                               {"muster check job.yaml", "muster check job.yaml --set model.layers=12 --json"},
                               WithArguments(args, Check));
  CLI::App* submit =
      AddCommand(app, "submit", "Hands a job to the cluster, and prints its id",
                 {"muster submit job.yaml", "muster submit job.yaml --set name=lr-low --set optimizer.lr=3e-4",
                  "muster submit job.yaml --sweep optimizer.lr=1e-4,3e-4 --sweep lora.rank=8,16"},
                 WithArguments(args, Submit));
  for (CLI::App* command : {run, check, submit}) AddJobFileArguments(command, args->job);
  run->add_option("--workers", args->workers, "How many workers share out the job's slots. Default: 1")
      ->transform(WholeNumber(1, kMaxLocalWorkers));
  OneWordEach(submit->add_option("--sweep", args->sweeps, "Makes a job for each value. May be repeated, for a grid"))
      ->type_name("KEY=VALUE,...");
  AddCoordinatorFlags(submit);

  CLI::App* fork = AddConnectedCommand(app, "fork", "Starts a new job from a checkpoint of another, and prints its id",
                                       {"muster fork shakespeare --from-step 1200 --set optimizer.lr=3e-4",
                                        "muster fork shakespeare --skip-steps 1230-1250"},
                                       WithArguments(args, Fork));
  AddJobArgument(fork, args->parent);
  fork->add_option("--from-step", args->from_step, "Of the checkpoint. Default: the newest, before any step to skip")
      ->type_name("STEP")
      ->transform(WholeNumber(0));
  fork->add_option("--skip-steps", "Leaves out the samples that these steps of the job trained on")
      ->type_name("FIRST[-LAST]")
      ->check([args](const std::string& text) { return ReadStepRange(text, args->skip_steps); });
  AddSetFlag(fork, args->job.sets, "Changes a key of the new job. May be repeated");
}

}  // namespace muster::client
