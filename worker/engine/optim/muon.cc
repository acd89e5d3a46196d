// Muon (Jordan et al., 2024), scaled so that AdamW's rate and decay carry over (Liu et al., 2025). The directions need
// whole matrices, so they are made before the step's all-reduce, and the update itself stays local.
//
// No elementwise operation here fuses a multiply with an add, so an element's bits do not depend on where shards end.
#include <ATen/ATen.h>
#include <ATen/ceil_div.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "worker/engine/device/accelerator.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/kernels/memory.h"
#include "worker/engine/optim/adam.h"
#include "worker/engine/parallel/matrix_exchange.h"

namespace muster {
namespace {

constexpr int kNewtonSchulzSteps = 5;
constexpr double kLinear = 3.4445, kCubic = -4.7750, kQuintic = 2.0315;
constexpr double kLeastNorm = 1e-7;
// About that of AdamW's updates.
constexpr double kUpdateRms = 0.2;

// out = a b, or out += a b, for a result that is symmetric. Little more than its upper half is computed.
void SymmetricGemm(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out, Write write) {
  const int64_t size = out.size(0),
                panel = std::max<int64_t>(at::round_up(size / 4, int64_t{48}), out.is_cpu() ? 96 : 1536);
  for (int64_t first = 0; first < size; first += panel) {
    const int64_t end = std::min(size, first + panel);
    const at::Tensor rows = out.slice(0, first, end);
    KernelsFor(out).Gemm(a.slice(0, first, end), b.slice(1, first), rows.slice(1, first), write);
    out.slice(0, end).slice(1, first, end).copy_(rows.slice(1, end).t());
  }
}

at::Tensor Orthogonalize(const at::Tensor& matrix) {
  const Kernels& kernels = KernelsFor(matrix);
  const at::Tensor wide = matrix.to(at::kFloat).flatten();
  const at::Tensor norm = kernels.SumsOfSquares(wide, std::array{Range{0, wide.numel()}})[0].sqrt();
  at::Tensor x = matrix / norm.clamp_min(kLeastNorm);
  const bool tall = x.size(0) > x.size(1);
  const int64_t side = std::min(x.size(0), x.size(1));
  const at::Tensor gram = x.new_empty({side, side});
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    SymmetricGemm(tall ? x.t() : x, tall ? x : x.t(), gram, Write::kReplace);
    const at::Tensor factor = gram * kCubic;
    SymmetricGemm(gram * kQuintic, gram, factor, Write::kAdd);
    at::Tensor next = x * kLinear;
    kernels.Gemm(tall ? x : factor, tall ? factor : x, next, Write::kAdd);
    x = std::move(next);
  }
  return x;
}

// The dearest first.
std::vector<Slice> MatricesAmong(const std::vector<Parameter>& parameters) {
  std::vector<Slice> matrices;
  for (const Parameter& parameter : parameters) {
    if (IsBlockMatrix(parameter.role)) matrices.push_back(parameter.slice);
  }
  std::ranges::stable_sort(matrices, std::greater(),
                           [](const Slice& matrix) { return OrthogonalizingMultiplications(matrix.shape); });
  return matrices;
}

class Muon : public AdamW {
 public:
  explicit Muon(const Setup& setup)
      : AdamW(setup), mesh_(setup.mesh), stage_(setup.mesh.stage_ranks()), matrices_(MatricesAmong(setup.of_stage())) {}

  // A matrix has only the first, as its momentum.
  size_t CountStates(const Bucket& bucket) const override { return HoldsMatrices(bucket) ? 1 : 2; }
  bool reduces_state() const override { return true; }

  at::Tensor ReductionTerms(const UpdateInputs& inputs,
                            const std::function<at::Tensor()>& all_gradient_squares) override {
    const double momentum = config().momentum;
    // Nesterov's step, from the momentum as it was before this gradient.
    const at::Tensor grad_factor =
        GradFactorOnDevice(inputs.loss_scale, all_gradient_squares()) * (1 - momentum * momentum);
    const auto give = [&](size_t index, const at::Tensor& into) {
      const auto& [bucket, segment] = owned_[index];
      const at::Tensor past = ToDevice(segment.In(bucket->optimizer_state()[0]), device());
      into.copy_(segment.In(bucket->shard_grad()).mul(grad_factor).add_(past * (momentum * momentum)));
    };
    const auto take = [&](size_t index, const at::Tensor& result) {
      const auto& [bucket, segment] = held_[index];
      const double scale = kUpdateRms * std::sqrt(static_cast<double>(std::ranges::max(segment.slice.shape)));
      const at::Tensor direction = result.to(at::kFloat) * scale;
      segment.In(directions_.at(bucket)).copy_(bucket->offloads() ? stage_.ToHost(direction) : direction);
    };
    const auto transform = [&](const at::Tensor& matrix) {
      mesh_.Tick();
      return Orthogonalize(matrix);
    };
    Exchange().Run({give, take, transform},
                   at::TensorOptions(device()).dtype(config().narrow_muon ? at::kBFloat16 : at::kFloat));
    return Optimizer::ReductionTerms(inputs, all_gradient_squares);
  }

 private:
  using BucketSegments = std::vector<std::pair<const Bucket*, Segment>>;

  static bool HoldsMatrices(const Bucket& bucket) { return IsBlockMatrix(bucket.parameters().front().role); }

  // Made anew with each connection, since a rank that has replaced another knows nothing of the rest.
  const MatrixExchange& Exchange() {
    if (exchange_ && connection_ == mesh_.connections()) return *exchange_;
    exchange_.reset();
    owned_.clear();
    held_.clear();
    std::vector<Slice> given, wanted;
    for (const Bucket& bucket : buckets()) {
      if (!HoldsMatrices(bucket)) continue;
      for (const Segment& segment : bucket.Owned()) given.push_back(owned_.emplace_back(&bucket, segment).second.slice);
      for (const Segment& segment : bucket.Held()) wanted.push_back(held_.emplace_back(&bucket, segment).second.slice);
      at::Tensor& direction = directions_[&bucket];
      if (!direction.defined()) direction = AllocateZeros(bucket.master().numel(), bucket.master().options());
    }
    connection_ = mesh_.connections();
    return exchange_.emplace(stage_, matrices_, given, wanted);
  }

  at::Tensor UpdateBucket(Bucket& bucket, const UpdateInputs& inputs, std::span<const double> reduced) override {
    if (!HoldsMatrices(bucket)) return AdamW::UpdateBucket(bucket, inputs, reduced);
    const AllCores all_cores(bucket.offloads() ? device() : at::kCPU);
    const at::Tensor &weights = bucket.master(), &momenta = bucket.optimizer_state()[0];
    const auto bits = [&] { return KernelsFor(weights).SumOfBits(weights) + KernelsFor(weights).SumOfBits(momenta); };
    const double lr = config().lr.At(inputs.updates_before), momentum = config().momentum;
    const double grad_factor = TermsFor(inputs).grad_factor * (1 - momentum);
    const at::Tensor before = bits();
    ForEachPiece(bucket, bucket.Held(), [&](const Segment& /*segment*/, Range range, const at::Tensor& grad) {
      const auto part = [&](const at::Tensor& shard) { return shard.narrow(0, range.start, range.size); };
      part(momenta).mul_(momentum).add_(grad * grad_factor);
      part(weights).mul_(1 - lr * config().weight_decay).sub_(part(directions_.at(&bucket)) * lr);
    });
    at::Tensor both = at::stack({before, bits()});
    bucket.PublishWeights();
    return both;
  }

  Mesh& mesh_;
  Group& stage_;
  std::vector<Slice> matrices_;
  // Of each shard, from the step's gradients until its update. They are no part of the state.
  std::map<const Bucket*, at::Tensor> directions_;
  BucketSegments owned_, held_;
  std::optional<MatrixExchange> exchange_;
  int64_t connection_ = 0;
};

}  // namespace

std::unique_ptr<Optimizer> MakeMuon(const Optimizer::Setup& setup) { return std::make_unique<Muon>(setup); }

}  // namespace muster
