// These fail only if the job does not run, or if its step waits for the GPU more than once. They judge no figure.

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/selftest/trial.h"
#include "client/ui/terminal.h"
#include "common/host/installation.h"
#include "common/job/resolve_model.h"

namespace muster::client {
namespace {

using absl::StrCat;
using absl::StrFormat;

constexpr int kUntimedSteps = 2;
constexpr size_t kKernelNameColumns = 90;

enum class SpeedRecipe : uint8_t { kDense, kSparse, kLora };

// A GPU of 80 GB gets the whole model, and a smaller one fewer layers. A CPU gets the benchmarks' reference model.
std::vector<std::string> SpeedJob(const Trial& trial, SpeedRecipe recipe) {
  const bool sparse = recipe == SpeedRecipe::kSparse;
  // So low a rate that the routing of experts, and with it the work of a step, stays as it starts.
  std::vector<std::string> sets = {"optimizer={lr: 1e-5, decay: constant}", "train.steps=1000000"};
  const double gibibytes = trial.gpus.empty() ? 0 : trial.gpus.front().memory_bytes / 0x1p30;
  const auto layers = [&](int whole) { return std::clamp(static_cast<int>(whole * (gibibytes - 8) / 66), 2, whole); };
  if (gibibytes < 12) {
    sets.insert(sets.end(), {"model={layers: 6, hidden: 384, heads: 6, head_dim: 64, ffn: 1024, vocab: 8192}",
                             "data.seq_len=256", "train.global_batch=2", "train.micro_batch=2"});
    if (sparse) sets.emplace_back("model.moe={experts: 16, top_k: 4, ffn: 192}");
  } else if (sparse) {
    sets.insert(sets.end(), {"model={hidden: 1024, heads: 8, kv_heads: 4, head_dim: 128, ffn: 4096, vocab: 32000}",
                             StrCat("model.layers=", layers(8)), "model.moe={experts: 64, top_k: 8, ffn: 512}",
                             "data.seq_len=2048", "train.global_batch=32", "train.micro_batch=8"});
  } else {
    sets.insert(sets.end(), {"model={hidden: 2048, heads: 16, kv_heads: 8, ffn: 8192, vocab: 32000}",
                             StrCat("model.layers=", layers(22)), "data.seq_len=2048", "train.global_batch=32",
                             "train.micro_batch=4"});
  }
  sets.push_back(sparse ? "model.family=hy_v3" : "model.family=llama");
  if (recipe == SpeedRecipe::kLora) sets.emplace_back("lora.rank=16");
  return sets;
}

// In dense bf16, from NVIDIA's data sheets. 0 for any other device.
double PeakFlopsPerSecond(const Trial& trial) {
  for (const auto& [name, peak] : {std::pair{"H100 PCIe", 756e12},
                                   {"H100 NVL", 835e12},
                                   {"H200 NVL", 835e12},
                                   {"H100", 989e12},
                                   {"H200", 989e12},
                                   {"A100", 312e12}}) {
    if (!trial.gpus.empty() && absl::StrContains(trial.gpus.front().name, name)) return peak;
  }
  return 0;
}

struct JobSpeed {
  double tokens_per_second = 0;
  double flops_per_second = 0;
};

// As users run it: on a worker, with the default snapshots.
absl::StatusOr<JobSpeed> TimeJob(const v1::JobSpec& spec, int steps, Trial& trial) {
  constexpr absl::Duration kSnapshotPatience = absl::Seconds(20);
  ASSIGN_OR_RETURN(TrialRun run, TrialRun::Start(trial, spec));
  RETURN_IF_ERROR(
      run.Until("its timed steps", [&](const v1::Job& job) { return job.step() >= kUntimedSteps + steps; }));
  RETURN_IF_ERROR(run.Until("a snapshot", [give_up = absl::Now() + kSnapshotPatience](const v1::Job& job) {
    return job.last_snapshot_step() > 0 || absl::Now() > give_up;
  }));
  ASSIGN_OR_RETURN(const v1::ListMetricsResponse list, run.Metrics());
  const v1::Job& job = run.job();
  if (!job.incidents().empty())
    return absl::AbortedError(StrCat("the job had to recover: ", job.incidents(0).detail()));
  if (list.metrics_size() <= kUntimedSteps) return absl::AbortedError("the job's steps were not stored");
  std::vector<double> seconds;
  double all_seconds = 0;
  for (const v1::StepMetrics& step : list.metrics()) {
    all_seconds += step.step_seconds();
    if (step.step() > kUntimedSteps) seconds.push_back(step.step_seconds());
  }
  std::ranges::sort(seconds);
  const double median = seconds[seconds.size() / 2];
  const double rate = static_cast<double>(list.metrics(0).tokens()) / median;
  trial.lines.push_back(StrFormat("%s parameters in %s: %s tokens/s at the median of %d steps, and %s at the peak",
                                  FormatCount(CountParameters(spec.model())), EnumName(spec.train().precision()),
                                  FormatCount(std::llround(rate)), seconds.size(),
                                  FormatBytes(job.ranks(0).peak_memory_bytes())));
  trial.lines.push_back(
      job.last_snapshot_step() == 0
          ? "no snapshot was taken in that time; the machine may be short of memory"
          : StrFormat("snapshots of %s cost %s so far, and the slowest step took %s longer than the median; later ones "
                      "are spaced out to cost %.0f%%",
                      FormatBytes(job.snapshot_bytes()), FormatDuration(job.protection_cost() * all_seconds),
                      FormatDuration(seconds.back() - median), 100 * spec.recovery().snapshot_budget()));
  return JobSpeed{rate, rate * job.model_flops_per_second() / job.tokens_per_second()};
}

absl::Status ProfileSteps(const v1::JobSpec& spec, int steps, const JobSpeed& speed, Trial& trial) {
  v1::ToolRequest request;
  *request.mutable_time_steps()->mutable_spec() = spec;
  request.mutable_time_steps()->set_steps(steps);
  ASSIGN_OR_RETURN(const v1::ToolResponse response, trial.RunTool(request));
  const v1::TimeStepsResult& result = response.time_steps();
  const double peak = PeakFlopsPerSecond(trial), product = result.product_flops_per_second();
  trial.lines.push_back(StrFormat("%.4g TFLOP/s: %s%.1f%% of a large matrix product's rate",
                                  speed.flops_per_second / 1e12,
                                  peak > 0 ? StrFormat("%.1f%% MFU, and ", 100 * speed.flops_per_second / peak) : "",
                                  100 * speed.flops_per_second / product));
  if (const double free = result.nondeterministic_step_seconds(); free > 0) {
    trial.lines.push_back(StrFormat("determinism costs %.1f%%: a step takes %s, and %s without it",
                                    100 * (result.step_seconds() / free - 1), FormatDuration(result.step_seconds()),
                                    FormatDuration(free)));
  }
  trial.lines.emplace_back("top kernels by time:");
  for (const v1::TimeStepsResult::Kernel& kernel : result.top_kernels()) {
    trial.lines.push_back(StrFormat("%6.1f%%  %s", 100 * kernel.share(), Clipped(kernel.name(), kKernelNameColumns)));
  }
  if (result.synchronization().empty()) return absl::OkStatus();
  // Only some GPUs multiply the experts as one, and the others fetch their counts.
  if (!spec.model().has_moe())
    return absl::AbortedError(StrCat("the step waits for the GPU: ", result.synchronization()));
  trial.lines.emplace_back("the step waits for the GPU in each sparse block, as it does before Hopper");
  return absl::OkStatus();
}

// A peer that cannot run is no fault of this machine's Muster, so it is only mentioned.
absl::Status TimePeers(const v1::JobSpec& spec, int steps, const JobSpeed& speed, Trial& trial) {
  const std::optional<std::string> python = PackagePython();
  if (!python) {
    trial.lines.emplace_back("PyTorch was not timed, since this build is not the pip package");
    return absl::OkStatus();
  }
  const std::filesystem::path results = trial.folder / "peers.txt", log = trial.folder / "peers.log";
  ASSIGN_OR_RETURN(const Fd nothing, OpenFile("/dev/null", O_RDONLY));
  ASSIGN_OR_RETURN(const Fd output, OpenFile(results, O_WRONLY | O_CREAT));
  ASSIGN_OR_RETURN(const Fd errors, OpenFile(log, O_WRONLY | O_CREAT));
  ASSIGN_OR_RETURN(
      const pid_t pid,
      StartChild(
          {.program = *python,
           .arguments = {"-m", "muster.peers", ToJson(spec), StrCat(steps), StrCat(speed.tokens_per_second)},
           .descriptors = {nothing.get(), output.get(), errors.get()},
           .environment = {"PYTHONSAFEPATH=1", StrCat("TORCHINDUCTOR_CACHE_DIR=", trial.folder.string(), "/inductor")},
           .own_process_group = true}));
  const absl::StatusOr<int> ending = AwaitChild(pid, trial.deadline);
  ASSIGN_OR_RETURN(const std::string printed, ReadFile(results));
  for (const std::string_view line : absl::StrSplit(printed, '\n', absl::SkipEmpty())) trial.lines.emplace_back(line);
  if (!ending.ok()) {
    trial.lines.emplace_back("there was no time for the other peers; run this check alone, or with --timeout");
  } else if (*ending != 0) {
    trial.lines.push_back(StrCat("PyTorch ", DescribeExit(*ending), EndOfLog(log)));
  }
  return absl::OkStatus();
}

absl::Status CheckSpeed(SpeedRecipe recipe, Trial& trial) {
  const int steps = trial.gpus.empty() ? 3 : 5;
  ASSIGN_OR_RETURN(const v1::JobSpec spec, trial.Job("speed", SpeedJob(trial, recipe)));
  ASSIGN_OR_RETURN(const JobSpeed speed, TimeJob(spec, steps, trial));
  absl::Status profiled = ProfileSteps(spec, 3, speed, trial);
  RETURN_IF_ERROR(TimePeers(spec, steps, speed, trial));
  return profiled;
}

}  // namespace

std::vector<SelftestCheck> SpeedChecks() {
  constexpr absl::Duration kLimit = absl::Seconds(180);
  return {{"speed.dense", kLimit, false, std::bind_front(CheckSpeed, SpeedRecipe::kDense)},
          {"speed.lora", kLimit / 2, false, std::bind_front(CheckSpeed, SpeedRecipe::kLora)},
          {"speed.sparse", kLimit, false, std::bind_front(CheckSpeed, SpeedRecipe::kSparse)}};
}

}  // namespace muster::client
