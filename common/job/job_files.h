// The copy of a `command` job's `files`.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "muster/v1/client.pb.h"

namespace muster {

inline constexpr int64_t kMaxCopiedBytes = 8 << 20;
inline constexpr int kMaxCopiedFiles = 2000;

// Of a resolved job. Folders and wildcards pass over hidden names, Python's caches and the folders of runs.
absl::StatusOr<v1::JobFiles> CollectJobFiles(const v1::JobSpec& spec);

// INVALID_ARGUMENT: there are none or too many, or a path is not one of a file below a folder.
absl::Status CheckJobFiles(const v1::JobFiles& files);
bool StaysBelowItsFolder(std::string_view path);

}  // namespace muster
