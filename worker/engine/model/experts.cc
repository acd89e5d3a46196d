// A mixture of experts. The expert group shares out the experts, and the tensor ranks split each one's width.
#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "worker/engine/model/context_share.h"
#include "worker/engine/model/dispatch.h"
#include "worker/engine/model/layers.h"

namespace muster {
namespace {

constexpr double kSumFloor = 1e-20;

// The gradient of x from that of x / sum(x).
at::Tensor ShareBackward(const at::Tensor& d_share, const at::Tensor& x) {
  const at::Tensor sum = x.sum(-1, /*keepdim=*/true) + kSumFloor;
  return (d_share - (d_share * x).sum(-1, /*keepdim=*/true) / sum) / sum;
}

// Chooses each token's experts and weighs them, in fp32.
class ExpertRouter {
 public:
  struct Routing {
    at::Tensor scores_TE;
    at::Tensor choices_TK;
    at::Tensor weights_TK;
  };

  explicit ExpertRouter(const Scope& scope)
      : config_(scope.model.moe),
        block_(scope.block),
        axis_(scope.axis()),
        logits_(scope.Declare(Role::kRouter)),
        selection_bias_(scope.Declare(Role::kSelectionBias)) {}

  Routing forward(const at::Tensor& x_TH) const {
    const at::Tensor logits_TE = logits_.forward(x_TH.to(at::kFloat), {});
    Routing routing{.scores_TE = config_.sigmoid ? logits_TE.sigmoid() : logits_TE.softmax(1)};
    const at::Tensor appeal_TE = selection_bias_ ? routing.scores_TE + selection_bias_.value() : routing.scores_TE;
    routing.choices_TK = std::get<1>(InBestGroups(appeal_TE).topk(config_.top_k));
    at::Tensor chosen_TK = routing.scores_TE.gather(1, routing.choices_TK);
    if (config_.normalize) chosen_TK = chosen_TK / (chosen_TK.sum(1, /*keepdim=*/true) + kSumFloor);
    routing.weights_TK = chosen_TK * config_.scale;
    return routing;
  }

  // Also adds to the totals, which is done here so that recomputing cannot count twice.
  at::Tensor backward(const at::Tensor& d_weights_TK, const Routing& routing, const at::Tensor& x_TH, const Pass& pass,
                      WeightGradients& gradients) const {
    const at::Tensor& scores_TE = routing.scores_TE;
    if (config_.bias_update_rate > 0 && axis_.leads()) {
      const at::Tensor picks_TE = at::zeros_like(scores_TE).scatter_(1, routing.choices_TK, 1);
      pass.totals->choices_LE[block_].add_(picks_TE.narrow(0, 0, pass.rows.real_tokens).sum(0, false, at::kDouble));
    }
    at::Tensor d_chosen_TK = d_weights_TK * config_.scale;
    if (config_.normalize) d_chosen_TK = ShareBackward(d_chosen_TK, scores_TE.gather(1, routing.choices_TK));
    const at::Tensor d_scores_TE = at::zeros_like(scores_TE).scatter_(1, routing.choices_TK, d_chosen_TK);
    if (config_.balance_loss_weight > 0 && axis_.leads()) d_scores_TE.add_(BalanceLossGradient(routing, pass));
    const at::Tensor d_logits_TE = config_.sigmoid ? at::sigmoid_backward(d_scores_TE, scores_TE)
                                                   : at::_softmax_backward_data(d_scores_TE, scores_TE, 1, at::kFloat);
    return logits_.backward(d_logits_TE, x_TH.to(at::kFloat), gradients, {});
  }

 private:
  // Rules out the experts of all but a token's best groups. A group is as good as its two best experts together.
  at::Tensor InBestGroups(const at::Tensor& appeal_TE) const {
    if (config_.top_groups == config_.groups) return appeal_TE;
    const at::Tensor appeal_TGE = appeal_TE.unflatten(1, {config_.groups, -1});
    const at::Tensor merit_TG = std::get<0>(appeal_TGE.topk(std::min<int64_t>(2, appeal_TGE.size(2)))).sum(2);
    const at::Tensor best_TG = at::zeros_like(merit_TG).scatter_(1, std::get<1>(merit_TG.topk(config_.top_groups)), 1);
    return appeal_TGE.masked_fill(best_TG.unsqueeze(2) == 0, -std::numeric_limits<float>::infinity()).flatten(1);
  }

  // For each row: experts * sum over e of (e's share of the choices) * (e's mean share of the scores).
  at::Tensor BalanceLossGradient(const Routing& routing, const Pass& pass) const {
    const at::Tensor& scores_TE = routing.scores_TE;
    ContextShare* share = pass.rows.context.get();
    const TokenBatch& rows = share != nullptr ? share->whole() : pass.rows;
    const at::Tensor choices_TK = share != nullptr ? share->GatherTokens(routing.choices_TK) : routing.choices_TK;
    const at::Tensor starts_T = rows.row_start_T;
    const at::Tensor row_T = (starts_T == at::arange(rows.tokens(), starts_T.options())).cumsum(0) - 1;
    const at::Tensor picks_BE = scores_TE.new_zeros({std::ssize(rows.row_starts) - 1, config_.experts});
    picks_BE.view(-1).index_add_(0, choices_TK.add(row_T.unsqueeze(1), config_.experts).flatten(),
                                 scores_TE.new_ones({choices_TK.numel()}));
    const auto own = [&](const at::Tensor& all_T) {
      return share != nullptr ? all_T.index_select(0, share->own_T()) : all_T.narrow(0, 0, rows.real_tokens);
    };
    const at::Tensor pairs_T = (own(rows.row_length_T).square() * config_.top_k).to(at::kDouble);
    const at::Tensor slope_TE = at::zeros_like(scores_TE);
    slope_TE.narrow(0, 0, pass.rows.real_tokens)
        .copy_(picks_BE.index_select(0, own(row_T)) * (config_.experts / pairs_T).to(at::kFloat).unsqueeze(1));
    const at::Tensor shares_TE = scores_TE / (scores_TE.sum(1, /*keepdim=*/true) + kSumFloor);
    pass.totals->balance_terms.push_back((slope_TE * shares_TE).sum(at::kDouble));
    return ShareBackward(slope_TE * (config_.balance_loss_weight * pass.balance_weight), scores_TE);
  }

  MoeConfig config_;
  int block_;
  TensorAxis axis_;
  Linear logits_;
  // It gets no gradient and no decay, so only expert_bias.h moves it.
  Weight selection_bias_;
};

class MixtureOfExperts : public Branch {
 public:
  explicit MixtureOfExperts(const Scope& scope)
      : config_(scope.model.moe),
        axis_(scope.axis()),
        group_(&scope.mesh.experts()),
        adapters_drop_(scope.model.tuning.dropout > 0),
        router_(scope),
        experts_(scope.Inside("experts.@")) {
    if (config_.shared_experts > 0) shared_ = std::make_unique<FeedForward>(scope.Inside("shared"));
  }

  Result forward(const at::Tensor& x_TH, const Pass& pass, RecomputeMode recompute) override {
    const ExpertRouter::Routing routing = router_.forward(x_TH);
    const Dispatch dispatch(*group_, routing.choices_TK, pass.rows, config_);
    const Kernels& kernels = KernelsFor(x_TH);
    const at::Tensor input = dispatch.Out(x_TH.index_select(0, dispatch.token_N));
    LinearRows rows;
    rows.experts = dispatch.expert_rows;
    if (adapters_drop_ && pass.training) {
      rows.ids_T = dispatch.Out(pass.rows.token_ids_T.index_select(0, dispatch.token_N));
    }
    const Result routed = experts_.Apply(input, recompute, rows);
    const at::Tensor y_NH = dispatch.Back(routed.output);
    const Result shared = shared_ ? shared_->forward(x_TH, pass, recompute) : Result();

    Result result{.output = kernels.CombineRows(y_NH, dispatch.row_TK, routing.weights_TK, shared.output)};
    result.backward = [=, this, &pass, &kernels, routed_backward = routed.backward, shared_backward = shared.backward](
                          const at::Tensor& dy, const at::Tensor& x, WeightGradients& gradients) {
      if (axis_.leads()) pass.totals->expert_tokens_E.add_(dispatch.counts_E);
      const auto [dy_NH, d_weights_TK] = kernels.CombineRowsBackward(dy, y_NH, dispatch.row_TK, routing.weights_TK);
      const at::Tensor dx_NH = dispatch.Back(routed_backward(dispatch.Out(dy_NH), input, gradients));
      const at::Tensor dx_TH = router_.backward(d_weights_TK, routing, x, pass, gradients);
      if (shared_backward) dx_TH.add_(shared_backward(dy, x, gradients));
      return kernels.CombineRows(dx_NH, dispatch.row_TK, {}, dx_TH);
    };
    return result;
  }

 private:
  MoeConfig config_;
  TensorAxis axis_;
  Group* group_;
  bool adapters_drop_;
  ExpertRouter router_;
  FeedForward experts_;
  std::unique_ptr<FeedForward> shared_;
};

}  // namespace

std::unique_ptr<Branch> MakeMixtureOfExperts(const Scope& scope) { return std::make_unique<MixtureOfExperts>(scope); }

}  // namespace muster
