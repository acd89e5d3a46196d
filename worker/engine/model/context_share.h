// What layers need of context parallelism. Each context rank has some of a piece's tokens, and most layers work on them
// as on any others. Attention fetches the keys that it lacks, and what depends on whole rows is put together here.
//
// All ranks of the group must make the same calls.
#pragma once

#include <map>
#include <vector>

#include "worker/engine/comm/group.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/model/token_batch.h"
#include "worker/engine/parallel/context_split.h"

namespace muster {

class ContextShare {
 public:
  // `whole` is in host memory. The work is balanced for layers with that `window`.
  ContextShare(Group& group, TokenBatch whole, int64_t window);

  TokenBatch& whole() { return whole_; }
  // The places in the whole piece of this rank's real tokens, and of its targets among all targets.
  at::Tensor& own_T() { return own_T_; }
  at::Tensor& own_N() { return own_N_; }
  // One rank of the group, for what all of them compute alike.
  bool leads() const { return group_->index() == 0; }

  // From a value for each of this rank's tokens or targets to one for each of the whole piece's.
  at::Tensor GatherTokens(const at::Tensor& x_T) const;
  at::Tensor GatherTargets(const at::Tensor& x_N) const;

  // As Kernels::Attend on the whole piece. A few heads' keys and values are fetched at a time, and again for the
  // backward, so a rank keeps only what is its own.
  Attended Attend(const Qkv& in, const AttentionOptions& options, bool with_backward);

 private:
  // How keys travel for one window. K counts those that this rank needs, and S those that it sends.
  struct Routes {
    // Their keys are numbered within K.
    std::vector<Excerpt> excerpts;
    std::vector<int64_t> sent, received;
    at::Tensor token_S;
    // From the order in which keys arrive to that of the excerpts, and back.
    at::Tensor by_excerpt_K, by_sender_K;
  };
  class HeadGroups;

  const Routes& RoutesFor(int64_t window, c10::Device device);
  at::Tensor Gather(const at::Tensor& x, const at::Tensor& places, int64_t size) const;

  Group* group_;
  TokenBatch whole_;
  // Without the filler.
  std::vector<int64_t> document_starts_;
  // Of each rank.
  std::vector<TokenRuns> runs_;
  at::Tensor own_T_, own_N_;
  std::map<int64_t, Routes> routes_;
};

}  // namespace muster
