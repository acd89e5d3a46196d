// Filling, reading and checking the slices that a trainer holds.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/engine/state/source.h"
#include "worker/engine/train/trainer.h"

namespace muster {

std::vector<Slice> SlicesOf(const std::vector<LiveSlice>& live);

// Copies `pieces` of `source` into `needs`, and counts each as progress.
void CopyPieces(const std::vector<Piece>& pieces, Source& source, const std::vector<LiveSlice>& needs,
                const Mesh& mesh);
// The same from tensors on any device, with no stop in host memory.
void CopyPieces(const std::vector<Piece>& pieces, const std::vector<LiveSlice>& held,
                const std::vector<LiveSlice>& needs, const Mesh& mesh);

// The weights that a model starts with if none are imported.
std::unique_ptr<Source> SeededSource(const Architecture& model, uint64_t seed);

// The state before the first step: a zero optimiser state, and the weights of `imported`, or with none the seeded ones.
// Throws if `imported` lacks a weight other than an adapter's.
void FillInitialState(Trainer& trainer, Source* imported);
// Only the frozen weights, which no state holds. A trainer that has them is left as it is.
void FillFrozenWeights(Trainer& trainer, Source* imported);

// All ranks call these three.

// A hash of the frozen weights as they were read, which no layout changes. Absent if their copies differ.
std::optional<uint64_t> FrozenChecksum(Trainer& trainer);

// A hash of the logical weights that train, which no layout changes.
uint64_t WeightsDigest(Trainer& trainer);

struct Corruption {
  std::string message;
  // The ranks that may be at fault, where that is known.
  std::vector<int> suspects;
  // It has reached no state but theirs.
  bool confined = false;
};

// Compares every copy of the weights: across data replicas, tensor ranks and tied stages. The suspects are those
// that the fewest agree with.
std::optional<Corruption> FindDrift(Trainer& trainer, bool with_optimizer_state = false);

// From a count for each rank.
std::vector<int> RanksAboveZero(const std::vector<int64_t>& counts);

}  // namespace muster
