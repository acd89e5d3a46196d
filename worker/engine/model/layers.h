// The layers and branches that a model's description can list. Those of attention are in attention.h.
#pragma once

#include <memory>

#include "worker/engine/model/parts.h"

namespace muster {

// vocabulary.cc
std::unique_ptr<Layer> MakeEmbedding(const Scope& scope);
std::unique_ptr<Layer> MakeHead(const Scope& scope);
// experts.cc
std::unique_ptr<Branch> MakeMixtureOfExperts(const Scope& scope);
// residual.cc
std::unique_ptr<Layer> MakeResidual(const Scope& scope, std::unique_ptr<Branch> branch);
std::unique_ptr<Layer> MakeFinalNorm(const Scope& scope);

// down(activation(up x)), with a gate beside `up` if the activation is gated.
class FeedForward : public Branch {
 public:
  // In an expert's scope, it is all of this rank's experts.
  explicit FeedForward(const Scope& scope);

  Result forward(const at::Tensor& x_TH, const Pass& pass, RecomputeMode recompute) override {
    return Apply(x_TH, recompute, pass);
  }
  Result Apply(const at::Tensor& x_TH, RecomputeMode recompute, const LinearRows& rows) const;

 private:
  ActivationKind activation_;
  Linear up_;
  Linear down_;
};

}  // namespace muster
