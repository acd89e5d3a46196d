// What every optimiser shares. One declares its state tensors and the sums that it needs over all ranks; buckets, ZeRO,
// snapshots and checkpoints hold whatever it declares.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "worker/engine/device/host_copy.h"
#include "worker/engine/optim/rules.h"
#include "worker/engine/parallel/bucket.h"

namespace muster {

// What an update needs besides the gradients.
struct UpdateInputs {
  int64_t updates_before = 0;
  double loss_scale = 1;
  // Unscaled, and before clipping.
  double grad_norm = 0;
};

// Collects sums of squares where they are computed, and adds them up by index.
class Squares {
 public:
  void Add(const at::Tensor& x, std::span<const Range> ranges, std::span<const int64_t> indexes);
  void Add(const at::Tensor& x, int64_t index);
  // As SumIntoBins gives them.
  at::Tensor ByIndex(int64_t size, c10::Device device) const;

 private:
  std::vector<int64_t> indexes_;
  std::vector<at::Tensor> sums_;
};

// It works on a rank's shards. Its sums are in fp64 beside the gradients, and none of them waits for the device unless
// the state is offloaded.
class Optimizer {
 public:
  // All of it must outlive the optimiser. `logical` lists the whole model's parameters, and numbers them.
  struct Setup {
    const OptimizerConfig& config;
    std::deque<Bucket>& buckets;
    const std::vector<Parameter>& logical;
    const c10::Device& device;
    // A constructor may ask it for groups.
    Mesh& mesh;
    // Lists the whole parameters of this pipeline rank.
    std::function<std::vector<Parameter>()> of_stage;
  };

  explicit Optimizer(const Setup& setup);
  virtual ~Optimizer() = default;

  // For each state tensor, what stands before a parameter's name. Each has the parameter's shape, and starts at zero.
  virtual std::vector<std::string> StatePrefixes() const = 0;
  // How many of those, from the first on, the bucket's parameters have.
  virtual size_t CountStates(const Bucket& /*bucket*/) const { return StatePrefixes().size(); }

  // This rank's terms for the step's all-reduce, from Squares. `inputs.grad_norm` is not known yet. All ranks or none
  // may call `all_gradient_squares`, which spends another all-reduce on the scalar sum of the scaled gradient's
  // squares. It may communicate, and changes no state.
  virtual at::Tensor ReductionTerms(const UpdateInputs& inputs,
                                    const std::function<at::Tensor()>& all_gradient_squares);

  // Whether those terms come from the state, which then reaches every rank before the update has checked it.
  virtual bool reduces_state() const { return false; }

  // It is local. `reduced` is the sum of those terms over all ranks. Returns int64 [buckets, 2] where the state is: the
  // sums of the bits of the master weights and all state, before and after.
  at::Tensor Update(const UpdateInputs& inputs, std::span<const double> reduced);

  // The squares of the scaled gradient's elements that this rank owns, summed for each parameter or all in one.
  at::Tensor GradientSquares(bool by_parameter) const;

 protected:
  // Returns its row of that.
  virtual at::Tensor UpdateBucket(Bucket& bucket, const UpdateInputs& inputs, std::span<const double> reduced) = 0;

  const OptimizerConfig& config() const { return setup_.config; }
  std::deque<Bucket>& buckets() const { return setup_.buckets; }
  c10::Device device() const { return setup_.device; }
  int64_t parameter_count() const { return std::ssize(numbers_); }
  int64_t NumberOf(const Segment& segment) const { return numbers_.at(segment.slice.name); }

  // Gives ranges of the shard that cover `segments`, each with its gradient where the master weights are. With offload,
  // a piece's gradient comes to the host while the one before is used.
  void ForEachPiece(const Bucket& bucket, const std::vector<Segment>& segments,
                    const std::function<void(const Segment&, Range, const at::Tensor& grad)>& use);

 private:
  Setup setup_;
  std::unordered_map<std::string, int64_t> numbers_;
  std::optional<Downloads> downloads_;
};

// By `config.type`. Throws if there is none of that name.
std::unique_ptr<Optimizer> MakeOptimizer(const Optimizer::Setup& setup);
// adam.cc
std::unique_ptr<Optimizer> MakeAdamW(const Optimizer::Setup& setup);
std::unique_ptr<Optimizer> MakeLamb(const Optimizer::Setup& setup);
// muon.cc
std::unique_ptr<Optimizer> MakeMuon(const Optimizer::Setup& setup);

}  // namespace muster
