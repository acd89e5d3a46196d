// The CLI11 subcommands of `muster`, and the flags and validators that several of them share.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <exception>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/commands/command.h"
#include "client/commands/connection.h"

namespace muster::client {

// One for each file of commands.
void AddStartCommands(CLI::App& app);
void AddPlanCommand(CLI::App& app);
void AddInspectCommands(CLI::App& app);
void AddWatchCommands(CLI::App& app);
void AddExperimentCommands(CLI::App& app);
void AddControlCommands(CLI::App& app);
void AddClusterCommands(CLI::App& app);
void AddSelftestCommand(CLI::App& app);
void AddModelCommands(CLI::App& app);
void AddDataCommands(CLI::App& app);
void AddImportCommand(CLI::App& app);
void AddLaunchCommand(CLI::App& app);
void AddSecurityCommands(CLI::App& app);
void AddCompletionCommands(CLI::App& app);

// Carries a command's error out of CLI::App::parse, which runs the command.
struct CommandFailed : std::exception {
  explicit CommandFailed(absl::Status error) : status(std::move(error)) {}
  absl::Status status;
};

// A subcommand with --json, and with examples at the end of its help.
CLI::App* AddCommand(CLI::App& parent, const std::string& name, const std::string& summary,
                     const std::vector<std::string>& examples, std::function<absl::Status(const CommonArguments&)> run);
// The same, with AddCoordinatorFlags and the connection that they describe.
CLI::App* AddConnectedCommand(CLI::App& parent, const std::string& name, const std::string& summary,
                              const std::vector<std::string>& examples,
                              std::function<absl::Status(Connection& coordinator, bool json)> run);

// `run` with `*arguments` as its first parameter. The result keeps them alive, for the options that are bound to them.
template <typename Arguments, typename Run>
auto WithArguments(std::shared_ptr<Arguments> arguments, Run run) {
  return [arguments = std::move(arguments), run](auto&&... rest) { return run(*arguments, rest...); };
}

// These two fill CommonArguments, from before the command's name or after it.
void AddJsonFlag(CLI::App* command);
void AddCoordinatorFlags(CLI::App* command);

void AddJobArgument(CLI::App* command, std::string& job);
void AddJobFileArguments(CLI::App* command, JobFileArguments& job);
CLI::Option* AddSetFlag(CLI::App* command, std::vector<std::string>& sets,
                        const std::string& help = "Changes a key of the job; null unsets it. May be repeated");
void AddTimeoutFlag(CLI::App* command, std::optional<double>& seconds);
void AddNoWaitFlag(CLI::App* command, bool& no_wait);

// Makes a list take one word each time that its flag is given, and leave a word such as "[INST] a, b [/INST]" whole.
CLI::Option* OneWordEach(CLI::Option* list);

// For CLI::Option::transform. CLI::Range would read 010 as octal, and let NaN through.
CLI::Validator WholeNumber(int64_t min, int64_t max = std::numeric_limits<int64_t>::max());
CLI::Validator RealNumber(double min, double max);
// Turns 1.5GB or 80GiB into bytes. CLI::AsSizeValue takes no fraction, and does not insist on a unit.
CLI::Validator SizeInBytes();

}  // namespace muster::client
