#include "coordinator/core/transitions.h"

#include "absl/strings/str_cat.h"

namespace muster::coordinator {
namespace {

template <typename... States>
constexpr unsigned AnyOf(States... states) {
  return ((1U << states) | ...);
}

// It has not run since it was submitted, resumed or preempted.
constexpr unsigned kNotYetRun = AnyOf(v1::JOB_STATE_PENDING, v1::JOB_STATE_STARTING);
constexpr unsigned kHasRun = AnyOf(v1::JOB_STATE_RUNNING, v1::JOB_STATE_RECOVERING);
constexpr unsigned kLive = kNotYetRun | kHasRun;
constexpr unsigned kResumable = AnyOf(v1::JOB_STATE_PAUSED, v1::JOB_STATE_CANCELLED, v1::JOB_STATE_FAILED);

struct TransitionRule {
  JobEvent event;
  unsigned from;
  v1::JobState to;
};

constexpr TransitionRule kTransitions[] = {
    {JobEvent::kEnqueue, AnyOf(v1::JOB_STATE_UNSPECIFIED) | kResumable, v1::JOB_STATE_PENDING},
    {JobEvent::kExtend, AnyOf(v1::JOB_STATE_COMPLETED), v1::JOB_STATE_PENDING},
    {JobEvent::kWait, kNotYetRun, v1::JOB_STATE_PENDING},
    {JobEvent::kWait, kHasRun, v1::JOB_STATE_RECOVERING},
    {JobEvent::kStartGeneration, kNotYetRun, v1::JOB_STATE_STARTING},
    {JobEvent::kStartGeneration, kHasRun, v1::JOB_STATE_RECOVERING},
    {JobEvent::kRun, kLive, v1::JOB_STATE_RUNNING},
    {JobEvent::kIncident, kLive, v1::JOB_STATE_RECOVERING},
    {JobEvent::kPreempt, kLive, v1::JOB_STATE_PENDING},
    {JobEvent::kComplete, kLive, v1::JOB_STATE_COMPLETED},
    {JobEvent::kFail, kLive, v1::JOB_STATE_FAILED},
    {JobEvent::kPause, kLive, v1::JOB_STATE_PAUSED},
    {JobEvent::kCancel, kLive | AnyOf(v1::JOB_STATE_PAUSED), v1::JOB_STATE_CANCELLED},
};

constexpr bool IsAnyOf(v1::JobState state, unsigned states) { return ((states >> state) & 1U) != 0; }

}  // namespace

std::optional<v1::JobState> NextState(v1::JobState state, JobEvent event) {
  for (const TransitionRule& rule : kTransitions) {
    if (rule.event == event && IsAnyOf(state, rule.from)) return rule.to;
  }
  return std::nullopt;
}

void Transition(State& state, Job& job, JobEvent event, std::string_view reason) {
  v1::Job& status = job.status();
  const std::optional<v1::JobState> next = NextState(status.state(), event);
  if (!next) {
    state.decision.bugs.push_back(absl::StrCat("job ", job.id(), " is in ", v1::JobState_Name(status.state()),
                                               ", where event ", static_cast<int>(event), " cannot happen: ", reason));
    return;
  }
  state.SetReason(job, reason);
  if (*next == status.state()) return;
  status.set_state(*next);
  status.set_end_time(IsAnyOf(*next, kLive) ? 0 : state.time);
  state.unsaved_jobs.insert(&job);
}

}  // namespace muster::coordinator
