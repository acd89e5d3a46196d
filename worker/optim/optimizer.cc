#include "worker/optim/optimizer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

namespace muster {
namespace {

AdamTerms TermsFor(const OptimizerConfig& config, const UpdateInputs& inputs, const Parameter& parameter) {
  const double clip = config.clip_norm > 0 ? config.clip_norm / std::max(inputs.grad_norm, config.clip_norm) : 1;
  const auto correction = [&](double beta) {
    return config.bias_correction ? 1 - std::pow(beta, static_cast<double>(inputs.updates_before + 1)) : 1;
  };
  return {.grad_factor = clip / inputs.loss_scale,
          .beta1 = config.beta1,
          .beta2 = config.beta2,
          .correction1 = correction(config.beta1),
          .correction2 = correction(config.beta2),
          .eps = config.eps,
          .decay = parameter.decays ? config.weight_decay : 0};
}

// Collects scalars on their device, so that the host waits for them once.
class Sums {
 public:
  explicit Sums(size_t size) : size_(size) {}

  void AddSquares(size_t index, const at::Tensor& x) {
    indexes_.push_back(index);
    scalars_.push_back(KernelsFor(x).SumOfSquares(x));
  }

  std::vector<double> Read() const {
    std::vector<double> sums(size_);
    if (scalars_.empty()) return sums;
    const at::Tensor values = at::stack(scalars_).cpu();
    for (size_t i = 0; i < indexes_.size(); ++i) sums[indexes_[i]] += values.const_data_ptr<double>()[i];
    return sums;
  }

 private:
  size_t size_;
  std::vector<size_t> indexes_;
  std::vector<at::Tensor> scalars_;
};

}  // namespace

Optimizer::Optimizer(std::deque<Bucket>& buckets, const std::vector<Parameter>& logical) : buckets_(buckets) {
  for (const Parameter& parameter : logical) numbers_.emplace(parameter.slice.name, numbers_.size());
}

void Optimizer::ForEachPiece(const Bucket& bucket, const std::vector<Segment>& segments,
                             const std::function<void(const Segment&, const AdamState&)>& use) {
  std::vector<at::Tensor> grads;
  for (const Segment& segment : segments) grads.push_back(segment.In(bucket.shard_grad()));
  const auto use_piece = [&](size_t index, int64_t start, const at::Tensor& grad) {
    const auto in = [&](const at::Tensor& shard) { return segments[index].In(shard).narrow(0, start, grad.numel()); };
    use(segments[index],
        {.weight = in(bucket.master()), .grad = grad, .m = in(bucket.first_moment()), .v = in(bucket.second_moment())});
  };
  if (!bucket.offloads()) {
    for (size_t index = 0; index < grads.size(); ++index) use_piece(index, 0, grads[index]);
    return;
  }
  if (!downloads_) downloads_.emplace(bucket.shard_grad().device());
  downloads_->FollowCompute();
  downloads_->Read(grads, use_piece);
}

std::vector<double> Optimizer::GradientSquares() const {
  Sums sums(parameter_count());
  for (const Bucket& bucket : buckets_) {
    for (const Segment& segment : bucket.Owned()) sums.AddSquares(NumberOf(segment), segment.In(bucket.shard_grad()));
  }
  return sums.Read();
}

std::vector<double> Optimizer::TrustSquares(const OptimizerConfig& config, const UpdateInputs& inputs) {
  Sums sums(2 * parameter_count());
  for (const Bucket& bucket : buckets_) {
    ForEachPiece(bucket, bucket.Owned(), [&](const Segment& segment, const AdamState& state) {
      sums.AddSquares(2 * NumberOf(segment), state.weight);
      sums.AddSquares(2 * NumberOf(segment) + 1,
                      KernelsFor(state.weight).AdamDirection(state, TermsFor(config, inputs, *segment.parameter)));
    });
  }
  return sums.Read();
}

void Optimizer::Update(const OptimizerConfig& config, const UpdateInputs& inputs,
                       std::span<const double> trust_squares) {
  const double rate = config.rate.At(inputs.updates_before);
  for (Bucket& bucket : buckets_) {
    ForEachPiece(bucket, bucket.Held(), [&](const Segment& segment, const AdamState& state) {
      double trust = 1;
      if (config.lamb) {
        const std::span squares = trust_squares.subspan(2 * NumberOf(segment), 2);
        if (squares[0] > 0 && squares[1] > 0) trust = std::sqrt(squares[0] / squares[1]);
      }
      KernelsFor(state.weight).AdamUpdate(state, TermsFor(config, inputs, *segment.parameter), rate * trust);
    });
    bucket.PublishWeights();
  }
}

}  // namespace muster
