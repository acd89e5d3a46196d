// watch, profile and dashboard.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/ui/job_view.h"
#include "client/ui/screen.h"
#include "client/ui/terminal.h"
#include "client/ui/watch_view.h"
#include "common/base/status.h"

namespace muster::client {
namespace {

constexpr int64_t kPastStepsListed = 10;
constexpr int kMaxRowsLeftBehind = 32;

struct WatchArguments {
  std::string job;
  int64_t steps = 3;
  std::optional<double> timeout;
};

// Streams the job until it has ended or `stop` is requested. `take` gets null once for each outage, which is ridden
// out.
absl::Status StreamJob(Connection& coordinator, v1::WatchJobRequest request, const std::stop_token& stop,
                       const std::function<void(const v1::WatchJobResponse*)>& take) {
  bool ended = false;
  bool away = false;
  while (true) {
    absl::Status status = coordinator.Watch(request, stop, [&](const v1::WatchJobResponse& update) {
      if (!update.metrics().empty()) request.set_after_step(update.metrics().rbegin()->step());
      if (!update.events().empty()) request.set_after_event_id(update.events().rbegin()->id());
      ended = IsAtRest(update.job()) && update.job().state() != v1::JOB_STATE_PAUSED;
      away = false;
      take(&update);
    });
    if (stop.stop_requested() || (status.ok() && ended)) return absl::OkStatus();
    if (!status.ok() && !IsOutage(status)) return status;
    if (!std::exchange(away, true)) take(nullptr);
    absl::SleepFor(kPollPeriod);
  }
}

void PrintUpdate(const v1::WatchJobResponse& update, const v1::Job& before) {
  for (const v1::Event& event : update.events()) Print(Harmless(EventLine(event)));
  for (const v1::StepMetrics& row : update.metrics()) {
    Print(absl::StrFormat("step %d  loss %s  grad norm %.4g  lr %.3e  %s%s%s", row.step(),
                          LossText(row.has_loss(), row.loss()), row.grad_norm(), row.lr(),
                          FormatDuration(row.step_seconds()), row.overflow() ? "  overflow, skipped" : "",
                          row.has_eval_loss() ? absl::StrFormat("  eval loss %.4f", row.eval_loss()) : ""));
  }
  const v1::Job& job = update.job();
  if (job.state() != before.state() || job.reason() != before.reason()) Print(JobHeadline(job));
}

absl::Status WatchInLines(Connection& coordinator, v1::Job job, bool json) {
  v1::WatchJobRequest request;
  request.set_job(job.id());
  if (!json) request.set_after_step(std::max<int64_t>(job.step() - kPastStepsListed, 0));
  job.Clear();
  RETURN_IF_ERROR(StreamJob(coordinator, request, {}, [&](const v1::WatchJobResponse* update) {
    if (update == nullptr) return Note("The coordinator does not answer; trying again.");
    json ? PrintJson(ToJson(*update)) : PrintUpdate(*update, job);
    std::fflush(stdout);
    job = update->job();
  }));
  return OutcomeOf(job);
}

absl::Status WatchOnScreen(Connection& coordinator, const v1::Job& job) {
  v1::WatchJobRequest request;
  request.set_job(job.id());
  // Guards the four below it.
  std::mutex mutex;
  WatchView view;
  std::string footer = "q or Ctrl-C quits; the job goes on";
  bool changed = false;
  std::optional<absl::Status> streamed;

  const bool unicode = TerminalReadsUtf8();
  {
    Screen screen;
    const std::jthread reader([&, usual_footer = footer](const std::stop_token& stop) {
      const absl::Status status = StreamJob(coordinator, request, stop, [&](const v1::WatchJobResponse* update) {
        const std::lock_guard lock(mutex);
        if (update != nullptr) view.Take(*update);
        footer = update != nullptr ? usual_footer : "The coordinator does not answer; trying again. " + usual_footer;
        changed = true;
      });
      const std::lock_guard lock(mutex);
      streamed = status;
    });
    for (WindowSize drawn_at;;) {
      if (screen.AwaitQuit(kPollPeriod)) return absl::OkStatus();
      const std::lock_guard lock(mutex);
      if (streamed) break;
      const WindowSize size = WindowSizeOf(STDOUT_FILENO);
      if (std::exchange(changed, false) || size != drawn_at) screen.Draw(view.Draw(size, unicode, footer));
      drawn_at = size;
    }
  }
  RETURN_IF_ERROR(*streamed);
  // The last picture stays, with room for the prompt.
  WindowSize size = WindowSizeOf(STDOUT_FILENO);
  size.rows = std::clamp(size.rows - 2, 1, kMaxRowsLeftBehind);
  for (const std::string& line : view.Draw(size, unicode, "")) std::puts(line.c_str());
  return OutcomeOf(view.job());
}

absl::Status WatchJob(const WatchArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const v1::Job job, coordinator.CallPatiently(&Stub::GetJob, JobNamed(arguments.job)));
  return json || !IsFancy(stdout) ? WatchInLines(coordinator, job, json) : WatchOnScreen(coordinator, job);
}

absl::Status ProfileJob(const WatchArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(v1::Job job, coordinator.Call(&Stub::GetJob, JobNamed(arguments.job)));
  v1::ProfileJobRequest request;
  request.set_job(job.id());
  request.set_steps(static_cast<int>(arguments.steps));
  ASSIGN_OR_RETURN(const v1::ProfileRequest asked, coordinator.Call(&Stub::ProfileJob, request));
  Note(absl::StrCat("Tracing the next ", asked.steps(), asked.steps() == 1 ? " step of " : " steps of ", job.name(),
                    "."));
  RETURN_IF_ERROR(coordinator.PollUntil("the trace", arguments.timeout, [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(job, coordinator.Call(&Stub::GetJob, JobNamed(request.job())));
    return job.profile().id() >= asked.id() || IsAtRest(job);
  }));
  if (job.profile().id() < asked.id()) return absl::AbortedError("no trace was written: " + JobHeadline(job));
  if (job.profile().path().empty()) return absl::AbortedError("no trace was written: " + job.profile().error());
  Note(absl::StrCat("Steps ", job.profile().first_step(), " to ", job.profile().last_step(), ", for Perfetto:"));
  json ? PrintJson(job.profile()) : Print(Harmless(job.profile().path()));
  return absl::OkStatus();
}

absl::Status ShowDashboardLink(Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const auto link, coordinator.Call(&Stub::GetDashboardLink, v1::GetDashboardLinkRequest()));
  json ? PrintJson(link) : Print(link.url());
  return absl::OkStatus();
}

}  // namespace

void AddWatchCommands(CLI::App& app) {
  const auto args = std::make_shared<WatchArguments>();
  CLI::App* watch = AddConnectedCommand(app, "watch", "Shows a job live: its loss, its ranks and its events",
                                        {"muster watch shakespeare", "muster watch shakespeare --json"},
                                        WithArguments(args, WatchJob));
  CLI::App* profile =
      AddConnectedCommand(app, "profile", "Traces a job's next steps on all ranks, and prints the path of the trace",
                          {"muster profile shakespeare --steps 5"}, WithArguments(args, ProfileJob));
  for (CLI::App* command : {watch, profile}) AddJobArgument(command, args->job);
  profile->add_option("--steps", args->steps, "How many steps to trace. Default: 3")->transform(WholeNumber(1, 1000));
  AddTimeoutFlag(profile, args->timeout);
  AddConnectedCommand(app, "dashboard", "Prints a link that signs in to the dashboard as a viewer",
                      {"muster dashboard"}, ShowDashboardLink);
}

}  // namespace muster::client
