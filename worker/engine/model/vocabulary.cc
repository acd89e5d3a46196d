// The two ends of the model: from tokens to the stream, and from the stream to the loss.
#include <ATen/ATen.h>

#include <algorithm>

#include "common/model/tuning.h"
#include "worker/engine/model/context_share.h"
#include "worker/engine/model/layers.h"

namespace muster {
namespace {

// Enough tokens for an efficient product. On a CPU, as few logits as suit its caches. On a GPU many more, since each
// chunk reads and writes the table's whole gradient.
std::vector<Range> ChunksOf(const at::Tensor& x_NH, int64_t vocab) {
  const int64_t size = std::max<int64_t>(256, x_NH.is_cpu() ? (1 << 21) / vocab : (1 << 29) / vocab / 256 * 256);
  std::vector<Range> chunks;
  for (int64_t first = 0; first < x_NH.size(0); first += size) {
    chunks.push_back({first, std::min(size, x_NH.size(0) - first)});
  }
  return chunks;
}

// Products are fastest on rows that are aligned, and not a large power of two apart.
at::Tensor EmptyLogits(const at::Tensor& x_CH, int64_t width) {
  return x_CH.new_empty({x_CH.size(0), (width + 127) / 128 * 128 + 64}).narrow(1, 0, width);
}

// Each token's row among this rank's, and whether it is another rank's instead.
std::pair<at::Tensor, at::Tensor> OwnRows(const at::Tensor& tokens_T, Range own) {
  const at::Tensor row_T = tokens_T - own.start;
  return {row_T.clamp(0, own.size - 1), (row_T < 0).logical_or_(row_T >= own.size).unsqueeze(1)};
}

// A [vocab, hidden] table. Each tensor rank answers for a range of the vocabulary, and holds that range or all of it.
struct VocabularyTable {
  explicit VocabularyTable(const Scope& scope)
      : own(scope.axis().ShareOf(scope.model.vocab)),
        own_rows(scope.Declare(scope.layer.tensors.front().role)),
        new_rows(scope.Declare({StemOf(scope.layer.tensors.front().pattern) + std::string(kNewRows)})) {
    if (new_rows) new_tokens = {scope.model.tuning.first_new_token, new_rows.shape()[0]};
    if (own_rows.shape()[0] < scope.model.vocab) return;
    all_rows = own_rows;
    own_rows = all_rows.Rows(own.start, own.size);
  }

  Range own;
  Weight own_rows;
  // Set only if it is replicated.
  Weight all_rows;
  // Under LoRA, these are added to the last rows. Every tensor rank holds them all.
  Weight new_rows;
  Range new_tokens;
};

// It takes no input but the pass's tokens, and its backward gives nothing.
class Embedding : public Layer {
 public:
  explicit Embedding(const Scope& scope)
      : axis_(scope.axis()),
        table_(scope),
        // Rounded to the compute type, as Gemma's was in its training.
        scale_(at::scalar_tensor(scope.model.embedding_scale, scope.compute.type).item<double>()),
        positions_(scope.Declare(Role::kPositionTable)),
        dropout_(scope.DropoutAt("embedding.dropout", scope.model.dropout)) {}

  Result forward(const Stream& /*stream*/, const Pass& pass, RecomputeMode /*recompute*/) override {
    const StreamDropout drop(dropout_, pass, axis_);
    const at::Tensor positions = axis_.StreamPart(pass.rows.positions_T);
    at::Tensor new_row_T, old_T1;
    if (table_.new_rows) std::tie(new_row_T, old_T1) = OwnRows(axis_.StreamPart(pass.rows.tokens_T), table_.new_tokens);
    Result result;
    result.output = LookUp(pass.rows.tokens_T).Then([=, this](const at::Tensor& words) {
      if (table_.new_rows) words.add_(table_.new_rows.value().index_select(0, new_row_T).masked_fill_(old_T1, 0));
      if (scale_ != 1) words.mul_(scale_);
      return drop(positions_ ? words.add_(positions_.value().index_select(0, positions)) : words);
    });
    result.backward = [=, this, tokens = pass.rows.tokens_T](const at::Tensor& dy, WeightGradients& gradients) {
      const at::Tensor d_sum = drop(dy);
      if (positions_ && axis_.counts_stream()) AddRowGradients(positions_, positions, d_sum, gradients);
      const at::Tensor d_words = scale_ != 1 ? d_sum * scale_ : d_sum;
      if (table_.new_rows && axis_.counts_stream()) {
        AddRowGradients(table_.new_rows, new_row_T, d_words.masked_fill(old_T1, 0), gradients);
      }
      if (table_.own_rows.trainable()) LookUpBackward(d_words, tokens, gradients);
      return Pending();
    };
    return result;
  }

 private:
  Pending LookUp(const at::Tensor& tokens_T) const {
    if (table_.all_rows) return table_.all_rows.value().index_select(0, axis_.StreamPart(tokens_T));
    const auto [row_T, elsewhere_T1] = OwnRows(tokens_T, table_.own);
    return axis_.Sum(table_.own_rows.value().index_select(0, row_T).masked_fill_(elsewhere_T1, 0));
  }

  void LookUpBackward(const at::Tensor& dy, const at::Tensor& tokens_T, WeightGradients& gradients) const {
    if (!table_.all_rows) {
      const auto [row_T, elsewhere_T1] = OwnRows(tokens_T, table_.own);
      AddRowGradients(table_.own_rows, row_T, axis_.Gather(dy).masked_fill(elsewhere_T1, 0), gradients);
    } else if (axis_.counts_stream()) {
      AddRowGradients(table_.all_rows, axis_.StreamPart(tokens_T), dy, gradients);
    }
  }

  TensorAxis axis_;
  VocabularyTable table_;
  double scale_;
  Weight positions_;
  DropoutSite dropout_;
};

// Logits and their loss, a chunk of targets at a time. The logits are never gathered or all held at once.
// In training all the work is in the backward, which takes no gradient. In decoding the output is the logits.
class Head : public Layer {
 public:
  explicit Head(const Scope& scope)
      : axis_(scope.axis()), vocab_(scope.model.vocab), table_(scope), logits_(table_.own_rows) {
    const int64_t first = std::max(table_.own.start, table_.new_tokens.start);
    const int64_t count = table_.own.start + table_.own.size - first;
    if (table_.new_rows && count > 0)
      logits_.AddToLastRows(table_.new_rows.Rows(first - table_.new_tokens.start, count));
  }

  Result forward(const Stream& stream, const Pass& pass, RecomputeMode /*recompute*/) override {
    const at::Tensor x = stream.Sum();
    if (pass.cache != nullptr) return {.output = logits_.forward(x, {}).to(at::kFloat)};
    if (!pass.training) return {.output = Score(x, pass, nullptr)};
    return {.backward = [this, x, &pass](const at::Tensor& /*dy*/, WeightGradients& gradients) {
      return axis_.Sum(Score(x, pass, &gradients));
    }};
  }

 private:
  // Some of the targets.
  struct Chunk {
    Range range;
    at::Tensor x_CH;
    at::Tensor own_labels_C;
    at::Tensor logits_CV;
    at::Tensor log_sum_C;
    at::Tensor log_probs_C;

    at::Tensor Of(const at::Tensor& all_N) const { return all_N.narrow(0, range.start, range.size); }
  };

  Chunk ScoreChunk(const at::Tensor& x_NH, const Pass& pass, Range range) const {
    Chunk chunk{.range = range};
    chunk.x_CH = chunk.Of(x_NH);
    chunk.own_labels_C = chunk.Of(pass.rows.labels_N) - table_.own.start;
    chunk.logits_CV = logits_.forward(chunk.x_CH, {}, EmptyLogits(chunk.x_CH, table_.own.size));
    const at::Tensor summary_C2 = KernelsFor(x_NH).SummarizeLogits(chunk.logits_CV, chunk.own_labels_C);
    const auto shares_RC = axis_.group().AllGather(summary_C2.unsqueeze(0)).Wait().unbind(2);
    chunk.log_sum_C = shares_RC[0].logsumexp(0);
    chunk.log_probs_C = shares_RC[1].sum(0) - chunk.log_sum_C;
    return chunk;
  }

  void BackwardChunk(const Chunk& chunk, const at::Tensor& weights_C, const Pass& pass, const at::Tensor& dx_NH,
                     WeightGradients& gradients) const {
    if (pass.z_weight > 0 && axis_.leads()) pass.totals->z_terms.push_back(chunk.log_sum_C.square().sum(at::kDouble));
    KernelsFor(dx_NH).LogitsToGradient(chunk.logits_CV, chunk.own_labels_C, chunk.log_sum_C, weights_C,
                                       static_cast<float>(pass.z_weight));
    logits_.backward(chunk.logits_CV, chunk.x_CH, gradients, {}, chunk.Of(dx_NH));
  }

  // Adds to the pass's loss, and returns the weights.
  at::Tensor ApplyLoss(const at::Tensor& log_probs_N, const Pass& pass) const {
    ContextShare* share = pass.loss->of_rows ? pass.rows.context.get() : nullptr;
    const LossValue loss = share != nullptr ? pass.loss->compute(share->GatherTargets(log_probs_N), share->whole())
                                            : pass.loss->compute(log_probs_N, pass.rows);
    if (axis_.leads() && (share == nullptr || share->leads())) pass.totals->loss_terms.push_back(loss.sums);
    return share != nullptr && loss.weights_N.defined() ? loss.weights_N.index_select(0, share->own_N())
                                                        : loss.weights_N;
  }

  // These two add to the pass's loss. With `gradients`, they write this rank's partial gradient to `dx_NH`.
  void ScoreTokens(const at::Tensor& x_NH, const Pass& pass, const at::Tensor& dx_NH,
                   WeightGradients* gradients) const {
    for (const Range range : ChunksOf(x_NH, vocab_)) {
      const Chunk chunk = ScoreChunk(x_NH, pass, range);
      const at::Tensor weights_C = ApplyLoss(chunk.log_probs_C, pass);
      if (gradients != nullptr) BackwardChunk(chunk, weights_C * pass.loss_weight, pass, dx_NH, *gradients);
    }
  }

  void ScoreRows(const at::Tensor& x_NH, const Pass& pass, const at::Tensor& dx_NH, WeightGradients* gradients) const {
    // With no gradient of its own to add to, the head can weigh each token's afterwards.
    const bool weighs_later = gradients != nullptr && !table_.own_rows.trainable() && !table_.new_rows;
    const at::Tensor log_probs_N = x_NH.new_empty({x_NH.size(0)}, at::kFloat);
    for (const Range range : ChunksOf(x_NH, vocab_)) {
      const Chunk chunk = ScoreChunk(x_NH, pass, range);
      chunk.Of(log_probs_N).copy_(chunk.log_probs_C);
      if (weighs_later)
        BackwardChunk(chunk, at::full_like(chunk.log_probs_C, pass.loss_weight), pass, dx_NH, *gradients);
    }
    const at::Tensor weights_N = ApplyLoss(log_probs_N, pass);
    if (weighs_later) dx_NH.mul_(weights_N.unsqueeze(1));
    if (weighs_later || gradients == nullptr) return;
    for (const Range range : ChunksOf(x_NH, vocab_)) {
      const Chunk chunk = ScoreChunk(x_NH, pass, range);
      BackwardChunk(chunk, chunk.Of(weights_N) * pass.loss_weight, pass, dx_NH, *gradients);
    }
  }

  // With `gradients`, returns this rank's partial gradient of the input.
  at::Tensor Score(const at::Tensor& x, const Pass& pass, WeightGradients* gradients) const {
    const at::Tensor x_TH = axis_.Gather(x);
    const bool all = pass.rows.targets_N.numel() == x_TH.size(0);
    const at::Tensor x_NH = all ? x_TH : x_TH.index_select(0, pass.rows.targets_N);
    at::Tensor dx_NH = gradients == nullptr ? at::Tensor() : at::empty_like(x_NH);
    pass.loss->of_rows ? ScoreRows(x_NH, pass, dx_NH, gradients) : ScoreTokens(x_NH, pass, dx_NH, gradients);
    if (all || gradients == nullptr) return dx_NH;
    if (x_NH.size(0) == 0) return at::zeros_like(x_TH);
    return KernelsFor(x).CombineRows(dx_NH, pass.rows.target_T.unsqueeze(1), {}, {});
  }

  TensorAxis axis_;
  int64_t vocab_;
  VocabularyTable table_;
  Linear logits_;
};

}  // namespace

std::unique_ptr<Layer> MakeEmbedding(const Scope& scope) { return std::make_unique<Embedding>(scope); }
std::unique_ptr<Layer> MakeHead(const Scope& scope) { return std::make_unique<Head>(scope); }

}  // namespace muster
