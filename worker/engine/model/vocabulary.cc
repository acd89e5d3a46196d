// The two ends of the model: from tokens to the stream, and from the stream to the loss.
#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/model/layers.h"

namespace muster {
namespace {

// Enough tokens for an efficient product. On a CPU, as few logits as suit its caches. On a GPU many more, since each
// chunk reads and writes the table's whole gradient.
int64_t TokensInChunk(int64_t vocab, at::Device device) {
  return std::max<int64_t>(256, device.is_cpu() ? (1 << 21) / vocab : (1 << 29) / vocab / 256 * 256);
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
      : own(scope.axis().ShareOf(scope.model.vocab)), own_rows(scope.Declare(scope.layer.tensors.front().role)) {
    if (own_rows.shape()[0] < scope.model.vocab) return;
    all_rows = own_rows;
    own_rows = all_rows.Rows(own.start, own.size);
  }

  Range own;
  Weight own_rows;
  // Set only if it is replicated.
  Weight all_rows;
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
    Result result;
    result.output = LookUp(pass.rows.tokens_T).Then([=, this](const at::Tensor& words) {
      if (scale_ != 1) words.mul_(scale_);
      return drop(positions_ ? words.add_(positions_.value().index_select(0, positions)) : words);
    });
    result.backward = [=, this, tokens = pass.rows.tokens_T](const at::Tensor& dy, WeightGradients& gradients) {
      const at::Tensor d_sum = drop(dy);
      if (positions_ && axis_.counts_stream()) AddRowGradients(positions_, positions, d_sum, gradients);
      LookUpBackward(scale_ != 1 ? d_sum * scale_ : d_sum, tokens, gradients);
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

// Logits and their loss, a chunk of tokens at a time. The logits are never gathered or all held at once.
// In training all the work is in the backward, which takes no gradient. In decoding the output is the logits.
class Head : public Layer {
 public:
  explicit Head(const Scope& scope)
      : axis_(scope.axis()), vocab_(scope.model.vocab), table_(scope), logits_(table_.own_rows) {}

  Result forward(const Stream& stream, const Pass& pass, RecomputeMode /*recompute*/) override {
    const at::Tensor x = stream.Sum();
    if (pass.cache != nullptr) return {.output = logits_.forward(x).to(at::kFloat)};
    if (!pass.training) return {.output = Score(x, pass, nullptr)};
    return {.backward = [this, x, &pass](const at::Tensor& /*dy*/, WeightGradients& gradients) {
      return axis_.Sum(Score(x, pass, &gradients));
    }};
  }

 private:
  struct Chunk {
    at::Tensor x_CH;
    at::Tensor own_labels_C;
    at::Tensor supervised_C;
    at::Tensor logits_CV;
    at::Tensor log_sum_C;
    at::Tensor log_probs_C;
  };

  Chunk ScoreChunk(const at::Tensor& x_TH, const Pass& pass, int64_t first, int64_t size) const {
    const at::Tensor labels_C = pass.rows.labels_T.slice(0, first, first + size);
    Chunk chunk{.x_CH = x_TH.slice(0, first, first + size),
                .own_labels_C = labels_C - table_.own.start,
                .supervised_C = labels_C >= 0};
    chunk.logits_CV = logits_.forward(chunk.x_CH, {}, EmptyLogits(chunk.x_CH, table_.own.size));
    const at::Tensor summary_C2 = KernelsFor(x_TH).SummarizeLogits(chunk.logits_CV, chunk.own_labels_C);
    const auto shares_RC = axis_.group().AllGather(summary_C2.unsqueeze(0)).Wait().unbind(2);
    chunk.log_sum_C = shares_RC[0].logsumexp(0);
    chunk.log_probs_C = at::where(chunk.supervised_C, shares_RC[1].sum(0) - chunk.log_sum_C, 0);
    return chunk;
  }

  // Adds to the pass's loss, and returns the weights.
  at::Tensor ApplyLoss(const at::Tensor& log_probs_T, const at::Tensor& supervised_T, const Pass& pass) const {
    const LossValue loss = pass.loss.compute(log_probs_T, supervised_T, pass.rows.seq_len);
    if (axis_.leads()) pass.totals->loss.add_(loss.sum);
    return loss.weights_T * pass.target_weight;
  }

  // Adds to the pass's loss. With `gradients`, returns this rank's partial gradient of the input.
  at::Tensor Score(const at::Tensor& x, const Pass& pass, WeightGradients* gradients) const {
    const at::Tensor x_TH = axis_.Gather(x);
    const int64_t size = TokensInChunk(vocab_, x.device());
    at::Tensor weights_T;
    if (pass.loss.couples_tokens) {
      std::vector<at::Tensor> log_probs;
      for (int64_t first = 0; first < x_TH.size(0); first += size) {
        log_probs.push_back(ScoreChunk(x_TH, pass, first, size).log_probs_C);
      }
      weights_T = ApplyLoss(at::cat(log_probs), pass.rows.labels_T >= 0, pass);
      if (gradients == nullptr) return {};
    }
    at::Tensor dx_TH = gradients == nullptr ? at::Tensor() : at::empty_like(x_TH);
    for (int64_t first = 0; first < x_TH.size(0); first += size) {
      const Chunk chunk = ScoreChunk(x_TH, pass, first, size);
      const at::Tensor weights_C = weights_T.defined() ? weights_T.slice(0, first, first + size)
                                                       : ApplyLoss(chunk.log_probs_C, chunk.supervised_C, pass);
      if (gradients == nullptr) continue;
      KernelsFor(x).LogitsToGradient(chunk.logits_CV, chunk.own_labels_C, chunk.log_sum_C, weights_C);
      logits_.backward(chunk.logits_CV, chunk.x_CH, *gradients, {}, dx_TH.slice(0, first, first + size));
    }
    return dx_TH;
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
