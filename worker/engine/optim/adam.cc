#include "worker/engine/optim/adam.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "worker/engine/device/accelerator.h"
#include "worker/engine/kernels/kernels.h"

namespace muster {
namespace {

double DecayOf(const OptimizerConfig& config, const Segment& segment) {
  return segment.parameter->decays ? config.weight_decay : 0;
}

AdamState StateOf(const Bucket& bucket) {
  return {bucket.master(), bucket.shard_grad(), bucket.optimizer_state()[0], bucket.optimizer_state()[1]};
}

AdamState StateOf(const Bucket& bucket, Range range, const at::Tensor& grad) {
  AdamState piece = StateOf(bucket).Part(range);
  piece.grad = grad;
  return piece;
}

// You et al., 2020: AdamW with each tensor's step scaled by the trust ratio |weights| / |direction|.
class Lamb : public AdamW {
 public:
  using AdamW::AdamW;

  bool reduces_state() const override { return true; }

  // For each parameter, the sums of the squares of its weights and of its direction.
  at::Tensor ReductionTerms(const UpdateInputs& inputs,
                            const std::function<at::Tensor()>& all_gradient_squares) override {
    const AdamTerms terms = TermsFor(inputs);
    // The directions come from the clipped gradient, so its norm is needed first.
    at::Tensor grad_factor = GradFactorOnDevice(inputs.loss_scale, all_gradient_squares());
    Squares squares;
    for (const Bucket& bucket : buckets()) {
      grad_factor = grad_factor.to(bucket.master().device());
      ForEachPiece(bucket, bucket.OwnedByCell(), [&](const Segment& segment, Range range, const at::Tensor& grad) {
        const AdamState state = StateOf(bucket, range, grad);
        squares.Add(state.weight, 2 * NumberOf(segment));
        squares.Add(KernelsFor(state.weight).AdamDirection(state, terms, DecayOf(config(), segment), grad_factor),
                    2 * NumberOf(segment) + 1);
      });
    }
    return squares.ByIndex(2 * parameter_count(), device());
  }

 private:
  double StepFactor(const Segment& segment, std::span<const double> reduced) const override {
    const std::span squares = reduced.subspan(2 * NumberOf(segment), 2);
    return squares[0] > 0 && squares[1] > 0 ? std::sqrt(squares[0] / squares[1]) : 1;
  }
};

}  // namespace

AdamTerms AdamW::TermsFor(const UpdateInputs& inputs) const {
  const double limit = config().clip_norm, clip = limit > 0 ? limit / std::max(inputs.grad_norm, limit) : 1;
  const auto correction = [&](double beta) {
    return config().bias_correction ? 1 - std::pow(beta, static_cast<double>(inputs.updates_before + 1)) : 1;
  };
  return {.grad_factor = clip / inputs.loss_scale,
          .beta1 = config().beta1,
          .beta2 = config().beta2,
          .correction1 = correction(config().beta1),
          .correction2 = correction(config().beta2),
          .eps = config().eps};
}

at::Tensor AdamW::GradFactorOnDevice(double loss_scale, const at::Tensor& gradient_squares) const {
  const double limit = config().clip_norm;
  if (limit == 0) return at::full_like(gradient_squares, 1 / loss_scale);
  const at::Tensor norm = gradient_squares.sqrt() / loss_scale;
  return at::full_like(norm, limit) / norm.clamp_min(limit) / loss_scale;
}

at::Tensor AdamW::UpdateBucket(Bucket& bucket, const UpdateInputs& inputs, std::span<const double> reduced) {
  const AdamTerms terms = TermsFor(inputs);
  const auto run_of = [&, lr = config().lr.At(inputs.updates_before)](const Segment& segment, Range range) {
    return AdamRun{range, DecayOf(config(), segment), lr * StepFactor(segment, reduced)};
  };
  const Kernels& kernels = KernelsFor(bucket.master());
  if (bucket.offloads()) {
    const AllCores all_cores(device());
    at::Tensor bits = at::zeros({2}, at::kLong);
    ForEachPiece(bucket, bucket.Held(), [&](const Segment& segment, Range range, const at::Tensor& grad) {
      bits.add_(kernels.AdamUpdate(StateOf(bucket, range, grad), terms, std::array{run_of(segment, {0, range.size})},
                                   /*rounded=*/{}));
    });
    bucket.PublishWeights();
    return bits;
  }
  std::vector<AdamRun> runs;
  for (const Segment& segment : bucket.Held()) runs.push_back(run_of(segment, segment.range()));
  at::Tensor bits = kernels.AdamUpdate(StateOf(bucket), terms, runs, bucket.compute_copy());
  bucket.DropPending();
  return bits;
}

std::unique_ptr<Optimizer> MakeAdamW(const Optimizer::Setup& setup) { return std::make_unique<AdamW>(setup); }
std::unique_ptr<Optimizer> MakeLamb(const Optimizer::Setup& setup) { return std::make_unique<Lamb>(setup); }

}  // namespace muster
