#include "client/command.h"

#include <string_view>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace muster::client {
namespace {

constexpr std::string_view kExitStatusPayload = "muster/exit-status";
constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

}  // namespace

absl::Status WithExitStatus(absl::Status error, int exit_status) {
  error.SetPayload(kExitStatusPayload, absl::Cord(std::to_string(exit_status)));
  return error;
}

int ExitStatusOf(const absl::Status& status) {
  if (status.ok()) return 0;
  if (const auto chosen = status.GetPayload(kExitStatusPayload)) return std::stoi(std::string(*chosen));
  return absl::IsInvalidArgument(status) ? kBadUsage : kFailure;
}

Flag Switch(std::string names, std::string help, bool* target) {
  return {std::move(names), "", std::move(help), [target](const std::string& text) {
            return absl::SimpleAtob(text, target) ? absl::OkStatus() : absl::InvalidArgumentError("takes no value");
          }};
}

Flag TextFlag(std::string names, std::string value_name, std::string help, std::string* target) {
  return {std::move(names), std::move(value_name), std::move(help), [target](const std::string& text) {
            *target = text;
            return text.empty() ? absl::InvalidArgumentError("is empty; give a value") : absl::OkStatus();
          }};
}

Flag Positional(std::string name, std::string help, std::string* target) {
  return Required(TextFlag(std::move(name), "", std::move(help), target));
}

Flag ListFlag(std::string names, std::string value_name, std::string help, std::vector<std::string>* target) {
  return {std::move(names), std::move(value_name), std::move(help), [target](const std::string& text) {
            target->push_back(text);
            return absl::OkStatus();
          }};
}

Flag IntegerFlag(std::string names, std::string help, int64_t least, int64_t most, std::optional<int64_t>* target) {
  return {std::move(names), "N", std::move(help), [=](const std::string& text) {
            int64_t value = 0;
            if (!absl::SimpleAtoi(text, &value) || value < least || value > most) {
              return absl::InvalidArgumentError(
                  absl::StrFormat("'%s' is not a whole number from %d to %d", text, least, most));
            }
            *target = value;
            return absl::OkStatus();
          }};
}

Flag NumberFlag(std::string names, std::string help, double least, double most, std::optional<double>* target) {
  return {
      std::move(names), "X", std::move(help), [=](const std::string& text) {
        double value = 0;
        if (!absl::SimpleAtod(text, &value) || !(value >= least && value <= most)) {
          return absl::InvalidArgumentError(absl::StrFormat("'%s' is not a number from %g to %g", text, least, most));
        }
        *target = value;
        return absl::OkStatus();
      }};
}

Flag Required(Flag flag) {
  flag.required = true;
  return flag;
}

std::vector<Flag> JobFileArguments::Flags(std::vector<Flag> more) {
  more.insert(more.begin(),
              {Positional("JOB_FILE", "The job, as YAML or JSON", &file),
               ListFlag("--set", "KEY=VALUE", "Changes a key of the job; null unsets it. May be repeated", &sets)});
  return more;
}

}  // namespace muster::client
