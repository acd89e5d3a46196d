#include "worker/model/parts.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "worker/kernels/random.h"

namespace muster {
namespace {

at::Tensor ByExpert(const at::Tensor& stacked, const ExpertRows& experts) {
  return stacked.unflatten(0, {std::max<int64_t>(1, std::ssize(experts)), -1});
}

void MultiplyRows(const at::Tensor& x_TK, const at::Tensor& by_GKN, const ExpertRows& experts,
                  const at::Tensor& out_TN) {
  if (experts.empty()) return KernelsFor(x_TK).Multiply(x_TK, by_GKN[0], out_TN, Write::kReplace);
  KernelsFor(x_TK).MultiplyGroups(x_TK, by_GKN, experts, out_TN);
}

}  // namespace

DropoutSite Scope::DropoutAt(const std::string& name, double rate) const {
  return {.rate = rate, .key = RandomKey(compute.seed, prefix + name)};
}

Parameter Scope::Matrix(const std::string& name, int64_t rows, int64_t columns) const {
  return {.slice = WholeTensor(prefix + name, {rows, columns}),
          .decays = true,
          .init_deviation = static_cast<float>(model.init_std),
          .copies = &mesh.tensor()};
}

Parameter Scope::ResidualMatrix(const std::string& name, int64_t rows, int64_t columns) const {
  Parameter matrix = Matrix(name, rows, columns);
  if (model.scale_residual_init) matrix.init_deviation /= std::sqrt(2.0F * model.layers);
  return matrix;
}

Parameter Scope::Vector(const std::string& name, int64_t size, float value) const {
  return {.slice = WholeTensor(prefix + name, {size}), .init_mean = value, .copies = &mesh.tensor()};
}

Parameter Split(Parameter parameter, int dim, Range range, Group* copies) {
  parameter.slice.box_start[dim] = range.start;
  parameter.slice.box_size[dim] = range.size;
  parameter.slice.flat_size = ElementCount(parameter.slice.box_size);
  parameter.copies = copies;
  return parameter;
}

Linear Linear::SplitByOutput(const Scope& scope, const std::vector<Output>& outputs, bool bias) {
  std::vector<Parameter> weights;
  std::vector<Parameter> biases;
  for (const auto& [name, size, own, copies] : outputs) {
    weights.push_back(Split(scope.Matrix(name + ".weight", size, scope.model.hidden), 0, own, copies));
    biases.push_back(Split(scope.Vector(name + ".bias", size, 0), 0, own, copies));
  }
  const Weight weight = scope.bucket->Declare(weights);
  return Linear(weight, bias ? scope.bucket->Declare(biases) : Weight());
}

Linear Linear::SplitByInput(const Scope& scope, const std::vector<std::string>& names, int64_t inputs) {
  std::vector<Parameter> weights;
  for (const std::string& name : names) {
    weights.push_back(
        Split(scope.ResidualMatrix(name + ".weight", scope.model.hidden, inputs), 1, scope.axis().Share(inputs)));
  }
  return Linear(scope.bucket->Declare(weights));
}

at::Tensor Linear::forward(const at::Tensor& x_TI, const ExpertRows& experts, const at::Tensor& into) const {
  const at::Tensor weight_GOI = ByExpert(weight_.value(), experts);
  const at::Tensor y_TO = into.defined() ? into : x_TI.new_empty({x_TI.size(0), weight_GOI.size(1)});
  MultiplyRows(x_TI, weight_GOI.mT(), experts, y_TO);
  return bias_ ? y_TO.add_(bias_.value()) : y_TO;
}

at::Tensor Linear::backward(const at::Tensor& dy_TO, const at::Tensor& x_TI, WeightGradients& gradients,
                            const ExpertRows& experts, const at::Tensor& into) const {
  gradients.Add([weight = weight_, dy_TO, x_TI, experts] {
    const auto [grad, write] = weight.WholeGrad();
    if (experts.empty()) return KernelsFor(grad).Multiply(dy_TO.t(), x_TI, grad, write);
    KernelsFor(grad).MultiplyWithinGroups(dy_TO, x_TI, experts, ByExpert(grad, experts), write);
  });
  if (bias_) AddBiasGradient(bias_, dy_TO, gradients);
  at::Tensor dx_TI = into.defined() ? into : x_TI.new_empty(x_TI.sizes());
  MultiplyRows(dy_TO, ByExpert(weight_.value(), experts), experts, dx_TI);
  return dx_TI;
}

Norm::Norm(const Scope& scope, NormKind kind, int64_t width)
    : kind_(kind), eps_(scope.model.norm_eps), gain_(scope.bucket->Declare({scope.Vector("weight", width, 1)})) {
  if (kind == NormKind::kLayer) shift_ = scope.bucket->Declare({scope.Vector("bias", width, 0)});
}

at::Tensor Norm::forward(const at::Tensor& x) const {
  return KernelsFor(x).Normalize(kind_, x, gain_.value(), shift_ ? shift_.value() : at::Tensor(), eps_);
}

at::Tensor Norm::backward(const at::Tensor& dy, const at::Tensor& x, bool counts, WeightGradients& gradients,
                          const at::Tensor& d_residual) const {
  const NormGradients found = KernelsFor(x).NormalizeBackward(kind_, dy, x, gain_.value(), eps_, d_residual);
  if (counts) {
    gradients.Add([this, gain = found.gain, shift = found.shift] {
      gain_.grad().add_(gain);
      if (shift_) shift_.grad().add_(shift);
    });
  }
  return dy;
}

void AddRowGradients(const Weight& table, const at::Tensor& index_T, const at::Tensor& dy_TH,
                     WeightGradients& gradients) {
  gradients.Add([=] { table.grad().index_add_(0, index_T, dy_TH.to(at::kFloat)); });
}

void AddBiasGradient(const Weight& bias, const at::Tensor& dy_TO, WeightGradients& gradients) {
  gradients.Add([bias, sum = dy_TO.sum(0, /*keepdim=*/false, at::kFloat)] { bias.grad().add_(sum); });
}

}  // namespace muster
