// A valid job file in a folder of its own.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "muster/v1/state.pb.h"
#include "proto/checkpoint_folder.h"
#include "proto/job/job_file.h"
#include "proto/save_point.h"
#include "tests/support/scratch.h"

namespace muster {

inline constexpr std::string_view kSmallJob =
    "model: {layers: 4, hidden: 48, heads: 6, ffn: 96}\n"
    "data: {train: [input.txt], seq_len: 18}\n"
    "train: {steps: 10}\n";

class SmallJobFolder : public ScratchDir {
 public:
  SmallJobFolder() {
    Write("input.txt", std::string(1000, 'a'));
    Write("job.yaml", kSmallJob);
  }

  absl::StatusOr<v1::JobSpec> Load(const std::vector<std::string>& sets = {}) const {
    return LoadJobFile(path() / "job.yaml", sets);
  }

  // A marked checkpoint of this spec, with no tensors.
  std::filesystem::path WriteEmptyCheckpoint(const v1::JobSpec& spec, int step) const {
    v1::Manifest manifest;
    manifest.set_format_version(kCheckpointFormatVersion);
    *manifest.mutable_point() = v1::MakeSavePoint(1, step);
    *manifest.mutable_spec() = spec;
    manifest.mutable_state()->set_step(step);
    const std::filesystem::path folder = CheckpointPath(spec.output_dir(), manifest.point());
    Write(folder / kManifestFile, FormatManifest(manifest));
    Write(folder / kMarkerFile, "");
    return folder;
  }
};

}  // namespace muster
