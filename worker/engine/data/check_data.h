// Tries a job's first rows as training would read them, so that a bad job fails at submit.
#pragma once

#include "absl/status/statusor.h"
#include "muster/v1/tool.pb.h"

namespace muster {

// Reads one chunk from each of a few files. INVALID_ARGUMENT: a row, a file or the chat template is at fault.
absl::StatusOr<v1::CheckDataResult> CheckData(const v1::CheckDataRequest& request);

}  // namespace muster
