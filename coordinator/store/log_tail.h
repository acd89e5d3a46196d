#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace muster::coordinator {

// The cursor from which LogStore::Read gives the last `lines` lines of a job, or of one of its ranks.
absl::StatusOr<int64_t> CursorBeforeTail(const std::filesystem::path& state_dir, const std::string& job_id,
                                         std::optional<int> rank, int64_t lines);

}  // namespace muster::coordinator
