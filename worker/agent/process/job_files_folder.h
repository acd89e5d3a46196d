// Lays out the copy of a job's `files` for its program to start in.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "muster/v1/client.pb.h"

namespace muster::agent {

// In OUTPUT_DIR/files, so that what the program writes there stays with the run, or with no local output_dir in a
// temporary folder. Files of an earlier copy that this one lacks are removed. Several ranks may do it at once.
// Call it with the job's own rights.
absl::StatusOr<std::filesystem::path> UnpackJobFiles(const v1::JobFiles& files, const std::string& job_id,
                                                     const std::filesystem::path& output_dir);

}  // namespace muster::agent
