// The control groups that limit this process, under cgroup v1 or v2. `root` holds the kernel's `proc` and `sys`.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace muster {

// The folders of the groups that have `controller`, such as "memory". The process's own comes last.
std::vector<std::filesystem::path> ControlGroups(const std::filesystem::path& root, std::string_view controller);

// How many cores the tightest quota keeps busy. Empty if there is none.
std::optional<double> CpuQuota(const std::filesystem::path& root);

}  // namespace muster
