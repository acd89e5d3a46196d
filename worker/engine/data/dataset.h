// A job's rows, as a pure function of the seed and the sample's number.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/remote.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/train/samples.h"

namespace muster {

// A row cannot be trusted now, but may be once the data has been opened again.
class UnverifiedRow : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Safe to read from several threads.
class Dataset {
 public:
  virtual ~Dataset() = default;

  // Rows that the job uses: those of train.epochs or of an evaluation. Absent when they never run out.
  virtual std::optional<int64_t> size() const = 0;
  // What train.epochs or train.tokens comes to, in rows. Absent when train.steps sets the length.
  virtual std::optional<int64_t> length() const = 0;

  // `cursor` counts the rows used so far: data.start_sample and data.skip are applied here. Throws on a token id
  // outside the vocabulary or a file that has changed, naming the file. REQUIRES: it is below size().
  virtual Row ReadRow(int64_t cursor) const = 0;
  virtual RowSize MeasureRow(int64_t cursor) const = 0;

  // Changes when the tokens do, and not when the files merely move.
  virtual std::string fingerprint() const = 0;
};

struct PrepareOptions {
  // Raw files are tokenised into this folder once, whichever process gets there first.
  std::filesystem::path cache_dir;
  JobMirrors mirrors;
  // Tokenising runs a thread on each of these cores. Empty: those that the process may use.
  std::vector<int> cpus;
  // Called several times a second on the caller's thread, also while another process does the work. False cancels.
  std::function<bool(int64_t bytes_done, int64_t bytes_total)> on_progress;
  // About how much text a thread takes at once.
  int64_t chunk_bytes = 1 << 18;
};

// Of a resolved job. INVALID_ARGUMENT: the data is at fault, so trying again cannot help.
absl::StatusOr<std::unique_ptr<Dataset>> OpenTrainData(const v1::JobSpec& spec, const PrepareOptions& options);
// data.eval, or what data.eval_fraction holds out, in file order and with each token a target at most once.
absl::StatusOr<std::unique_ptr<Dataset>> OpenEvalData(const v1::JobSpec& spec, const PrepareOptions& options);

// No row has more tokens.
int64_t LongestRow(const v1::JobSpec& spec);

// train.steps, or what train.epochs or train.tokens comes to.
int64_t TotalSteps(const v1::JobSpec& spec, const Dataset& train);

}  // namespace muster
