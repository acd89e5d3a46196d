// compare and track.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/ui/job_view.h"
#include "client/ui/terminal.h"
#include "common/base/files.h"
#include "common/host/installation.h"
#include "common/host/process.h"
#include "common/job/keys/keys.h"

namespace muster::client {
namespace {

using OrderedJson = nlohmann::ordered_json;

struct ExperimentArguments {
  std::vector<std::string> jobs;
  std::string by;
  bool highest = false;

  std::string job, to, project;
  bool no_wait = false;
};

struct ComparedJob {
  v1::Job job;
  // By their dotted keys.
  std::map<std::string, OrderedJson> settings;
  std::optional<double> value;
};

void AddSettings(const OrderedJson& section, const std::string& path, std::map<std::string, OrderedJson>& settings) {
  for (const auto& [name, value] : section.items()) {
    if (value.is_object()) {
      AddSettings(value, SubKey(path, name), settings);
    } else if (value != OrderedJson::array()) {
      settings[SubKey(path, name)] = value;
    }
  }
}

std::set<std::string> KeysThatDiffer(const std::vector<ComparedJob>& jobs) {
  std::set<std::string> keys;
  for (const ComparedJob& one : jobs) {
    for (const auto& [key, value] : one.settings) {
      if (key == "name" || key == "output_dir" || keys.contains(key)) continue;
      const auto agrees = [&](const ComparedJob& other) {
        const auto found = other.settings.find(key);
        return found != other.settings.end() && found->second == value;
      };
      // Otherwise the first job has shown that all agree.
      if ((&one == &jobs.front() || !jobs.front().settings.contains(key)) && !std::ranges::all_of(jobs, agrees))
        keys.insert(key);
    }
  }
  return keys;
}

// The newest that the job has.
absl::StatusOr<std::optional<double>> ValueToRankBy(Connection& coordinator, const v1::Job& job,
                                                    const std::string& name) {
  if (name == "eval_loss") return job.has_eval_loss() ? std::optional(job.eval_loss()) : std::nullopt;
  if (name == "loss") return HasLoss(job) ? std::optional(job.loss()) : std::nullopt;
  for (int64_t recent = 100;; recent *= 100) {
    const int64_t after = std::max<int64_t>(job.step() - recent, 0);
    ASSIGN_OR_RETURN(const std::vector<v1::StepMetrics> rows, FetchMetrics(coordinator, job, after));
    for (const v1::StepMetrics& row : rows | std::views::reverse) {
      const OrderedJson values = OrderedJson::parse(ToJson(row));
      if (values.contains(name)) return values[name].is_number() ? values[name].get<double>() : std::nan("");
    }
    if (after == 0) return std::nullopt;
  }
}

void PrintComparison(const std::vector<ComparedJob>& jobs, const std::string& by, bool json) {
  const std::set<std::string> keys = KeysThatDiffer(jobs);
  Table table = {{"", "NAME", "ID", "STATE", "STEP", by}};
  table[0].insert(table[0].end(), keys.begin(), keys.end());
  OrderedJson list = OrderedJson::array();
  for (const auto& [job, settings, value] : jobs) {
    table.push_back({value ? absl::StrCat(table.size()) : "-", job.name(), job.id(), EnumName(job.state()),
                     StepsOf(job), value ? absl::StrFormat("%.6g", *value) : "-"});
    OrderedJson differing = OrderedJson::object();
    for (const std::string& key : keys) {
      const OrderedJson& setting = differing[key] = settings.contains(key) ? settings.at(key) : OrderedJson();
      table.back().push_back(setting.is_null()     ? "-"
                             : setting.is_string() ? setting.get<std::string>()
                                                   : setting.dump());
    }
    list.push_back({{"id", job.id()},
                    {"name", job.name()},
                    {"state", EnumName(job.state())},
                    {"step", job.step()},
                    {"output_dir", job.output_dir()},
                    {"by", by},
                    {"value", value ? OrderedJson(*value) : OrderedJson()},
                    {"keys", differing}});
  }
  json ? PrintJson(list.dump(2)) : PrintTable(table);
}

absl::Status CompareJobs(const ExperimentArguments& arguments, Connection& coordinator, bool json) {
  std::vector<ComparedJob> jobs;
  for (const std::string& name : arguments.jobs) {
    ComparedJob& one = jobs.emplace_back();
    ASSIGN_OR_RETURN(one.job, coordinator.CallPatiently(&Stub::GetJob, JobNamed(name)));
    ASSIGN_OR_RETURN(const v1::JobSpec spec, coordinator.CallPatiently(&Stub::GetJobSpec, JobNamed(one.job.id())));
    AddSettings(OrderedJson::parse(ToJson(spec)), "", one.settings);
  }
  const bool evaluated = std::ranges::any_of(jobs, [](const ComparedJob& one) { return one.job.has_eval_loss(); });
  const std::string by = !arguments.by.empty() ? arguments.by : evaluated ? "eval_loss" : "loss";
  for (ComparedJob& one : jobs) {
    ASSIGN_OR_RETURN(one.value, ValueToRankBy(coordinator, one.job, by));
  }
  if (!arguments.by.empty() && std::ranges::none_of(jobs, [](const auto& one) { return one.value.has_value(); })) {
    return absl::InvalidArgumentError(
        absl::StrCat("--by: none of these jobs has reported ", by, "; `muster metrics JOB --csv` has the names"));
  }
  std::ranges::stable_sort(jobs, {}, [&](const ComparedJob& one) {
    if (!one.value || !std::isfinite(*one.value)) return std::pair(one.value ? 1 : 2, 0.0);
    return std::pair(0, arguments.highest ? -*one.value : *one.value);
  });
  PrintComparison(jobs, by, json);
  return absl::OkStatus();
}

// The trackers' clients are in Python: see python/muster/track.
absl::Status TrackJob(const ExperimentArguments& arguments, const CommonArguments& common) {
  const std::filesystem::path helper = SiblingProgram("muster-track");
  std::vector<std::string> words = {helper.string(),
                                    "--to=" + arguments.to,
                                    "--project=" + arguments.project,
                                    "--coordinator=" + common.coordinator,
                                    "--token-file=" + common.token_file,
                                    "--tls-dir=" + common.tls_dir};
  if (common.json) words.emplace_back("--json");
  if (arguments.no_wait) words.emplace_back("--no-wait");
  words.insert(words.end(), {"--", arguments.job});
  execv(helper.c_str(), AsCStrings(words).data());
  return FileError("cannot run", helper);
}

}  // namespace

void AddExperimentCommands(CLI::App& app) {
  const auto args = std::make_shared<ExperimentArguments>();
  CLI::App* compare = AddConnectedCommand(app, "compare", "Ranks jobs, and shows the keys in which they differ",
                                          {"muster compare $(muster submit job.yaml --sweep optimizer.lr=1e-5,3e-5)",
                                           "muster compare small large --by accuracy --highest"},
                                          WithArguments(args, CompareJobs));
  compare->add_option("JOB", args->jobs, "Ids or names")->required();
  compare->add_option("--by", args->by, "A key of the metrics, whose newest value counts. Default: eval_loss, or loss")
      ->type_name("NAME");
  compare->add_flag("--highest", args->highest, "The highest value is the best");

  CLI::App* track =
      AddCommand(app, "track", "Mirrors a job's settings and metrics into MLflow or W&B",
                 {"muster track shakespeare --to mlflow", "muster track shakespeare --to wandb --project plays"},
                 WithArguments(args, TrackJob));
  AddCoordinatorFlags(track);
  AddJobArgument(track, args->job);
  track->add_option("--to", args->to, "mlflow or wandb")->required()->check(CLI::IsMember({"mlflow", "wandb"}));
  track
      ->add_option("--project", args->project,
                   "MLflow's experiment or W&B's project. Default: their own setting, or muster")
      ->type_name("NAME");
  track->add_flag("--no-wait", args->no_wait, "Sends what there is, and does not follow the job");
}

}  // namespace muster::client
