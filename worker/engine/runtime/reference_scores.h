// DPO's reference, as the log-probabilities that the run's first weights give each pair. They are pinned with the
// run's inputs, so no second model is held, and no recovery or change of layout computes them again.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/engine/data/job_data.h"
#include "worker/engine/train/trainer.h"

namespace muster {

// A view of one table, which has two floats for each record of the corpora, or NaN where no step has needed them yet.
class ReferenceScores {
 public:
  // Both must outlive it and its copies. An empty table gets its size.
  ReferenceScores(std::string* table, const JobData& data);

  PairScores At(int64_t cursor) const;
  // One cursor for each record in that range that has no scores.
  std::vector<int64_t> Missing(int64_t first, int64_t end) const;
  // All ranks call it, with the first weights in `trainer`.
  void Score(const std::vector<int64_t>& cursors, Trainer& trainer) const;

 private:
  int64_t RecordOf(int64_t cursor) const;
  PairScores OfRecord(int64_t record) const;

  std::string* table_;
  const JobData* data_;
  // Where each corpus's records start, and then their number.
  std::vector<int64_t> starts_ = {0};
};

}  // namespace muster
