#include "worker/agent/host/memory.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/files.h"
#include "common/host/cgroups.h"

namespace muster::agent {

namespace fs = std::filesystem;

namespace {

constexpr int64_t kNoMemoryLimit = std::numeric_limits<int64_t>::max();

std::vector<std::string> KernelLines(const fs::path& file) {
  return absl::StrSplit(ReadFile(file).value_or(""), '\n', absl::SkipEmpty());
}

// The number after `key` on a line of a kernel file.
std::optional<int64_t> KernelNumber(const fs::path& file, std::string_view key = "") {
  for (std::string_view line : KernelLines(file)) {
    int64_t number = 0;
    if (absl::ConsumePrefix(&line, key) && absl::SimpleAtoi(absl::StripSuffix(line, "kB"), &number)) return number;
  }
  return std::nullopt;
}

int64_t SystemMemoryBytes(const fs::path& proc, std::string_view key) {
  const std::optional<int64_t> kibibytes = KernelNumber(proc / "meminfo", key);
  return kibibytes ? *kibibytes * 1024 : kNoMemoryLimit;
}

// That of v1 includes the groups above, which a container cannot see.
int64_t LimitOfGroup(const fs::path& group) {
  return std::min(KernelNumber(group / "memory.max").value_or(kNoMemoryLimit),
                  KernelNumber(group / "memory.stat", "hierarchical_memory_limit ").value_or(kNoMemoryLimit));
}

}  // namespace

MemoryLimits::MemoryLimits(const fs::path& root) : proc_(root / "proc"), groups_(ControlGroups(root, "memory")) {}

int64_t MemoryLimits::TotalBytes() const {
  int64_t bytes = SystemMemoryBytes(proc_, "MemTotal:");
  for (const fs::path& group : groups_) bytes = std::min(bytes, LimitOfGroup(group));
  return bytes;
}

int64_t MemoryLimits::AvailableBytes() const {
  int64_t bytes = SystemMemoryBytes(proc_, "MemAvailable:");
  for (const fs::path& group : groups_) {
    int64_t room = LimitOfGroup(group);
    if (room == kNoMemoryLimit) continue;
    // Cached files give way; anonymous and shared memory do not.
    const fs::path stat = group / "memory.stat";
    const std::optional<int64_t> v1_anonymous = KernelNumber(stat, "total_rss ");
    room -= v1_anonymous ? *v1_anonymous : KernelNumber(stat, "anon ").value_or(0);
    room -= KernelNumber(stat, v1_anonymous ? "total_shmem " : "shmem ").value_or(0);
    bytes = std::min(bytes, room);
  }
  return std::max<int64_t>(bytes, 0);
}

int64_t MemoryLimits::OomKills() const {
  for (const char* file : {"memory.events", "memory.oom_control"}) {
    if (groups_.empty()) break;
    if (const std::optional<int64_t> kills = KernelNumber(groups_.back() / file, "oom_kill ")) return *kills;
  }
  return KernelNumber(proc_ / "vmstat", "oom_kill ").value_or(0);
}

bool MemoryLimits::KillsWholeGroup() const {
  return std::ranges::any_of(groups_,
                             [](const fs::path& group) { return KernelNumber(group / "memory.oom.group") == 1; });
}

const MemoryLimits& OwnMemoryLimits() {
  static const auto* const limits = new MemoryLimits("/");
  return *limits;
}

}  // namespace muster::agent
