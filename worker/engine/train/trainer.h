// One rank's training: its share of the state, and the step that advances it.
//
// A step has three parts. ComputeGradients and AllReduceStep communicate, may be interrupted, and change no state.
// Apply is local, and is a pure function of the state, the reduced gradients and the all-reduce, whoever brings that.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "worker/engine/model/transformer.h"
#include "worker/engine/optim/optimizer.h"
#include "worker/engine/train/batch.h"
#include "worker/engine/train/pipeline_executor.h"

namespace muster {

struct TrainConfig {
  Architecture model;
  ComputeConfig compute;
  OptimizerConfig optimizer;
  BatchShape batch;
  Loss loss = CrossEntropy();
  double z_weight = 0;
};

// The state that is not a tensor. It is the same on every rank.
struct Counters {
  int64_t step = 0;
  int64_t updates = 0;
  int64_t sample_cursor = 0;
  LossScale loss_scale;
  int64_t skipped_steps = 0;
  // Non-finite steps in a row that had no scale left to lower.
  int64_t skipped_in_a_row = 0;
  int64_t empty_steps = 0;
  // A running hash of every step's all-reduce.
  uint32_t history = 0;
};

// The sums over all ranks that decide a step. The trainer alone reads `sums`.
struct StepReduction {
  std::vector<double> sums;
  // Of whatever else the callers wanted to agree on.
  std::vector<double> control_flags;
};

struct StepResult {
  double loss = 0;
  // The means of the loss's other sums.
  std::vector<double> loss_details;
  double balance_loss = 0;
  double z_loss = 0;
  double loss_scale = 1;
  bool overflow = false;
  double grad_norm = 0;
  double lr = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  std::vector<int64_t> expert_tokens;
  // What Optimizer::Update returned. Undefined if nothing changed.
  at::Tensor state_bits;
};

struct Evaluation {
  double loss = 0;
  std::vector<double> loss_details;
  int64_t targets = 0;

  // Capped as MindSpore's is, so that an untrained or diverged model still gives a number.
  double perplexity() const { return std::exp(std::min(loss, 20.0)); }
};

// A slice, and the memory that holds it.
struct LiveSlice {
  Slice slice;
  at::Tensor data;
  // How many ranks hold the same elements, and whether this is the first of them.
  int copies = 1;
  bool first_copy = true;
};

// One rank's terms of two sums over all ranks, of the hashes of its frozen weights.
struct FrozenDigest {
  uint64_t of_first_copies = 0;
  // Comes to zero if all copies are equal.
  uint64_t disagreement = 0;
  // Trainer::BitsOfFrozenWeights, once they were filled.
  at::Tensor bits;
};

class Trainer {
 public:
  // Allocates nothing, and needs no connection.
  Trainer(const TrainConfig& config, const Layout& layout, int rank);

  // Without `trains` there are only weights, for evaluating and decoding.
  void Allocate(at::Device device, bool trains = true);

  const TrainConfig& config() const { return config_; }
  // Its length may be known only once the data has been read.
  void SetLrSchedule(const LrSchedule& lr) { config_.optimizer.lr = lr; }
  Mesh& mesh() { return mesh_; }
  at::Device device() const { return device_; }
  // Where State is.
  at::Device state_device() const { return mesh_.layout().offload ? at::kCPU : device_; }
  const std::vector<Parameter>& logical_parameters() const { return logical_; }
  Counters& counters() { return counters_; }

  enum class Part { kHeld, kOwned };
  // Master weights and optimiser state: all that this rank holds, or its share of a set with each element once.
  // Before Allocate the slices have no data. After writing to them, call StateChanged.
  std::vector<LiveSlice> State(Part part) const;
  // The flat buffers behind those.
  const std::deque<Bucket>& buckets() const { return model_.buckets(); }
  // The reduced, scaled gradients, between ComputeGradients and the next.
  std::vector<LiveSlice> Gradients(Part part) const;
  void StateChanged();
  // Frozen weights are no part of the state. These are the rank's shards as layers read them, in the compute type.
  std::vector<LiveSlice> FrozenWeights();
  at::Tensor BitsOfFrozenWeights();
  // Absent until those have been filled.
  std::optional<FrozenDigest>& frozen_digest() { return frozen_digest_; }
  const Optimizer& optimizer() const { return *optimizer_; }
  // After an interruption. Whatever `awaits_reduction` needs is kept.
  void DropPending();

  // With a `rotation`, each data rank does the work of the one so many further on, and the sums are of no use.
  void ComputeGradients(const SampleSource& source, int rotation = 0);
  // After that, reads the next step's rows while a GPU still works. One that cannot be read fails the step that needs
  // it, and not this call.
  void ReadAhead(const SampleSource& source);
  // On a GPU, this is the one place where the host waits for the device. So `late_flags`, which follow
  // `control_flags` in the result, may be values that only the device knows yet.
  StepReduction AllReduceStep(std::span<const double> control_flags, const at::Tensor& late_flags = {});
  // This rank has joined the all-reduce and not applied the result. Others may have.
  bool awaits_reduction() const { return awaits_reduction_; }
  StepResult Apply(const StepReduction& reduction);
  // The all-reduce that led to the present step, if this rank applied it.
  const std::optional<StepReduction>& last_reduction() const { return last_reduction_; }

  // All ranks call it after a step that overflowed. Says which rank and parameter come first among the non-finite.
  std::string FindNonFinite();

  // Over all of the source's rows. It changes no state.
  Evaluation Evaluate(const SampleSource& source);
  // Likewise for the global batch of preference rows that starts at `cursor`. Every rank gets them all.
  std::vector<PairScores> ScorePairs(const SampleSource& source, int64_t cursor);
  // On a single rank: [tokens, vocab] in fp32. `cache` holds the tokens before these, and takes these too.
  at::Tensor Logits(std::span<const int32_t> tokens, int64_t first_position, KeyValueCache& cache);

 private:
  std::vector<std::vector<Pass>> PassesOf(Batch& batch, const Pass& like);
  PipelineExecutor MakeExecutor(std::vector<std::vector<Pass>> passes);
  Batch Read(const SampleSource& source, int64_t cursor, int64_t rows, int rotation = 0);
  int64_t RowsAfter(int64_t step) const { return config_.batch.sizes().RowsAfter(step); }
  // The whole numbers at the start of StepReduction::sums.
  int64_t CountCounts() const;
  // Returns the bins of the loss's sums.
  at::Tensor RunForward(Batch batch, const Loss& loss);
  void ResetTotals();
  // Those that are not whole numbers, in bins.
  at::Tensor BinnedTerms();
  UpdateInputs InputsFor(double gradient_squares) const;

  TrainConfig config_;
  Mesh mesh_;
  Transformer model_;
  std::vector<Parameter> logical_;
  at::Device device_ = at::kCPU;
  std::unique_ptr<Optimizer> optimizer_;
  Counters counters_;
  std::optional<FrozenDigest> frozen_digest_;
  Totals totals_;
  // The last step's, without its micro-batches, and the next one's.
  Batch batch_;
  std::optional<Batch> next_batch_;
  bool awaits_reduction_ = false;
  std::optional<StepReduction> last_reduction_;
};

}  // namespace muster
