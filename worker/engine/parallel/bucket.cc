#include "worker/engine/parallel/bucket.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/device/host_copy.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/kernels/memory.h"

namespace muster {
namespace {

// In elements. Matrix products are fastest on aligned operands.
constexpr int64_t kAlignment = 64;
// For each logical rank. With fewer ranks, shards are padded by less than one part in this.
constexpr int64_t kCellsARank = 8;

int64_t RoundUp(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

at::Tensor BitsOf(const at::Tensor& weights) { return KernelsFor(weights).SumOfBits(weights.view(at::kFloat)); }

}  // namespace

bool Weight::trainable() const { return bucket_->options_.trainable; }

at::Tensor Weight::value() const { return In(bucket_->weights_); }

at::Tensor Weight::grad() const {
  Bucket::Block& block = bucket_->blocks_[block_];
  if (!std::exchange(block.has_gradient, true)) bucket_->grad_.narrow(0, block.offset, block.size).zero_();
  return In(bucket_->grad_);
}

std::pair<at::Tensor, Write> Weight::WholeGrad() const {
  Bucket::Block& block = bucket_->blocks_[block_];
  if (block.has_gradient || ElementCount(shape_) < block.size) return {grad(), Write::kAdd};
  block.has_gradient = true;
  return {In(bucket_->grad_), Write::kReplace};
}

Weight Weight::Rows(int64_t first, int64_t count) const {
  Shape shape = shape_;
  shape[0] = count;
  return {bucket_, block_, offset_ + first * (ElementCount(shape_) / shape_[0]), shape};
}

Bucket::Bucket(const BucketOptions& options) : options_(options) {
  if (options_.holders.logical_shards == 1) options_.zero = 0;
}

Weight Bucket::Declare(const std::vector<Parameter>& stacked) {
  const std::string& name = stacked.front().slice.name;
  Shape shape = stacked.front().slice.box_size;
  shape[0] = 0;
  for (const Parameter& parameter : stacked) shape[0] += parameter.slice.box_size[0];
  if (const auto known = std::ranges::find(blocks_, name, &Block::first_name); known != blocks_.end()) {
    return {this, static_cast<size_t>(known - blocks_.begin()), known->offset, shape};
  }
  const int64_t start = declared_size_ = RoundUp(declared_size_, kAlignment);
  for (const Parameter& parameter : stacked) {
    parameters_.push_back(parameter);
    offsets_.push_back(declared_size_);
    declared_size_ += parameter.slice.flat_size;
  }
  blocks_.push_back({.first_name = name, .offset = start, .size = declared_size_ - start});
  return {this, blocks_.size() - 1, start, shape};
}

int64_t Bucket::cell_size() const {
  const int64_t cells = kCellsARank * options_.holders.logical_ranks();
  return RoundUp(std::max<int64_t>(declared_size_, 1), cells * kAlignment) / cells;
}

int64_t Bucket::shard_size() const {
  return RoundUp(declared_size_, cell_size() * shards() * replicas().size()) / shards();
}

std::vector<Segment> Bucket::SegmentsIn(int64_t start, int64_t end) const {
  std::vector<Segment> segments;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const int64_t offset = offsets_[i] - shard_start();
    const int64_t from = std::max(start, offset);
    const int64_t to = std::min(end, offset + parameters_[i].slice.flat_size);
    if (from < to)
      segments.push_back({&parameters_[i], SubSlice(parameters_[i].slice, from - offset, to - from), from});
  }
  return segments;
}

std::vector<Segment> Bucket::Held() const { return SegmentsIn(0, shard_size()); }

std::vector<Segment> Bucket::Owned() const {
  // Replicas share the work of norms, hashes and snapshots evenly.
  const Group& replica = *options_.holders.replica;
  std::vector<Segment> segments = SegmentsIn(shard_size() * replica.index() / replica.size(),
                                             shard_size() * (replica.index() + 1) / replica.size());
  std::erase_if(segments, [this](const Segment& segment) { return !IsFirstInReplica(segment); });
  return segments;
}

std::vector<Segment> Bucket::OwnedByCell() const {
  const int64_t cell = cell_size();
  std::vector<Segment> pieces;
  for (const Segment& segment : Owned()) {
    for (int64_t done = 0; done < segment.slice.flat_size; done += pieces.back().slice.flat_size) {
      const int64_t size = std::min(cell - (segment.offset + done) % cell, segment.slice.flat_size - done);
      pieces.push_back({segment.parameter, SubSlice(segment.slice, done, size), segment.offset + done});
    }
  }
  return pieces;
}

int Bucket::CountCopies(const Segment& segment) const {
  const Group* copies = segment.parameter->copies;
  return options_.holders.replica->size() * options_.tied->size() * (copies == nullptr ? 1 : copies->size());
}

bool Bucket::HoldsFirstCopy(const Segment& segment) const {
  return options_.holders.replica->index() == 0 && IsFirstInReplica(segment);
}

bool Bucket::IsFirstInReplica(const Segment& segment) const {
  const Group* copies = segment.parameter->copies;
  return options_.tied->index() == 0 && (copies == nullptr || copies->index() == 0);
}

void Bucket::AllocateWeights(at::Device device) {
  const auto compute = at::TensorOptions(device).dtype(options_.type);
  if (options_.zero < 3) weights_ = AllocateZeros(whole_size(), compute);
  shard_weights_ = options_.zero < 3 ? OwnPart(weights_) : AllocateZeros(shard_size(), compute);
  if (!options_.trainable) return;
  const auto master = compute.dtype(at::kFloat).device(options_.offload ? at::kCPU : device);
  // ZeRO 1 and 2 gather in place, and an aborted gather on a GPU may overwrite the rank's own part.
  const bool gathered_over = (options_.zero == 1 || options_.zero == 2) && !device.is_cpu();
  const bool shared = options_.type == at::kFloat && !options_.offload && !gathered_over;
  master_ = shared ? shard_weights_ : AllocateZeros(shard_size(), master);
}

void Bucket::AllocateForTraining(size_t state_tensors) {
  const auto fp32 = shard_weights_.options().dtype(at::kFloat);
  if (options_.zero < 2) grad_ = AllocateZeros(whole_size(), fp32);
  shard_grad_ = options_.zero < 2 ? OwnPart(grad_) : AllocateZeros(shard_size(), fp32);
  optimizer_state_.resize(state_tensors);
  for (at::Tensor& state : optimizer_state_) state = AllocateZeros(shard_size(), master_.options());
}

at::Tensor Bucket::compute_copy() const { return master_.is_same(shard_weights_) ? at::Tensor() : shard_weights_; }

at::Tensor Bucket::BitsOfShard() const { return BitsOf(shard_weights_); }

at::Tensor Bucket::BitsOfGathered() const { return gathered_ && options_.zero < 3 ? BitsOf(weights_) : at::Tensor(); }

void Bucket::PublishWeights() {
  if (options_.offload) {
    Upload(shard_weights_, master_);
  } else if (!master_.is_same(shard_weights_)) {
    shard_weights_.copy_(master_);
  }
  DropPending();
}

void Bucket::PrefetchWeights() {
  if (gathered_ || options_.zero == 0) return;
  if (options_.zero == 3) weights_ = AllocateScratch(whole_size(), shard_weights_.options());
  const Audit::Pause pause(options_.holders.shard->audit());
  gather_ = options_.holders.shard->AllGather(shard_weights_, weights_);
  gathered_ = true;
}

void Bucket::AcquireWeights() {
  PrefetchWeights();
  std::exchange(gather_, {}).Wait();
}

void Bucket::ReleaseWeights() {
  if (options_.zero < 3) return;
  weights_.reset();
  gathered_ = false;
}

void Bucket::ForgetGradient() {
  for (Block& block : blocks_) block.has_gradient = false;
}

// The padding between blocks too.
void Bucket::ZeroWhatHasNoGradient() {
  int64_t done = 0;
  for (const Block& block : blocks_) {
    if (!block.has_gradient) continue;
    if (done < block.offset) grad_.slice(0, done, block.offset).zero_();
    done = block.offset + block.size;
  }
  if (done < whole_size()) grad_.slice(0, done).zero_();
}

void Bucket::BeginStep(const BucketPasses& passes) {
  sum_.emplace(options_.holders, options_.zero, passes, grad_, shard_grad_);
  ForgetGradient();
}

void Bucket::OpenGradient() {
  const GradientSum::Start start = sum_.value().Open();
  if (options_.zero >= 2) grad_ = AllocateScratch(whole_size(), shard_grad_.options());
  if (start == GradientSum::Start::kGoOn) return;
  for (Block& block : blocks_) block.has_gradient = start == GradientSum::Start::kTakenOver;
}

bool Bucket::CloseGradient() {
  if (sum_.value().Sends()) ZeroWhatHasNoGradient();
  return sum_.value().Close(options_.zero >= 2 ? std::exchange(grad_, {}) : grad_);
}

void Bucket::FinishReduction() { sum_.value().Finish(); }

Pending Bucket::SumOverReplicas() { return sum_.value().SumOverReplicas(); }

Pending Bucket::SumOverTiedStages() { return options_.tied->AllReduce(shard_grad_); }

void Bucket::DropPending() {
  gather_ = {};
  sum_.reset();
  gathered_ = false;
  ReleaseWeights();
  if (options_.zero >= 2) grad_.reset();
}

}  // namespace muster
