#include "worker/engine/train/live_state.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <unordered_map>

#include "common/model/tuning.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/device/host_copy.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/kernels/random.h"

namespace muster {
namespace {

// The seeded initialiser, which holds every tensor whole without storing any.
class Initializer : public Source {
 public:
  Initializer(uint64_t seed, std::vector<Parameter> parameters) : seed_(seed), parameters_(std::move(parameters)) {
    for (const Parameter& parameter : parameters_) slices_.push_back(parameter.slice);
  }

  const std::vector<Slice>& slices() const override { return slices_; }

  void Read(size_t index, int64_t start, std::span<float> out) override {
    const Parameter& parameter = parameters_[index];
    const uint64_t key = RandomKey(seed_, parameter.slice.name);
    if (parameter.init_deviation > 0) return FillNormal(key, start, parameter.init_deviation, out);
    if (parameter.init_bound > 0) return FillUniform(key, start, parameter.init_bound, out);
    std::ranges::fill(out, parameter.init_mean);
  }

 private:
  uint64_t seed_;
  std::vector<Parameter> parameters_;
  std::vector<Slice> slices_;
};

// From the first of `sources` that has each element. Null ones are passed over.
void FillFrom(const std::vector<Source*>& sources, const std::vector<LiveSlice>& needs, const Mesh& mesh) {
  FillPlan plan(SlicesOf(needs));
  for (Source* source : sources) {
    if (source != nullptr) CopyPieces(plan.Take(source->slices()), *source, needs, mesh);
  }
  if (!plan.complete()) throw std::runtime_error("the weights to start from lack " + plan.FirstMissing());
}

// Reads the runs side by side into pinned memory, kCopyPiece elements at a time, and sends each to its place. So each
// byte crosses once, and none comes back.
void UploadPiece(const Piece& piece, Source& source, const at::Tensor& need, const Mesh& mesh) {
  Piece packed{.held = piece.held, .start = piece.start};
  // From the packed values to `need`.
  std::vector<Run> uploads;
  int64_t filled = 0;
  const auto send = [&] {
    mesh.Tick();
    const at::Tensor pinned = AllocatePinned(std::exchange(filled, 0), at::kFloat, need.device());
    CopyPiece(packed, source, pinned.mutable_data_ptr<float>());
    packed.runs.clear();
    for (const auto& [from, to, size] : std::exchange(uploads, {})) {
      need.narrow(0, to, size).copy_(pinned.narrow(0, from, size), /*non_blocking=*/true);
    }
  };
  for (const Run& run : piece.runs) {
    for (int64_t done = 0; done < run.size;) {
      const int64_t size = std::min(run.size - done, kCopyPiece - filled);
      packed.runs.push_back({.from = run.from + done, .to = filled, .size = size});
      if (uploads.empty() || uploads.back().to + uploads.back().size != run.to + done) {
        uploads.push_back({.from = filled, .to = run.to + done});
      }
      uploads.back().size += size;
      done += size;
      filled += size;
      if (filled == kCopyPiece) send();
    }
  }
  if (filled > 0) send();
}

std::vector<LiveSlice> Weights(const Trainer& trainer, Trainer::Part part) {
  std::vector<LiveSlice> weights = trainer.State(part);
  std::erase_if(weights, [](const LiveSlice& live) { return !IsWeight(live.slice); });
  return weights;
}

int64_t PlaceKey(const Slice& slice) {
  uint64_t key = slice.flat_start;
  for (const int64_t start : slice.box_start) key = RandomBits(key, start + 1);
  return static_cast<int64_t>(key | 1);
}

// Each rank shows which part of the parameter it holds and that part's hash.
Corruption Blame(Group& world, const std::string& name, const std::vector<LiveSlice>& weights) {
  const auto own = std::ranges::find_if(weights, [&](const LiveSlice& live) { return live.slice.name == name; });
  const std::vector<int64_t> shown =
      own == weights.end()
          ? std::vector<int64_t>{0, 0}
          : std::vector{PlaceKey(own->slice), KernelsFor(own->data).SumOfBits(own->data).item<int64_t>()};
  const at::Tensor all = world.AllGather(at::tensor(shown)).Wait();
  const int64_t* values = all.const_data_ptr<int64_t>();
  std::map<int64_t, std::map<int64_t, std::vector<int>>> ranks_by_place_and_hash;
  for (int rank = 0; rank < world.size(); ++rank) {
    ranks_by_place_and_hash[values[2 * rank]][values[2 * rank + 1]].push_back(rank);
  }
  for (const auto& [place, camps] : ranks_by_place_and_hash) {
    if (camps.size() < 2) continue;
    std::vector<std::vector<int>> by_size;
    for (const auto& [hash, ranks] : camps) by_size.push_back(ranks);
    std::ranges::stable_sort(by_size, {}, &std::vector<int>::size);
    Corruption drift{.message =
                         c10::str(name, " differs between rank ", by_size.front()[0], " and rank ", by_size.back()[0])};
    for (const std::vector<int>& camp : by_size) {
      if (camp.size() == by_size.front().size()) drift.suspects.insert(drift.suspects.end(), camp.begin(), camp.end());
    }
    return drift;
  }
  return {.message = name + " differs between its copies"};
}

}  // namespace

std::vector<Slice> SlicesOf(const std::vector<LiveSlice>& live) {
  std::vector<Slice> slices;
  for (const LiveSlice& one : live) slices.push_back(one.slice);
  return slices;
}

void CopyPieces(const std::vector<Piece>& pieces, Source& source, const std::vector<LiveSlice>& needs,
                const Mesh& mesh) {
  for (const Piece& piece : pieces) {
    mesh.Tick();
    const at::Tensor& data = needs[piece.need].data;
    if (data.is_cpu()) {
      CopyPiece(piece, source, data.mutable_data_ptr<float>());
    } else {
      UploadPiece(piece, source, data, mesh);
    }
  }
}

void CopyPieces(const std::vector<Piece>& pieces, const std::vector<LiveSlice>& held,
                const std::vector<LiveSlice>& needs, const Mesh& mesh) {
  for (const Piece& piece : pieces) {
    mesh.Tick();
    for (const auto& [from, to, size] : piece.runs) {
      needs[piece.need].data.narrow(0, to, size).copy_(held[piece.held].data.narrow(0, piece.start + from, size));
    }
  }
}

std::unique_ptr<Source> SeededSource(const Architecture& model, uint64_t seed) {
  return std::make_unique<Initializer>(seed, LogicalParameters(model));
}

void FillFrozenWeights(Trainer& trainer, Source* imported) {
  if (trainer.frozen_digest() || !trainer.config().model.tuning.freezes()) return;
  const AllCores all_cores(trainer.device());
  Initializer initializer(trainer.config().compute.seed,
                          LogicalParameters(trainer.config().model, /*trainable=*/false));
  FrozenDigest digest;
  // One at a time through fp32 in host memory, which is what sources hold.
  for (const LiveSlice& frozen : trainer.FrozenWeights()) {
    const bool in_place = frozen.data.is_cpu() && frozen.data.scalar_type() == at::kFloat;
    const at::Tensor wide = in_place ? frozen.data : at::empty(frozen.data.sizes(), at::kFloat);
    FillFrom({imported != nullptr ? imported : &initializer}, {{frozen.slice, wide}}, trainer.mesh());
    const uint64_t own = DigestOf(frozen.slice, wide.const_data_ptr<float>());
    if (frozen.first_copy) digest.of_first_copies += own;
    digest.disagreement += frozen.first_copy ? own * (frozen.copies - 1) : -own;
    if (!in_place) frozen.data.copy_(wide.to(frozen.data.scalar_type()));
  }
  digest.bits = trainer.BitsOfFrozenWeights();
  trainer.frozen_digest() = digest;
}

void FillInitialState(Trainer& trainer, Source* imported) {
  FillFrozenWeights(trainer, imported);
  const AllCores all_cores(trainer.device());
  std::vector<Parameter> moments;
  std::vector<Parameter> seeded;
  for (const Parameter& parameter : trainer.logical_parameters()) {
    if (imported == nullptr || IsAdapter(parameter.slice.name)) seeded.push_back(parameter);
    for (const std::string& prefix : trainer.optimizer().StatePrefixes()) {
      moments.push_back({.slice = WholeTensor(prefix + parameter.slice.name, parameter.slice.shape)});
    }
  }
  Initializer zeros(0, std::move(moments));
  Initializer initializer(trainer.config().compute.seed, std::move(seeded));
  FillFrom({&zeros, imported, &initializer}, trainer.State(Trainer::Part::kHeld), trainer.mesh());
  trainer.counters() = {.loss_scale = {trainer.config().optimizer.scaling.initial}};
  trainer.StateChanged();
}

std::optional<uint64_t> FrozenChecksum(Trainer& trainer) {
  const auto [own, disagreement, bits] = trainer.frozen_digest().value();
  const auto sums =
      trainer.mesh().world().Sum<int64_t>({static_cast<int64_t>(own), static_cast<int64_t>(disagreement)});
  return sums[1] == 0 ? std::optional<uint64_t>(sums[0]) : std::nullopt;
}

uint64_t WeightsDigest(Trainer& trainer) {
  uint64_t digest = 0;
  for (const LiveSlice& live : Weights(trainer, Trainer::Part::kOwned)) {
    trainer.mesh().Tick();
    digest += DigestOf(live.slice, live.data.cpu().const_data_ptr<float>());
  }
  return trainer.mesh().world().Sum<int64_t>({static_cast<int64_t>(digest)}).front();
}

// The first of n copies adds its hash n - 1 times and each other takes its own away, so equal copies sum to zero.
std::optional<Corruption> FindDrift(Trainer& trainer, bool with_optimizer_state) {
  std::vector<std::string> prefixes =
      with_optimizer_state ? trainer.optimizer().StatePrefixes() : std::vector<std::string>();
  prefixes.insert(prefixes.begin(), "");
  std::vector<std::string> names;
  std::unordered_map<std::string, int64_t> numbers;
  for (const std::string& prefix : prefixes) {
    for (const Parameter& parameter : trainer.logical_parameters()) {
      numbers.emplace(names.emplace_back(prefix + parameter.slice.name), std::ssize(numbers));
    }
  }
  const std::vector<LiveSlice> weights =
      with_optimizer_state ? trainer.State(Trainer::Part::kHeld) : Weights(trainer, Trainer::Part::kHeld);
  const at::Tensor terms = at::zeros({std::ssize(names)}, at::TensorOptions(trainer.state_device()).dtype(at::kLong));
  for (const LiveSlice& live : weights) {
    if (live.copies == 1) continue;
    terms[numbers.at(live.slice.name)].add_(KernelsFor(live.data).SumOfBits(live.data),
                                            live.first_copy ? live.copies - 1 : -1);
  }
  const at::Tensor differing = trainer.mesh().world().Sum(terms).nonzero();
  if (differing.numel() == 0) return std::nullopt;
  return Blame(trainer.mesh().world(), names[differing[0].item<int64_t>()], weights);
}

std::vector<int> RanksAboveZero(const std::vector<int64_t>& counts) {
  std::vector<int> ranks;
  for (int rank = 0; rank < counts.size(); ++rank) {
    if (counts[rank] > 0) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace muster
