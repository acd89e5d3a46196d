#include "common/model/description.h"

#include <algorithm>
#include <limits>
#include <set>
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

  LayerSpec Attention(int block, bool top_query) {
    const LayerKind usual = model_.latent ? LayerKind::kLatentAttention : LayerKind::kAttention;
    BeginBranch(top_query ? LayerKind::kTopQueryAttention : usual, "attention");
    const int64_t queries = model_.heads * model_.head_dim;
    const int64_t keys = model_.kv_heads * model_.head_dim;
    const int64_t mixed = model_.heads * model_.ValueDim();
    const Sharding by_heads{.dim = 0, .head_size = model_.head_dim};
    if (model_.latent) {
      AddLatentProjections(*model_.latent);
    } else {
      for (const auto& [name, width] : {std::pair{"q", queries}, {"k", keys}, {"v", keys}}) {
        AddColumnParallel(std::string("layers.#.attention.") + name, width, model_.qkv_bias, by_heads);
      }
    }
    AddRowParallel("layers.#.attention.out", mixed, model_.attention_out_bias);
    if (model_.qk_norm) {
      const bool whole = model_.qk_norm_place == QkNormPlace::kProjection;
      for (const auto& [name, width] : {std::pair{"q", queries}, {"k", keys}}) {
        Add(std::string("layers.#.attention.") + name + "_norm.weight", {whole ? width : model_.head_dim}, Role::kGain,
            whole ? by_heads : Sharding());
        layer_.activations.push_back({width, by_heads, false, /*cheap=*/true});
      }
    }
    if (top_query) Add("top_query.weight", {model_.max_positions, model_.hidden}, Role::kPositionTable);
    layer_.attention_width = (queries + mixed) / 2;
    layer_.kv_heads = model_.latent ? model_.heads : model_.kv_heads;
    layer_.kv_head_width = model_.head_dim + model_.ValueDim();
    layer_.window = model_.full_attention_layers.contains(block) ? 0 : model_.sliding_window;
    if (!model_.learned_positions && !model_.no_rope_layers.contains(block)) {
      layer_.rotation = layer_.window > 0 && model_.sliding_rope_theta ? Rotation::kSliding : Rotation::kUsual;
    }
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
    if (moe.selection_bias) {
      Add("layers.#.moe.selection_bias", {moe.experts}, Role::kSelectionBias).moves = moe.bias_update_rate > 0;
    }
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
    layer_.activations = {{.width = model_.hidden, .in_stream = true}, {.width = model_.hidden, .cheap = true}};
    if (model_.norm_place != NormPlace::kAfter) AddNorm("layers.#." + name + "_norm");
    if (model_.norm_place == NormPlace::kBefore) return;
    AddNorm("layers.#." + name + "_out_norm");
    layer_.activations.push_back({.width = model_.hidden, .in_stream = true});
  }

  // Every tensor rank compresses the input in full, and expands it into its own heads.
  void AddLatentProjections(const LatentConfig& latent) {
    const auto compress = [&](const std::string& name, int64_t rank, int64_t beside, int64_t head_size) {
      AddColumnParallel(name + "_a", rank + beside, model_.qkv_bias, Sharding());
      layer_.replicated_multiplications += static_cast<double>((rank + beside) * model_.hidden);
      Add(name + "_a_norm.weight", {rank}, Role::kGain);
      const int64_t outputs = model_.heads * head_size;
      AddGemm(Add(name + "_b.weight", {outputs, rank}, Role::kMatrix, kByRows), {outputs, kByRows});
    };
    if (latent.q_rank > 0) {
      compress("layers.#.attention.q", latent.q_rank, 0, model_.head_dim);
    } else {
      AddColumnParallel("layers.#.attention.q", model_.heads * model_.head_dim, /*bias=*/false);
    }
    // The rotated part of the keys is not compressed. All heads share it, and each keeps a copy.
    const int64_t rotated = model_.RopeDim();
    compress("layers.#.attention.kv", latent.kv_rank, rotated, model_.head_dim - rotated + latent.value_dim);
    layer_.activations.push_back({model_.heads * rotated, kByRows});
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
    if (IsGated(model_.activation)) AddColumnParallel(name + ".gate", width, bias);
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

// The block after each run of equal ones.
std::vector<int> RunEnds(const Architecture& model) {
  std::set<int> ends = {model.layers - model.CountSparseBlocks(), model.layers};
  if (model.top_query) ends.insert(model.layers - 1);
  for (const std::set<int>* listed : {&model.full_attention_layers, &model.no_rope_layers}) {
    for (const int block : *listed) {
      if (block < model.layers) ends.insert({block, block + 1});
    }
  }
  std::erase_if(ends, [&](int end) { return end <= 0 || end > model.layers; });
  return {ends.begin(), ends.end()};
}

}  // namespace

double OrthogonalizingMultiplications(const std::vector<int64_t>& shape) {
  const auto shorter = static_cast<double>(std::ranges::min(shape)),
             longer = static_cast<double>(std::ranges::max(shape));
  return 5 * shorter * shorter * (0.625 * (longer + shorter) + longer);
}

double TensorSpec::elements() const {
  double product = 1;
  for (const int64_t size : shape) product *= static_cast<double>(size);
  return product;
}

double UnitSpec::AttentionMultiplications(int64_t length) const {
  double sum = 0;
  for (const LayerSpec& layer : layers) {
    // The average token sees half of its document. Under a window, all but the first ones see a whole window.
    const auto all = static_cast<double>(length);
    const auto window = static_cast<double>(layer.window);
    const double twice_seen = window > 0 && window < all ? window * (2 - window / all) : all;
    sum += static_cast<double>(layer.attention_width) * twice_seen;
  }
  return sum;
}

ModelDescription::ModelDescription(const Architecture& model) : experts(model.moe.experts), run_ends_(RunEnds(model)) {
  LayerWriter write(model);
  const bool norms_early = model.top_query && model.final_norm_before_top_query;

  embedding.layers = {write.Embedding()};
  for (int first = 0; const int end : run_ends_) {
    const bool top_query = model.top_query && end == model.layers;
    UnitSpec& run = blocks.emplace_back(UnitSpec{.count = end - first});
    if (top_query && norms_early) run.layers.push_back(write.FinalNorm());
    run.layers.push_back(write.Attention(first, top_query));
    run.layers.push_back(first < model.layers - model.CountSparseBlocks() ? write.FeedForward() : write.Experts());
    first = end;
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
  return std::ranges::upper_bound(run_ends_, block) - run_ends_.begin();
}

double ModelDescription::CountParameters() const { return CountElements(*this, /*active=*/false); }

double ModelDescription::FlopsPerToken(int64_t seq_len) const {
  double flops = 6 * CountElements(*this, /*active=*/true);
  for (const UnitSpec& run : blocks) {
    flops += 12 * run.AttentionMultiplications(seq_len) * run.count;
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
