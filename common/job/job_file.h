// From a job file to a resolved JobSpec. Each `fetch` gives local mirrors of the URLs that a job names.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/remote.h"
#include "muster/v1/job.pb.h"

namespace muster {

// A job file, read once.
struct JobText {
  std::string text;
  // What messages call it.
  std::string source;
  std::string default_name;
  // Where its relative paths start.
  std::filesystem::path folder;
};

// "-" is standard input.
absl::StatusOr<JobText> ReadJobText(const std::filesystem::path& file);
// As LoadJobFile. A `variant` is one job of a sweep: it is added to the name, and is a folder in a given output_dir.
absl::StatusOr<v1::JobSpec> LoadJobText(const JobText& file, const std::vector<std::string>& sets, MirrorFetcher fetch,
                                        v1::JobSpec* given = nullptr, const std::string& variant = "");

// Reads YAML or JSON, applies each KEY=VALUE of `sets`, writes out the defaults and checks the result, files included.
// If its output_dir holds a run, or it forks from one, that run's values go before the defaults.
// INVALID_ARGUMENT has one line for each fault, with the file and line, the key, the value and the fix.
// `given` gets the keys that the job sets, or keeps from the run that it continues, before any default.
absl::StatusOr<v1::JobSpec> LoadJobFile(const std::filesystem::path& file, const std::vector<std::string>& sets,
                                        MirrorFetcher fetch = FetchNothing, v1::JobSpec* given = nullptr);

// The same for a spec that a program built. Its paths are absolute. Resolving twice changes nothing.
absl::StatusOr<v1::JobSpec> ResolveJob(v1::JobSpec spec, MirrorFetcher fetch = FetchNothing);

struct InferenceOptions {
  enum class Use { kContinue, kChat, kScore };

  // A checkpoint, an output_dir or a Hugging Face folder. Relative paths start at the current folder.
  std::string weights;
  // As model.base.
  std::string base;
  // With none, a run is scored on its own data.eval, or on what data.eval_fraction held out.
  std::vector<std::string> eval_files;
  std::vector<std::string> sets;
  Use use = Use::kContinue;
  // Of the run that `weights` names, the caller takes the checkpoint with the lowest evaluation loss.
  bool best = false;
};

// The spec that `eval` and `generate` work from: fp32 on one rank, with no output_dir or length.
// Unless it was set, resources.threads_per_rank is absent, which means every core.
absl::StatusOr<v1::JobSpec> ResolveForInference(const InferenceOptions& options, MirrorFetcher fetch = FetchNothing);

// The layout of a resolved job after each parallel.KEY=VALUE of `sets`, checked against the job. Touches no file.
absl::StatusOr<v1::ParallelSpec> AmendLayout(const v1::JobSpec& spec, const std::vector<std::string>& sets);

// A resolved job after each KEY=VALUE of `sets`, resolved again.
absl::StatusOr<v1::JobSpec> AmendJob(const v1::JobSpec& spec, const std::vector<std::string>& sets,
                                     MirrorFetcher fetch = FetchNothing);

// A new job that goes on from `checkpoint` of a resolved one, with each KEY=VALUE of `sets` applied. By default it is
// named after its parent and the step, with `attempt` added from 2 on, and its output_dir lies beside the parent's.
// ALREADY_EXISTS: that folder holds checkpoints.
absl::StatusOr<v1::JobSpec> ForkJob(v1::JobSpec parent, const std::string& checkpoint, int64_t step, int attempt,
                                    const std::vector<std::string>& sets, MirrorFetcher fetch = FetchNothing);

// The resolved job with whole local copies in place of its s3:// data, tokenizer and model.from, for a tool to read.
absl::StatusOr<v1::JobSpec> FetchRemoteInputs(v1::JobSpec spec, MirrorFetcher fetch,
                                              MirrorExtent extent = MirrorExtent::kWhole);

// CheckContinuation against the newest readable checkpoint in the job's output_dir, if there is one. True: that run is
// already complete.
absl::StatusOr<bool> CheckOutputDirContinues(const v1::JobSpec& spec, MirrorFetcher fetch = FetchNothing);

}  // namespace muster
