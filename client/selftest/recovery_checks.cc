#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/selftest/trial.h"
#include "client/ui/terminal.h"
#include "common/base/fault_point.h"
#include "common/base/json.h"

namespace muster::client {
namespace {

// What is done to rank 1 of a job with two data ranks, and what must come of it.
struct Blow {
  int zero = 0;
  v1::Cause cause;
  int spare_workers = 0;
  std::function<absl::Status(TrialRun&, const v1::Rank&)> strike;
  // The job ends on one rank.
  bool shrinks = false;
};

auto SendSignal(int number) {
  return [number](TrialRun&, const v1::Rank& rank) {
    kill(rank.pid(), number);
    return absl::OkStatus();
  };
}

absl::Status KillItsWorker(TrialRun& run, const v1::Rank& rank) {
  run.cluster().KillWorker(rank.node());
  return absl::OkStatus();
}

auto PlantAt(std::string_view point) {
  return [point](TrialRun&, const v1::Rank& rank) { return PlantFault(rank.pid(), point); };
}

// Checks of the same job share its undisturbed run.
class Disturbances {
 public:
  absl::Status Check(const Blow& blow, Trial& trial) {
    std::vector<std::string> sets = {"parallel.data=2", absl::StrCat("parallel.zero=", blow.zero),
                                     "train.global_batch=8", "recovery.timeout_seconds=4"};
    if (steps_ == 0) {
      ASSIGN_OR_RETURN(steps_, ChooseSteps(trial, sets));
    }
    sets.insert(sets.end(),
                {absl::StrCat("train.steps=", steps_), absl::StrCat("recovery.snapshot_every=", steps_ / 10),
                 absl::StrCat("recovery.replay_every=", steps_ / 5)});
    if (!digests_.contains(blow.zero)) {
      ASSIGN_OR_RETURN(const TrialRun calm, TrialRun::Undisturbed(trial, sets));
      digests_[blow.zero] = calm.job().weights_digest();
    }
    if (blow.shrinks) sets.emplace_back("parallel.min_data=1");
    setenv(kFaultDirVariable, trial.folder.c_str(), /*overwrite=*/1);
    const absl::Cleanup no_more_faults = [] { unsetenv(kFaultDirVariable); };
    ASSIGN_OR_RETURN(const v1::JobSpec spec, trial.Job("disturbed", sets));
    ASSIGN_OR_RETURN(TrialRun run, TrialRun::Start(trial, spec, blow.spare_workers));
    RETURN_IF_ERROR(run.Until("the moment to strike", [&](const v1::Job& job) {
      const bool under_way = job.state() == v1::JOB_STATE_RUNNING && job.step() >= steps_ / 4;
      return under_way && job.last_snapshot_step() > 0 && job.ranks(1).pid() > 0;
    }));
    const v1::Rank victim = run.job().ranks(1);
    RETURN_IF_ERROR(blow.strike(run, victim));
    if (blow.cause == v1::CAUSE_CORRUPTION) {
      RETURN_IF_ERROR(
          run.Until("the corruption was found", [](const v1::Job& job) { return !job.incidents().empty(); }));
      // It would otherwise test itself, beside this check.
      run.cluster().KillWorker(victim.node());
    }
    RETURN_IF_ERROR(run.UntilCompleted());
    return Judge(blow, run.job(), trial);
  }

 private:
  absl::Status Judge(const Blow& blow, const v1::Job& job, Trial& trial) {
    for (const v1::Incident& incident : job.incidents()) {
      trial.lines.push_back(absl::StrFormat(
          "%s at step %d: noticed in %s, and running again %s later from a %s, with %d steps lost",
          EnumName(incident.cause()), incident.step(), FormatDuration(incident.phases().detect_ms() / 1000),
          FormatDuration(incident.recovery_ms() / 1000), EnumName(incident.restored_from()), incident.steps_lost()));
    }
    const std::string& expected = digests_[blow.zero];
    if (job.weights_digest() != expected) {
      return absl::AbortedError(absl::StrCat("the digest is ", job.weights_digest(), ", not ", expected));
    }
    trial.lines.push_back(absl::StrCat("the digest is the undisturbed run's, ", expected));
    if (job.ranks_size() != (blow.shrinks ? 1 : 2))
      return absl::AbortedError(absl::StrCat("it ended on ", job.ranks_size(), " ranks"));
    if (job.incidents_size() == 1 && job.incidents(0).cause() == blow.cause && job.incidents(0).rank() == 1)
      return absl::OkStatus();
    return absl::AbortedError(
        absl::StrCat("there should be one incident, of rank 1, with the cause ", EnumName(blow.cause)));
  }

  // Enough to last some seconds on this machine, so that the job is still running when the blow comes.
  static absl::StatusOr<int64_t> ChooseSteps(const Trial& trial, std::vector<std::string> sets) {
    constexpr double kSeconds = 3;
    sets.emplace_back("train.steps=5");
    ASSIGN_OR_RETURN(TrialRun run, TrialRun::Undisturbed(trial, sets, "timing"));
    ASSIGN_OR_RETURN(const v1::ListMetricsResponse list, run.Metrics());
    double quickest = kSeconds;
    for (const v1::StepMetrics& step : list.metrics()) quickest = std::min(quickest, step.step_seconds());
    return static_cast<int64_t>(std::clamp(kSeconds / quickest, 20.0, 5000.0));
  }

  int64_t steps_ = 0;
  // By ZeRO stage.
  std::map<int, std::string> digests_;
};

}  // namespace

std::vector<SelftestCheck> RecoveryChecks() {
  const auto check = [disturbances = std::make_shared<Disturbances>()](const std::string& name, const Blow& blow) {
    return SelftestCheck{name, absl::Seconds(60), false, std::bind_front(&Disturbances::Check, disturbances, blow)};
  };
  // Under ZeRO there is no replica, so the state comes from the other worker's snapshot.
  return {
      check("recovery.killed", {0, v1::CAUSE_ENGINE_KILLED, 0, SendSignal(SIGKILL)}),
      check("recovery.frozen", {0, v1::CAUSE_HANG, 0, SendSignal(SIGSTOP)}),
      check("recovery.worker", {1, v1::CAUSE_NODE_LOST, 1, KillItsWorker}),
      check("recovery.shrink", {1, v1::CAUSE_NODE_LOST, 0, KillItsWorker, /*shrinks=*/true}),
      check("corruption.state", {1, v1::CAUSE_CORRUPTION, 1, PlantAt("second_moment")}),
      check("corruption.compute", {0, v1::CAUSE_CORRUPTION, 1, PlantAt("erratic_gradients")}),
  };
}

}  // namespace muster::client
