// Which context rank takes which tokens of a piece, and which keys its queries then need. No tensor is involved.
//
// `document_starts` has the token at which each document starts, and then the number of tokens. A query meets the last
// `window` tokens of its document, or with 0 all of them up to itself.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/engine/kernels/terms.h"

namespace muster {

// Ascending, and apart from each other.
using TokenRuns = std::vector<Range>;

// For each rank its tokens, so that all have about as many tokens and as many pairs of a query and a key.
std::vector<TokenRuns> SplitTokens(std::span<const int64_t> document_starts, int ranks, int64_t window);

// The pairs of a query and a key that those tokens make.
int64_t CountPairs(const TokenRuns& tokens, std::span<const int64_t> document_starts, int64_t window);

// In order. Keys are numbered as the piece's tokens are, and queries within `tokens`.
std::vector<Excerpt> ExcerptsFor(const TokenRuns& tokens, std::span<const int64_t> document_starts, int64_t window);

}  // namespace muster
