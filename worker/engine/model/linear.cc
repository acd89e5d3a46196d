#include "worker/engine/model/linear.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "common/model/tuning.h"

namespace muster {
namespace {

at::Tensor ByExpert(const at::Tensor& stacked, const RowGroups& experts) {
  return stacked.unflatten(0, {experts ? experts.ends_G().numel() : 1, -1});
}

// Returns `into` if that is defined.
at::Tensor GemmRows(const at::Tensor& x_TK, const at::Tensor& by_GKN, const RowGroups& experts, at::Tensor into = {},
                    Write write = Write::kReplace) {
  if (experts) {
    at::Tensor out_TN = KernelsFor(x_TK).GroupedGemm(x_TK, by_GKN, experts);
    if (!into.defined()) return out_TN;
    return write == Write::kAdd ? into.add_(out_TN) : into.copy_(out_TN);
  }
  if (!into.defined()) into = x_TK.new_empty({x_TK.size(0), by_GKN.size(2)});
  KernelsFor(x_TK).Gemm(x_TK, by_GKN[0], into, write);
  return into;
}

at::Tensor ThroughMatrix(const at::Tensor& x_TI, const Weight& matrix, const RowGroups& experts,
                         const at::Tensor& into = {}, Write write = Write::kReplace) {
  return GemmRows(x_TI, ByExpert(matrix.value(), experts).mT(), experts, into, write);
}

at::Tensor BackThroughMatrix(const at::Tensor& dy_TO, const Weight& matrix, const RowGroups& experts,
                             const at::Tensor& into = {}, Write write = Write::kReplace) {
  return GemmRows(dy_TO, ByExpert(matrix.value(), experts), experts, into, write);
}

void AddMatrixGradient(const Weight& matrix, const at::Tensor& dy_TO, const at::Tensor& x_TI, const RowGroups& experts,
                       WeightGradients& gradients) {
  gradients.Add(matrix, [=] {
    const auto [grad, write] = matrix.WholeGrad();
    if (!experts) return KernelsFor(grad).Gemm(dy_TO.t(), x_TI, grad, write);
    KernelsFor(grad).GemmWithinGroups(dy_TO, x_TI, experts, ByExpert(grad, experts), write);
  });
}

bool Drops(const DropoutSite& site, const LinearRows& rows) { return site.rate > 0 && rows.ids_T.defined(); }

at::Tensor Dropped(const DropoutSite& site, const at::Tensor& x_TI, const LinearRows& rows) {
  return Drops(site, rows) ? KernelsFor(x_TI).Dropout(site, x_TI, rows.ids_T, {}, {}) : x_TI;
}

}  // namespace

Linear::Linear(const Weight& weight) : outputs_(weight.shape()[0]), matrices_{{weight, {0, outputs_}}} {}

std::vector<Linear::Part> Linear::DeclareParts(const Scope& scope, const std::vector<std::string>& names,
                                               const char* suffix) {
  std::vector<Part> parts;
  std::vector<std::string> run;
  Range outputs;
  const auto end_run = [&] {
    if (!run.empty()) parts.push_back({scope.Declare(std::exchange(run, {})), outputs});
    outputs = {outputs.start + outputs.size, 0};
  };
  for (const std::string& name : names) {
    const TensorSpec* tensor = scope.Find(name + suffix);
    if (tensor == nullptr) continue;
    if (!run.empty() && scope.Trains(*tensor) != scope.Trains(*scope.Find(run.back()))) end_run();
    run.push_back(name + suffix);
    outputs.size += scope.OwnRange(*tensor, 0).size;
  }
  end_run();
  return parts;
}

Linear Linear::WithoutBias(const Scope& scope, const std::vector<std::string>& names) {
  const Tuning& tuning = scope.model.tuning;
  Linear linear;
  linear.matrices_ = DeclareParts(scope, names, ".weight");
  linear.scale_ = tuning.scale;
  std::vector<std::string> ins;
  for (const std::string& name : names) ins.push_back(name + std::string(kAdapterIn));
  for (const std::string& name : names) {
    const TensorSpec* matrix = scope.Find(name + ".weight");
    if (matrix == nullptr) continue;
    const Range outputs{linear.outputs_, scope.OwnRange(*matrix, 0).size};
    linear.outputs_ += outputs.size;
    const std::string in = name + std::string(kAdapterIn);
    if (scope.Find(in) == nullptr) continue;
    if (tuning.dropout > 0 || linear.adapters_.empty()) {
      DropoutSite dropout = scope.DropoutAt(name + ".lora_dropout", tuning.dropout);
      dropout.first_column = scope.OwnRange(*matrix, 1).start;
      linear.adapters_.push_back({scope.Declare(tuning.dropout > 0 ? std::vector{in} : ins), {}, dropout});
    }
    linear.adapters_.back().outs.push_back({scope.Declare({name + std::string(kAdapterOut)}), outputs});
  }
  return linear;
}

Linear Linear::ColumnParallel(const Scope& scope, const std::vector<std::string>& names) {
  Linear linear = WithoutBias(scope, names);
  linear.biases_ = DeclareParts(scope, names, ".bias");
  return linear;
}

Linear Linear::RowParallel(const Scope& scope, const std::string& name) { return WithoutBias(scope, {name}); }

void Linear::AddToLastRows(const Weight& rows) {
  matrices_.push_back({rows, {outputs_ - rows.shape()[0], rows.shape()[0]}, Write::kAdd});
}

at::Tensor Linear::forward(const at::Tensor& x_TI, const LinearRows& rows, const at::Tensor& into) const {
  at::Tensor y_TO = into;
  if (matrices_.size() == 1) {
    y_TO = ThroughMatrix(x_TI, matrices_[0].weight, rows.experts, into);
  } else {
    if (!into.defined()) y_TO = x_TI.new_empty({x_TI.size(0), outputs_});
    for (const Part& part : matrices_) ThroughMatrix(x_TI, part.weight, rows.experts, part.Of(y_TO), part.write);
  }
  for (const Part& bias : biases_) bias.Of(y_TO).add_(bias.weight.value());
  for (const auto& [in, outs, dropout] : adapters_) {
    const at::Tensor inner_TW = ThroughMatrix(Dropped(dropout, x_TI, rows), in, rows.experts).mul_(scale_);
    const std::vector<at::Tensor> inners = inner_TW.chunk(std::ssize(outs), 1);
    for (size_t i = 0; i < outs.size(); ++i)
      ThroughMatrix(inners[i], outs[i].weight, rows.experts, outs[i].Of(y_TO), Write::kAdd);
  }
  return y_TO;
}

at::Tensor Linear::backward(const at::Tensor& dy_TO, const at::Tensor& x_TI, WeightGradients& gradients,
                            const LinearRows& rows, const at::Tensor& into) const {
  for (const Part& part : matrices_) AddMatrixGradient(part.weight, part.Of(dy_TO), x_TI, rows.experts, gradients);
  for (const Part& bias : biases_) AddBiasGradient(bias.weight, bias.Of(dy_TO), gradients);
  at::Tensor dx_TI = into;
  Write write = Write::kReplace;
  for (const Part& part : matrices_) {
    dx_TI = BackThroughMatrix(part.Of(dy_TO), part.weight, rows.experts, dx_TI, std::exchange(write, Write::kAdd));
  }
  for (const Adapter& adapter : adapters_) BackwardAdapter(adapter, dy_TO, x_TI, gradients, rows, dx_TI);
  return dx_TI;
}

// The narrow product in the middle is made again, which spares every layer from keeping it.
void Linear::BackwardAdapter(const Adapter& adapter, const at::Tensor& dy_TO, const at::Tensor& x_TI,
                             WeightGradients& gradients, const LinearRows& rows, const at::Tensor& dx_TI) const {
  const auto& [in, outs, dropout] = adapter;
  const at::Tensor kept_TI = Dropped(dropout, x_TI, rows);
  const at::Tensor inner_TW = ThroughMatrix(kept_TI, in, rows.experts).mul_(scale_);
  const at::Tensor d_inner_TW = at::empty_like(inner_TW);
  const std::vector<at::Tensor> inners = inner_TW.chunk(std::ssize(outs), 1),
                                d_inners = d_inner_TW.chunk(std::ssize(outs), 1);
  for (size_t i = 0; i < outs.size(); ++i) {
    BackThroughMatrix(outs[i].Of(dy_TO), outs[i].weight, rows.experts, d_inners[i]);
    AddMatrixGradient(outs[i].weight, outs[i].Of(dy_TO), inners[i], rows.experts, gradients);
  }
  d_inner_TW.mul_(scale_);
  AddMatrixGradient(in, d_inner_TW, kept_TI, rows.experts, gradients);
  if (Drops(dropout, rows)) {
    dx_TI.add_(Dropped(dropout, BackThroughMatrix(d_inner_TW, in, rows.experts), rows));
  } else {
    BackThroughMatrix(d_inner_TW, in, rows.experts, dx_TI, Write::kAdd);
  }
}

void AddBiasGradient(const Weight& bias, const at::Tensor& dy_TO, WeightGradients& gradients) {
  if (!bias.trainable()) return;
  gradients.Add([bias, sum = dy_TO.sum(0, /*keepdim=*/false, at::kFloat)] { bias.grad().add_(sum); });
}

}  // namespace muster
