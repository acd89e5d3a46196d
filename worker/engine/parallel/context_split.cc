#include "worker/engine/parallel/context_split.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace muster {
namespace {

// Finer blocks balance better, but make for less efficient attention.
constexpr double kEvenEnough = 1.04;
constexpr int64_t kMaxBlocksARank = 64;

// Calls `visit` with the start of each document that `run` touches, and the part of `run` in it.
template <typename Visit>
void ForEachDocumentIn(Range run, std::span<const int64_t> starts, const Visit& visit) {
  const int64_t end = run.start + run.size;
  for (auto next = std::ranges::upper_bound(starts, run.start); run.start < end; ++next) {
    const int64_t stop = std::min(end, *next);
    visit(*(next - 1), Range{run.start, stop - run.start});
    run.start = stop;
  }
}

// Of a document's first `length` tokens.
int64_t PairsOfFirst(int64_t length, int64_t window) {
  const int64_t rising = window > 0 ? std::min(length, window) : length;
  return rising * (rising + 1) / 2 + (length - rising) * window;
}

struct DealtBlocks {
  std::vector<TokenRuns> runs;
  // The busiest rank's pairs over the mean.
  double unevenness = 1;
};

// The dearest block that is left goes to the rank with the least work, among those that have room. For one document in
// two blocks a rank, that pairs the first block with the last, as Llama 3 does (Grattafiori et al., 2024).
DealtBlocks DealBlocks(std::span<const int64_t> starts, int ranks, int64_t blocks_a_rank, int64_t window) {
  const int64_t count = ranks * blocks_a_rank, tokens = starts.back();
  const auto block_at = [&](int64_t index) {
    const int64_t start = tokens * index / count;
    return Range{start, tokens * (index + 1) / count - start};
  };
  std::vector<int64_t> pairs(count), order(count), taken(ranks);
  for (int64_t index = 0; index < count; ++index) pairs[index] = CountPairs({block_at(index)}, starts, window);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t index) { return pairs[index]; });

  using Load = std::pair<int64_t, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int rank = 0; rank < ranks; ++rank) lightest.emplace(0, rank);
  std::vector<int> rank_of(count);
  int64_t most = 0;
  for (const int64_t index : order) {
    const auto [load, rank] = lightest.top();
    lightest.pop();
    rank_of[index] = rank;
    most = std::max(most, load + pairs[index]);
    if (++taken[rank] < blocks_a_rank) lightest.emplace(load + pairs[index], rank);
  }

  DealtBlocks dealt{.runs = std::vector<TokenRuns>(ranks)};
  for (int64_t index = 0; index < count; ++index) {
    const Range block = block_at(index);
    TokenRuns& runs = dealt.runs[rank_of[index]];
    if (!runs.empty() && runs.back().start + runs.back().size == block.start) {
      runs.back().size += block.size;
    } else if (block.size > 0) {
      runs.push_back(block);
    }
  }
  if (most > 0) dealt.unevenness = static_cast<double>(most) * ranks / std::reduce(pairs.begin(), pairs.end(), 0.0);
  return dealt;
}

}  // namespace

int64_t CountPairs(const TokenRuns& tokens, std::span<const int64_t> document_starts, int64_t window) {
  int64_t pairs = 0;
  for (const Range& run : tokens) {
    ForEachDocumentIn(run, document_starts, [&](int64_t start, Range part) {
      pairs += PairsOfFirst(part.start + part.size - start, window) - PairsOfFirst(part.start - start, window);
    });
  }
  return pairs;
}

std::vector<TokenRuns> SplitTokens(std::span<const int64_t> document_starts, int ranks, int64_t window) {
  for (int64_t blocks = 2;; blocks *= 2) {
    DealtBlocks dealt = DealBlocks(document_starts, ranks, blocks, window);
    const bool is_finest = blocks == kMaxBlocksARank || 2 * blocks * ranks > document_starts.back();
    if (dealt.unevenness <= kEvenEnough || is_finest) return std::move(dealt.runs);
  }
}

std::vector<Excerpt> ExcerptsFor(const TokenRuns& tokens, std::span<const int64_t> document_starts, int64_t window) {
  std::vector<Excerpt> excerpts;
  int64_t query = 0;
  for (const Range& run : tokens) {
    ForEachDocumentIn(run, document_starts, [&](int64_t start, Range part) {
      const int64_t first_key = window > 0 ? std::max(start, part.start + 1 - window) : start;
      if (excerpts.empty() || excerpts.back().keys.start + excerpts.back().keys.size <= first_key) {
        excerpts.push_back({.keys = {first_key, 0}});
      }
      Excerpt& excerpt = excerpts.back();
      excerpt.keys.size = part.start + part.size - excerpt.keys.start;
      excerpt.runs.push_back({{query, part.size}, part.start - excerpt.keys.start});
      query += part.size;
    });
  }
  return excerpts;
}

}  // namespace muster
