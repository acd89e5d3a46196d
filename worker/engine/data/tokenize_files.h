// Tokenises raw files on several threads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/formats/data_files.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {

// Writes a TokenStore into the empty `folder`, holding a few chunks a thread in memory. Of several faults it reports
// the first in the files. It loads `tokenizer` if that is null. `on_progress` gets the bytes done, on the caller's
// thread; an error from it stops the work.
absl::Status TokenizeFiles(std::span<const DataFile> files, const v1::JobSpec& spec, const PrepareOptions& options,
                           std::unique_ptr<Tokenizer>& tokenizer, const std::filesystem::path& folder,
                           absl::FunctionRef<absl::Status(int64_t)> on_progress);

}  // namespace muster
