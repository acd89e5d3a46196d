// Hands tensor work to `muster-engine tool`, so that this program never loads LibTorch.
#pragma once

#include "absl/status/statusor.h"
#include "muster/v1/tool.pb.h"

namespace muster::client {

// Blocks until the tool ends. An error in its response becomes the status.
absl::StatusOr<v1::ToolResponse> RunEngineTool(const v1::ToolRequest& request);

}  // namespace muster::client
