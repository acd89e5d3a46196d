// One rank's share of the transformer, built from the model's description.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "worker/engine/model/layer.h"
#include "worker/engine/model/scope.h"
#include "worker/engine/parallel/bucket.h"
#include "worker/engine/parallel/mesh.h"

namespace muster {

// The embedding, a block or the head: layers whose weights are gathered, recomputed and reduced together.
struct Unit {
  std::vector<std::unique_ptr<Layer>> layers;
  std::vector<Bucket*> buckets;
  // Those of them that take gradients.
  std::vector<Bucket*> trainable_buckets;
  bool is_block = false;
  // Nothing trains below this layer, so the backward ends with it. Past the last if the unit has no backward.
  size_t first_backward = 0;

  bool has_backward() const { return first_backward < layers.size(); }
};

// Building it allocates no tensor of the model's size, so it can also describe another rank or another layout.
class Transformer {
 public:
  // `mesh` must outlive it.
  Transformer(const Architecture& model, const ComputeConfig& compute, Mesh& mesh);
  Transformer(const Transformer&) = delete;
  Transformer& operator=(const Transformer&) = delete;

  // This rank's stages, by their number in the pipeline.
  std::map<int, std::vector<Unit>>& stages() { return stages_; }
  // The lowest of all stages that has a backward.
  int first_backward_stage() const { return first_backward_stage_; }
  // The trainable ones.
  std::deque<Bucket>& buckets() { return buckets_; }
  const std::deque<Bucket>& buckets() const { return buckets_; }
  std::deque<Bucket>& frozen_buckets() { return frozen_buckets_; }
  std::vector<Bucket*> AllBuckets();

 private:
  class Builder;

  std::deque<Bucket> buckets_;
  std::deque<Bucket> frozen_buckets_;
  std::map<int, std::vector<Unit>> stages_;
  int first_backward_stage_ = 0;
};

// Every parameter that trains, or every one that does not, whole, in an order that no layout changes.
std::vector<Parameter> LogicalParameters(const Architecture& model, bool trainable = true);
// Those that train on one pipeline rank, likewise.
std::vector<Parameter> StageParameters(const Architecture& model, const Layout& layout, int stage);

}  // namespace muster
