// What --best stands for.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/commands/command.h"

namespace muster::client {

// The path or URL of the checkpoint with the lowest evaluation loss. `run` is an output_dir or a job.
absl::StatusOr<std::string> LocateBestCheckpoint(const std::string& run, const CommonArguments& common);

}  // namespace muster::client
