#include "worker/model/residual.h"

#include <ATen/ATen.h>

namespace muster {

Residual::Residual(const Scope& scope, const std::string& name, std::unique_ptr<Branch> branch,
                   const std::string& bias_name)
    : axis_(scope.axis()),
      norm_(scope.Inside(name + "_norm"), scope.model.norm, scope.model.hidden),
      branch_(std::move(branch)),
      dropout_(scope.DropoutAt(name + ".dropout", scope.model.dropout)) {
  if (!bias_name.empty()) bias_ = scope.bucket->Declare({scope.Vector(bias_name, scope.model.hidden, 0)});
}

Layer::Result Residual::forward(const at::Tensor& x, const Pass& pass, Keep keep) {
  const auto drop = [site = pass.training ? dropout_ : DropoutSite(), ids = axis_.StreamPart(pass.rows.token_ids_T)](
                        const at::Tensor& y) { return Dropout(site, y, ids); };
  const Saved make_input = [this, x] { return axis_.Gather(norm_.forward(x)); };
  const at::Tensor input = make_input();
  Branch::Result inner = branch_->forward(input, pass, keep);

  Result result;
  result.output = axis_.Sum(inner.output).Then([this, x, drop](const at::Tensor& y) {
    return drop(bias_ ? y.add_(bias_.value()) : y).add_(x);
  });
  result.backward = [this, x, drop, input = Save(input, keep, make_input), backward = std::move(inner.backward)](
                        const at::Tensor& dy, WeightGradients& gradients) {
    const at::Tensor d_branch = drop(dy);
    if (bias_ && axis_.counts_stream()) AddBiasGradient(bias_, d_branch, gradients);
    const at::Tensor d_all = axis_.Gather(d_branch);
    return axis_.Sum(backward(d_all, input(), gradients)).Then([this, x, dy, &gradients](const at::Tensor& d_input) {
      return norm_.backward(d_input, x, axis_.counts_stream(), gradients).add_(dy);
    });
  };
  return result;
}

FinalNorm::FinalNorm(const Scope& scope)
    : axis_(scope.axis()),
      norm_({scope.model, scope.compute, scope.mesh, scope.bucket, "final_norm."}, scope.model.norm,
            scope.model.hidden) {}

Layer::Result FinalNorm::forward(const at::Tensor& x, const Pass& /*pass*/, Keep /*keep*/) {
  return {.output = norm_.forward(x), .backward = [this, x](const at::Tensor& dy, WeightGradients& gradients) {
            return Pending(norm_.backward(dy, x, axis_.counts_stream(), gradients));
          }};
}

FeedForward::FeedForward(const Scope& scope, int64_t width, bool bias) : activation_(scope.model.activation) {
  std::vector<Linear::Output> outputs = {{"up", width, scope.axis().Share(width)}};
  if (activation_ == ActivationKind::kSwiGlu) outputs.insert(outputs.begin(), {"gate", width, outputs.front().own});
  up_ = Linear::SplitByOutput(scope, outputs, bias);
  down_ = Linear::SplitByInput(scope, "down", width);
}

Branch::Result FeedForward::forward(const at::Tensor& x_TH, const Pass& /*pass*/, Keep keep) {
  const at::Tensor up_TW = up_.forward(x_TH);
  const Saved activate = [this, up_TW] { return Activate(activation_, up_TW); };
  const at::Tensor active_TF = activate();
  return {.output = down_.forward(active_TF),
          .backward = [this, up_TW, active = Save(active_TF, keep, activate)](const at::Tensor& dy, const at::Tensor& x,
                                                                              WeightGradients& gradients) {
            const at::Tensor d_active = down_.backward(dy, active(), gradients);
            return up_.backward(ActivateBackward(activation_, d_active, up_TW), x, gradients);
          }};
}

}  // namespace muster
