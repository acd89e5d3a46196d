// The pieces that layers are made of: linear maps, norms and dropout.
#pragma once

#include <optional>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/model/layer.h"
#include "worker/engine/model/linear.h"
#include "worker/engine/model/scope.h"

namespace muster {

// Over the last dim.
class Norm {
 public:
  // `eps` is the model's by default.
  Norm(const Scope& scope, NormKind kind, std::optional<double> eps = {});

  // False if the layer's spec has no such norm.
  explicit operator bool() const { return static_cast<bool>(gain_); }
  // What it multiplies by: its weight, or 1 plus that.
  at::Tensor Gain() const;

  at::Tensor forward(const at::Tensor& x) const;
  Normalized forward(const Stream& stream) const;
  // Turns `dy` into the input's gradient, plus `d_residual` if that is defined, and returns it. With `counts` false,
  // another tensor rank adds the same weight gradients, so this one does not.
  at::Tensor backward(const at::Tensor& dy, const at::Tensor& x, bool counts, WeightGradients& gradients,
                      const at::Tensor& d_residual = {}) const;

 private:
  NormKind kind_;
  double eps_;
  bool zero_centered_;
  Weight gain_;
  Weight shift_;
};

// For the tokens that one tensor rank holds of the stream.
class StreamDropout {
 public:
  StreamDropout(const DropoutSite& site, const Pass& pass, const TensorAxis& axis)
      : site_(pass.training ? site : DropoutSite()), ids_T_(axis.StreamPart(pass.rows.token_ids_T)) {}

  bool drops() const { return site_.rate > 0; }

  // residual + dropout(x + bias). With neither, it is its own backward.
  at::Tensor operator()(const at::Tensor& x_TH, const Weight& bias = {}, const at::Tensor& residual_TH = {}) const {
    return KernelsFor(x_TH).Dropout(site_, x_TH, ids_T_, bias ? bias.value() : at::Tensor(), residual_TH);
  }

 private:
  DropoutSite site_;
  at::Tensor ids_T_;
};

// Adds each row of `dy_TH` to the row of the table that `index_T` names.
void AddRowGradients(const Weight& table, const at::Tensor& index_T, const at::Tensor& dy_TH,
                     WeightGradients& gradients);

}  // namespace muster
