// Keeps the tokens of raw files, so that a node tokenises them once.
#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"
#include "proto/data/data_files.h"
#include "worker/data/dataset.h"
#include "worker/data/token_store.h"

namespace muster {

// An entry is a folder RECIPE-STATE. RECIPE hashes the paths and options, and STATE the files' sizes and times, so
// finding an entry reads no data. It is written under RECIPE.lock and renamed into place when whole, and it replaces
// the recipe's older entries. CANCELLED: options.on_progress said so.
absl::StatusOr<TokenStore> OpenCachedTokens(std::span<const DataFile> files, const v1::DataSpec& data,
                                            const PrepareOptions& options);

}  // namespace muster
