// The RMS norm of queries or of keys.
#pragma once

#include "worker/engine/model/parts.h"

namespace muster {

// Over each head, or over all heads together, which the tensor ranks have shared out.
class QkNorm {
 public:
  // `heads` counts those of all ranks.
  QkNorm(const Scope& scope, int64_t heads);

  at::Tensor forward(const at::Tensor& x_TXD) const;
  // Turns `dy` into the input's gradient.
  void backward(const at::Tensor& dy_TXD, const at::Tensor& x_TXD, WeightGradients& gradients) const;

 private:
  bool SpansRanks() const { return all_heads_together_ && ranks_->size() > 1; }
  at::Tensor AsNormed(const at::Tensor& x_TXD) const { return all_heads_together_ ? x_TXD.flatten(1) : x_TXD; }
  // Of each row of this rank's columns, the sum over all ranks divided by all their columns.
  at::Tensor MeanOverRanks(const at::Tensor& x) const;

  Norm norm_;
  Weight gain_;
  double eps_;
  bool all_heads_together_;
  Group* ranks_;
  // A head that several ranks hold counts once for each.
  int64_t columns_of_all_ranks_;
};

}  // namespace muster
