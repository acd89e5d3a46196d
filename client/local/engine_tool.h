// Hands tensor work to `muster-engine tool`, so that this program never loads LibTorch.
#pragma once

#include <unistd.h>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/commands/command.h"
#include "muster/v1/tool.pb.h"

namespace muster::client {

// A job file as a tool needs it: with a model, and its layout and precision settled for this machine.
absl::StatusOr<v1::JobSpec> LoadJobForTool(const JobFileArguments& job);

// Blocks until the tool ends, and kills it at `deadline`. An error in its response becomes the status. What it prints
// goes to the descriptor `output`.
absl::StatusOr<v1::ToolResponse> RunEngineTool(const v1::ToolRequest& request,
                                               absl::Time deadline = absl::InfiniteFuture(),
                                               int output = STDERR_FILENO);

}  // namespace muster::client
