// Holds a job's data to the pin of its run: the files that the run began with, and hashes of what was in them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "muster/v1/folder.pb.h"
#include "worker/engine/data/job_data.h"

namespace muster {

struct OpenedData {
  std::unique_ptr<JobData> data;
  // What this node's files hold, with no block hashes.
  v1::PinnedData found;
  // Tells of files that the job's entries match now and that the pin leaves out. Empty if there are none.
  std::string left_out;
};

// An entry that `pinned` has stands for its pinned files, if those are still there. Any other is matched anew.
absl::StatusOr<OpenedData> OpenAsPinned(const v1::JobSpec& spec, DataUse use, const v1::PinnedData& pinned,
                                        const PrepareOptions& options);

bool HaveSameFiles(const v1::PinnedData& one, const v1::PinnedData& other);

// FAILED_PRECONDITION, naming the file, unless `opened` has the pinned tokens. From then on it verifies what it reads.
absl::Status HoldToPin(const v1::JobSpec& spec, DataUse use, const v1::InputPin& pin, OpenedData& opened);

// The pin of a job that starts with these data. It keeps the hashes of `earlier`, which is that of the run that the job
// continues, or empty. FAILED_PRECONDITION: `train` does not have the tokens of `earlier`.
absl::StatusOr<v1::InputPin> MakePin(const v1::JobSpec& spec, const OpenedData& train, const OpenedData& eval,
                                     const v1::InputPin& earlier);

bool IsHashed(const v1::InputPin& pin);

// Hashes the blocks that `pin` lacks, for as long as `go_on` says so of each block's size. It may read `pin` meanwhile.
void HashBlocks(v1::InputPin& pin, const JobMirrors& mirrors, absl::FunctionRef<bool(int64_t bytes)> go_on);

// Whether data.train or data.eval has other entries than when it was pinned.
bool NamesOtherFiles(const v1::DataSpec& data, const v1::InputPin& pin, const JobMirrors& mirrors);

}  // namespace muster
