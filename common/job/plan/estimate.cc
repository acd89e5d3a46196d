#include "common/job/plan/estimate.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/formats/plain_specs.h"
#include "common/job/check.h"
#include "common/model/schedule.h"

namespace muster {
namespace {

// Nominal figures. Only their ratios matter, since step times are shown relative to the best.
struct Speeds {
  double flops;
  // Bytes a second.
  double within_node;
  double between_nodes;
  double to_host;
  // A product reaches half its speed at this many tokens.
  double half_speed_tokens;
};

Speeds SpeedsOf(const Hardware& hardware, bool fp32) {
  if (!hardware.gpu) return {60e9, 1.5e9, 1e9, 10e9, 32};
  return {fp32 ? 30e12 : 300e12, 200e9, 20e9, 20e9, 512};
}

// What one pipeline rank holds and does for a token, after the tensor and expert ranks have taken their shares.
struct RankLoad {
  // Of each of the description's runs of blocks.
  std::vector<int> blocks;
  bool scores = false;
  double shared_elements = 0;
  double expert_elements = 0;
  // Of the largest unit that ZeRO gathers at once.
  double unit_elements = 0;
};

// A rank's share of one unit's tensors.
struct UnitElements {
  double shared = 0;
  double experts = 0;
  // The first stage has these already.
  double tied = 0;
};

class LayoutCosts {
 public:
  LayoutCosts(const v1::JobSpec& spec, const ModelDescription& description, const v1::Plan::Layout& layout,
              const Hardware& hardware)
      : spec_(spec),
        model_(spec.model()),
        description_(description),
        layout_(ToLayout(layout.parallel())),
        recompute_(ToRecomputeMode(layout.recompute())),
        hardware_(hardware),
        bytes_(PrecisionOn(spec, hardware.gpu) == v1::PRECISION_FP32 ? 4 : 2),
        speeds_(SpeedsOf(hardware, bytes_ == 4)),
        tensor_(layout_.tensor),
        tokens_(1.0 * layout.micro_batch() * spec.data().seq_len()),
        micro_batches_(CountMicroBatches(spec, layout)),
        shards_(layout_.zero == 0        ? 1
                : layout_.zero_group > 0 ? layout_.zero_group
                                         : layout_.data),
        expert_shards_(std::gcd(shards_, layout_.data / layout_.expert)),
        zero_(shards_ > 1 ? layout_.zero : 0) {
    for (const UnitSpec& block : description.blocks) block_elements_.push_back(ElementsOf(block));
  }

  RankLoad LoadOf(int rank, const std::vector<int>& stage_starts) const {
    RankLoad load{.blocks = std::vector<int>(description_.blocks.size()), .scores = rank == layout_.pipeline - 1};
    for (size_t stage = rank; stage + 1 < stage_starts.size(); stage += layout_.pipeline) {
      for (int block = stage_starts[stage]; block < stage_starts[stage + 1]; ++block)
        ++load.blocks[description_.RunOf(block)];
    }
    const auto add = [&](const UnitElements& unit, int count) {
      if (count == 0) return;
      const double shared = unit.shared + (rank > 0 ? unit.tied : 0);
      load.shared_elements += count * shared;
      load.expert_elements += count * unit.experts;
      load.unit_elements = std::max(load.unit_elements, shared + unit.experts);
    };
    if (rank == 0) add(ElementsOf(description_.embedding), 1);
    for (size_t run = 0; run < load.blocks.size(); ++run) add(block_elements_[run], load.blocks[run]);
    if (load.scores) add(ElementsOf(description_.head), 1);
    return load;
  }

  v1::Plan::Memory MemoryOf(int rank, const RankLoad& load) const {
    const double all = load.shared_elements + load.expert_elements;
    const double shard = ShardElements(load);
    // A unit's gradient is open while the one before is reduced, which Gloo does through a copy.
    const double reducing = (zero_ >= 2 ? 2 : 0) + (zero_ >= 1 && !hardware_.gpu ? 1 : 0);
    const bool separate_master = bytes_ != 4 || layout_.offload || (hardware_.gpu && (zero_ == 1 || zero_ == 2));
    v1::Plan::Memory memory;
    const double passing = shard + 2 * load.unit_elements;
    memory.set_weights(Whole(bytes_ * std::lerp(passing, all, GatheredOnce(load))));
    memory.set_gradients(Whole(4 * ((zero_ >= 2 ? shard : all) + reducing * load.unit_elements)));
    memory.set_optimizer(Whole((separate_master ? 12 : 8) * shard));
    memory.set_activations(Whole(ActivationBytes(rank, load)));
    memory.set_total(memory.weights() + memory.gradients() + memory.activations() +
                     (layout_.offload && hardware_.gpu ? 0 : memory.optimizer()));
    const double owned = (load.shared_elements + load.expert_elements * layout_.expert) / layout_.data;
    memory.set_snapshots(Whole(12 * owned * (hardware_.nodes > 1 ? 4 : 2)));
    return memory;
  }

  double Bubble() const { return BubbleOverWork(layout_, micro_batches_); }

  struct Work {
    double seconds = 0;
    double traffic_bytes = 0;
  };

  Work WorkOf(const RankLoad& load) const {
    const auto over_blocks = [&](auto field) {
      return OverBlocks(load, [&](const UnitSpec& block) { return block.Sum(field); });
    };
    const int blocks = std::reduce(load.blocks.begin(), load.blocks.end());
    const double passes = recompute_ == RecomputeMode::kFull ? 4 : 3;
    const double attention =
        OverBlocks(load, [&](const UnitSpec& block) { return block.AttentionMultiplications(spec_.data().seq_len()); });
    const double gemms =
        over_blocks(&LayerSpec::multiplications) + (tensor_ - 1) * over_blocks(&LayerSpec::replicated_multiplications);
    const double flops = 2 * (tokens_ + speeds_.half_speed_tokens) / tensor_ *
                         (passes * gemms + (recompute_ == RecomputeMode::kNone ? 3 : 4) * attention +
                          (load.scores ? 3 * description_.head.Sum(&LayerSpec::multiplications) : 0));

    Work work{.seconds = micro_batches_ * flops / speeds_.flops};
    // `span` is how many neighbouring ranks the group lies among, and `exposed` the share that no compute hides.
    const auto send = [&](double bytes, double span, double exposed) {
      work.traffic_bytes += bytes;
      work.seconds +=
          exposed * bytes / (span <= hardware_.slots_per_node ? speeds_.within_node : speeds_.between_nodes);
    };
    const double stream = micro_batches_ * tokens_ * model_.hidden() * bytes_;
    send(2 * (passes - 1) * blocks * 2 * Others(tensor_) * stream, tensor_, 1);
    send(2 * (passes - 1) * over_blocks(&LayerSpec::routes) * Others(layout_.expert) * stream, tensor_ * layout_.expert,
         1);
    send(layout_.pipeline > 1 ? 2 * layout_.virtual_stages * stream / StreamShares() : 0,
         tensor_ * layout_.data * layout_.pipeline, 0.5);
    const double bubble = work.seconds * Bubble();

    const double spread = load.shared_elements * Others(shards_) + load.expert_elements * Others(expert_shards_);
    send(spread * (4 * (zero_ >= 2 ? micro_batches_ : 1) +
                   bytes_ * std::lerp(2.0 * micro_batches_, 1.0, GatheredOnce(load))),
         tensor_ * shards_, 0.5);
    send(8 * (load.shared_elements / shards_ * Others(1.0 * layout_.data / shards_) +
              load.expert_elements / expert_shards_ * Others(1.0 * layout_.data / layout_.expert / expert_shards_)),
         tensor_ * layout_.data, 0.5);
    // The update reads and writes about 32 bytes for each element.
    const double update_speed = layout_.offload || !hardware_.gpu ? speeds_.to_host : 2e12;
    work.seconds += bubble + 32 * ShardElements(load) / update_speed;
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
  UnitElements ElementsOf(const UnitSpec& unit) const {
    UnitElements own;
    for (const LayerSpec& layer : unit.layers) {
      for (const TensorSpec& tensor : layer.tensors) {
        const Sharding sharding = ShardingIn(layout_, tensor);
        const int64_t size = tensor.shape[std::max(0, sharding.dim)];
        double& sum = tensor.tied ? own.tied : layer.routes > 0 && tensor.per_expert() ? own.experts : own.shared;
        sum += tensor.elements() / static_cast<double>(size) * Own(size, sharding);
      }
    }
    own.experts *= static_cast<double>(description_.experts) / layout_.expert;
    return own;
  }
  template <typename Cost>
  double OverBlocks(const RankLoad& load, const Cost& cost) const {
    double sum = 0;
    for (size_t run = 0; run < load.blocks.size(); ++run) sum += load.blocks[run] * cost(description_.blocks[run]);
    return sum;
  }
  double StreamShares() const { return layout_.sequence ? tensor_ : 1; }
  // The share of the weights that stay whole through a step.
  double GatheredOnce(const RankLoad& load) const {
    const double all = load.shared_elements + load.expert_elements;
    return zero_ < 3 ? 1 : std::min(1.0, static_cast<double>(layout_.keep_gathered) / std::max(all, 1.0));
  }
  double ShardElements(const RankLoad& load) const {
    return load.shared_elements / shards_ + load.expert_elements / expert_shards_;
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
    if (model_.attention_dropout() == 0 && spec_.train().softmax_precision() == v1::PRECISION_FP32) return 0;
    const double heads = model_.heads() / tensor_;
    const double widths = (heads + std::max(model_.kv_heads() / tensor_, 1.0)) * model_.head_dim();
    return (5 + bytes_) * spec_.data().seq_len() * heads + (bytes_ != 4 && !hardware_.gpu ? 8 * widths : 0);
  }

  double ActivationBytes(int rank, const RankLoad& load) const {
    const auto kept = [&](RecomputeMode mode) {
      return OverBlocks(load, [&](const UnitSpec& block) { return KeptBytes(block, mode); });
    };
    // A deferred weight gradient keeps its operands, which recomputing cannot spare.
    const double waiting = RuleOf(layout_).defers_weight_gradients ? std::min(rank + 1, micro_batches_) : 0;
    const double held = (MicroBatchesHeld(layout_, rank, micro_batches_) - waiting) * kept(recompute_) +
                        waiting * kept(RecomputeMode::kNone);
    double largest = 0;
    for (size_t run = 0; run < load.blocks.size(); ++run) {
      if (load.blocks[run] > 0) largest = std::max(largest, KeptBytes(description_.blocks[run], RecomputeMode::kNone));
    }
    const double in_backward = (recompute_ == RecomputeMode::kNone ? 1 : 2) * largest;
    const double vocab = model_.vocab() / tensor_;
    const double chunk = std::min(tokens_, std::max(256.0, (hardware_.gpu ? 0x1p29 : 0x1p21) / model_.vocab()));
    const double logits = load.scores ? vocab * bytes_ * (chunk + waiting * tokens_) : 0;
    return tokens_ * (held + in_backward) + logits;
  }

  const v1::JobSpec& spec_;
  const v1::ModelSpec& model_;
  const ModelDescription& description_;
  Layout layout_;
  RecomputeMode recompute_;
  const Hardware& hardware_;
  double bytes_;
  Speeds speeds_;
  double tensor_;
  double tokens_;
  int micro_batches_;
  int shards_;
  int expert_shards_;
  int zero_;
  std::vector<UnitElements> block_elements_;
};

}  // namespace

int CountMicroBatches(const v1::JobSpec& spec, const v1::Plan::Layout& layout) {
  const int64_t rows_at_once = int64_t{layout.parallel().data()} * layout.micro_batch();
  return static_cast<int>((spec.train().global_batch() + rows_at_once - 1) / rows_at_once);
}

Estimator::Estimator(const v1::JobSpec& spec, const Hardware& hardware)
    : spec_(spec), description_(ToArchitecture(spec.model())), hardware_(hardware) {}

std::vector<int> Estimator::StageLayers(const Layout& layout) {
  if (!layout.stage_layers.empty()) return layout.stage_layers;
  std::vector<int>& counts = balanced_[layout.stages()];
  if (counts.empty()) counts = description_.StageLayers(layout);
  return counts;
}

void Estimator::Estimate(v1::Plan::Layout* layout) {
  // Leaves room for the engine's own code and for what its allocator cannot reuse.
  constexpr double kUsableShare = 0.9;
  const v1::ParallelSpec& parallel = layout->parallel();
  std::vector<int> stage_starts = {0};
  for (const int count : StageLayers(ToLayout(parallel))) stage_starts.push_back(stage_starts.back() + count);
  const LayoutCosts costs(spec_, description_, *layout, hardware_);
  LayoutCosts::Work slowest;
  layout->clear_memory_bytes();
  for (int rank = 0; rank < parallel.pipeline(); ++rank) {
    const RankLoad load = costs.LoadOf(rank, stage_starts);
    const v1::Plan::Memory memory = costs.MemoryOf(rank, load);
    if (memory.total() > layout->memory_bytes().total()) *layout->mutable_memory_bytes() = memory;
    const LayoutCosts::Work work = costs.WorkOf(load);
    if (work.seconds > slowest.seconds) slowest = work;
  }
  const v1::Plan::Memory& memory = layout->memory_bytes();
  const int64_t needed = memory.total() + (hardware_.gpu ? 0 : memory.snapshots());
  layout->set_fits(static_cast<double>(needed) <= kUsableShare * static_cast<double>(hardware_.slot_memory_bytes));
  layout->set_bubble(costs.Bubble() / (1 + costs.Bubble()));
  layout->set_traffic_bytes(std::llround(std::min(slowest.traffic_bytes, 1e18)));
  layout->set_relative_step_time(slowest.seconds);
}

}  // namespace muster
