// Which data rank computes which micro-batch when, so that fewer ranks can give the bits of more.
//
// A step's gradient is a sum of terms, added in order. A term is one logical rank's micro-batches, accumulated in
// order, or where ZeRO reduces each micro-batch, just one. The terms are laid end to end and cut into equal stretches,
// one for each rank (McNaughton, 1959). A term that is cut begins on the later rank, first thing, and that rank hands
// the unfinished sum to the one before, which ends with it.
#pragma once

#include <cstdint>
#include <vector>

#include "common/model/layout.h"

namespace muster {

class DataSchedule {
 public:
  // What a rank does in one pass. With too few micro-batches left, it is idle.
  struct Work {
    bool idle = true;
    // Of the micro-batch within its term.
    int64_t index = 0;
    // Before the pass it takes the sum from the next rank, or afterwards it hands it to the one before.
    bool takes_over = false;
    bool hands_over = false;
    bool ends_term = false;
  };

  struct MicroBatch {
    // -1 in an idle pass.
    int logical_rank = -1;
    int64_t index = 0;
  };

  // Each logical rank has `micro_batches`. REQUIRES: ranks <= logical_ranks.
  DataSchedule(int ranks, int logical_ranks, int64_t micro_batches, bool term_per_micro_batch);

  // The same on every rank.
  int64_t passes() const { return passes_; }
  Work At(int rank, int64_t pass) const;
  // Terms are numbered as they end: by pass, and then by rank.
  std::vector<MicroBatch> MicroBatchesOf(int rank) const;

 private:
  int ranks_;
  int logical_ranks_;
  int64_t term_length_;
  int64_t all_micro_batches_;
  int64_t passes_;
};

DataSchedule DataScheduleOf(const Layout& layout, int64_t micro_batches);

}  // namespace muster
