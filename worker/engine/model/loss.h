// Losses. The head gives each supervised token's log-probability, and takes a weight for each on the way back. A loss
// is the function between the two.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "worker/engine/model/token_batch.h"

namespace muster {

struct LossValue {
  // In fp64: the loss, and then whatever else it reports.
  at::Tensor sums;
  // In fp32: minus the derivative of the loss by each log-probability.
  at::Tensor weights_N;
};

struct Loss {
  std::function<LossValue(const at::Tensor& log_probs_N, const TokenBatch& rows)> compute;
  // The length of LossValue::sums.
  int64_t sums = 1;
  // Otherwise it may be given any chunk of the targets, and is a mean over those. A loss of whole rows is a mean over
  // rows, and a head that trains computes the logits twice for it.
  bool of_rows = false;
};

Loss CrossEntropy();

// Direct preference optimisation (Rafailov et al., 2023). Its other sums are the reward margins, and how many of them
// are above zero.
Loss PreferenceLoss(double beta);

// For evaluation alone. The sums are the log-probabilities of the two answers of each of `global_batch` rows.
Loss AnswerScores(int64_t global_batch);

}  // namespace muster
