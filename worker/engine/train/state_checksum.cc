#include "worker/engine/train/state_checksum.h"

#include <ATen/ATen.h>

#include <cmath>
#include <vector>

#include "worker/engine/device/accelerator.h"
#include "worker/engine/device/host_copy.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/kernels/loops/loops.h"

namespace muster {
namespace {

// Keeps a sum over ranks within fp64. No power of two is a multiple of it.
constexpr int64_t kPrime = 2'147'483'647;

at::Tensor Stack(const std::vector<at::Tensor>& sums, c10::Device device) {
  // A stage may have nothing that trains.
  return sums.empty() ? at::empty({0}, at::TensorOptions(device).dtype(at::kLong)) : at::stack(sums);
}

at::Tensor BitsOfState(const Trainer& trainer, bool alone = false) {
  const auto bits_of = [&](const at::Tensor& x) {
    if (!alone || !x.is_cpu()) return KernelsFor(x).SumOfBits(x);
    return at::scalar_tensor(loops::SumOfBits(x.const_data_ptr<float>(), x.numel()), at::kLong);
  };
  std::vector<at::Tensor> sums;
  for (const Bucket& bucket : trainer.buckets()) {
    sums.push_back(bits_of(bucket.master()));
    for (const at::Tensor& state : bucket.optimizer_state()) sums.back().add_(bits_of(state));
  }
  return Stack(sums, trainer.state_device());
}

at::Tensor BitsOfWeights(const Trainer& trainer) {
  std::vector<at::Tensor> sums;
  for (const Bucket& bucket : trainer.buckets()) sums.push_back(bucket.BitsOfShard());
  return Stack(sums, trainer.device());
}

}  // namespace

void StateChecksum::Take(Trainer& trainer) {
  const AllCores all_cores(trainer.state_device().is_cpu() ? trainer.device() : at::kCPU);
  state_ = BitsOfState(trainer);
  weights_ = BitsOfWeights(trainer);
  spoiled_ = at::zeros({}, state_.options().dtype(at::kBool));
}

void StateChecksum::FollowUpdate(Trainer& trainer, const StepResult& result) {
  if (!result.state_bits.defined()) return;
  spoiled_ = spoiled_.logical_or(result.state_bits.select(1, 0).ne(state_).any());
  state_ = result.state_bits.select(1, 1);
  weights_ = BitsOfWeights(trainer);
}

at::Tensor StateChecksum::StateDiffers(const Trainer& trainer, bool alone) const {
  return BitsOfState(trainer, alone).ne(state_).any().logical_or(spoiled_).to(at::kFloat).view(1);
}

// Each rank adds all that it has gathered, and takes its own shard away once for each rank that has gathered that.
at::Tensor StateChecksum::Flags(Trainer& trainer) const {
  at::Tensor changed = BitsOfWeights(trainer).ne(weights_).any().logical_or(ToDevice(spoiled_, trainer.device()));
  if (const auto& frozen = trainer.frozen_digest()) changed.logical_or_(trainer.BitsOfFrozenWeights().ne(frozen->bits));
  if (trainer.optimizer().reduces_state())
    changed.logical_or_(ToDevice(StateDiffers(trainer), trainer.device())[0].ne(0));
  at::Tensor gathered = at::zeros({}, weights_.options());
  for (int64_t index = 0; const Bucket& bucket : trainer.buckets()) {
    if (const at::Tensor whole = bucket.BitsOfGathered(); whole.defined()) {
      gathered.add_(whole.remainder(kPrime)).sub_(weights_[index].remainder(kPrime), bucket.shards());
    }
    ++index;
  }
  return at::stack({changed.to(at::kDouble), gathered.remainder(kPrime).to(at::kDouble)});
}

bool StateChecksum::AreRaised(std::span<const double> sums) { return sums[0] > 0 || std::fmod(sums[1], kPrime) != 0; }

std::optional<Corruption> StateChecksum::FindCorruption(Trainer& trainer, bool thorough) const {
  Group& world = trainer.mesh().world();
  at::Tensor changed = Flags(trainer)[0];
  if (thorough) changed = changed + ToDevice(StateDiffers(trainer), trainer.device())[0];
  // One for each rank, and then a term that equal replicas bring to zero.
  std::vector<int64_t> terms(world.size() + 1);
  terms[world.index()] = world.ToHost(changed).item<double>() > 0 ? 1 : 0;
  const at::Tensor state = world.ToHost(state_.contiguous());
  for (int64_t index = 0; const Bucket& bucket : trainer.buckets()) {
    const Group& replicas = bucket.replicas();
    terms.back() += state[index++].item<int64_t>() % kPrime * (replicas.index() == 0 ? replicas.size() - 1 : -1);
  }
  terms = world.Sum(terms);
  const bool replicas_differ = terms.back() != 0;
  terms.pop_back();
  if (const std::vector<int> ranks = RanksAboveZero(terms); !ranks.empty()) {
    return Corruption{.message = c10::str("the state of rank", ranks.size() > 1 ? "s " : " ", c10::Join(", ", ranks),
                                          " changed in memory after step ", trainer.counters().step),
                      .suspects = ranks,
                      .confined = true};
  }
  return FindDrift(trainer, /*with_optimizer_state=*/replicas_differ);
}

bool FrozenWeightsDiffer(Trainer& trainer) {
  return trainer.frozen_digest() && !trainer.BitsOfFrozenWeights().equal(trainer.frozen_digest()->bits);
}

}  // namespace muster
