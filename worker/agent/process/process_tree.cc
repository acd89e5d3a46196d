#include "worker/agent/process/process_tree.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/files.h"

namespace muster::agent {

namespace {

std::vector<int64_t> NumbersInProcFile(const std::filesystem::path& file) {
  const std::string text = ReadFile(file).value_or("");
  std::vector<int64_t> numbers;
  for (const std::string_view word : absl::StrSplit(text, ' ')) {
    if (int64_t number = 0; absl::SimpleAtoi(word, &number)) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

std::vector<pid_t> DescendantsOf(pid_t pid, pid_t spared) {
  std::vector<pid_t> tree = {pid};
  for (size_t next = 0; next < tree.size(); ++next) {
    std::error_code error;
    for (std::filesystem::directory_iterator thread(absl::StrCat("/proc/", tree[next], "/task"), error), end;
         !error && thread != end; thread.increment(error)) {
      for (const int64_t child : NumbersInProcFile(thread->path() / "children")) {
        if (child != spared) tree.push_back(child);
      }
    }
  }
  tree.erase(tree.begin());
  return tree;
}

bool IsRunnable(pid_t pid) {
  const std::string stat = ReadFile(absl::StrCat("/proc/", pid, "/task/", pid, "/stat")).value_or("");
  const size_t name_end = stat.rfind(')');
  return name_end != std::string::npos && stat.compare(name_end, 3, ") R") == 0;
}

bool IsUnharmed(pid_t pid) {
  const std::string status = ReadFile(absl::StrCat("/proc/", pid, "/status")).value_or("");
  for (std::string_view line : absl::StrSplit(status, '\n')) {
    // A signal that kills the process stays pending until it is reaped.
    uint64_t pending = 0;
    if (absl::ConsumePrefix(&line, "ShdPnd:") && absl::SimpleHexAtoi(line, &pending)) {
      return ((pending >> (SIGKILL - 1)) & 1) == 0;
    }
  }
  return false;
}

int64_t PrivateMemoryBytes(pid_t pid) {
  // The kernel keeps these counts of pages, where smaps would walk the page tables: size, resident, shared.
  const std::vector<int64_t> pages = NumbersInProcFile(absl::StrCat("/proc/", pid, "/statm"));
  return pages.size() < 3 ? 0 : (pages[1] - pages[2]) * sysconf(_SC_PAGESIZE);
}

}  // namespace muster::agent
