// AdamW (Loshchilov and Hutter, 2019), which other optimisers build on.
#pragma once

#include "worker/engine/kernels/terms.h"
#include "worker/engine/optim/optimizer.h"

namespace muster {

class AdamW : public Optimizer {
 public:
  using Optimizer::Optimizer;

  std::vector<std::string> StatePrefixes() const override { return {"optimizer.m.", "optimizer.v."}; }

 protected:
  at::Tensor UpdateBucket(Bucket& bucket, const UpdateInputs& inputs, std::span<const double> reduced) override;

  AdamTerms TermsFor(const UpdateInputs& inputs) const;
  // Their `grad_factor`, from a norm that only the device knows.
  at::Tensor GradFactorOnDevice(double loss_scale, const at::Tensor& gradient_squares) const;

 private:
  // Multiplies the learning rate of one parameter.
  virtual double StepFactor(const Segment& /*segment*/, std::span<const double> /*reduced*/) const { return 1; }
};

}  // namespace muster
