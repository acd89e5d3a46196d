// The one description of a model: a list of layers, each with its tensors, its GEMMs and what it keeps for its
// backward. The engine's layers, import, export, the planner, the stage balance and MFU all read it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/architecture.h"
#include "common/model/layout.h"

namespace muster {

// Decides a tensor's first values, whether it decays, and which flat buffer holds it.
enum class Role {
  kMatrix,
  // Its output is added to the residual stream.
  kResidualMatrix,
  kGain,
  kBias,
  // Added to a branch's output after the tensor ranks' all-reduce.
  kOutputBias,
  // A row for each position.
  kPositionTable,
  // A row for each token of the vocabulary.
  kEmbeddingTable,
  kHeadTable,
  // These two stay in fp32. The selection bias is stored, but is no parameter.
  kRouter,
  kSelectionBias,
  // LoRA's: see tuning.h.
  kAdapterIn,
  kAdapterOut,
  kNewEmbeddingRows,
  kNewHeadRows,
};

// A matrix between two activations of a block. Muon updates these.
inline bool IsBlockMatrix(Role role) {
  return role == Role::kMatrix || role == Role::kResidualMatrix || role == Role::kAdapterIn ||
         role == Role::kAdapterOut;
}
// Of Muon's five Newton-Schulz steps on one, which take the symmetry of two of their three products into account.
double OrthogonalizingMultiplications(const std::vector<int64_t>& shape);

// How tensor parallelism cuts a tensor or an activation.
struct Sharding {
  static constexpr int kWhole = -1;

  int dim = kWhole;
  // If set, the cuts fall between heads of this size. With fewer heads than ranks, neighbours hold copies of one.
  int64_t head_size = 0;
};

struct TensorSpec {
  // With `#` for the block and `@` for the expert.
  std::string pattern;
  // A matrix is [out, in].
  std::vector<int64_t> shape;
  Role role = Role::kMatrix;
  Sharding sharding;
  // An earlier layer stores it, as the embedding does a tied head's.
  bool tied = false;
  // Of a selection bias: training moves it, though by no gradient.
  bool moves = false;

  bool per_expert() const { return pattern.find('@') != std::string::npos; }
  bool trained() const { return role != Role::kSelectionBias; }
  // A double holds any size, and is exact up to 2^53.
  double elements() const;
};

// For each token, values that a layer keeps for its backward.
struct ActivationSpec {
  int64_t width = 0;
  Sharding sharding;
  // Part of the residual stream, which sequence parallelism shares out.
  bool in_stream = false;
  // Cheap to make again, so selective activation checkpointing drops it.
  bool cheap = false;
};

// The five in the middle are residual branches: x + dropout(out_norm(branch(norm(x)) + bias)), with one or both norms.
enum class LayerKind {
  kEmbedding,
  kAttention,
  kLatentAttention,
  kTopQueryAttention,
  kFeedForward,
  kExperts,
  kFinalNorm,
  kHead,
};

// Which angles turn a block's queries and keys: none, those of `rope_theta`, or those of `sliding_rope_theta`.
enum class Rotation { kNone, kUsual, kSliding };

struct LayerSpec {
  LayerKind kind;
  // A branch's norms are `name`_norm and `name`_out_norm.
  std::string name;
  std::vector<TensorSpec> tensors;
  std::vector<ActivationSpec> activations;
  // The forward's multiplications for one token in its GEMMs, but for a router's.
  double multiplications = 0;
  // Those of them that every tensor rank makes in full.
  double replicated_multiplications = 0;
  // The mean width of its queries and values: attention makes twice that many multiplications for each pair of tokens.
  int64_t attention_width = 0;
  // Of its keys and values together, for one of `kv_heads`.
  int64_t kv_heads = 0;
  int64_t kv_head_width = 0;
  // The tokens that a token attends to, itself included. 0: all of its document up to itself.
  int64_t window = 0;
  Rotation rotation = Rotation::kNone;
  // The experts that a token is sent to.
  int64_t routes = 0;
};

// Layers whose weights are gathered, recomputed and reduced together, `count` times in a row.
struct UnitSpec {
  std::vector<LayerSpec> layers;
  int count = 1;

  template <typename Number>
  double Sum(Number LayerSpec::* field) const {
    double sum = 0;
    for (const LayerSpec& layer : layers) sum += static_cast<double>(layer.*field);
    return sum;
  }
  // The forward's multiplications in attention, for the average token of a document of this length.
  double AttentionMultiplications(int64_t length) const;
};

// Its size grows with neither the experts nor a run of equal blocks.
struct ModelDescription {
  explicit ModelDescription(const Architecture& model);

  // The index in `blocks` of a block's spec.
  size_t RunOf(int block) const;
  const UnitSpec& Block(int block) const { return blocks.at(RunOf(block)); }

  double CountParameters() const;
  // Of a step, forward and backward: 6 for each parameter that a token meets, and attention's (Chowdhery et al., 2022).
  double FlopsPerToken(int64_t seq_len) const;
  // The blocks in each stage: the layout's own list, or one balanced by cost.
  std::vector<int> StageLayers(const Layout& layout) const;

  int64_t experts = 0;
  UnitSpec embedding;
  std::vector<UnitSpec> blocks;
  UnitSpec head;

 private:
  // The block after each run.
  std::vector<int> run_ends_;
};

// How many blocks each stage gets, at least one, so that the dearest stage is cheap. The first stage also pays
// `embedding_cost`, and the last `head_cost`.
std::vector<int> BalanceStages(const std::vector<double>& block_costs, double embedding_cost, double head_cost,
                               int stages);

// `pattern` with the numbers in place of `#` and `@`.
std::string NumberedName(std::string_view pattern, int block, int64_t expert = 0);

// A tensor rank's range of the sharded dim, and how many neighbouring ranks have the same.
struct Share {
  int64_t start = 0;
  int64_t size = 0;
  int copies = 1;
};

// The first ranks take one more where `size` does not divide.
Share ShareOf(int64_t size, Sharding sharding, int ranks, int index);
Sharding ShardingIn(const Layout& layout, const TensorSpec& tensor);

}  // namespace muster
