#include "worker/engine/model/loss.h"

#include <ATen/ATen.h>

#include "worker/engine/device/host_copy.h"

namespace muster {
namespace {

at::Tensor DocumentOfEachTarget(const TokenBatch& rows) {
  return at::bucketize(rows.targets_N.to(at::kInt), rows.document_starts_D, /*out_int32=*/false, /*right=*/true) - 1;
}

// In fp64. Each row is two documents.
at::Tensor SumsOfAnswers(const at::Tensor& log_probs_N, const at::Tensor& document_N, const TokenBatch& rows) {
  const int64_t count = std::ssize(rows.rows);
  return log_probs_N.new_zeros({2 * count}, at::kDouble)
      .index_add_(0, document_N, log_probs_N.to(at::kDouble))
      .view({count, 2});
}

}  // namespace

Loss CrossEntropy() {
  return {.compute = [](const at::Tensor& log_probs_N, const TokenBatch& /*rows*/) {
    return LossValue{-log_probs_N.sum(at::kDouble).view(1), at::ones_like(log_probs_N)};
  }};
}

Loss PreferenceLoss(double beta) {
  const auto compute = [beta](const at::Tensor& log_probs_N, const TokenBatch& rows) {
    const at::Tensor document_N = DocumentOfEachTarget(rows);
    // Rounded as the reference's were, so that a model which has not moved has no margin.
    const at::Tensor gains_B2 = SumsOfAnswers(log_probs_N, document_N, rows).to(at::kFloat) - rows.reference_B2;
    const at::Tensor margin_B = beta * (gains_B2.select(1, 0) - gains_B2.select(1, 1)).to(at::kDouble);
    const at::Tensor pull_B = (beta * (-margin_B).sigmoid()).to(at::kFloat);
    return LossValue{at::stack({at::softplus(-margin_B), margin_B, (margin_B > 0).to(at::kDouble)}).sum(1),
                     at::stack({pull_B, -pull_B}, 1).flatten().index_select(0, document_N)};
  };
  return {.compute = compute, .sums = 3, .of_rows = true};
}

Loss AnswerScores(int64_t global_batch) {
  const auto compute = [global_batch](const at::Tensor& log_probs_N, const TokenBatch& rows) {
    const at::Tensor own_B2 = SumsOfAnswers(log_probs_N, DocumentOfEachTarget(rows), rows);
    const at::Tensor places_B = ToDevice(at::tensor(rows.rows), own_B2.device());
    return LossValue{own_B2.new_zeros({global_batch, 2}).index_add_(0, places_B, own_B2).flatten()};
  };
  return {.compute = compute, .sums = 2 * global_batch, .of_rows = true};
}

}  // namespace muster
