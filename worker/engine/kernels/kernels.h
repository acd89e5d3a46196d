// Most of the arithmetic of a step. This class does it with ATen's plain operators, on any device, and is what the
// tests hold the others to: a subclass for each device replaces what that device can fuse.
//
// Unless it says otherwise, a kernel computes in fp32, gives its input's type, and lets a non-finite input show in its
// result. The rows of a tensor may lie apart, as those of a slice of columns do, but each is contiguous.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "worker/engine/kernels/terms.h"

namespace muster {

// In fp32. `shift` is undefined for an RMS norm.
struct NormGradients {
  at::Tensor gain;
  at::Tensor shift;
};

// A residual sum, and its norm.
struct Normalized {
  at::Tensor sum;
  at::Tensor normed;
};

// How the rows of a tensor are sorted into groups. Rows after the last group belong to none.
class RowGroups {
 public:
  RowGroups() = default;
  // Where each group ends, in int32 on the rows' device. Give `on_host` too if it is known.
  explicit RowGroups(at::Tensor ends_G, const at::Tensor& on_host = {})
      : ends_G_(std::move(ends_G)), on_host_(std::make_shared<at::Tensor>(on_host)) {}

  explicit operator bool() const { return ends_G_.defined(); }
  const at::Tensor& ends_G() const { return ends_G_; }
  // The first call on any copy may wait for the device.
  std::vector<Range> OnHost() const;

 private:
  at::Tensor ends_G_;
  std::shared_ptr<at::Tensor> on_host_;
};

// The cosines and sines of each position's angles in fp32, and each token's position.
struct Angles {
  at::Tensor cos_PJ;
  at::Tensor sin_PJ;
  at::Tensor positions_T;
};

enum class Turn { kForward, kBack };

// Queries, keys and values, each [T, heads, head_dim]. Several query heads may share a head of keys and values.
// The heads of values may have another width.
using Qkv = std::array<at::Tensor, 3>;

// Which of the earlier keys a query meets, and how.
struct ScoreRule {
  // How many it meets, its own included. 0: all.
  int64_t window = 0;
  // Multiplies the scores. Default: 1 / sqrt(head_dim).
  std::optional<double> scale;

  // Of a document's query.
  int64_t FirstKey(int64_t query) const { return window > 0 && query >= window ? query + 1 - window : 0; }
};

struct AttentionOptions {
  // The token at which each row starts, then the number of tokens.
  std::vector<int64_t> row_starts;
  // The same for documents. Every row starts a document.
  std::vector<int64_t> document_starts;
  // The same in int32 on the device, so that no kernel waits for a copy.
  at::Tensor document_starts_D;
  bool softmax_in_input_type = false;
  DropoutSite dropout;
  // With dropout: an id for each token and head, the same under every layout.
  at::Tensor dropout_ids_TA;
  ScoreRule scores;

  // Otherwise all the probabilities are held at once.
  bool can_fuse() const { return !softmax_in_input_type && dropout.rate == 0; }
};

struct Attended {
  at::Tensor out_TAD;
  // From the gradient of `out_TAD` to those of the inputs, which it writes to `into`. It can run once.
  std::function<void(const at::Tensor& dy_TAD, const Qkv& into)> backward;
};

// As Attended::backward, but it is handed the inputs again, so that it need not keep them.
using ExcerptsBackward = std::function<void(const at::Tensor& dy_TAD, const Qkv& in, const Qkv& into)>;

// Flat, contiguous and in fp32.
struct AdamState {
  at::Tensor weight;
  at::Tensor grad;
  at::Tensor m;
  at::Tensor v;

  AdamState Part(Range range) const;
};

class Kernels {
 public:
  virtual ~Kernels() = default;

  // out = a b, or out += a b. Either operand may be transposed. `out` has their type or is in fp32, and is rounded
  // once.
  virtual void Gemm(const at::Tensor& a_MK, const at::Tensor& b_KN, const at::Tensor& out_MN, Write write) const;
  // Each group of the rows of `a` times its own matrix. The rows of no group may come out as anything.
  virtual at::Tensor GroupedGemm(const at::Tensor& a_MK, const at::Tensor& b_GKN, const RowGroups& groups) const;
  // The gradient of those matrices, in fp32: for each group, its rows of `a` transposed times its rows of `b`. A GPU
  // may round that product to the operands' type before it adds it.
  virtual void GemmWithinGroups(const at::Tensor& a_KM, const at::Tensor& b_KN, const RowGroups& groups,
                                const at::Tensor& out_GMN, Write write) const;

  // Over the last of two or three dims. `shift` is undefined for an RMS norm.
  virtual at::Tensor Normalize(NormKind kind, const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                               double eps) const;
  // The same of x + addend, which is first rounded to their type.
  virtual Normalized AddAndNormalize(NormKind kind, const at::Tensor& x, const at::Tensor& addend,
                                     const at::Tensor& gain, const at::Tensor& shift, double eps) const;
  // Turns `dy` into the gradient of x, in place, and adds `d_residual` to it if that is defined.
  virtual NormGradients NormalizeBackward(NormKind kind, const at::Tensor& dy, const at::Tensor& x,
                                          const at::Tensor& gain, double eps, const at::Tensor& d_residual) const;

  // A gated activation takes the gate in the first half of the columns and the value in the second.
  virtual at::Tensor Activate(ActivationKind kind, const at::Tensor& x_NW) const;
  virtual at::Tensor ActivateBackward(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW) const;

  // residual + dropout(x + bias), where either may be undefined. With neither it is its own backward, and at a rate of
  // 0 it then returns `x` itself.
  virtual at::Tensor Dropout(const DropoutSite& site, const at::Tensor& x_NW, const at::Tensor& row_ids_N,
                             const at::Tensor& bias_W, const at::Tensor& residual_NW) const;

  // Turns each pair (j, j + D/2) of every head by its token's angle j, in place. Turning back is the backward.
  virtual void ApplyRope(const at::Tensor& x_TAD, const Angles& angles, Turn turn) const;

  // Causal, within each document.
  virtual Attended Attend(const Qkv& in, const AttentionOptions& options, bool with_backward) const;
  // For some of the documents' queries, where the excerpts hold each key once. It reads no starts of `options`, and
  // never holds all the probabilities. Queries in no excerpt are left out, of `out_TAD` and of the gradient.
  virtual ExcerptsBackward AttendToExcerpts(const Qkv& in, const std::vector<Excerpt>& excerpts,
                                            const AttentionOptions& options, const at::Tensor& out_TAD) const;
  // For decoding: the queries are the last tokens of the one document that the keys hold.
  at::Tensor AttendToPast(const Qkv& in, const ScoreRule& scores) const;

  // For each token, the sum of the rows of `x` that `rows` names, where -1 names none. They are weighed by the fp32
  // `weights` and added to `start`, if those are defined. No row is named twice.
  virtual at::Tensor CombineRows(const at::Tensor& x_NH, const at::Tensor& rows_TK, const at::Tensor& weights_TK,
                                 const at::Tensor& start_TH) const;
  // The gradients of x and of the weights. A row of the first that nobody names may hold anything.
  virtual std::array<at::Tensor, 2> CombineRowsBackward(const at::Tensor& dy_TH, const at::Tensor& x_NH,
                                                        const at::Tensor& rows_TK, const at::Tensor& weights_TK) const;

  // Cross-entropy over a share of the vocabulary, in two halves with an exchange between them. `labels_T` counts from
  // the share's start, and lies outside it where the target is another rank's.
  //
  // Returns [T, 2] in fp32: the log of the sum of exponentials, and the target's logit or 0.
  virtual at::Tensor SummarizeLogits(const at::Tensor& logits_TV, const at::Tensor& labels_T) const;
  // Turns the logits into weight * ((1 + 2 z_weight log_sum) softmax - one-hot), in place.
  virtual void LogitsToGradient(const at::Tensor& logits_TV, const at::Tensor& labels_T, const at::Tensor& log_sum_T,
                                const at::Tensor& weight_T, float z_weight) const;

  // Of each range of a flat fp32 tensor, in fp64 on its device, which no finite values can overflow.
  virtual at::Tensor SumsOfSquares(const at::Tensor& x, std::span<const Range> ranges) const;
  // Likewise an int64 scalar: the sum of all the elements' bit patterns. It is as fast as reading them.
  virtual at::Tensor SumOfBits(const at::Tensor& x) const;

  // Advances the moments of each run, and moves its weights by -rate times the direction. The new weights also go to
  // the same places of `rounded`, in its type, if that is defined. Returns int64 [2]: SumOfBits of the runs' weights
  // and moments together, as it read them and as it wrote them.
  virtual at::Tensor AdamUpdate(const AdamState& state, const AdamTerms& terms, std::span<const AdamRun> runs,
                                const at::Tensor& rounded) const;
  // The direction that an update would take. It changes nothing. The scalar `grad_factor` takes the place of the one
  // in `terms`, so that the host need not know it.
  at::Tensor AdamDirection(const AdamState& state, const AdamTerms& terms, double decay,
                           const at::Tensor& grad_factor) const;
};

// A row is all but the first dim.
void CheckRowsAreContiguous(const at::Tensor& x);

// The fastest that this build has for the device.
const Kernels& KernelsFor(at::Device device);
inline const Kernels& KernelsFor(const at::Tensor& x) { return KernelsFor(x.device()); }

}  // namespace muster
