// From a job's numbered rows to one data rank's micro-batches.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <span>
#include <vector>

#include "common/model/batch_sizes.h"
#include "worker/engine/model/token_batch.h"
#include "worker/engine/parallel/mesh.h"
#include "worker/engine/train/samples.h"

namespace muster {

struct BatchShape {
  // The tokens in a row of documents.
  int64_t seq_len = 0;
  int64_t global_batch = 0;
  // Rows on average. It decides how many micro-batches there are.
  int64_t micro_batch = 0;
  // Set if a row may be longer than `seq_len`.
  int64_t longest_row = 0;
  // As in BatchSizes.
  int64_t ramp_from = 0;
  int64_t ramp_steps = 0;

  BatchSizes sizes() const { return {global_batch, ramp_from, ramp_steps}; }
};

// Every data rank gets equally many micro-batches.
struct Batch {
  int64_t cursor = 0;
  // For each micro-batch, its pieces.
  std::vector<std::vector<TokenBatch>> micro_batches;
  // How many each logical data rank has.
  int64_t logical_micro_batches = 0;
  // Of the whole global batch.
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t targets = 0;

  void MoveTo(c10::Device device);
};

// The global batch that starts at row `cursor`, in host memory. It is short where the source ends. It has the share
// of the data rank that is `rotation` further on. Context ranks balance their work for layers with that `window`.
Batch ReadBatch(const SampleSource& source, int64_t cursor, const BatchShape& shape, Mesh& mesh, int rotation = 0,
                int64_t window = 0);

// The rows of each piece of each of one logical data rank's micro-batches, as indexes into `lengths`. Tokens are
// balanced over the ranks, and then over a rank's pieces.
std::vector<std::vector<int64_t>> ShareRows(std::span<const int64_t> lengths, int64_t micro_batch, const Layout& layout,
                                            int data_rank);

// One unsupervised row that goes on from `first_position`, for decoding.
TokenBatch RowsOfTokens(std::span<const int32_t> tokens, int64_t first_position, c10::Device device);

}  // namespace muster
