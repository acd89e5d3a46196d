#include "common/host/cgroups.h"

#include <algorithm>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/files.h"

namespace muster {

namespace fs = std::filesystem;

namespace {

std::vector<std::string> PiecesOfFile(const fs::path& file, std::string_view separators) {
  return absl::StrSplit(ReadFile(file).value_or(""), absl::ByAnyChar(separators), absl::SkipEmpty());
}

}  // namespace

std::vector<fs::path> ControlGroups(const fs::path& root, std::string_view controller) {
  const auto lists_it = [&](std::string_view controllers) {
    const std::vector<std::string_view> names = absl::StrSplit(controllers, ',');
    return std::ranges::count(names, controller) > 0;
  };
  // Where both versions are mounted, a controller that v1 has is not in v2.
  bool version1 = false;
  fs::path own;
  for (const std::string& line : PiecesOfFile(root / "proc/self/cgroup", "\n")) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (version1 || fields.size() < 3) continue;
    version1 = lists_it(fields[1]);
    if (version1 || fields[1].empty()) own = fields[2];
  }
  std::vector<fs::path> groups;
  for (const std::string& line : PiecesOfFile(root / "proc/self/mountinfo", "\n")) {
    // ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10 || fields.end()[-3] != (version1 ? "cgroup" : "cgroup2")) continue;
    // A container's mount may begin at its own group.
    const fs::path below = own.lexically_relative(fields[3]);
    if ((version1 && !lists_it(fields.back())) || below.empty() || *below.begin() == "..") continue;
    groups = {root / fs::path(fields[4]).relative_path()};
    for (const fs::path& name : below) {
      if (name != ".") groups.push_back(groups.back() / name);
    }
  }
  return groups;
}

std::optional<double> CpuQuota(const fs::path& root) {
  std::optional<double> tightest;
  for (const fs::path& group : ControlGroups(root, "cpu")) {
    // Either version gives the time and then its period. With no quota the time is "max" or -1.
    std::vector<std::string> words;
    for (const char* file : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      for (const std::string& word : PiecesOfFile(group / file, " \n")) words.push_back(word);
    }
    double time = 0;
    double period = 0;
    if (words.size() == 2 && absl::SimpleAtod(words[0], &time) && absl::SimpleAtod(words[1], &period) && time > 0 &&
        period > 0) {
      tightest = std::min(tightest.value_or(time / period), time / period);
    }
  }
  return tightest;
}

}  // namespace muster
