// The attention branch of a block, with its heads shared out among the tensor ranks.
#pragma once

#include <memory>
#include <vector>

#include "worker/engine/model/parts.h"
#include "worker/engine/model/rotary.h"

namespace muster {

// Makes this rank's queries, keys and values.
class QkvProjection {
 public:
  // [T, X * D] each. Of one or two, the queries start the first, and the keys and then the values end the last.
  // Of more, those are the first three, and the rest is what the backward needs.
  using Outputs = std::vector<at::Tensor>;

  virtual ~QkvProjection() = default;
  virtual Outputs forward(const at::Tensor& x_TH, const Pass& pass) const = 0;
  // `d` has the shapes of `outputs`, and holds the gradients of the queries, keys and values.
  virtual at::Tensor backward(const Outputs& d, const Outputs& outputs, const at::Tensor& x_TH, const Pass& pass,
                              WeightGradients& gradients) const = 0;
};

// `rotary` is null with learned positions.
std::unique_ptr<Branch> MakeAttention(const Scope& scope, std::unique_ptr<QkvProjection> projection,
                                      std::shared_ptr<Rotary> rotary);
// Queries, keys and values all come from the input, in one GEMM.
std::unique_ptr<Branch> MakeSelfAttention(const Scope& scope, std::shared_ptr<Rotary> rotary);
std::unique_ptr<Branch> MakeLatentAttention(const Scope& scope, std::shared_ptr<Rotary> rotary);
std::unique_ptr<Branch> MakeTopQueryAttention(const Scope& scope, std::shared_ptr<Rotary> rotary);

}  // namespace muster
