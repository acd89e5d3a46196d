#include "client/ui/job_view.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/ui/screen.h"
#include "common/base/field_value.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace muster::client {
namespace {

using absl::StrCat;
using absl::StrFormat;

constexpr size_t kPastEventsShown = 10;
constexpr size_t kLogLinesShown = 20;

std::string SpeedOf(const v1::Job& job) {
  return StrCat(FormatCount(static_cast<int64_t>(job.tokens_per_second())), " tokens/s");
}

std::string ProgressText(const v1::Job& job) {
  std::string text = StrCat("step ", StepsOf(job));
  if (HasLoss(job)) absl::StrAppendFormat(&text, "  loss %.4f", job.loss());
  if (job.state() != v1::JOB_STATE_RUNNING) return StrCat(text, "  ", EnumName(job.state()));
  if (job.remaining_seconds() > 0) absl::StrAppend(&text, "  ", FormatDuration(job.remaining_seconds()), " left");
  if (job.tokens_per_second() > 0) absl::StrAppend(&text, "  ", SpeedOf(job));
  return text;
}

void DrawProgressBar(const v1::Job& job) {
  const int columns = WindowSizeOf(STDERR_FILENO).columns;
  std::fputs(StrCat("\r", ProgressBar(job, columns).substr(0, columns - 1), "\033[K").c_str(), stderr);
}

// "forward 31%, backward 52%, ...", without what rounds to nothing.
std::string TimeSplitText(const v1::TimeSplit& split) {
  std::vector<std::string> parts;
  for (const auto* field : FieldsOf(*v1::TimeSplit::descriptor())) {
    const double percent = std::get<double>(GetValue(split, *field)) * 100;
    if (percent >= 0.5) parts.push_back(StrFormat("%s %.0f%%", field->name(), percent));
  }
  return absl::StrJoin(parts, ", ");
}

std::string FlopsText(double per_second) {
  constexpr std::string_view kPrefixes = "MGTPE";
  size_t prefix = 0;
  for (per_second /= 1e6; per_second >= 1000 && prefix + 1 < kPrefixes.size(); ++prefix) per_second /= 1000;
  return StrFormat("%.1f %cFLOP/s over all ranks", per_second, kPrefixes[prefix]);
}

Table JobFacts(const v1::Job& job) {
  Table facts;
  const auto add = [&](bool known, std::string label, std::string value) {
    if (known) facts.push_back({"  " + std::move(label), std::move(value)});
  };
  // The layout of a `command` job has only `data`.
  const bool runs_command = job.has_parallel() && !job.parallel().has_tensor();
  const bool has_norm = !runs_command || !std::isnan(job.grad_norm());
  add(HasLoss(job), "Loss",
      StrCat(LossText(true, job.loss()), has_norm ? StrFormat(", gradient norm %.4g", job.grad_norm()) : ""));
  add(job.has_eval_loss(), "Eval loss", StrFormat("%.4f, after step %d", job.eval_loss(), job.eval_step()));
  add(job.loss_scale() > 1, "Loss scale", StrCat(job.loss_scale()));
  add(job.step_seconds() > 0, "Speed",
      StrCat(FormatDuration(job.step_seconds()), " a step", job.tokens_per_second() > 0 ? ", " + SpeedOf(job) : ""));
  add(job.model_flops_per_second() > 0, "Model FLOP/s", FlopsText(job.model_flops_per_second()));
  add(job.model_flops_per_second() > 0, "",
      "= tokens/s x (6 x active parameters + 12 x layers x heads x head_dim x seq_len)");
  const std::string split = TimeSplitText(job.time_split());
  add(!split.empty(), "Time split", split);
  add(job.goodput() > 0, "Goodput",
      StrFormat("%.1f%% of the time went into steps that were kept", job.goodput() * 100));
  add(job.state() == v1::JOB_STATE_RUNNING && job.remaining_seconds() > 0, "Time left",
      FormatDuration(job.remaining_seconds()));
  add(job.skipped_steps() > 0, "Skipped steps", StrCat(job.skipped_steps(), ", for gradients that were not finite"));
  add(job.empty_steps() > 0, "Empty steps", StrCat(job.empty_steps(), ", with no supervised token"));
  add(job.has_parallel(), "Layout",
      StrCat(runs_command ? StrCat("world size ", job.parallel().data()) : LayoutText(job.parallel()), ", generation ",
             job.generation()));
  add(job.exit_status() != 0, "Exit status", StrCat(job.exit_status()));
  add(!runs_command || job.last_checkpoint_step() > 0, "Checkpoint",
      job.last_checkpoint_step() > 0 ? StrCat("step ", job.last_checkpoint_step()) : "none");
  add(job.snapshot_bytes() > 0, "Snapshot",
      StrFormat("step %d, %s, costing %.1f%% of training time", job.last_snapshot_step(),
                FormatBytes(job.snapshot_bytes()), job.protection_cost() * 100));
  add(true, "Output", job.output_dir());
  add(!job.profile().path().empty(), "Profile", job.profile().path());
  add(!job.owner().empty(), "Owner", job.owner());
  add(true, "Priority", StrCat(job.priority()));
  add(true, "Submitted", FormatTime(job.submit_time()));
  add(job.end_time() > 0, "Ended",
      StrCat(FormatTime(job.end_time()), ", after ", FormatDuration(job.end_time() - job.submit_time())));
  add(!job.weights_digest().empty(), "Weights digest", job.weights_digest());
  for (const std::string& warning : job.warnings()) add(true, "Warning", warning);
  return facts;
}

void PrintIncidents(const v1::Job& job) {
  Table table = {{"INCIDENT AT", "STEP", "CAUSE", "RANK", "NODE", "STEPS LOST", "RECOVERY", "DETAIL"}};
  for (const v1::Incident& incident : job.incidents()) {
    const std::string recovery =
        incident.restored_from() == v1::RESTORED_FROM_UNSPECIFIED
            ? (IsAtRest(job) ? "none" : "under way")
            : StrCat(FormatDuration(incident.recovery_ms() / 1000), " from ", EnumName(incident.restored_from()));
    table.push_back({FormatTime(incident.time()), StrCat(incident.step()), EnumName(incident.cause()),
                     incident.rank() < 0 ? "-" : StrCat(incident.rank()),
                     incident.node().empty() ? "-" : incident.node(), StrCat(incident.steps_lost()), recovery,
                     incident.detail()});
  }
  Print("");
  PrintTable(table);
}

// The last incident's lines, or else the end of the job's log as far as it can be read.
void ShowLastLogLines(Connection& coordinator, const v1::Job& job) {
  const v1::Incident incident = job.incidents().empty() ? v1::Incident() : *job.incidents().rbegin();
  const bool has_culprit = !job.incidents().empty() && incident.rank() >= 0;
  std::vector<std::string> lines(incident.log_tail().begin(), incident.log_tail().end());
  if (lines.empty()) {
    v1::ReadLogsRequest request;
    request.set_job(job.id());
    request.set_tail(kLogLinesShown);
    if (has_culprit) request.set_rank(incident.rank());
    const v1::ReadLogsResponse page = coordinator.Call(&Stub::ReadLogs, request).value_or(v1::ReadLogsResponse());
    for (const v1::LogLine& line : page.lines()) lines.push_back(line.text());
  }
  if (lines.empty()) return;
  Note(has_culprit ? StrCat("The last log lines of rank ", incident.rank(), ":") : "The job's last log lines:");
  for (const std::string& line : lines) Note("  " + line);
}

}  // namespace

bool IsAtRest(const v1::Job& job) {
  return job.state() == v1::JOB_STATE_PAUSED || job.state() == v1::JOB_STATE_COMPLETED ||
         job.state() == v1::JOB_STATE_FAILED || job.state() == v1::JOB_STATE_CANCELLED;
}

std::string StepsOf(const v1::Job& job) {
  return job.total_steps() > 0 ? StrCat(job.step(), "/", job.total_steps()) : StrCat(job.step());
}

std::string LossText(bool known, double loss) { return known ? StrFormat("%.4f", loss) : "-"; }

std::string JobHeadline(const v1::Job& job) {
  return Harmless(StrFormat("%s (%s) is %s at step %s%s%s", job.name(), job.id(), EnumName(job.state()), StepsOf(job),
                            job.reason().empty() ? "" : ": ", job.reason()));
}

std::string ProgressBar(const v1::Job& job, int columns) {
  if (job.total_steps() == 0) return ProgressText(job);
  const int width = std::clamp(columns - 65, 10, 40);
  const int filled =
      std::clamp(static_cast<int>(static_cast<double>(job.step()) / job.total_steps() * width), 0, width);
  return StrCat("[", std::string(filled, '#'), std::string(width - filled, '.'), "] ", ProgressText(job));
}

std::string LayoutText(const v1::ParallelSpec& layout) {
  std::string text = StrFormat("data %d x tensor %d x pipeline %d", layout.data(), layout.tensor(), layout.pipeline());
  if (layout.pipeline() > 1) absl::StrAppend(&text, ", ", EnumName(layout.schedule()));
  if (layout.context() > 1) absl::StrAppend(&text, ", context ", layout.context());
  if (layout.expert() > 1) absl::StrAppend(&text, ", expert ", layout.expert());
  if (layout.zero() > 0) absl::StrAppend(&text, ", ZeRO ", layout.zero());
  return text;
}

Table RankTable(const std::vector<v1::Rank>& ranks) {
  Table table = {{"RANK", "NODE", "SLOT", "PID", "STAGE", "DP", "TP", "HEALTH", "MEMORY", "BUSY A STEP"}};
  constexpr int kContextColumn = 6;
  const bool shares_context = std::ranges::any_of(ranks, [](const v1::Rank& rank) { return rank.cp() > 0; });
  if (shares_context) table[0].insert(table[0].begin() + kContextColumn, "CP");
  for (const v1::Rank& rank : ranks) {
    table.push_back({StrCat(rank.rank()), rank.node(), StrCat(rank.slot()), rank.pid() > 0 ? StrCat(rank.pid()) : "-",
                     StrCat(rank.stage()), StrCat(rank.dp()), StrCat(rank.tp()), EnumName(rank.health()),
                     rank.memory_bytes() > 0 ? FormatBytes(rank.memory_bytes()) : "-",
                     rank.busy_step_seconds() > 0 ? FormatDuration(rank.busy_step_seconds()) : "-"});
    if (shares_context) table.back().insert(table.back().begin() + kContextColumn, StrCat(rank.cp()));
  }
  return table;
}

std::string EventLine(const v1::Event& event) { return StrCat(FormatTime(event.time()), "  ", event.message()); }

Colour SeverityColour(v1::Severity severity) {
  if (severity == v1::SEVERITY_ERROR) return Colour::kRed;
  return severity == v1::SEVERITY_WARNING ? Colour::kYellow : Colour::kNone;
}

void PrintJobStatus(const v1::Job& job) {
  Print(JobHeadline(job));
  PrintTable(JobFacts(job));
  if (!job.ranks().empty()) {
    Print("");
    PrintTable(RankTable({job.ranks().begin(), job.ranks().end()}));
  }
  if (!job.incidents().empty()) PrintIncidents(job);
}

void PrintJobBriefly(const v1::Job& job, bool json) { json ? PrintJson(job) : Print(JobHeadline(job)); }

void ClearProgressBar() {
  if (IsFancy(stderr)) std::fputs("\r\033[K", stderr);
}

absl::StatusOr<std::vector<v1::Event>> FetchEvents(Connection& coordinator, const std::string& job, int64_t after_id) {
  v1::ListEventsRequest request;
  request.set_job(job);
  std::vector<v1::Event> events;
  while (true) {
    request.set_after_id(events.empty() ? after_id : events.back().id());
    ASSIGN_OR_RETURN(const v1::ListEventsResponse page, coordinator.Call(&Stub::ListEvents, request));
    if (page.events().empty()) return events;
    events.insert(events.end(), page.events().begin(), page.events().end());
  }
}

absl::StatusOr<std::vector<v1::StepMetrics>> FetchMetrics(Connection& coordinator, const v1::Job& job, int64_t after) {
  v1::ListMetricsRequest request;
  request.set_job(job.id());
  request.set_after_step(after);
  std::vector<v1::StepMetrics> rows;
  do {
    ASSIGN_OR_RETURN(const v1::ListMetricsResponse page, coordinator.Call(&Stub::ListMetrics, request));
    if (page.metrics().empty()) break;
    rows.insert(rows.end(), page.metrics().begin(), page.metrics().end());
    request.set_after_step(rows.back().step());
  } while (request.after_step() < job.step());
  return rows;
}

absl::Status OutcomeOf(const v1::Job& job) {
  constexpr int kLargestExitStatus = 255;
  if (job.state() == v1::JOB_STATE_COMPLETED) return absl::OkStatus();
  const absl::Status error = absl::AbortedError(JobHeadline(job));
  const bool rank_failed =
      job.state() == v1::JOB_STATE_FAILED && job.exit_status() > 0 && job.exit_status() <= kLargestExitStatus;
  return rank_failed ? WithExitStatus(error, job.exit_status()) : error;
}

absl::Status ReportOutcome(Connection& coordinator, const v1::Job& job, bool json) {
  ClearProgressBar();
  if (job.state() == v1::JOB_STATE_FAILED) ShowLastLogLines(coordinator, job);
  if (json) PrintJson(job);
  if (!json && job.state() == v1::JOB_STATE_COMPLETED) PrintJobStatus(job);
  return OutcomeOf(job);
}

absl::StatusOr<v1::Job> JobFollower::Refresh() {
  ASSIGN_OR_RETURN(v1::Job job, coordinator_->Call(&Stub::GetJob, JobNamed(id_)));
  // A newer job may take the name.
  id_ = job.id();
  ASSIGN_OR_RETURN(std::vector<v1::Event> events, FetchEvents(*coordinator_, id_, last_event_));
  if (last_event_ == 0 && events.size() > kPastEventsShown)
    events.erase(events.begin(), events.end() - kPastEventsShown);
  for (const v1::Event& event : events) {
    Note(EventLine(event), SeverityColour(event.severity()));
    last_event_ = event.id();
  }
  ShowProgress(job);
  return job;
}

void JobFollower::ShowProgress(const v1::Job& job) {
  if (IsFancy(stderr)) return DrawProgressBar(job);
  const absl::Time now = absl::Now();
  if (job.step() == shown_step_ || now - shown_at_ < line_period_) return;
  Note(StrCat(FormatTime(absl::ToDoubleSeconds(now - absl::UnixEpoch())), "  ", ProgressText(job)));
  shown_step_ = job.step();
  shown_at_ = now;
  // Lines come often at first, and a month's log stays readable.
  line_period_ = std::min(line_period_ * 1.2, absl::Minutes(1));
}

}  // namespace muster::client
