#include "common/base/fault_point.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/files.h"
#include "spdlog/spdlog.h"

namespace muster {

bool FaultPoint(std::string_view name) {
  static const char* const folder = std::getenv(kFaultDirVariable);
  if (folder == nullptr) return false;
  const std::string path = absl::StrCat(folder, "/", getpid(), ".", name);
  if (access(path.c_str(), F_OK) != 0) return false;
  const absl::StatusOr<std::string> action = ReadFile(path);
  if (!action.ok() || unlink(path.c_str()) != 0) return false;
  spdlog::warn("planted fault at {}: {}", name, *action);
  if (*action == "kill") kill(getpid(), SIGKILL);
  if (*action == "freeze") kill(getpid(), SIGSTOP);
  while (*action == "hang") pause();
  return *action == "return";
}

absl::Status PlantFault(int pid, std::string_view name) {
  return ReplaceFile(absl::StrCat(absl::NullSafeStringView(std::getenv(kFaultDirVariable)), "/", pid, ".", name),
                     "return");
}

}  // namespace muster
