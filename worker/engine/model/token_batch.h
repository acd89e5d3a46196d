// What the model is given: some rows of a batch, packed end to end into T tokens.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace muster {

class ContextShare;

// Tensors are int64 unless it says otherwise, on the model's device. layer.h has the legend for their suffixes.
struct TokenBatch {
  // Each one's place in the global batch.
  std::vector<int64_t> rows;
  // The few tokens after these are filler, since a piece is never empty and sequence parallelism needs equal shares.
  int64_t real_tokens = 0;
  // Of the whole global batch.
  int64_t batch_tokens = 0;
  // A shorter row has as much room in each expert as one of this length.
  int64_t seq_len = 0;

  at::Tensor tokens_T;
  at::Tensor positions_T;
  // Above every position.
  int64_t position_limit = 0;
  // Numbers each token within the whole run, for dropout.
  at::Tensor token_ids_T;

  // The token at which each row starts, then T. The filler counts as a row.
  std::vector<int64_t> row_starts;
  // Of each token's row.
  at::Tensor row_start_T;
  at::Tensor row_length_T;
  // Likewise for documents. Every row starts one.
  std::vector<int64_t> document_starts;
  // The same in int32.
  at::Tensor document_starts_D;
  // The position after the last of each token's document.
  at::Tensor document_end_T;

  // The supervised tokens, and what each is to predict.
  at::Tensor targets_N;
  at::Tensor labels_N;
  // Each token's place among those, or -1.
  at::Tensor target_T;
  // Only for DPO, in fp32: the reference's log-probabilities of each row's chosen and rejected answers.
  at::Tensor reference_B2;

  // Set if these are one context rank's tokens of a piece. Their starts of rows and documents then mean nothing.
  std::shared_ptr<ContextShare> context;

  int64_t tokens() const { return document_starts.back(); }
};

}  // namespace muster
