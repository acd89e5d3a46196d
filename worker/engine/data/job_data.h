// The Dataset of a job: its corpora, and the order in which their records are used.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/job/kept_samples.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/data/corpus.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/data/sample_order.h"

namespace muster {

class JobData final : public Dataset {
 public:
  struct Place {
    // As data.skip numbers it.
    int64_t sample = 0;
    const Corpus* corpus = nullptr;
    // Passes that have been completed over that corpus.
    int64_t epoch = 0;
    int64_t record = 0;
  };

  // Is asked for the files of each entry, in order.
  using ListFiles = absl::FunctionRef<absl::StatusOr<std::vector<DataFile>>(const std::string& entry)>;

  static absl::StatusOr<std::unique_ptr<JobData>> Open(const v1::JobSpec& spec, DataUse use,
                                                       const PrepareOptions& options, ListFiles list_files);
  // With the files that the entries stand for now.
  static absl::StatusOr<std::unique_ptr<JobData>> Open(const v1::JobSpec& spec, DataUse use,
                                                       const PrepareOptions& options);

  JobData(std::shared_ptr<const std::vector<Corpus>> corpora, const v1::JobSpec& spec, DataUse use);

  std::optional<int64_t> size() const override { return size_; }
  std::optional<int64_t> length() const override { return size_ ? size_ : rows_for_tokens_; }
  Row ReadRow(int64_t cursor) const override;
  RowSize MeasureRow(int64_t cursor) const override;
  std::string fingerprint() const override;

  // Of the training data: what data.eval_fraction holds out of it.
  std::unique_ptr<JobData> HeldOut(const v1::JobSpec& spec) const;
  // Those that one pass over that corpus visits.
  int64_t CountRecords(size_t corpus) const;

  // Absent from size() on.
  std::optional<Place> Locate(int64_t cursor) const;
  const std::vector<Corpus>& corpora() const { return *corpora_; }

 private:
  std::shared_ptr<const std::vector<Corpus>> corpora_;
  // One for each corpus.
  std::vector<HeldOutSplit> splits_;
  bool is_held_out_ = false;
  Blend blend_;
  KeptSamples kept_;
  // Absent: records come in order.
  std::optional<uint64_t> shuffle_seed_;
  std::optional<int64_t> size_;
  std::optional<int64_t> rows_for_tokens_;
};

}  // namespace muster
