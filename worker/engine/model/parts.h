// The pieces that layers are made of: linear maps, norms and dropout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/model/layer.h"
#include "worker/engine/model/scope.h"

namespace muster {

// y = x W^T + b. Which of W's dims the tensor ranks split is a matter of its declaration alone. With RowGroups, W is
// the experts' matrices one below the other, and each row of x meets its own expert's.
class Linear {
 public:
  Linear() = default;
  explicit Linear(Weight weight, Weight bias = {}) : weight_(std::move(weight)), bias_(std::move(bias)) {}

  // Several maps of the same input side by side, as one GEMM.
  static Linear ColumnParallel(const Scope& scope, const std::vector<std::string>& names);
  // To the residual stream, as a partial sum. A bias is added after the sum, by the residual layer.
  static Linear RowParallel(const Scope& scope, const std::string& name);

  // The result of each goes to `into`, if that is defined. That is not for experts.
  at::Tensor forward(const at::Tensor& x_TI, const RowGroups& experts = {}, const at::Tensor& into = {}) const;
  at::Tensor backward(const at::Tensor& dy_TO, const at::Tensor& x_TI, WeightGradients& gradients,
                      const RowGroups& experts = {}, const at::Tensor& into = {}) const;

 private:
  Weight weight_;
  Weight bias_;
};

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

void AddBiasGradient(const Weight& bias, const at::Tensor& dy_TO, WeightGradients& gradients);

}  // namespace muster
