// The layers of a block, and the dense feed-forward.
#include <ATen/ATen.h>

#include "worker/engine/model/layers.h"

namespace muster {
namespace {

// x + dropout(out_norm(branch(norm(x)) + bias)), with one or both norms. A block's tensor-parallel traffic is here, but
// for that of a norm over all heads.
class Residual : public Layer {
 public:
  Residual(const Scope& scope, std::unique_ptr<Branch> branch)
      : axis_(scope.axis()),
        norm_(scope.Inside(scope.layer.name + "_norm"), scope.model.norm),
        branch_(std::move(branch)),
        bias_(scope.Declare(Role::kOutputBias)),
        out_norm_(scope.Inside(scope.layer.name + "_out_norm"), scope.model.norm),
        dropout_(scope.DropoutAt(scope.layer.name + ".dropout", scope.model.dropout)) {}

  Result forward(const Stream& stream, const Pass& pass, RecomputeMode recompute) override {
    const StreamDropout drop(dropout_, pass, axis_);
    const auto [x, normed] = Enter(stream);
    const Saved make_input = [this, x] { return axis_.Gather(Enter({x}).normed); };
    const at::Tensor input = axis_.Gather(normed);
    Branch::Result inner = branch_->forward(input, pass, recompute);

    Result result{.output = axis_.Sum(inner.output)};
    // The input of the output's norm, once the sum has been waited for.
    const auto summed = out_norm_ ? std::make_shared<at::Tensor>() : nullptr;
    if (out_norm_) {
      result.output = std::move(result.output).Then([this, summed](const at::Tensor& y) {
        *summed = bias_ ? y.add_(bias_.value()) : y;
        return out_norm_.forward(*summed);
      });
    }
    if (const Weight bias = out_norm_ ? Weight() : bias_; bias || drop.drops()) {
      result.output = std::move(result.output).Then([x, drop, bias](const at::Tensor& y) { return drop(y, bias, x); });
    } else {
      result.addend = x;
    }
    result.backward = [this, x, drop, summed, input = Save(input, recompute, make_input),
                       backward = std::move(inner.backward)](const at::Tensor& dy, WeightGradients& gradients) {
      at::Tensor d_branch = drop(dy);
      if (out_norm_) d_branch = out_norm_.backward(d_branch.clone(), *summed, axis_.counts_stream(), gradients);
      if (bias_ && axis_.counts_stream()) AddBiasGradient(bias_, d_branch, gradients);
      const at::Tensor d_all = axis_.Gather(d_branch);
      // The branch's weight gradients are computed while its input's gradient is summed over the tensor ranks.
      WeightGradients behind_sum(/*deferred=*/true);
      Pending d_input = axis_.Sum(backward(d_all, input(), axis_.group().size() > 1 ? behind_sum : gradients));
      gradients.Add([work = std::move(behind_sum)]() mutable { work.RunDeferred(); });
      return std::move(d_input).Then([this, x, dy, &gradients](const at::Tensor& d_normed) {
        return norm_ ? norm_.backward(d_normed, x, axis_.counts_stream(), gradients, dy) : d_normed.add_(dy);
      });
    };
    return result;
  }

 private:
  Normalized Enter(const Stream& stream) const {
    if (norm_) return norm_.forward(stream);
    const at::Tensor x = stream.Sum();
    return {x, x};
  }

  TensorAxis axis_;
  Norm norm_;
  std::unique_ptr<Branch> branch_;
  Weight bias_;
  Norm out_norm_;
  DropoutSite dropout_;
};

// A norm on the stream itself.
class FinalNorm : public Layer {
 public:
  explicit FinalNorm(const Scope& scope) : axis_(scope.axis()), norm_(scope.Inside("final_norm"), scope.model.norm) {}

  Result forward(const Stream& stream, const Pass& /*pass*/, RecomputeMode /*recompute*/) override {
    const auto [x, normed] = norm_.forward(stream);
    return {.output = normed, .backward = [this, x](const at::Tensor& dy, WeightGradients& gradients) {
              return Pending(norm_.backward(dy, x, axis_.counts_stream(), gradients));
            }};
  }

 private:
  TensorAxis axis_;
  Norm norm_;
};

}  // namespace

std::unique_ptr<Layer> MakeResidual(const Scope& scope, std::unique_ptr<Branch> branch) {
  return std::make_unique<Residual>(scope, std::move(branch));
}

std::unique_ptr<Layer> MakeFinalNorm(const Scope& scope) { return std::make_unique<FinalNorm>(scope); }

FeedForward::FeedForward(const Scope& scope)
    : activation_(scope.model.activation),
      up_(Linear::ColumnParallel(scope, {"gate", "up"})),
      down_(Linear::RowParallel(scope, "down")) {}

Branch::Result FeedForward::Apply(const at::Tensor& x_TH, RecomputeMode recompute, const LinearRows& rows) const {
  const at::Tensor up_TW = up_.forward(x_TH, rows);
  const Saved activate = [this, up_TW] { return KernelsFor(up_TW).Activate(activation_, up_TW); };
  const at::Tensor active_TF = activate();
  return {.output = down_.forward(active_TF, rows),
          .backward = [this, up_TW, rows, active = Save(active_TF, recompute, activate)](
                          const at::Tensor& dy, const at::Tensor& x, WeightGradients& gradients) {
            const at::Tensor d_active = down_.backward(dy, active(), gradients, rows);
            return up_.backward(KernelsFor(dy).ActivateBackward(activation_, d_active, up_TW), x, gradients, rows);
          }};
}

}  // namespace muster
