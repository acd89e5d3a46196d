// From a job file to a resolved JobSpec.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"

namespace muster {

// Reads YAML or JSON, applies each KEY=VALUE of `sets`, writes out the defaults and checks the result, files included.
// INVALID_ARGUMENT has one line for each fault, with the file and line, the key, the value and the mend.
absl::StatusOr<v1::JobSpec> LoadJobFile(const std::filesystem::path& file, const std::vector<std::string>& sets);

// The same for a spec that a program built. Its paths are absolute. Resolving twice changes nothing.
absl::StatusOr<v1::JobSpec> ResolveJob(v1::JobSpec spec);

}  // namespace muster
