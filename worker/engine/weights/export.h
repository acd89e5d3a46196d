// Writes weights as a Hugging Face folder.
#pragma once

#include "absl/status/statusor.h"
#include "muster/v1/tool.pb.h"
#include "worker/engine/weights/open_weights.h"

namespace muster {

// Holds one block of one tensor at a time. On any error `to` is left as it was. An unset precision is that of the
// weights that the run began with, or fp32 for an adapter. An unset file size is 5 GB; a tensor above that size gets a
// file of its own. A bad path is INVALID_ARGUMENT.
absl::StatusOr<v1::ExportResult> Export(const v1::ExportRequest& request, const SeededWeights& seeded = {});

}  // namespace muster
