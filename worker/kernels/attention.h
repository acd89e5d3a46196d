// Causal attention over packed documents, with grouped key/value heads.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "worker/kernels/random.h"

namespace muster {

struct AttentionOptions {
  int64_t seq_len = 0;
  // The token at which each document starts, then the number of tokens. Every row starts a document.
  std::vector<int64_t> document_starts;
  // Either of these takes the unfused path, which holds all the probabilities.
  bool softmax_in_input_type = false;
  DropoutSite dropout;
  // With dropout: an id for each token and head, the same under every layout.
  at::Tensor dropout_ids_TA;
};

struct Attended {
  at::Tensor out_TAD;
  // From the gradient of `out_TAD` to those of q, k and v. It can run once.
  std::function<std::array<at::Tensor, 3>(const at::Tensor&)> backward;
};

Attended Attend(const at::Tensor& q_TAD, const at::Tensor& k_TGD, const at::Tensor& v_TGD,
                const AttentionOptions& options, bool with_backward);

// For decoding: the queries are the last tokens of the one document that the keys hold.
at::Tensor AttendToPast(const at::Tensor& q_TAD, const at::Tensor& k_PGD, const at::Tensor& v_PGD);

}  // namespace muster
