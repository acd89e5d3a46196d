#include "client/commands/flags.h"

#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/rpc/channel.h"

namespace muster::client {
namespace {

// A flag after the command's name wins over the same flag before it.
CommonArguments CommonArgumentsOf(const CLI::App& command) {
  CommonArguments common = command.get_parent() ? CommonArgumentsOf(*command.get_parent()) : CommonArguments();
  const auto read = [&](const char* name, auto& value) {
    const CLI::Option* option = command.get_option_no_throw(name);
    if (option != nullptr && !option->empty()) option->results(value);
  };
  read("--json", common.json);
  read("--coordinator", common.coordinator);
  read("--token-file", common.token_file);
  read("--tls-dir", common.tls_dir);
  return common;
}

}  // namespace

CLI::App* AddCommand(CLI::App& parent, const std::string& name, const std::string& summary,
                     const std::vector<std::string>& examples,
                     std::function<absl::Status(const CommonArguments&)> run) {
  CLI::App* command = parent.add_subcommand(name, summary)->footer("Examples:\n  " + absl::StrJoin(examples, "\n  "));
  AddJsonFlag(command);
  return command->callback([command, run = std::move(run)] {
    if (const absl::Status status = run(CommonArgumentsOf(*command)); !status.ok()) throw CommandFailed(status);
  });
}

CLI::App* AddConnectedCommand(CLI::App& parent, const std::string& name, const std::string& summary,
                              const std::vector<std::string>& examples,
                              std::function<absl::Status(Connection& coordinator, bool json)> run) {
  const auto connect_and_run = [run = std::move(run)](const CommonArguments& common) -> absl::Status {
    ASSIGN_OR_RETURN(Connection coordinator, Connection::Open(common));
    return run(coordinator, common.json);
  };
  CLI::App* command = AddCommand(parent, name, summary, examples, connect_and_run);
  AddCoordinatorFlags(command);
  return command;
}

void AddJsonFlag(CLI::App* command) { command->add_flag("--json", "Prints the result as JSON"); }

void AddCoordinatorFlags(CLI::App* command) {
  const auto add = [&](const char* name, const char* value_name, const std::string& help) {
    command->add_option(name, help)->type_name(value_name)->group("COORDINATOR");
  };
  add("--coordinator", "HOST:PORT", absl::StrCat("Default: $MUSTER_ADDR, or ", kDefaultCoordinatorAddress));
  add("--token-file", "FILE", "Default: $MUSTER_TOKEN_FILE, or that of this user's coordinator");
  add("--tls-dir", "DIR", "Holds the cluster's authority. Default: $MUSTER_TLS_DIR, or no TLS");
}

void AddJobArgument(CLI::App* command, std::string& job) {
  command->add_option("JOB", job, "A job's id, or a name for the newest job of that name")->required();
}

void AddJobFileArguments(CLI::App* command, JobFileArguments& job) {
  command->add_option("JOB_FILE", job.file, "The job, as YAML or JSON; - reads standard input")->required();
  AddSetFlag(command, job.sets);
}

CLI::Option* AddSetFlag(CLI::App* command, std::vector<std::string>& sets, const std::string& help) {
  return OneWordEach(command->add_option("--set", sets, help))->type_name("KEY=VALUE");
}

void AddTimeoutFlag(CLI::App* command, std::optional<double>& seconds) {
  command->add_option("--timeout", seconds, "Stops waiting after this long, with exit status 1")
      ->type_name("SECONDS")
      ->transform(RealNumber(0, 1e9));
}

void AddNoWaitFlag(CLI::App* command, bool& no_wait) {
  command->add_flag("--no-wait", no_wait, "Returns as soon as the coordinator has the request");
}

CLI::Option* OneWordEach(CLI::Option* list) { return list->expected(1)->allow_extra_args(false)->take_all(); }

CLI::Validator WholeNumber(int64_t min, int64_t max) {
  const auto normalize = [=](std::string& text) -> std::string {
    int64_t value = 0;
    if (!absl::SimpleAtoi(text, &value) || value < min || value > max) {
      const std::string end = max == std::numeric_limits<int64_t>::max() ? "up" : absl::StrCat("to ", max);
      return absl::StrFormat("'%s' is not a whole number from %d %s", text, min, end);
    }
    text = absl::StrCat(value);
    return "";
  };
  return {normalize, ""};
}

CLI::Validator RealNumber(double min, double max) {
  const auto check = [=](const std::string& text) -> std::string {
    if (double value = 0; absl::SimpleAtod(text, &value) && value >= min && value <= max) return "";
    return absl::StrFormat("'%s' is not a number from %g to %g", text, min, max);
  };
  return {check, ""};
}

CLI::Validator SizeInBytes() {
  const auto normalize = [](std::string& text) -> std::string {
    const std::map<std::string, double> units = {{"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                                                 {"gb", 1e9},     {"tb", 1e12},    {"kib", 0x1p10},
                                                 {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
    const size_t digits = text.find_last_of("0123456789") + 1;
    const auto unit = units.find(absl::AsciiStrToLower(absl::StripAsciiWhitespace(text.substr(digits))));
    double count = 0;
    const double bytes =
        unit != units.end() && absl::SimpleAtod(text.substr(0, digits), &count) ? count * unit->second : 0;
    if (!(bytes >= 1 && bytes < 0x1p62)) return absl::StrCat("'", text, "' is not a size such as 500MB or 80GiB");
    text = absl::StrCat(std::llround(bytes));
    return "";
  };
  return {normalize, ""};
}

}  // namespace muster::client
