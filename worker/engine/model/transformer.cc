#include "worker/engine/model/transformer.h"

#include <utility>

#include "common/model/tuning.h"
#include "worker/engine/model/attention.h"
#include "worker/engine/model/layers.h"

namespace muster {
namespace {

std::unique_ptr<Layer> MakeLayer(const Scope& root, const std::shared_ptr<Rotary>& rotary) {
  const Scope block = root.Inside("layers.#");
  switch (root.layer.kind) {
    case LayerKind::kEmbedding:
      return MakeEmbedding(root);
    case LayerKind::kAttention:
      return MakeResidual(block, MakeSelfAttention(block.Inside("attention"), rotary));
    case LayerKind::kLatentAttention:
      return MakeResidual(block, MakeLatentAttention(block.Inside("attention"), rotary));
    case LayerKind::kTopQueryAttention:
      return MakeResidual(block, MakeTopQueryAttention(block.Inside("attention"), rotary));
    case LayerKind::kFeedForward:
      return MakeResidual(block, std::make_unique<FeedForward>(block.Inside("mlp")));
    case LayerKind::kExperts:
      return MakeResidual(block, MakeMixtureOfExperts(block.Inside("moe")));
    case LayerKind::kFinalNorm:
      return MakeFinalNorm(root);
    case LayerKind::kHead:
      return MakeHead(root);
  }
  return nullptr;
}

}  // namespace

// The tensors of one unit that share a bucket. A vocabulary table has its own, since its size may differ between
// tensor ranks and its holders are not those of any block.
enum class BucketKind { kDense, kMatrices, kRouter, kExperts, kEmbeddingTable, kHeadTable };

static BucketKind BucketKindOf(const TensorSpec& tensor, bool matrices_apart) {
  if (tensor.role == Role::kEmbeddingTable || tensor.role == Role::kNewEmbeddingRows)
    return BucketKind::kEmbeddingTable;
  if (tensor.role == Role::kHeadTable || tensor.role == Role::kNewHeadRows) return BucketKind::kHeadTable;
  if (tensor.role == Role::kRouter || tensor.role == Role::kSelectionBias) return BucketKind::kRouter;
  if (tensor.per_expert()) return BucketKind::kExperts;
  return matrices_apart && IsBlockMatrix(tensor.role) ? BucketKind::kMatrices : BucketKind::kDense;
}

class Transformer::Builder {
 public:
  Builder(const Architecture& model, const ComputeConfig& compute, Mesh& mesh, Transformer& built)
      : model_(model), compute_(compute), mesh_(mesh), built_(built) {
    if (!model.learned_positions) rotary_ = std::make_shared<Rotary>(model);
  }

  Unit MakeUnit(const UnitSpec& spec, std::optional<int> block = {}) {
    Unit unit{.is_block = block.has_value()};
    // Both ends of the model use one embedding table if they are on the same rank.
    std::erase_if(open_, [](const auto& entry) { return entry.first.first != BucketKind::kEmbeddingTable; });
    const auto bucket_for = [&](const TensorSpec& tensor, bool trainable) -> Bucket& {
      const BucketKind kind = BucketKindOf(tensor, trainable && compute_.matrices_apart);
      Bucket*& bucket = open_[{kind, trainable}];
      if (bucket == nullptr) bucket = &AddBucket(kind, trainable);
      if (std::ranges::count(unit.buckets, bucket) == 0) {
        unit.buckets.push_back(bucket);
        if (trainable) unit.trainable_buckets.push_back(bucket);
      }
      return *bucket;
    };
    std::vector<Scope> scopes;
    for (const LayerSpec& layer : spec.layers) {
      scopes.push_back({model_, compute_, mesh_, layer, block.value_or(0), bucket_for});
      // A parameter's place in its bucket decides the order in which a ring sums its gradient. Tables come first.
      if (unit.is_block) scopes.back().Declare(Role::kPositionTable);
    }
    for (const Scope& scope : scopes) unit.layers.push_back(MakeLayer(scope, rotary_));
    return unit;
  }

 private:
  Bucket& AddBucket(BucketKind kind, bool trainable) {
    const bool tied = kind == BucketKind::kEmbeddingTable && model_.tie_embeddings;
    return (trainable ? built_.buckets_ : built_.frozen_buckets_)
        .emplace_back(BucketOptions{
            .type = kind == BucketKind::kRouter ? at::kFloat : compute_.type,
            .holders = kind == BucketKind::kExperts ? mesh_.ExpertHolders(trainable) : mesh_.DenseHolders(trainable),
            .tied = tied ? &mesh_.PipelineEnds() : &mesh_.alone(),
            .zero = mesh_.layout().zero,
            .offload = mesh_.layout().offload,
            .trainable = trainable});
  }

  const Architecture& model_;
  const ComputeConfig& compute_;
  Mesh& mesh_;
  Transformer& built_;
  std::shared_ptr<Rotary> rotary_;
  // By kind, and whether it is trainable.
  std::map<std::pair<BucketKind, bool>, Bucket*> open_;
};

Transformer::Transformer(const Architecture& model, const ComputeConfig& compute, Mesh& mesh) {
  const Layout& layout = mesh.layout();
  const ModelDescription description(model);
  const std::vector<int> counts = description.StageLayers(layout);
  Builder builder(model, compute, mesh, *this);
  const LayerPlace lowest = LowestTrainedLayer(model, description);
  for (int stage = 0, first = 0; stage < layout.stages(); first += counts[stage++]) {
    if (first < lowest.unit) first_backward_stage_ = stage;
    if (stage % layout.pipeline != mesh.stage()) continue;
    std::vector<Unit>& units = stages_[stage];
    if (stage == 0) units.push_back(builder.MakeUnit(description.embedding));
    for (int block = first; block < first + counts[stage]; ++block) {
      units.push_back(builder.MakeUnit(description.Block(block), block));
    }
    if (stage == layout.stages() - 1) units.push_back(builder.MakeUnit(description.head));
    int number = stage == 0 ? 0 : first + 1;
    for (Unit& unit : units) {
      if (number <= lowest.unit) unit.first_backward = number == lowest.unit ? lowest.layer : unit.layers.size();
      ++number;
    }
  }
  int64_t room = layout.keep_gathered;
  for (Bucket* bucket : AllBuckets()) {
    if (bucket->whole_size() > room) continue;
    room -= bucket->whole_size();
    bucket->KeepGathered();
  }
}

std::vector<Bucket*> Transformer::AllBuckets() {
  std::vector<Bucket*> all;
  for (auto* some : {&buckets_, &frozen_buckets_}) {
    for (Bucket& bucket : *some) all.push_back(&bucket);
  }
  return all;
}

static std::vector<Parameter> WholeParameters(const Architecture& model, Mesh mesh, bool trainable) {
  Transformer whole(model, ComputeConfig(), mesh);
  std::vector<Parameter> parameters;
  for (const Bucket& bucket : trainable ? whole.buckets() : whole.frozen_buckets()) {
    for (const Parameter& parameter : bucket.parameters()) parameters.emplace_back(parameter).copies = nullptr;
  }
  return parameters;
}

std::vector<Parameter> LogicalParameters(const Architecture& model, bool trainable) {
  return WholeParameters(model, Mesh(Layout(), 0), trainable);
}

std::vector<Parameter> StageParameters(const Architecture& model, const Layout& layout, int stage) {
  const Layout stages{
      .pipeline = layout.pipeline, .virtual_stages = layout.virtual_stages, .stage_layers = layout.stage_layers};
  return WholeParameters(model, Mesh(stages, stage), /*trainable=*/true);
}

}  // namespace muster
