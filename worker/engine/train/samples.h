// The rows that a trainer learns from, as a pure function of their number.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace muster {

struct RowSize {
  int64_t tokens = 0;
  // The supervised ones among them.
  int64_t targets = 0;

  bool operator==(const RowSize&) const = default;
};

// Three lists of one length. No row is padded.
struct Row {
  std::vector<int32_t> tokens;
  // The token to predict, or -1 where the position is not supervised.
  std::vector<int32_t> labels;
  // From 0 again at each document. A preference row is two: the chosen conversation, then the rejected one.
  std::vector<int32_t> positions;

  bool operator==(const Row&) const = default;
};

// The summed log-probabilities of a preference row's two answers.
using PairScores = std::array<float, 2>;

struct SampleSource {
  // Absent if they never run out.
  std::optional<int64_t> size;
  // Cheap, since every rank asks it of the whole global batch.
  std::function<RowSize(int64_t row)> measure;
  std::function<Row(int64_t row)> read;
  // Only for DPO: under the model that the run started as.
  std::function<PairScores(int64_t row)> reference;
};

}  // namespace muster
