// Weights and training state on disk, as sources of slices.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <stdexcept>

#include "absl/status/statusor.h"
#include "common/formats/weights_folder.h"
#include "muster/v1/state.pb.h"
#include "worker/engine/state/source.h"
#include "worker/engine/weights/tuned_weights.h"

namespace muster {

// Thrown by a checkpoint's source when a checksum fails. Any other error says nothing about the checkpoint.
class ChecksumError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct OpenedCheckpoint {
  v1::Manifest manifest;
  // Verifies the checksum of each slice that it reads from, and keeps retention away while it lives.
  std::unique_ptr<Source> source;
};

// Checks the manifest, and the size and header of each shard.
absl::StatusOr<OpenedCheckpoint> OpenCheckpoint(const std::filesystem::path& folder);

// A snapshot whose memory opens as `file`. It verifies the checksum of each slice that it reads from.
std::unique_ptr<Source> OpenSnapshot(const v1::Snapshot& snapshot, const std::filesystem::path& file);

// The weights that a job with no model.from starts with.
using SeededWeights = std::function<std::unique_ptr<Source>(const v1::JobSpec&)>;

// The weights of a resolved model's `from`, under Muster's names and as fp32. It reads only what is asked for, but all
// of a run's base, to compare its checksum. It has every tensor of the model, and none of the optimiser's. No source
// here may be read by two threads at once.
absl::StatusOr<std::unique_ptr<Source>> OpenWeights(const v1::ModelSpec& model, Adapters adapters = Adapters::kMerged,
                                                    const SeededWeights& seeded = {});
absl::StatusOr<std::unique_ptr<Source>> OpenWeights(const WeightsFolder& folder, const v1::ModelSpec& model,
                                                    Adapters adapters = Adapters::kMerged,
                                                    const SeededWeights& seeded = {});

Slice FromProto(const v1::Slice& slice);
v1::Slice ToProto(const Slice& slice);

}  // namespace muster
