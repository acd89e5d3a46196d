// Reads parts of a source's tensors, however its slices are cut.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "worker/engine/state/source.h"

namespace muster {

class TensorReader {
 public:
  // `source` must outlive it.
  explicit TensorReader(Source& source);

  // Null if it has no tensor of that name.
  const Shape* ShapeOf(const std::string& name) const;
  // These two throw if a part is missing or cannot be read.
  void Read(const Slice& need, float* out);
  std::vector<float> ReadWhole(const std::string& name);

 private:
  struct Holdings {
    std::vector<Slice> slices;
    // Where each is among the source's.
    std::vector<size_t> indices;
  };

  const Holdings& HoldingsOf(const std::string& name) const;

  Source& source_;
  absl::flat_hash_map<std::string, Holdings> by_name_;
};

}  // namespace muster
