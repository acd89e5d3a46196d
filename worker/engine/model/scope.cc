#include "worker/engine/model/scope.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/model/tuning.h"
#include "worker/engine/kernels/random.h"

namespace muster {
namespace {

// With the dim that it is of.
std::pair<int, Share> OwnShare(const Scope& scope, const TensorSpec& tensor) {
  const Sharding sharding = ShardingIn(scope.mesh.layout(), tensor);
  const int dim = std::max(0, sharding.dim);
  const Group& ranks = scope.mesh.tensor();
  return {dim, ShareOf(tensor.shape[dim], sharding, ranks.size(), ranks.index())};
}

Parameter ParameterOf(const Scope& scope, const TensorSpec& tensor, int64_t expert) {
  Parameter parameter{.slice = WholeTensor(NumberedName(tensor.pattern, scope.block, expert), tensor.shape),
                      .role = tensor.role,
                      .block = scope.block,
                      .decays = tensor.shape.size() == 2,
                      .init_mean = tensor.role == Role::kGain && !scope.model.zero_centered_norms ? 1.0F : 0.0F};
  if (tensor.role == Role::kAdapterIn) parameter.init_bound = 1 / std::sqrt(static_cast<float>(tensor.shape[1]));
  if (parameter.decays && !IsAdapter(tensor.pattern))
    parameter.init_deviation = static_cast<float>(scope.model.init_std);
  if (tensor.role == Role::kResidualMatrix && scope.model.scale_residual_init) {
    parameter.init_deviation /= std::sqrt(2.0F * scope.model.layers);
  }

  const auto [dim, share] = OwnShare(scope, tensor);
  parameter.slice.box_start[dim] = share.start;
  parameter.slice.box_size[dim] = share.size;
  parameter.slice.flat_size = ElementCount(parameter.slice.box_size);
  parameter.copies = &scope.mesh.TensorNeighbours(share.copies);
  return parameter;
}

Weight DeclareStacked(const Scope& scope, const std::vector<const TensorSpec*>& tensors) {
  if (tensors.empty()) return {};
  Range experts{0, 1};
  if (tensors.front()->per_expert()) {
    experts.size = scope.model.moe.experts / scope.mesh.experts().size();
    experts.start = experts.size * scope.mesh.experts().index();
  }
  std::vector<Parameter> stacked;
  for (int64_t expert = experts.start; expert < experts.start + experts.size; ++expert) {
    for (const TensorSpec* tensor : tensors) stacked.push_back(ParameterOf(scope, *tensor, expert));
  }
  const bool trains = scope.Trains(*tensors.front());
  for (const TensorSpec* tensor : tensors) TORCH_CHECK(scope.Trains(*tensor) == trains, tensor->pattern, " is stacked");
  return scope.bucket_for(*tensors.front(), trains).Declare(stacked);
}

}  // namespace

Scope Scope::At(std::string other_prefix) const {
  Scope other = *this;
  other.prefix = std::move(other_prefix);
  return other;
}

DropoutSite Scope::DropoutAt(const std::string& name, double rate) const {
  return {.rate = rate, .key = RandomKey(compute.seed, NumberedName(prefix + name, block))};
}

const TensorSpec* Scope::Find(const std::string& name) const {
  const auto found = std::ranges::find(layer.tensors, prefix + name, &TensorSpec::pattern);
  return found == layer.tensors.end() || UseOf(model.tuning, *found, block) == TensorUse::kAbsent ? nullptr : &*found;
}

bool Scope::Trains(const TensorSpec& tensor) const { return UseOf(model.tuning, tensor, block) == TensorUse::kTrained; }

Range Scope::OwnRange(const TensorSpec& tensor, int dim) const {
  const auto [split_dim, share] = OwnShare(*this, tensor);
  return dim == split_dim ? Range{share.start, share.size} : Range{0, tensor.shape[dim]};
}

Weight Scope::Declare(const std::vector<std::string>& names) const {
  std::vector<const TensorSpec*> tensors;
  for (const std::string& name : names) {
    if (const TensorSpec* found = Find(name)) tensors.push_back(found);
  }
  return DeclareStacked(*this, tensors);
}

Weight Scope::Declare(Role role) const {
  std::vector<const TensorSpec*> tensors;
  for (const TensorSpec& tensor : layer.tensors) {
    if (tensor.role == role) tensors.push_back(&tensor);
  }
  return DeclareStacked(*this, tensors);
}

}  // namespace muster
