// Writes a LoRA run's adapter as PEFT would.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/formats/weights_folder.h"
#include "worker/engine/state/source.h"
#include "worker/engine/weights/draft_folder.h"

namespace muster {

// `source` has the adapters apart, and `type` is that of safetensors. The configuration is written last. Returns how
// many parameters the file has.
absl::StatusOr<int64_t> WriteAdapter(const WeightsFolder& from, const OutsideFormat& format, Source& source,
                                     const std::string& type, DraftFolder& folder);

}  // namespace muster
