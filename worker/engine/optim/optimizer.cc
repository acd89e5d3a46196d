#include "worker/engine/optim/optimizer.h"

#include <ATen/ATen.h>

#include <array>

#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/kernels.h"

namespace muster {

void Squares::Add(const at::Tensor& x, std::span<const Range> ranges, std::span<const int64_t> indexes) {
  indexes_.insert(indexes_.end(), indexes.begin(), indexes.end());
  if (!ranges.empty()) sums_.push_back(KernelsFor(x).SumsOfSquares(x, ranges));
}

void Squares::Add(const at::Tensor& x, int64_t index) { Add(x, std::array{Range{0, x.numel()}}, std::array{index}); }

at::Tensor Squares::ByIndex(int64_t size, c10::Device device) const {
  if (sums_.empty()) return at::zeros({size, kSumBins}, at::TensorOptions(device).dtype(at::kDouble));
  return SumIntoBins(ToDevice(at::cat(sums_), device), ToDevice(at::tensor(indexes_), device), size);
}

Optimizer::Optimizer(const Setup& setup) : setup_(setup) {
  for (const Parameter& parameter : setup.logical) numbers_.emplace(parameter.slice.name, numbers_.size());
}

at::Tensor Optimizer::ReductionTerms(const UpdateInputs& /*inputs*/,
                                     const std::function<at::Tensor()>& /*all_gradient_squares*/) {
  return at::empty({0, kSumBins}, at::TensorOptions(device()).dtype(at::kDouble));
}

at::Tensor Optimizer::Update(const UpdateInputs& inputs, std::span<const double> reduced) {
  std::vector<at::Tensor> bits;
  for (Bucket& bucket : buckets()) bits.push_back(UpdateBucket(bucket, inputs, reduced));
  return bits.empty() ? at::Tensor() : at::stack(bits);
}

at::Tensor Optimizer::GradientSquares(bool by_parameter) const {
  Squares squares;
  for (const Bucket& bucket : buckets()) {
    std::vector<Range> ranges;
    std::vector<int64_t> numbers;
    for (const Segment& segment : bucket.OwnedByCell()) {
      ranges.push_back(segment.range());
      numbers.push_back(by_parameter ? NumberOf(segment) : 0);
    }
    squares.Add(bucket.shard_grad(), ranges, numbers);
  }
  return squares.ByIndex(by_parameter ? parameter_count() : 1, device());
}

void Optimizer::ForEachPiece(const Bucket& bucket, const std::vector<Segment>& segments,
                             const std::function<void(const Segment&, Range, const at::Tensor&)>& use) {
  std::vector<at::Tensor> grads;
  for (const Segment& segment : segments) grads.push_back(segment.In(bucket.shard_grad()));
  const auto use_piece = [&](size_t index, int64_t start, const at::Tensor& grad) {
    use(segments[index], {segments[index].offset + start, grad.numel()}, grad);
  };
  if (!bucket.offloads()) {
    for (size_t index = 0; index < grads.size(); ++index) use_piece(index, 0, grads[index]);
    return;
  }
  if (!downloads_) downloads_.emplace(device());
  downloads_->FollowCompute();
  downloads_->Read(grads, use_piece);
}

std::unique_ptr<Optimizer> MakeOptimizer(const Optimizer::Setup& setup) {
  if (setup.config.type == "adamw") return MakeAdamW(setup);
  if (setup.config.type == "lamb") return MakeLamb(setup);
  if (setup.config.type == "muon") return MakeMuon(setup);
  throw std::invalid_argument("optimizer.type: this engine has no optimiser " + setup.config.type);
}

}  // namespace muster
