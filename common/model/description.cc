#include "common/model/description.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#include "common/model/tuning.h"

namespace muster {
namespace {

constexpr Sharding kByRows = {.dim = 0};
constexpr Sharding kByColumns = {.dim = 1};

class LayerWriter {
 public:
  explicit LayerWriter(const Architecture& model) : model_(model) {}

  LayerSpec Embedding() {
    layer_ = {.kind = LayerKind::kEmbedding};
    Add("embedding.weight", {model_.vocab, model_.hidden}, Role::kEmbeddingTable, kByRows);
    if (model_.learned_positions) Add("positions.weight", {model_.max_positions, model_.hidden}, Role::kPositionTable);
    return layer_;
  }

  LayerSpec Attention(LayerKind kind) {
    BeginBranch(kind, "attention");
    const int64_t queries = model_.heads * model_.head_dim;
    const int64_t keys = model_.kv_heads * model_.head_dim;
    const Sharding by_heads{.dim = 0, .head_size = model_.head_dim};
    for (const auto& [name, width] : {std::pair{"q", queries}, {"k", keys}, {"v", keys}}) {
      AddColumnParallel(std::string("layers.#.attention.") + name, width, model_.qkv_bias, by_heads);
    }
    AddRowParallel("layers.#.attention.out", queries, model_.attention_out_bias);
    if (model_.qk_norm) {
      Add("layers.#.attention.q_norm.weight", {model_.head_dim}, Role::kGain);
      Add("layers.#.attention.k_norm.weight", {model_.head_dim}, Role::kGain);
      for (const int64_t width : {queries, keys})
        layer_.activations.push_back({width, by_heads, false, /*cheap=*/true});
    }
    if (kind == LayerKind::kTopQueryAttention) {
      Add("top_query.weight", {model_.max_positions, model_.hidden}, Role::kPositionTable);
    }
    layer_.attention_width = queries;
    return layer_;
  }

  LayerSpec FeedForward() {
    BeginBranch(LayerKind::kFeedForward, "mlp");
    AddFeedForward("layers.#.mlp", model_.ffn, model_.mlp_bias);
    return layer_;
  }

  LayerSpec Experts() {
    BeginBranch(LayerKind::kExperts, "mlp");
    const MoeConfig& moe = model_.moe;
    Add("layers.#.moe.router.weight", {moe.experts, model_.hidden}, Role::kRouter);
    if (moe.selection_bias) Add("layers.#.moe.selection_bias", {moe.experts}, Role::kSelectionBias);
    if (moe.shared_experts > 0) AddFeedForward("layers.#.moe.shared", moe.ffn * moe.shared_experts, /*bias=*/false);
    layer_.routes = moe.top_k;
    AddFeedForward("layers.#.moe.experts.@", moe.ffn, /*bias=*/false);
    // Each expert's input and output.
    layer_.activations.push_back({.width = 2 * moe.top_k * model_.hidden});
    return layer_;
  }

  LayerSpec FinalNorm() {
    layer_ = {.kind = LayerKind::kFinalNorm};
    AddNorm("final_norm");
    return layer_;
  }

  LayerSpec Head() {
    layer_ = {.kind = LayerKind::kHead};
    const bool tied = model_.tie_embeddings;
    TensorSpec& table = Add(tied ? "embedding.weight" : "head.weight", {model_.vocab, model_.hidden},
                            tied ? Role::kEmbeddingTable : Role::kHeadTable, kByRows);
    table.tied = tied;
    layer_.multiplications = table.elements();
    return layer_;
  }

 private:
  TensorSpec& Add(std::string pattern, std::vector<int64_t> shape, Role role, Sharding sharding = {}) {
    return layer_.tensors.emplace_back(TensorSpec{std::move(pattern), std::move(shape), role, sharding});
  }

  void AddNorm(const std::string& name) {
    Add(name + ".weight", {model_.hidden}, Role::kGain);
    if (model_.norm == NormKind::kLayer) Add(name + ".bias", {model_.hidden}, Role::kBias);
  }

  void BeginBranch(LayerKind kind, const std::string& name) {
    layer_ = {.kind = kind, .name = name};
    AddNorm("layers.#." + name + "_norm");
    layer_.activations = {{.width = model_.hidden, .in_stream = true}, {.width = model_.hidden, .cheap = true}};
  }

  // A GEMM with `matrix`, for which `kept` values are kept. A token meets an expert's once for each of its routes.
  void AddGemm(const TensorSpec& matrix, ActivationSpec kept) {
    const int64_t uses = matrix.per_expert() ? layer_.routes : 1;
    layer_.multiplications += static_cast<double>(uses) * matrix.elements();
    kept.width *= uses;
    layer_.activations.push_back(kept);
  }

  void AddColumnParallel(const std::string& name, int64_t outputs, bool bias, Sharding sharding = kByRows) {
    AddGemm(Add(name + ".weight", {outputs, model_.hidden}, Role::kMatrix, sharding), {outputs, sharding});
    if (bias) Add(name + ".bias", {outputs}, Role::kBias, sharding);
  }

  void AddRowParallel(const std::string& name, int64_t inputs, bool bias) {
    AddGemm(Add(name + ".weight", {model_.hidden, inputs}, Role::kResidualMatrix, kByColumns),
            {.width = inputs, .sharding = kByRows, .cheap = true});
    if (bias) Add(name + ".bias", {model_.hidden}, Role::kOutputBias);
  }

  void AddFeedForward(const std::string& name, int64_t width, bool bias) {
    if (model_.activation == ActivationKind::kSwiGlu) AddColumnParallel(name + ".gate", width, bias);
    AddColumnParallel(name + ".up", width, bias);
    AddRowParallel(name + ".down", width, bias);
  }

  const Architecture& model_;
  LayerSpec layer_{};
};

// With `active`, of the experts only as many as a token meets.
double CountElements(const ModelDescription& model, bool active) {
  std::vector<UnitSpec> units = model.blocks;
  units.insert(units.end(), {model.embedding, model.head});
  double sum = 0;
  for (const UnitSpec& unit : units) {
    for (const LayerSpec& layer : unit.layers) {
      for (const TensorSpec& tensor : layer.tensors) {
        const int64_t copies = !tensor.per_expert() ? 1 : active ? layer.routes : model.experts;
        if (tensor.trained() && !tensor.tied) sum += unit.count * static_cast<double>(copies) * tensor.elements();
      }
    }
  }
  return sum;
}

}  // namespace

double TensorSpec::elements() const {
  double product = 1;
  for (const int64_t size : shape) product *= static_cast<double>(size);
  return product;
}

ModelDescription::ModelDescription(const Architecture& model) : experts(model.moe.experts) {
  LayerWriter write(model);
  const bool norms_early = model.top_query && model.final_norm_before_top_query;
  const int usual = model.layers - (model.top_query ? 1 : 0);
  const int dense = std::min(usual, model.layers - model.CountSparseBlocks());

  embedding.layers = {write.Embedding()};
  if (dense > 0) blocks.push_back({{write.Attention(LayerKind::kAttention), write.FeedForward()}, dense});
  if (usual > dense) blocks.push_back({{write.Attention(LayerKind::kAttention), write.Experts()}, usual - dense});
  if (model.top_query) {
    std::vector<LayerSpec>& last = blocks.emplace_back().layers;
    if (norms_early) last.push_back(write.FinalNorm());
    last.push_back(write.Attention(LayerKind::kTopQueryAttention));
    last.push_back(model.CountSparseBlocks() > 0 ? write.Experts() : write.FeedForward());
  }
  if (!norms_early) head.layers.push_back(write.FinalNorm());
  head.layers.push_back(write.Head());

  std::vector<UnitSpec*> units = {&embedding, &head};
  for (UnitSpec& run : blocks) units.push_back(&run);
  for (UnitSpec* unit : units) {
    for (LayerSpec& layer : unit->layers) AddAdapters(model.tuning, layer);
  }
}

size_t ModelDescription::RunOf(int block) const {
  size_t run = 0;
  while (block >= blocks.at(run).count) block -= blocks[run++].count;
  return run;
}

double ModelDescription::CountParameters() const { return CountElements(*this, /*active=*/false); }

double ModelDescription::FlopsPerToken(int64_t seq_len) const {
  double flops = 6 * CountElements(*this, /*active=*/true);
  for (const UnitSpec& run : blocks) {
    flops += 12 * run.Sum(&LayerSpec::attention_width) * run.count * static_cast<double>(seq_len);
  }
  return flops;
}

std::vector<int> ModelDescription::StageLayers(const Layout& layout) const {
  if (!layout.stage_layers.empty()) return layout.stage_layers;
  std::vector<double> costs;
  for (const UnitSpec& run : blocks) costs.insert(costs.end(), run.count, run.Sum(&LayerSpec::multiplications));
  // The embedding only looks up and adds a row or two.
  const auto row = static_cast<double>(embedding.layers.front().tensors.front().shape.back());
  return BalanceStages(costs, 2 * row, head.Sum(&LayerSpec::multiplications), layout.stages());
}

std::vector<int> BalanceStages(const std::vector<double>& block_costs, double embedding_cost, double head_cost,
                               int stages) {
  std::vector<double> cost_before = {0};
  for (const double cost : block_costs) cost_before.push_back(cost_before.back() + cost);
  std::vector<int> counts(stages, 1);
  for (size_t given = stages; given < block_costs.size(); ++given) {
    int cheapest = 0;
    double least = std::numeric_limits<double>::infinity();
    for (int stage = 0, first = 0; stage < stages; first += counts[stage++]) {
      const double cost = cost_before[first + counts[stage]] - cost_before[first] + (stage == 0 ? embedding_cost : 0) +
                          (stage == stages - 1 ? head_cost : 0);
      // A tie goes to the later stage, which holds fewer activations.
      if (cost <= least) std::tie(cheapest, least) = std::pair(stage, cost);
    }
    ++counts[cheapest];
  }
  return counts;
}

std::string NumberedName(std::string_view pattern, int block, int64_t expert) {
  std::string name;
  for (const char letter : pattern) {
    name += letter == '#' ? std::to_string(block) : letter == '@' ? std::to_string(expert) : std::string(1, letter);
  }
  return name;
}

Share ShareOf(int64_t size, Sharding sharding, int ranks, int index) {
  if (sharding.dim == Sharding::kWhole) return {.size = size, .copies = ranks};
  const int64_t step = std::max<int64_t>(1, sharding.head_size);
  const int64_t pieces = size / step;
  const int copies = sharding.head_size > 0 && pieces < ranks ? ranks / static_cast<int>(pieces) : 1;
  const int64_t place = index / copies;
  const int64_t each = pieces / (ranks / copies);
  const int64_t left = pieces % (ranks / copies);
  return {(place * each + std::min(place, left)) * step, (each + (place < left ? 1 : 0)) * step, copies};
}

Sharding ShardingIn(const Layout& layout, const TensorSpec& tensor) {
  return tensor.role == Role::kEmbeddingTable && layout.replicate_embedding ? Sharding() : tensor.sharding;
}

}  // namespace muster
