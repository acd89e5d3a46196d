// The ids at which a model's text ends, for `generate` and for an export's generation_config.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"

namespace muster {

// `of_turns`, then data.eod_id, then the `eos_token_id`s of generation_config.json and config.json in the folder
// `home`, which may be empty. Each is there once, and those outside the vocabulary are left out.
absl::StatusOr<std::vector<int32_t>> AllEndTokens(const std::vector<int32_t>& of_turns, const v1::DataSpec& data,
                                                  const std::filesystem::path& home, int vocab);

}  // namespace muster
