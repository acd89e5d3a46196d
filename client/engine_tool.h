// Hands tensor work to `muster-engine tool`, so that this program never loads LibTorch.
#pragma once

#include "absl/status/statusor.h"
#include "client/command.h"
#include "muster/v1/tool.pb.h"

namespace muster::client {

// A job file as a tool needs it: with a model, its layout settled for this machine, and its s3:// inputs fetched.
absl::StatusOr<v1::JobSpec> LoadJobForTool(const JobFileArguments& job);

// Blocks until the tool ends. An error in its response becomes the status.
absl::StatusOr<v1::ToolResponse> RunEngineTool(const v1::ToolRequest& request);

}  // namespace muster::client
