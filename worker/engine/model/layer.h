// What all layers share. Each writes its own backward, which lets a schedule defer weight gradients, ZeRO drop weights
// between passes, and one piece of a micro-batch compute while another communicates.
//
// A tensor's suffix gives its dims:
//   T  tokens of a piece of a micro-batch (B rows, end to end)          C  a chunk of those tokens
//   H  hidden width          F  feed-forward width         V  this rank's vocabulary
//   A  query heads           X  heads of any kind          D  a head's width; J is half of it
//   E  experts               K  a token's chosen experts   N  tokens as routed, or as targets
//   I, O  a linear map's inputs and outputs                P  positions     R  tensor ranks     W  any width
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "common/model/architecture.h"
#include "worker/engine/comm/group.h"
#include "worker/engine/model/loss.h"
#include "worker/engine/model/token_batch.h"
#include "worker/engine/parallel/bucket.h"

namespace muster {

// What is summed over a step, in fp64. Exactly one rank has each term.
struct Totals {
  // Each is a LossValue::sums.
  std::vector<at::Tensor> loss_terms;
  // Scalars.
  std::vector<at::Tensor> balance_terms;
  std::vector<at::Tensor> z_terms;
  at::Tensor expert_tokens_E;
  // For each block, how often each expert was chosen, admitted or not. Empty unless selection biases move.
  at::Tensor choices_LE;
};

struct KeyValueCache {
  // The keys and values of the tokens decoded so far, for each block.
  std::map<int, std::pair<at::Tensor, at::Tensor>> blocks;
  // Of the whole text, if that comes in pieces. Longrope's factors follow it.
  int64_t text_length = 0;
};

// One piece of a micro-batch on its way through the model. It outlives the backward of every layer.
struct Pass {
  TokenBatch rows;
  bool training = false;
  const Loss* loss = nullptr;
  // The derivatives of the scaled loss by one target's or row's loss, and by one row's balance loss.
  double loss_weight = 0;
  double balance_weight = 0;
  // Of the z-loss, against the loss.
  double z_weight = 0;
  Totals* totals = nullptr;
  // Set for decoding, in which the head gives logits and no loss.
  KeyValueCache* cache = nullptr;
};

// Takes the work that adds to weights' gradients, and does it at once or keeps it for later. The work may use
// Weight::grad() but not Weight::value().
class WeightGradients {
 public:
  explicit WeightGradients(bool deferred) : deferred_(deferred) {}

  void Add(std::function<void()> work) {
    if (deferred_) return kept_.push_back(std::move(work));
    work();
  }
  // Drops the work if `weight` is frozen.
  void Add(const Weight& weight, std::function<void()> work) {
    if (weight.trainable()) Add(std::move(work));
  }

  void RunDeferred() {
    for (auto& work : std::exchange(kept_, {})) std::exchange(work, nullptr)();
  }

 private:
  bool deferred_;
  std::vector<std::function<void()>> kept_;
};

// A tensor that a backward needs, or the means to make it again.
using Saved = std::function<at::Tensor()>;

inline Saved Save(const at::Tensor& value, RecomputeMode mode, Saved recompute) {
  if (mode != RecomputeMode::kNone) return recompute;
  return [value] { return value; };
}

// The residual stream is the sum of these. A layer may leave that sum to the next norm, which does both in one pass.
struct Stream {
  at::Tensor value;
  // Often undefined.
  at::Tensor addend;

  at::Tensor Sum() const { return addend.defined() ? value.add(addend) : value; }
};

// Maps the residual stream to the residual stream.
class Layer {
 public:
  struct Result {
    // The two parts of a Stream.
    Pending output;
    at::Tensor addend;
    // From the output's gradient, which it may overwrite, to the input's. It can run once, and not after
    // RecomputeMode::kFull.
    std::function<Pending(const at::Tensor& dy, WeightGradients&)> backward;
  };

  virtual ~Layer() = default;
  virtual Result forward(const Stream& stream, const Pass& pass, RecomputeMode recompute) = 0;
};

// The inside of a residual layer. It maps all tokens to this tensor rank's partial result, and its backward gives a
// partial gradient likewise.
class Branch {
 public:
  struct Result {
    at::Tensor output;
    // It is handed the input again, so that it need not keep it.
    std::function<at::Tensor(const at::Tensor& dy, const at::Tensor& x, WeightGradients&)> backward;
  };

  virtual ~Branch() = default;
  virtual Result forward(const at::Tensor& x_TH, const Pass& pass, RecomputeMode recompute) = 0;
};

}  // namespace muster
