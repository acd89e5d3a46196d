// status, wait, logs, metrics, events and checkpoints.
#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/ui/job_view.h"
#include "client/ui/terminal.h"
#include "common/base/files.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/formats/spikes.h"
#include "common/formats/step_values.h"
#include "common/job/keys/keys.h"

namespace muster::client {
namespace {

using absl::StrCat;
using absl::StrFormat;

// A rank's last lines may reach the coordinator after the job's end does.
constexpr absl::Duration kLateLogLimit = absl::Seconds(1);

struct InspectArguments {
  std::string job;
  bool follow = false;
  bool csv = false;
  bool spikes = false;
  std::optional<int64_t> step;
  std::optional<int64_t> rank;
  std::optional<int64_t> tail;
  int64_t after = 0;
  std::optional<double> timeout;
};

absl::Status ShowStatus(const InspectArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const v1::Job job, coordinator.Call(&Stub::GetJob, JobNamed(arguments.job)));
  json ? PrintJson(job) : PrintJobStatus(job);
  return absl::OkStatus();
}

absl::Status WaitForJob(const InspectArguments& arguments, Connection& coordinator, bool json) {
  JobFollower follower(&coordinator, arguments.job);
  std::optional<v1::Job> job;
  const auto reached_step = [&] { return arguments.step && job->step() >= *arguments.step; };
  absl::Status waited =
      coordinator.PollUntil(StrCat("job ", arguments.job), arguments.timeout, [&]() -> absl::StatusOr<bool> {
        ASSIGN_OR_RETURN(job, follower.Refresh());
        return IsAtRest(*job) || reached_step();
      });
  if (waited.ok() && reached_step()) {
    ClearProgressBar();
    PrintJobBriefly(*job, json);
    return absl::OkStatus();
  }
  if (waited.ok()) {
    RETURN_IF_ERROR(ReportOutcome(coordinator, *job, json));
    if (!arguments.step) return absl::OkStatus();
    return absl::AbortedError(StrCat(job->name(), " completed before step ", *arguments.step));
  }
  if (json && job) PrintJson(*job);
  return waited;
}

// Hands over each line from the request's cursor on, and moves the cursor.
absl::Status ReadNewLogLines(Connection& coordinator, v1::ReadLogsRequest* request,
                             const std::function<void(const v1::LogLine&)>& take) {
  while (true) {
    ASSIGN_OR_RETURN(const v1::ReadLogsResponse page, coordinator.Call(&Stub::ReadLogs, *request));
    std::ranges::for_each(page.lines(), take);
    if (page.cursor() == request->cursor() && !request->has_tail()) return absl::OkStatus();
    request->clear_tail();
    request->set_cursor(page.cursor());
  }
}

absl::Status ShowLogs(const InspectArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const v1::Job job, coordinator.Call(&Stub::GetJob, JobNamed(arguments.job)));
  v1::ReadLogsRequest request;
  request.set_job(job.id());
  if (arguments.rank) request.set_rank(static_cast<int>(*arguments.rank));
  if (arguments.tail) request.set_tail(*arguments.tail);
  bool printed = arguments.tail == 0;
  const auto print = [&](const v1::LogLine& line) {
    printed = true;
    if (json) return PrintJson(ToJson(line));
    Print(arguments.rank ? line.text() : StrCat("[rank ", line.rank(), "] ", line.text()));
  };
  if (arguments.follow) {
    absl::Time last_live = absl::InfinitePast();
    return coordinator.PollUntil("logs", std::nullopt, [&]() -> absl::StatusOr<bool> {
      ASSIGN_OR_RETURN(const v1::Job now, coordinator.Call(&Stub::GetJob, JobNamed(job.id())));
      if (!IsAtRest(now)) last_live = absl::Now();
      const bool over = IsAtRest(now) && absl::Now() - last_live > kLateLogLimit;
      RETURN_IF_ERROR(ReadNewLogLines(coordinator, &request, print));
      return over;
    });
  }
  if (!json) {
    RETURN_IF_ERROR(ReadNewLogLines(coordinator, &request, print));
    if (!printed) Note(StrCat(arguments.rank ? StrCat("Rank ", *arguments.rank) : job.name(), " has written nothing."));
    return absl::OkStatus();
  }
  std::vector<v1::LogLine> lines;
  RETURN_IF_ERROR(ReadNewLogLines(coordinator, &request, [&](const v1::LogLine& line) { lines.push_back(line); }));
  PrintJsonArray(lines);
  return absl::OkStatus();
}

Table MetricsTable(const std::vector<v1::StepMetrics>& rows) {
  const bool scaled = std::ranges::any_of(rows, [](const auto& row) { return row.loss_scale() > 1; });
  Table table = {{"STEP", "LOSS", "GRAD NORM", "LR", "TOKENS", "TIME", "TOKENS/S", "NOTES"}};
  if (scaled) table[0].insert(table[0].end() - 1, "LOSS SCALE");
  for (const v1::StepMetrics& row : rows) {
    std::vector<std::string> cells = {StrCat(row.step()),
                                      LossText(row.has_loss(), row.loss()),
                                      StrFormat("%.4g", row.grad_norm()),
                                      StrFormat("%.3e", row.lr()),
                                      StrCat(row.tokens()),
                                      FormatDuration(row.step_seconds()),
                                      StrFormat("%.0f", row.tokens_per_second())};
    if (scaled) cells.push_back(StrCat(row.loss_scale()));
    std::string& notes = cells.emplace_back(row.overflow() ? "overflow, skipped  " : "");
    if (row.has_balance_loss()) absl::StrAppendFormat(&notes, "balance loss %.4f  ", row.balance_loss());
    if (row.has_z_loss()) absl::StrAppendFormat(&notes, "z-loss %.4f  ", row.z_loss());
    for (const auto& [name, value] : std::map(row.extra().begin(), row.extra().end()))
      absl::StrAppendFormat(&notes, "%s %.5g  ", name, value);
    if (row.has_reward_margin()) {
      absl::StrAppendFormat(&notes, "reward margin %.4f, accuracy %.2f  ", row.reward_margin(), row.reward_accuracy());
    }
    if (row.has_eval_loss()) absl::StrAppendFormat(&notes, "eval loss %.4f", row.eval_loss());
    if (row.has_eval_perplexity()) absl::StrAppendFormat(&notes, ", perplexity %.2f", row.eval_perplexity());
    table.push_back(std::move(cells));
  }
  return table;
}

// Cells hold only numbers, flags and plain names, so none needs quotes. A list's items are parted by spaces.
void PrintMetricsCsv(const std::vector<v1::StepMetrics>& rows) {
  auto fields = FieldsOf(*v1::StepMetrics::descriptor());
  std::erase_if(fields, [](const auto* field) { return field->is_map(); });
  const auto& number = *v1::StepMetrics::descriptor()->FindFieldByNumber(v1::StepMetrics::kLossFieldNumber);
  std::set<std::string> extra;
  for (const v1::StepMetrics& row : rows) {
    for (const auto& [name, value] : row.extra()) {
      if (IsExtraName(name)) extra.insert(name);
    }
  }
  std::string line =
      absl::StrJoin(fields, ",", [](std::string* out, const auto* field) { out->append(field->name()); });
  for (const std::string& name : extra) absl::StrAppend(&line, ",", name);
  Print(line);
  for (const v1::StepMetrics& row : rows) {
    line = absl::StrJoin(fields, ",", [&](std::string* out, const auto* field) {
      const int count = field->is_repeated() || field->has_presence() ? CountValues(row, *field) : 1;
      for (int i = 0; i < count; ++i)
        absl::StrAppend(out, i > 0 ? " " : "", FormatValue(*field, GetValue(row, *field, i)));
    });
    for (const std::string& name : extra)
      absl::StrAppend(&line, ",", row.extra().contains(name) ? FormatValue(number, row.extra().at(name)) : "");
    Print(line);
  }
}

absl::StatusOr<std::vector<v1::StepMetrics>> FetchMetricsOf(const std::string& name, int64_t after,
                                                            const CommonArguments& common) {
  ASSIGN_OR_RETURN(Connection coordinator, Connection::Open(common));
  ASSIGN_OR_RETURN(const v1::Job job, coordinator.Call(&Stub::GetJob, JobNamed(name)));
  return FetchMetrics(coordinator, job, after);
}

absl::StatusOr<std::vector<v1::StepMetrics>> ReadMetricsFile(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  std::vector<v1::StepMetrics> rows;
  // What follows the last newline is still being written.
  for (const std::string_view line :
       absl::StrSplit(std::string_view(text).substr(0, text.rfind('\n') + 1), '\n', absl::SkipWhitespace())) {
    const absl::Status parsed = FromJson(line, &rows.emplace_back());
    if (!parsed.ok()) return WithContext(parsed, StrCat(file.string(), " row ", rows.size()));
  }
  return rows;
}

absl::Status ShowMetrics(const InspectArguments& arguments, const CommonArguments& common) {
  if (common.json && arguments.csv) return absl::InvalidArgumentError("give either --csv or --json");
  if (IsRemote(arguments.job)) {
    return absl::InvalidArgumentError(
        StrCat("name the job that wrote ", arguments.job, ", or a folder with a copy of its metrics.jsonl"));
  }
  const std::filesystem::path file = std::filesystem::path(arguments.job) / "metrics.jsonl";
  // A job's name may have a slash too.
  const bool is_folder = PathExists(file) || (!MayNameJob(arguments.job) && arguments.job.find_first_of("./") == 0);
  const int64_t after = arguments.spikes ? std::max<int64_t>(arguments.after - kSpikeWindow, 0) : arguments.after;
  ASSIGN_OR_RETURN(std::vector<v1::StepMetrics> rows,
                   is_folder ? ReadMetricsFile(file) : FetchMetricsOf(arguments.job, after, common));
  if (arguments.spikes) rows = FindSpikes(rows);
  std::erase_if(rows, [&](const v1::StepMetrics& row) { return row.step() <= arguments.after; });
  common.json ? PrintJsonArray(rows) : arguments.csv ? PrintMetricsCsv(rows) : PrintTable(MetricsTable(rows));
  return absl::OkStatus();
}

absl::Status ShowEvents(const InspectArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const std::vector<v1::Event> events, FetchEvents(coordinator, arguments.job, 0));
  Table table = {{"TIME", "SEVERITY", "EVENT"}};
  for (const v1::Event& event : events) {
    table.push_back({FormatTime(event.time()), EnumName(event.severity()), event.message()});
  }
  json ? PrintJsonArray(events) : PrintTable(table);
  return absl::OkStatus();
}

absl::Status ShowCheckpoints(const InspectArguments& arguments, Connection& coordinator, bool json) {
  ASSIGN_OR_RETURN(const auto list, coordinator.Call(&Stub::ListCheckpoints, JobNamed(arguments.job)));
  Table table = {{"STEP", "GENERATION", "SIZE", "TIME", "EVAL LOSS", "KEPT AS", "PATH"}};
  for (const v1::Checkpoint& checkpoint : list.checkpoints()) {
    std::vector<std::string_view> kept_as;
    if (checkpoint.best()) kept_as.emplace_back("best");
    if (checkpoint.last_good()) kept_as.emplace_back("last good");
    if (checkpoint.milestone()) kept_as.emplace_back("milestone");
    if (checkpoint.verified()) kept_as.emplace_back("verified");
    table.push_back({StrCat(checkpoint.step()), StrCat(checkpoint.generation()), FormatBytes(checkpoint.bytes()),
                     FormatTime(checkpoint.time()), LossText(checkpoint.has_eval_loss(), checkpoint.eval_loss()),
                     kept_as.empty() ? "-" : absl::StrJoin(kept_as, ", "), checkpoint.path()});
  }
  json ? PrintJsonArray(list.checkpoints()) : PrintTable(table);
  return absl::OkStatus();
}

}  // namespace

void AddInspectCommands(CLI::App& app) {
  const auto args = std::make_shared<InspectArguments>();
  const auto add = [&](const char* name, const char* summary, const std::vector<std::string>& examples, auto run) {
    CLI::App* command = AddConnectedCommand(app, name, summary, examples, WithArguments(args, run));
    AddJobArgument(command, args->job);
    return command;
  };
  add("status", "Shows a job's state, ranks, warnings and incidents", {"muster status shakespeare"}, ShowStatus);

  CLI::App* wait = add(
      "wait", "Follows a job until it stops; exit status 0 means that it completed",
      {"muster wait \"$(muster submit job.yaml)\"", "muster wait shakespeare --step 500 --timeout 3600"}, WaitForJob);
  wait->add_option("--step", args->step, "Waits only until it has taken this step")
      ->type_name("STEP")
      ->transform(WholeNumber(1));
  AddTimeoutFlag(wait, args->timeout);

  CLI::App* logs = add("logs", "Prints what a job's ranks wrote",
                       {"muster logs shakespeare -f", "muster logs shakespeare --rank 3 --tail 20"}, ShowLogs);
  logs->add_flag("-f,--follow", args->follow, "Goes on until the job stops");
  logs->add_option("--tail", args->tail, "Starts so many lines before the end")
      ->type_name("LINES")
      ->transform(WholeNumber(0));
  logs->add_option("--rank", args->rank, "Only this rank")->transform(WholeNumber(0, 65535));

  CLI::App* metrics = AddCommand(app, "metrics", "Prints each step's loss, gradient norm, rate and speed",
                                 {"muster metrics shakespeare --after 100", "muster metrics runs/shakespeare --spikes",
                                  "muster metrics shakespeare --csv > metrics.csv"},
                                 WithArguments(args, ShowMetrics));
  AddCoordinatorFlags(metrics);
  AddJobArgument(metrics, args->job);
  metrics->get_option("JOB")->description("A job's id or name, or an output_dir, which needs no coordinator");
  metrics->add_option("--after", args->after, "Only later steps than this")
      ->type_name("STEP")
      ->transform(WholeNumber(0));
  metrics->add_flag("--spikes", args->spikes, "Only steps whose loss stands far above that of the steps before");
  metrics->add_flag("--csv", args->csv, "Prints every key as CSV, with all its digits");

  add("events", "Prints what has happened to a job, and why", {"muster events shakespeare"}, ShowEvents);
  add("checkpoints", "Lists a job's committed checkpoints", {"muster checkpoints shakespeare"}, ShowCheckpoints);
}

}  // namespace muster::client
