// Sorts the tokens by the experts that they chose, and carries them to those experts' ranks and back.
#pragma once

#include <vector>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/model/layer.h"

namespace muster {

// A choice is admitted unless its token is filler or its expert is full. Within a row, places go to first choices
// before second ones, and then by position.
//
// With all experts on this rank, the counts never leave the device: every choice has a row, and those that were not
// admitted come last, in no expert's group. Otherwise the host waits for the counts, which are the messages' sizes.
class Dispatch {
 public:
  Dispatch(Group& group, const at::Tensor& choices_TK, const TokenBatch& rows, const MoeConfig& config);

  // From a row for each of `token_N` to the rows of this rank's experts, sorted by expert.
  at::Tensor Out(const at::Tensor& x_NH) const;
  at::Tensor Back(const at::Tensor& sorted) const;

  // The choices that each expert admitted.
  at::Tensor counts_E;
  at::Tensor token_N;
  // The row of each choice, or -1 if it was not admitted.
  at::Tensor row_TK;
  // Of what Out gives.
  RowGroups expert_rows;

 private:
  void ExchangeCounts(int64_t tokens);

  Group* group_;
  std::vector<int64_t> sent_;
  std::vector<int64_t> received_;
  // From the order in which rows arrive to that of their experts, and back.
  at::Tensor by_expert_;
  at::Tensor by_sender_;
};

}  // namespace muster
