#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/commands/flags.h"
#include "client/ui/terminal.h"
#include "common/base/files.h"
#include "common/base/version.h"
#include "common/job/keys/scalars.h"

namespace muster::client {
namespace {

// " (did you mean status?)", or nothing if no name is near.
std::string Suggestion(std::string_view typed, const std::vector<std::string>& names) {
  constexpr size_t kLongestWorthComparing = 64;
  if (typed.size() > kLongestWorthComparing || names.empty()) return "";
  const auto distance = [&](const std::string& name) { return SpellingDistance(typed, name); };
  const std::string& nearest = *std::ranges::min_element(names, {}, distance);
  return distance(nearest) <= std::max<int>(1, typed.size() / 3) ? absl::StrCat(" (did you mean ", nearest, "?)") : "";
}

// Names the first word that the parser could not place. The parser's own complaint is often only a consequence of it.
std::optional<std::string> DescribeStrayWord(const CLI::App& app) {
  const std::vector<std::string> strays = app.remaining();
  if (strays.empty()) {
    return app.get_subcommands().empty() ? std::nullopt : DescribeStrayWord(*app.get_subcommands().front());
  }
  const std::string& word = strays.front();
  std::vector<std::string> names;
  if (word.starts_with("--") && word != "--") {
    const std::string flag = word.substr(0, word.find('='));
    for (const CLI::Option* option : app.get_options()) names.push_back(option->get_name());
    return absl::StrCat("there is no flag ", flag, Suggestion(flag, names));
  }
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  if (!names.empty()) return absl::StrCat("there is no command ", word, Suggestion(word, names));
  if (word.find('=') == std::string::npos || app.get_option_no_throw("--set") == nullptr) return std::nullopt;
  return absl::StrCat(word, " needs --set before it");
}

// What holds for every command: a group lists its commands, a value is never empty, and of two the last one wins.
void ApplyConventions(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->get_expected_max() != 1 || option->get_multi_option_policy() != CLI::MultiOptionPolicy::Throw) continue;
    option->take_last()->check([](const std::string& text) { return text.empty() ? "is empty; give a value" : ""; });
  }
  std::vector<std::string> names;
  for (CLI::App* command : app.get_subcommands({})) {
    names.push_back(command->get_name());
    ApplyConventions(*command);
  }
  if (app.get_description().empty()) app.description(absl::StrJoin(names, " | "));
}

void DeclareCommands(CLI::App& app) {
  app.set_version_flag("--version", absl::StrCat("muster ", Version()));
  app.require_subcommand(0, 1);
  AddJsonFlag(&app);
  AddCoordinatorFlags(&app);
  // A subcommand inherits the group, its heading in the help, that its parent has at the time.
  AddStartCommands(*app.group("Start a job"));
  AddPlanCommand(app);
  AddInspectCommands(*app.group("Look at a job"));
  AddWatchCommands(app);
  AddExperimentCommands(app);
  AddControlCommands(*app.group("Steer a job"));
  AddClusterCommands(*app.group("The cluster"));
  AddSelftestCommand(app);
  AddModelCommands(*app.group("Models"));
  AddDataCommands(*app.group("Data"));
  AddImportCommand(*app.group("From other launchers"));
  AddLaunchCommand(app);
  AddSecurityCommands(*app.group("Access"));
  AddCompletionCommands(*app.group("The shell"));
  ApplyConventions(app);
  app.get_formatter()->enable_footer_formatting(false);
  app.footer(
      "Start with:\n  muster check job.yaml\n  muster run job.yaml\n\n"
      "`muster COMMAND --help` gives a command's flags and examples.\n"
      "Exit status: 0 for success, 1 for a failed job or call, 2 for bad usage or a bad job file.");
}

// Throws CommandFailed.
absl::Status RunCommandLine(std::vector<std::string> words) {
  CLI::App app("Trains language models on a cluster, and keeps them training when machines fail.", "muster");
  DeclareCommands(app);
  if (words.empty()) std::fputs(app.help().append("\n").c_str(), stderr);
  if (!words.empty() && words.front() == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  // The parser takes them from the back.
  std::ranges::reverse(words);
  std::optional<std::string> fault;
  try {
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return absl::OkStatus();
  } catch (const CLI::ParseError& error) {
    fault = DescribeStrayWord(app).value_or(error.what());
  }
  const CLI::App* chosen = &app;
  std::string path = "muster";
  while (!chosen->get_subcommands().empty()) {
    chosen = chosen->get_subcommands().front();
    absl::StrAppend(&path, " ", chosen->get_name());
  }
  if (!fault && chosen->get_subcommands({}).empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(fault.value_or("a command is missing"), "; see `", path, " --help`"));
}

int Main(int argc, char** argv) {
  absl::Status status;
  try {
    status = RunCommandLine({argv + std::min(argc, 1), argv + argc});
  } catch (const CommandFailed& failure) {
    status = failure.status;
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) status.Update(FileError("cannot write", "standard output"));
  if (!status.ok()) PrintError(status.message());
  return ExitStatusOf(status);
}

}  // namespace
}  // namespace muster::client

int main(int argc, char** argv) { return muster::client::Main(argc, argv); }
