#include "common/job/plan/estimate.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/formats/lora_targets.h"
#include "common/formats/plain_specs.h"
#include "common/job/check.h"
#include "common/model/schedule.h"

namespace muster {
namespace {

// A rank's share of some tensors, after the tensor and expert ranks have taken theirs.
struct Elements {
  double shared = 0;
  double experts = 0;
  // Of a unit's: the first stage has these already. Of a rank's: none.
  double tied = 0;
  // Of a rank's: those of the largest unit that ZeRO gathers at once.
  double largest_unit = 0;
  // Of `shared` and `experts`: those of blocks' matrices.
  double matrices = 0;
  // Of those matrices whole, and with all experts.
  double orthogonalizing_multiplications = 0;
  double largest_matrix = 0;

  double all() const { return shared + experts; }

  void Add(const Elements& unit, int count, bool with_tied) {
    const double own = unit.shared + (with_tied ? unit.tied : 0);
    shared += count * own;
    experts += count * unit.experts;
    largest_unit = std::max(largest_unit, own + unit.experts);
    matrices += count * unit.matrices;
    orthogonalizing_multiplications += count * unit.orthogonalizing_multiplications;
    largest_matrix = std::max(largest_matrix, unit.largest_matrix);
  }
};

struct KindElements {
  Elements trained;
  Elements frozen;

  // The share of the weights' gradients that is computed.
  double trained_share() const {
    const double trains = trained.all() + trained.tied;
    return trains / (trains + frozen.all() + frozen.tied);
  }
};

// What one pipeline rank holds and does for a token.
struct RankLoad {
  // Of each kind of unit.
  std::vector<int> blocks;
  bool scores = false;
  Elements trained;
  Elements frozen;
};

class LayoutCosts {
 public:
  LayoutCosts(const v1::JobSpec& spec, const ModelDescription& description, const UnitKinds& units,
              const v1::Plan::Layout& layout, const Hardware& hardware)
      : spec_(spec),
        model_(spec.model()),
        description_(description),
        units_(units),
        layout_(ToLayout(layout.parallel())),
        recompute_(ToRecomputeMode(layout.recompute())),
        hardware_(hardware),
        bytes_(PrecisionOn(spec, hardware.gpu) == v1::PRECISION_FP32 ? 4 : 2),
        speeds_(hardware.speeds.value_or(NominalSpeeds(spec, hardware.gpu))),
        muon_(spec.optimizer().type() == v1::OPTIMIZER_TYPE_MUON),
        replicas_(layout_.replicas().count),
        tensor_(layout_.tensor),
        tokens_((spec.has_dpo() ? 2.0 : 1.0) * layout.micro_batch() * spec.data().seq_len() / layout_.context),
        ranks_on_a_row_(layout_.context / std::gcd(layout_.context, layout.micro_batch())),
        micro_batches_(CountMicroBatches(spec, layout)),
        shards_(layout_.shards()),
        expert_shards_(std::gcd(shards_, replicas_ / layout_.expert)),
        zero_(shards_ > 1 ? layout_.zero : 0) {
    for (const UnitKind& kind : units.kinds) kind_elements_.push_back(ElementsOf(kind));
  }

  RankLoad LoadOf(int rank, const std::vector<int>& stage_starts) const {
    RankLoad load{.blocks = std::vector<int>(units_.kinds.size()), .scores = rank == layout_.pipeline - 1};
    for (size_t stage = rank; stage + 1 < stage_starts.size(); stage += layout_.pipeline) {
      for (int block = stage_starts[stage]; block < stage_starts[stage + 1]; ++block)
        ++load.blocks[units_.kind_of[block + 1]];
    }
    const auto add = [&](size_t kind, int count) {
      if (count == 0) return;
      load.trained.Add(kind_elements_[kind].trained, count, rank > 0);
      load.frozen.Add(kind_elements_[kind].frozen, count, rank > 0);
    };
    add(units_.kind_of.front(), rank == 0 ? 1 : 0);
    for (size_t kind = 0; kind < load.blocks.size(); ++kind) add(kind, load.blocks[kind]);
    add(units_.kind_of.back(), load.scores ? 1 : 0);
    return load;
  }

  v1::Plan::Memory MemoryOf(int rank, const RankLoad& load) const {
    const Elements& trained = load.trained;
    const double shard = ShardElements(trained);
    // A unit's gradient is open while the one before is reduced, which goes through a copy.
    const double reducing = (zero_ >= 2 ? 2 : 0) + (replicas_ > 1 ? 1 : 0);
    const bool separate_master = bytes_ != 4 || layout_.offload || (hardware_.gpu && (zero_ == 1 || zero_ == 2));
    v1::Plan::Memory memory;
    const double passing = shard + ShardElements(load.frozen) + 2 * (trained.largest_unit + load.frozen.largest_unit);
    memory.set_weights(Whole(bytes_ * std::lerp(passing, trained.all() + load.frozen.all(), GatheredOnce(load))));
    memory.set_gradients(Whole(4 * ((zero_ >= 2 ? shard : trained.all()) + reducing * trained.largest_unit)));
    memory.set_optimizer(Whole((separate_master ? 12 : 8) * shard));
    // Muon's directions take the place of second moments, and it orthogonalises once the activations are gone.
    memory.set_activations(
        Whole(std::max(ActivationBytes(rank, load), muon_ ? 8 * bytes_ * trained.largest_matrix : 0)));
    memory.set_total(memory.weights() + memory.gradients() + memory.activations() +
                     (layout_.offload && hardware_.gpu ? 0 : memory.optimizer()));
    const double owned = (trained.shared + trained.experts * layout_.expert) / replicas_;
    const double state_bytes = muon_ ? 12 - 4 * trained.matrices / std::max(trained.all(), 1.0) : 12;
    memory.set_snapshots(Whole(state_bytes * owned * (hardware_.nodes > 1 ? 4 : 2)));
    return memory;
  }

  double Bubble() const { return BubbleOverWork(layout_, micro_batches_); }

  struct Work {
    StepCosts seconds;
    double traffic_bytes = 0;
  };

  Work WorkOf(const RankLoad& load) const {
    // The passes through a block that move its input or its gradient.
    const auto passes = [&](size_t kind) {
      return !units_.kinds[kind].has_backward ? 1 : recompute_ == RecomputeMode::kFull ? 3 : 2;
    };
    const auto multiplications = [&](const UnitSpec& block, size_t kind) {
      const double gemms =
          block.Sum(&LayerSpec::multiplications) + (tensor_ - 1) * block.Sum(&LayerSpec::replicated_multiplications);
      const int attending = !units_.kinds[kind].has_backward ? 1 : recompute_ == RecomputeMode::kNone ? 3 : 4;
      return (passes(kind) + kind_elements_[kind].trained_share()) * gemms +
             attending * block.AttentionMultiplications(spec_.data().seq_len());
    };
    const double head = (2 + kind_elements_[units_.kind_of.back()].trained_share()) *
                        description_.head.Sum(&LayerSpec::multiplications);
    const double flops = 2 * (tokens_ + speeds_.half_speed_tokens()) / tensor_ *
                         (OverBlocks(load, multiplications) + (load.scores ? head : 0));
    const double block_passes = OverBlocks(load, [&](const UnitSpec& /*block*/, size_t kind) { return passes(kind); });
    const double routes = OverBlocks(
        load, [&](const UnitSpec& block, size_t kind) { return passes(kind) * block.Sum(&LayerSpec::routes); });

    const bool in_lockstep = layout_.tensor * ranks_on_a_row_ * layout_.expert > 1;
    Work work{.seconds = {.passes = micro_batches_ * flops / speeds_.flops() * (in_lockstep ? speeds_.lockstep() : 1)}};
    // `span` is how many neighbouring ranks the group lies among. A CPU moves bytes with the cores that compute.
    const auto send = [&](double bytes, double collectives, double span, bool overlaps) {
      if (bytes == 0) return;
      const double speed = span <= hardware_.slots_per_node ? speeds_.within_node() : speeds_.between_nodes();
      work.traffic_bytes += bytes;
      work.seconds.traffic += (overlaps && hardware_.gpu ? 0.5 : 1) * (bytes / speed + collectives * speeds_.latency());
    };
    const double stream = micro_batches_ * tokens_ * model_.hidden() * bytes_, stage_ranks = tensor_ * replicas_;
    const double visits = micro_batches_ * block_passes;
    send(2 * block_passes * 2 * Others(tensor_) * stream, 4 * visits, tensor_, false);
    send(2 * routes * Others(layout_.expert) * stream, 3 * visits, tensor_ * layout_.expert, false);
    // Keys are fetched in each pass, and their gradients go back.
    const auto fetched = [&](const UnitSpec& block, size_t kind) {
      return (passes(kind) + (units_.kinds[kind].has_backward ? 1 : 0)) * FetchedKeyBytes(block, /*at_once=*/false);
    };
    send(micro_batches_ * OverBlocks(load, fetched), 1.5 * visits * std::min(model_.kv_heads(), 2 * layout_.context),
         tensor_ * layout_.context, true);
    send(layout_.pipeline > 1 ? 2 * layout_.virtual_stages * stream / StreamShares() : 0,
         2.0 * layout_.virtual_stages * micro_batches_, stage_ranks * layout_.pipeline, true);
    work.seconds.bubble = work.seconds.all() * Bubble();

    const auto spread = [&](const Elements& of) {
      return of.shared * Others(shards_) + of.experts * Others(expert_shards_);
    };
    const double units = std::reduce(load.blocks.begin(), load.blocks.end()) + 2;
    const double reductions = zero_ >= 2 ? micro_batches_ : 1;
    const double gathers = std::lerp(2.0 * micro_batches_, 1.0, GatheredOnce(load));
    send(spread(load.frozen) * bytes_ * 2 * micro_batches_ * (1 - GatheredOnce(load)), units * gathers,
         tensor_ * shards_, true);
    send(spread(load.trained) * (4 * reductions + bytes_ * gathers), units * (reductions + gathers), tensor_ * shards_,
         true);
    send(8 * (load.trained.shared / shards_ * Others(1.0 * replicas_ / shards_) +
              load.trained.experts / expert_shards_ * Others(1.0 * replicas_ / layout_.expert / expert_shards_)),
         2 * units, stage_ranks, true);
    work.seconds.update =
        ShardElements(load.trained) / (layout_.offload ? speeds_.offloaded_updates() : speeds_.updates());
    if (muon_) {
      work.seconds.orthogonalizing =
          2 * load.trained.orthogonalizing_multiplications / stage_ranks / speeds_.orthogonalizing_flops();
      send(bytes_ * load.trained.matrices * (1.0 / replicas_ + 1.0 / shards_) * Others(stage_ranks), 2 * units,
           stage_ranks, true);
    }
    return work;
  }

 private:
  static int64_t Whole(double bytes) { return std::llround(std::min(bytes, 1e18)); }
  // The share of a tensor that each of `ranks` sends in one round of a ring.
  static double Others(double ranks) { return (ranks - 1) / ranks; }

  // The first tensor rank's share, which is the largest.
  double Own(int64_t size, Sharding sharding) const {
    return static_cast<double>(ShareOf(size, sharding, layout_.tensor, 0).size);
  }
  KindElements ElementsOf(const UnitKind& unit) const {
    KindElements all;
    auto use = unit.uses.begin();
    for (const LayerSpec& layer : unit.spec->layers) {
      for (const TensorSpec& tensor : layer.tensors) {
        const TensorUse used = *use++;
        if (used == TensorUse::kAbsent) continue;
        const Sharding sharding = ShardingIn(layout_, tensor);
        const int64_t size = tensor.shape[std::max(0, sharding.dim)];
        const double share = tensor.elements() / static_cast<double>(size) * Own(size, sharding);
        Elements& own = used == TensorUse::kTrained ? all.trained : all.frozen;
        const double copies = tensor.per_expert() ? static_cast<double>(description_.experts) : 1;
        if (IsBlockMatrix(tensor.role)) {
          own.matrices += share * (tensor.per_expert() ? copies / layout_.expert : 1);
          own.orthogonalizing_multiplications += copies * OrthogonalizingMultiplications(tensor.shape);
          own.largest_matrix = std::max(own.largest_matrix, tensor.elements());
        }
        if (tensor.per_expert()) {
          own.experts += share * copies / layout_.expert;
        } else {
          (tensor.tied ? own.tied : own.shared) += share;
        }
      }
    }
    return all;
  }
  template <typename Cost>
  double OverBlocks(const RankLoad& load, const Cost& cost) const {
    double sum = 0;
    for (size_t kind = 0; kind < load.blocks.size(); ++kind) {
      if (load.blocks[kind] > 0) sum += load.blocks[kind] * cost(*units_.kinds[kind].spec, kind);
    }
    return sum;
  }
  double StreamShares() const { return layout_.sequence ? tensor_ : 1; }
  // The share of the weights that stay whole through a step.
  double GatheredOnce(const RankLoad& load) const {
    const double all = load.trained.all() + load.frozen.all();
    return zero_ < 3 ? 1 : std::min(1.0, static_cast<double>(layout_.keep_gathered) / std::max(all, 1.0));
  }
  double ShardElements(const Elements& held) const { return held.shared / shards_ + held.experts / expert_shards_; }

  // Of other context ranks, for one micro-batch: in all, or of the heads that are fetched together. A rank has the
  // earliest and the latest of its rows' tokens, and so needs about three quarters of the others'.
  double FetchedKeyBytes(const UnitSpec& block, bool at_once) const {
    double bytes = 0;
    for (const LayerSpec& layer : block.layers) {
      if (layer.kv_heads == 0) continue;
      double tokens = 0.75 * (ranks_on_a_row_ - 1) * tokens_;
      if (layer.window > 0) tokens = std::min(tokens, 4.0 * static_cast<double>(layer.window));
      const double heads = Own(layer.kv_heads, {.dim = 0, .head_size = 1});
      bytes += bytes_ * tokens * static_cast<double>(layer.kv_head_width) *
               (at_once ? std::max(1.0, std::floor(heads / 2 / layout_.context)) : heads);
    }
    return bytes;
  }

  // For each token, what a block keeps for its backward.
  double KeptBytes(const UnitSpec& block, RecomputeMode recompute) const {
    if (recompute == RecomputeMode::kFull) return bytes_ * model_.hidden() / StreamShares();
    double bytes = 0;
    for (const LayerSpec& layer : block.layers) {
      for (const auto& [width, sharding, in_stream, cheap] : layer.activations) {
        if (cheap && recompute == RecomputeMode::kSelective) continue;
        bytes += bytes_ * Own(width, sharding) / (in_stream ? StreamShares() : 1);
      }
      if (layer.attention_width > 0 && recompute == RecomputeMode::kNone) bytes += UnfusedAttentionBytes();
    }
    return bytes;
  }

  // Attention that no fused kernel covers keeps its probabilities, and on a CPU its inputs in fp32.
  double UnfusedAttentionBytes() const {
    if (layout_.context > 1) return 0;
    if (model_.attention_dropout() == 0 && spec_.train().softmax_precision() == v1::PRECISION_FP32) return 0;
    const double heads = model_.heads() / tensor_;
    const double widths = (heads + std::max(model_.kv_heads() / tensor_, 1.0)) * model_.head_dim();
    return (5 + bytes_) * spec_.data().seq_len() * heads + (bytes_ != 4 && !hardware_.gpu ? 8 * widths : 0);
  }

  double ActivationBytes(int rank, const RankLoad& load) const {
    const auto kept = [&](RecomputeMode mode) {
      return OverBlocks(load, [&](const UnitSpec& block, size_t kind) {
        return units_.kinds[kind].has_backward ? KeptBytes(block, mode) : 0;
      });
    };
    // A deferred weight gradient keeps its operands, which recomputing cannot spare.
    const double waiting = RuleOf(layout_).defers_weight_gradients ? std::min(rank + 1, micro_batches_) : 0;
    const double held = (MicroBatchesHeld(layout_, rank, micro_batches_) - waiting) * kept(recompute_) +
                        waiting * kept(RecomputeMode::kNone);
    double largest = 0, fetching = 0;
    for (size_t run = 0; run < load.blocks.size(); ++run) {
      if (load.blocks[run] == 0) continue;
      largest = std::max(largest, KeptBytes(*units_.kinds[run].spec, RecomputeMode::kNone));
      // Keys as they are sent, received and put in order, and their gradients likewise.
      fetching = std::max(fetching, 8 * FetchedKeyBytes(*units_.kinds[run].spec, /*at_once=*/true));
    }
    const double in_backward = (recompute_ == RecomputeMode::kNone ? 1 : 2) * largest;
    const double vocab = model_.vocab() / tensor_;
    const double chunk = std::min(tokens_, std::max(256.0, (hardware_.gpu ? 0x1p29 : 0x1p21) / model_.vocab()));
    const double logits = load.scores ? vocab * bytes_ * (chunk + waiting * tokens_) : 0;
    return tokens_ * (held + in_backward) + std::max(logits, fetching);
  }

  const v1::JobSpec& spec_;
  const v1::ModelSpec& model_;
  const ModelDescription& description_;
  const UnitKinds& units_;
  Layout layout_;
  RecomputeMode recompute_;
  const Hardware& hardware_;
  double bytes_;
  v1::Speeds speeds_;
  bool muon_;
  int replicas_;
  double tensor_;
  // Of a micro-batch, on one context rank.
  double tokens_;
  int ranks_on_a_row_;
  int micro_batches_;
  int shards_;
  int expert_shards_;
  int zero_;
  std::vector<KindElements> kind_elements_;
};

}  // namespace

v1::Speeds NominalSpeeds(const v1::JobSpec& spec, bool gpu) {
  const bool fp32 = PrecisionOn(spec, gpu) == v1::PRECISION_FP32;
  v1::Speeds speeds;
  speeds.set_flops(gpu ? (fp32 ? 30e12 : 300e12) : 80e9 * spec.resources().threads_per_rank());
  speeds.set_half_speed_tokens(gpu ? 512 : 32);
  speeds.set_updates(gpu ? 6e10 : 3e8);
  speeds.set_offloaded_updates(gpu ? 6e8 : 3e8);
  speeds.set_orthogonalizing_flops(speeds.flops());
  speeds.set_within_node(gpu ? 200e9 : 1.5e9);
  speeds.set_between_nodes(gpu ? 20e9 : 1e9);
  speeds.set_latency(gpu ? 1e-5 : 1e-4);
  speeds.set_lockstep(1);
  return speeds;
}

int CountMicroBatches(const v1::JobSpec& spec, const v1::Plan::Layout& layout) {
  const int64_t rows_at_once = int64_t{layout.parallel().data()} * layout.micro_batch();
  return static_cast<int>((spec.train().global_batch() + rows_at_once - 1) / rows_at_once);
}

Estimator::Estimator(const v1::JobSpec& spec, const Hardware& hardware)
    : spec_(spec),
      model_(TunedArchitecture(spec)),
      description_(model_),
      units_(model_, description_),
      hardware_(hardware) {}

std::vector<int> Estimator::StageLayers(const Layout& layout) {
  if (!layout.stage_layers.empty()) return layout.stage_layers;
  std::vector<int>& counts = balanced_[layout.stages()];
  if (counts.empty()) counts = description_.StageLayers(layout);
  return counts;
}

StepCosts Estimator::Estimate(v1::Plan::Layout* layout) {
  // Leaves room for the engine's own code and for what its allocator cannot reuse.
  constexpr double kUsableShare = 0.9;
  const v1::ParallelSpec& parallel = layout->parallel();
  std::vector<int> stage_starts = {0};
  for (const int count : StageLayers(ToLayout(parallel))) stage_starts.push_back(stage_starts.back() + count);
  const LayoutCosts costs(spec_, description_, units_, *layout, hardware_);
  LayoutCosts::Work slowest;
  layout->clear_memory_bytes();
  for (int rank = 0; rank < parallel.pipeline(); ++rank) {
    const RankLoad load = costs.LoadOf(rank, stage_starts);
    const v1::Plan::Memory memory = costs.MemoryOf(rank, load);
    if (memory.total() > layout->memory_bytes().total()) *layout->mutable_memory_bytes() = memory;
    const LayoutCosts::Work work = costs.WorkOf(load);
    if (work.seconds.all() > slowest.seconds.all()) slowest = work;
  }
  const v1::Plan::Memory& memory = layout->memory_bytes();
  const int64_t needed = memory.total() + (hardware_.gpu ? 0 : memory.snapshots());
  layout->set_fits(static_cast<double>(needed) <= kUsableShare * static_cast<double>(hardware_.slot_memory_bytes));
  layout->set_bubble(costs.Bubble() / (1 + costs.Bubble()));
  layout->set_traffic_bytes(std::llround(std::min(slowest.traffic_bytes, 1e18)));
  layout->set_step_seconds(slowest.seconds.all());
  return slowest.seconds;
}

}  // namespace muster
