#include "worker/engine/model/dispatch.h"

#include <ATen/ATen.h>

#include "worker/engine/model/context_share.h"

namespace muster {
namespace {

std::vector<int64_t> ToVector(const at::Tensor& host) {
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

// A scatter would be a sort too, in a GPU's deterministic mode.
at::Tensor InversePermutation(const at::Tensor& order) { return order.to(at::kInt).argsort(); }

// Choices are sorted by their expert, then by row, then first choices before second ones, and last by position.
class ChoiceOrder {
 public:
  ChoiceOrder(const TokenBatch& rows, const MoeConfig& config) : rows_(rows), config_(config) {
    const auto numbers = [&](int64_t end) { return at::arange(end, rows.tokens_T.options()); };
    place_TK_ = (rows.row_start_T * (config.top_k - 1) + numbers(rows.tokens())).unsqueeze(1) +
                rows.row_length_T.unsqueeze(1) * numbers(config.top_k);
  }

  // Above every place.
  int64_t places() const { return place_TK_.numel(); }
  at::Tensor KeysOf(const at::Tensor& expert_TK) const { return place_TK_.add(expert_TK, places()); }

  // Each choice's expert, or `config.experts` if it is not admitted.
  at::Tensor Admitted(const at::Tensor& choices_TK) const {
    at::Tensor expert_TK = choices_TK.clone();
    if (config_.capacity_factor > 0) {
      const at::Tensor keys_TK = KeysOf(choices_TK);
      const at::Tensor sorted = std::get<0>(keys_TK.flatten().sort());
      const at::Tensor row_key_TK = (rows_.row_start_T * config_.top_k).unsqueeze(1).add(choices_TK, places());
      const at::Tensor before_TK = at::searchsorted(sorted, keys_TK) - at::searchsorted(sorted, row_key_TK);
      const at::Tensor choices_T = (rows_.row_length_T.clamp_min(rows_.seq_len) * config_.top_k).to(at::kDouble);
      const at::Tensor room_T = (choices_T / config_.experts * config_.capacity_factor).ceil();
      expert_TK.masked_fill_(before_TK >= room_T.unsqueeze(1), config_.experts);
    }
    if (rows_.real_tokens < rows_.tokens()) expert_TK.slice(0, rows_.real_tokens).fill_(config_.experts);
    return expert_TK;
  }

 private:
  const TokenBatch& rows_;
  const MoeConfig& config_;
  at::Tensor place_TK_;
};

// Under context parallelism, a row's places are given out among all its tokens, wherever they are.
at::Tensor AdmittedAmongAll(const at::Tensor& choices_TK, ContextShare& share, const MoeConfig& config) {
  at::Tensor expert_TK = at::full_like(choices_TK, config.experts);
  const at::Tensor own_TK =
      config.capacity_factor > 0
          ? ChoiceOrder(share.whole(), config).Admitted(share.GatherTokens(choices_TK)).index_select(0, share.own_T())
          : choices_TK.narrow(0, 0, share.own_T().numel());
  expert_TK.narrow(0, 0, own_TK.size(0)).copy_(own_TK);
  return expert_TK;
}

}  // namespace

Dispatch::Dispatch(Group& group, const at::Tensor& choices_TK, const TokenBatch& rows, const MoeConfig& config)
    : group_(&group) {
  const ChoiceOrder order(rows, config);
  const at::Tensor expert_TK =
      rows.context ? AdmittedAmongAll(choices_TK, *rows.context, config) : order.Admitted(choices_TK);
  const auto [sorted_N, order_N] = order.KeysOf(expert_TK).flatten().sort();
  const at::Tensor first_keys = at::arange(config.experts + 1, sorted_N.options()) * order.places();
  const at::Tensor starts = at::searchsorted(sorted_N, first_keys, /*out_int32=*/true);
  counts_E = starts.diff();
  token_N = order_N.div(config.top_k, "trunc");
  row_TK = InversePermutation(order_N).view_as(expert_TK).masked_fill_(expert_TK == config.experts, -1);
  if (group.size() == 1) {
    expert_rows = RowGroups(starts.slice(0, 1));
  } else {
    ExchangeCounts(rows.batch_tokens);
  }
}

void Dispatch::ExchangeCounts(int64_t tokens) {
  // R is the ranks of the group, and L the experts that each has.
  const at::Tensor sent_RL = counts_E.to(at::kLong).view({group_->size(), -1});
  const at::Tensor received_RL = group_->AllToAll(sent_RL).Wait();
  const at::Tensor on_host_2RL = group_->ToHost(at::stack({sent_RL, received_RL}));
  // No expert takes a token twice.
  if (on_host_2RL.clamp(0, tokens).ne(on_host_2RL).any().item<bool>()) {
    throw Interrupted(group_->name() + ": a member was aborted while the experts' counts were exchanged");
  }
  sent_ = ToVector(on_host_2RL[0].sum(1));
  received_ = ToVector(on_host_2RL[1].sum(1));
  token_N = token_N.narrow(0, 0, c10::sum_integers(sent_));
  const auto ends = [](const at::Tensor& counts_RL) { return counts_RL.sum(0).cumsum(0, at::kInt); };
  expert_rows = RowGroups(ends(received_RL), ends(on_host_2RL[1]));
  const at::Tensor arriving_N = at::arange(c10::sum_integers(received_), token_N.options());
  const at::Tensor part_N =
      at::searchsorted(received_RL.flatten().cumsum(0), arriving_N, /*out_int32=*/true, /*right=*/true);
  by_expert_ = part_N.remainder_(received_RL.size(1)).argsort(/*stable=*/true, /*dim=*/0);
  by_sender_ = InversePermutation(by_expert_);
}

at::Tensor Dispatch::Out(const at::Tensor& x_NH) const {
  if (group_->size() == 1) return x_NH;
  return group_->AllToAll(x_NH, sent_, received_).Wait().index_select(0, by_expert_);
}

at::Tensor Dispatch::Back(const at::Tensor& sorted) const {
  if (group_->size() == 1) return sorted;
  return group_->AllToAll(sorted.index_select(0, by_sender_), received_, sent_).Wait();
}

}  // namespace muster
