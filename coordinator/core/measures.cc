#include "coordinator/core/measures.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "common/formats/lora_targets.h"
#include "common/model/tuning.h"

namespace muster::coordinator {
namespace {

struct Activity {
  double (v1::TimeSplit::*get)() const;
  void (v1::TimeSplit::*set)(double);
};
constexpr std::array kActivities = {
    Activity{.get = &v1::TimeSplit::forward, .set = &v1::TimeSplit::set_forward},
    Activity{.get = &v1::TimeSplit::backward, .set = &v1::TimeSplit::set_backward},
    Activity{.get = &v1::TimeSplit::communication, .set = &v1::TimeSplit::set_communication},
    Activity{.get = &v1::TimeSplit::waiting, .set = &v1::TimeSplit::set_waiting},
    Activity{.get = &v1::TimeSplit::update, .set = &v1::TimeSplit::set_update},
    Activity{.get = &v1::TimeSplit::data, .set = &v1::TimeSplit::set_data},
    Activity{.get = &v1::TimeSplit::other, .set = &v1::TimeSplit::set_other}};

void CountSplit(Job& job, const v1::TimeSplit& before, const v1::TimeSplit& after) {
  v1::TimeSplit& seconds = job.attempt.split_seconds;
  double total = 0;
  for (const auto& [get, set] : kActivities) {
    (seconds.*set)((seconds.*get)() + (after.*get)() - (before.*get)());
    total += (seconds.*get)();
  }
  if (total <= 0) return;
  for (const auto& [get, set] : kActivities) (job.status().mutable_time_split()->*set)((seconds.*get)() / total);
}

double SecondsOnClock(const State& state, const TimeAccount& account) {
  return account.earlier_seconds() + (account.running_since() > 0 ? state.time - account.running_since() : 0);
}

}  // namespace

void StartClock(const State& state, Job& job) {
  if (job.record.account().running_since() == 0) job.record.mutable_account()->set_running_since(state.time);
}

void StopClock(const State& state, Job& job) {
  TimeAccount& account = *job.record.mutable_account();
  account.set_earlier_seconds(SecondsOnClock(state, account));
  account.clear_running_since();
}

void CountSteps(Job& job, const v1::StepMetrics& row) {
  TimeAccount& account = *job.record.mutable_account();
  const int64_t steps = row.step() - account.counted_step();
  if (steps <= 0) return;
  account.set_kept_seconds(account.kept_seconds() + static_cast<double>(steps) * row.step_seconds());
  account.set_kept_steps(account.kept_steps() + steps);
  account.set_counted_step(row.step());
}

void UncountStepsAfter(Job& job, int64_t step) {
  TimeAccount& account = *job.record.mutable_account();
  const int64_t lost = std::clamp<int64_t>(account.counted_step() - step, 0, account.kept_steps());
  if (lost > 0) {
    const double share = static_cast<double>(lost) / static_cast<double>(account.kept_steps());
    account.set_kept_seconds(account.kept_seconds() * (1 - share));
    account.set_kept_steps(account.kept_steps() - lost);
  }
  account.set_counted_step(step);
}

void CountRankTimes(Job& job, RankState& rank, const v1::RankReport& report) {
  const v1::RankReport& known = rank.report;
  Attempt& attempt = job.attempt;
  attempt.stepping_seconds += report.stepping_seconds() - known.stepping_seconds();
  attempt.protection_seconds += report.protection_seconds() - known.protection_seconds();
  if (attempt.stepping_seconds > 0)
    job.status().set_protection_cost(attempt.protection_seconds / attempt.stepping_seconds);
  if (report.has_time_split()) CountSplit(job, known.time_split(), report.time_split());

  if (report.step() == known.step() && report.phase() == known.phase()) return;
  const double busy = report.busy_seconds() - std::exchange(rank.step_busy_mark, report.busy_seconds());
  const int64_t steps = report.step() - (known.phase() == v1::PHASE_STEPPING ? known.step() : report.restored_step());
  if (steps > 0 && busy > 0) rank.busy_step_seconds = busy / static_cast<double>(steps);
}

void AddMeasures(const State& state, const Job& job, v1::Job& view) {
  const double seconds = SecondsOnClock(state, job.record.account());
  if (seconds > 0) view.set_goodput(std::min(1.0, job.record.account().kept_seconds() / seconds));
  if (view.state() == v1::JOB_STATE_RUNNING && view.total_steps() > view.step()) {
    view.set_remaining_seconds(static_cast<double>(view.total_steps() - view.step()) * view.step_seconds());
  }
  if (!job.runs_command() && view.tokens_per_second() > 0) {
    const v1::JobSpec& spec = job.record.spec();
    // Conversations are mostly far shorter than seq_len, and attention costs only what they hold.
    const auto measured =
        static_cast<int>(std::min<double>(std::round(job.record.sample_tokens()), spec.data().seq_len()));
    const double flops = TunedFlopsPerToken(TunedArchitecture(spec), measured > 0 ? measured : spec.data().seq_len());
    view.set_model_flops_per_second(view.tokens_per_second() * flops);
  }
}

}  // namespace muster::coordinator
