// Brings each of a stage's matrices, whole, to one of its ranks, and what that makes of it back to all that hold a
// part. Ranks take one matrix each in a round, so no rank holds more than a few at once.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "worker/engine/comm/group.h"
#include "worker/engine/state/slice.h"

namespace muster {

class MatrixExchange {
 public:
  // All ranks of `stage` make one together. `matrices` are whole, with those of like cost next to each other. Over all
  // ranks, the slices that are `given` hold each element once.
  MatrixExchange(Group& stage, std::vector<Slice> matrices, const std::vector<Slice>& given,
                 const std::vector<Slice>& wanted);

  struct Work {
    // These two take an index into the constructor's slices, whose elements are flat.
    std::function<void(size_t index, const at::Tensor& into)> give;
    std::function<void(size_t index, const at::Tensor& result)> take;
    // Keeps the shape and the type.
    std::function<at::Tensor(const at::Tensor& matrix)> transform;
  };
  // `options` describe what travels.
  void Run(const Work& work, const at::TensorOptions& options) const;

 private:
  // One direction of the traffic.
  struct Parts {
    // By matrix: this rank's slice of it, as an index and a size.
    std::map<int64_t, std::pair<size_t, int64_t>> own;
    // For each round: by rank, the slices of the matrix that this rank takes.
    std::vector<std::map<int, Slice>> theirs;
  };

  Parts Describe(const std::vector<Slice>& slices) const;
  int64_t rounds() const { return (std::ssize(matrices_) + stage_->size() - 1) / stage_->size(); }
  std::vector<int64_t> OwnSizes(const Parts& parts, int64_t round) const;
  std::vector<int64_t> TheirSizes(const Parts& parts, int64_t round) const;
  void ForEachOwn(const Parts& parts, int64_t round, const at::Tensor& flat,
                  const std::function<void(size_t, const at::Tensor&)>& use) const;
  at::Tensor Transform(const at::Tensor& received, int64_t round, const Work& work) const;

  Group* stage_;
  std::vector<Slice> matrices_;
  Parts given_, wanted_;
};

}  // namespace muster
