// Linear maps, whose weights may be frozen and may have low-rank adapters (Hu et al., 2021).
#pragma once

#include <string>
#include <vector>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/model/layer.h"
#include "worker/engine/model/scope.h"

namespace muster {

// What a map needs to know about the rows of its input.
struct LinearRows {
  LinearRows() = default;
  // One row for each of the pass's tokens.
  LinearRows(const Pass& pass)  // NOLINT(google-explicit-constructor)
      : ids_T(pass.training ? pass.rows.token_ids_T : at::Tensor()) {}

  // Each row's token, for the adapters' dropout. Without it nothing is dropped.
  at::Tensor ids_T;
  // If set, the weights are the experts' one below the other, and each row meets its own expert's.
  RowGroups experts;
};

// y = x W^T + b + s dropout(x) A^T B^T. Which of W's dims the tensor ranks split is a matter of its declaration alone.
class Linear {
 public:
  Linear() = default;
  explicit Linear(const Weight& weight);

  // Several maps of the same input side by side. They are one GEMM, unless only some of them are frozen.
  static Linear ColumnParallel(const Scope& scope, const std::vector<std::string>& names);
  // To the residual stream, as a partial sum. A bias is added after the sum, by the residual layer.
  static Linear RowParallel(const Scope& scope, const std::string& name);

  // Adds `rows` to the last rows of W.
  void AddToLastRows(const Weight& rows);

  // The result of each goes to `into`, if that is defined. That is not for experts.
  at::Tensor forward(const at::Tensor& x_TI, const LinearRows& rows, const at::Tensor& into = {}) const;
  at::Tensor backward(const at::Tensor& dy_TO, const at::Tensor& x_TI, WeightGradients& gradients,
                      const LinearRows& rows, const at::Tensor& into = {}) const;

 private:
  // A weight that gives some of the outputs.
  struct Part {
    Weight weight;
    Range outputs;
    Write write = Write::kReplace;

    at::Tensor Of(const at::Tensor& all_TO) const { return all_TO.narrow(1, outputs.start, outputs.size); }
  };
  // Without dropout, the maps' A matrices are stacked, so that their input is read once.
  struct Adapter {
    Weight in;
    std::vector<Part> outs;
    DropoutSite dropout;
  };

  static Linear WithoutBias(const Scope& scope, const std::vector<std::string>& names);
  static std::vector<Part> DeclareParts(const Scope& scope, const std::vector<std::string>& names, const char* suffix);
  void BackwardAdapter(const Adapter& adapter, const at::Tensor& dy_TO, const at::Tensor& x_TI,
                       WeightGradients& gradients, const LinearRows& rows, const at::Tensor& dx_TI) const;

  int64_t outputs_ = 0;
  std::vector<Part> matrices_;
  std::vector<Part> biases_;
  std::vector<Adapter> adapters_;
  double scale_ = 1;
};

void AddBiasGradient(const Weight& bias, const at::Tensor& dy_TO, WeightGradients& gradients);

}  // namespace muster
