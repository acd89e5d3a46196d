// The attention branch of a block, with its heads shared out among the tensor ranks.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <utility>

#include "worker/kernels/attention.h"
#include "worker/model/parts.h"

namespace muster {

// The rotary angles, in a table that grows to the highest position seen.
class Rotary {
 public:
  explicit Rotary(const Architecture& model);

  // The cosines and sines, [T, head_dim / 2] in fp32.
  std::pair<at::Tensor, at::Tensor> AnglesOf(const Rows& rows);

 private:
  at::Tensor frequencies_J_;
  at::Tensor cos_PJ_;
  at::Tensor sin_PJ_;
};

class SelfAttention : public Branch {
 public:
  // `rotary` is null with learned positions. With `query_table`, the queries come from its row for each position
  // rather than from the input: PanGu's top query layer.
  SelfAttention(const Scope& scope, int layer, std::shared_ptr<Rotary> rotary, Weight query_table);

  Result forward(const at::Tensor& x_TH, const Pass& pass, Keep keep) override;

 private:
  // Queries, keys and values, each [T, heads, head_dim].
  using Qkv = std::array<at::Tensor, 3>;

  at::Tensor QueryInput(const Pass& pass) const;
  Qkv Project(const at::Tensor& x_TH, const Pass& pass) const;
  at::Tensor ProjectBackward(const Qkv& d, const at::Tensor& x_TH, const Pass& pass, WeightGradients& gradients) const;
  // The norms and the rotation.
  Qkv Prepare(Qkv qkv, const Pass& pass) const;
  Qkv PrepareBackward(Qkv d, const Qkv& projected, const Pass& pass, WeightGradients& gradients) const;
  Attended Mix(const Qkv& projected, const Pass& pass, bool with_backward) const;

  int layer_;
  int64_t all_heads_;
  int64_t head_dim_;
  Range heads_;
  Range kv_heads_;
  bool softmax_in_compute_type_;
  DropoutSite dropout_;
  std::shared_ptr<Rotary> rotary_;
  Weight query_table_;
  // With a query table the queries have their own map, and `projection_` makes only keys and values.
  Linear query_;
  Linear projection_;
  Linear out_;
  // For queries and keys.
  std::array<std::optional<Norm>, 2> head_norms_;
};

}  // namespace muster
