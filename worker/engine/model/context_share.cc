#include "worker/engine/model/context_share.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "worker/engine/device/host_copy.h"

namespace muster {
namespace {

TokenRuns KeysIn(const std::vector<Excerpt>& excerpts) {
  TokenRuns keys;
  for (const Excerpt& excerpt : excerpts) keys.push_back(excerpt.keys);
  return keys;
}

// Appends the place within `runs` of each token that `others` has too, and returns how many those are.
int64_t AppendShared(const TokenRuns& runs, const TokenRuns& others, std::vector<int64_t>& places) {
  const int64_t before = std::ssize(places);
  int64_t place = 0;
  auto first = others.begin();
  for (const Range& run : runs) {
    while (first != others.end() && first->start + first->size <= run.start) ++first;
    for (auto other = first; other != others.end() && other->start < run.start + run.size; ++other) {
      const int64_t end = std::min(run.start + run.size, other->start + other->size);
      for (int64_t token = std::max(run.start, other->start); token < end; ++token) {
        places.push_back(place + token - run.start);
      }
    }
    place += run.size;
  }
  return std::ssize(places) - before;
}

}  // namespace

// One layer's attention, a few heads of keys and values at a time. The next ones travel while those are used.
class ContextShare::HeadGroups {
 public:
  HeadGroups(Group& group, const Routes& routes, const Qkv& in)
      : group_(&group),
        routes_(&routes),
        in_(in),
        sharing_(in[0].size(1) / in[1].size(1)),
        // Then the fetched keys take less memory than the rank's own.
        width_(std::max<int64_t>(1, in[1].size(1) / (2 * group.size()))) {}

  at::Tensor Forward(const AttentionOptions& options) {
    at::Tensor out_TAD = in_[0].new_zeros({in_[0].size(0), in_[0].size(1), in_[2].size(2)});
    ForEachGroup([&](Range heads, const Qkv& fetched) {
      AttentionOptions own = options;
      if (own.dropout.rate > 0) own.dropout_ids_TA = QueryHeads(own.dropout_ids_TA, heads);
      backwards_.push_back(
          KernelsFor(out_TAD).AttendToExcerpts(fetched, routes_->excerpts, own, QueryHeads(out_TAD, heads)));
    });
    return out_TAD;
  }

  void Backward(const at::Tensor& dy_TAD, const Qkv& into) const {
    into[0].zero_();
    auto backward = backwards_.begin();
    Pending returning;
    ForEachGroup([&](Range heads, const Qkv& fetched) {
      const at::Tensor d_KW =
          fetched[1].new_empty({fetched[1].size(0), heads.size * (in_[1].size(2) + in_[2].size(2))});
      (*backward++)(QueryHeads(dy_TAD, heads), fetched, WithQueries(into[0], d_KW, heads));
      std::exchange(returning, Return(d_KW, heads, into)).Wait();
    });
    returning.Wait();
  }

 private:
  at::Tensor QueryHeads(const at::Tensor& x_TA, Range heads) const {
    return x_TA.narrow(1, heads.start * sharing_, heads.size * sharing_);
  }

  // `joint` has each token's keys and then its values.
  Qkv WithQueries(const at::Tensor& q_TAD, const at::Tensor& joint, Range heads) const {
    const int64_t key_dim = in_[1].size(2), value_dim = in_[2].size(2);
    const auto halves = joint.split_with_sizes({heads.size * key_dim, heads.size * value_dim}, 1);
    return {QueryHeads(q_TAD, heads), halves[0].unflatten(1, {heads.size, key_dim}),
            halves[1].unflatten(1, {heads.size, value_dim})};
  }

  Range HeadsFrom(int64_t first) const { return {first, std::min(width_, in_[1].size(1) - first)}; }

  Pending Fetch(Range heads) const {
    const auto part = [&](const at::Tensor& x_TXD) { return x_TXD.narrow(1, heads.start, heads.size).flatten(1); };
    const at::Tensor sent_SW = at::cat({part(in_[1]), part(in_[2])}, 1).index_select(0, routes_->token_S);
    return group_->AllToAll(sent_SW, routes_->sent, routes_->received);
  }

  // Each token's gradient is summed over the ranks that met it, in their order.
  Pending Return(const at::Tensor& d_KW, Range heads, const Qkv& into) const {
    return group_->AllToAll(d_KW.index_select(0, routes_->by_sender_K), routes_->received, routes_->sent)
        .Then([this, heads, into](const at::Tensor& d_SW) {
          at::Tensor d_TW = d_SW.new_zeros({in_[1].size(0), d_SW.size(1)}, at::kFloat);
          const Qkv sums = WithQueries(into[0], d_TW.index_add_(0, routes_->token_S, d_SW.to(at::kFloat)), heads);
          for (const int i : {1, 2}) into[i].narrow(1, heads.start, heads.size).copy_(sums[i]);
          return at::Tensor();
        });
  }

  template <typename Use>
  void ForEachGroup(const Use& use) const {
    Pending next = Fetch(HeadsFrom(0));
    for (int64_t first = 0; first < in_[1].size(1); first += width_) {
      const at::Tensor joint_KW = std::exchange(next, {}).Wait().index_select(0, routes_->by_excerpt_K);
      if (first + width_ < in_[1].size(1)) next = Fetch(HeadsFrom(first + width_));
      use(HeadsFrom(first), WithQueries(in_[0], joint_KW, HeadsFrom(first)));
    }
  }

  Group* group_;
  const Routes* routes_;
  Qkv in_;
  // The query heads that read one head of keys.
  int64_t sharing_;
  int64_t width_;
  std::vector<ExcerptsBackward> backwards_;
};

ContextShare::ContextShare(Group& group, TokenBatch whole, int64_t window)
    : group_(&group), whole_(std::move(whole)), document_starts_(whole_.document_starts) {
  std::erase_if(document_starts_, [&](int64_t start) { return start > whole_.real_tokens; });
  runs_ = SplitTokens(document_starts_, group.size(), window);
  const int64_t* target = whole_.target_T.const_data_ptr<int64_t>();
  std::vector<int64_t> tokens, targets;
  for (const Range& run : runs_[group.index()]) {
    for (int64_t token = run.start; token < run.start + run.size; ++token) {
      tokens.push_back(token);
      if (target[token] >= 0) targets.push_back(target[token]);
    }
  }
  own_T_ = at::tensor(tokens);
  own_N_ = at::tensor(targets);
}

// Adding zeros changes no bit.
at::Tensor ContextShare::Gather(const at::Tensor& x, const at::Tensor& places, int64_t size) const {
  std::vector<int64_t> shape = x.sizes().vec();
  shape[0] = size;
  const at::Tensor all = x.new_zeros(shape).index_add_(0, places, x.narrow(0, 0, places.numel()));
  return size == 0 ? all : group_->AllReduce(all).Wait();
}

at::Tensor ContextShare::GatherTokens(const at::Tensor& x_T) const { return Gather(x_T, own_T_, whole_.tokens()); }

at::Tensor ContextShare::GatherTargets(const at::Tensor& x_N) const {
  return Gather(x_N, own_N_, whole_.targets_N.numel());
}

const ContextShare::Routes& ContextShare::RoutesFor(int64_t window, c10::Device device) {
  const auto [entry, is_new] = routes_.try_emplace(window);
  Routes& routes = entry->second;
  if (!is_new) return routes;
  const TokenRuns& own = runs_[group_->index()];
  routes.excerpts = ExcerptsFor(own, document_starts_, window);
  const TokenRuns needed = KeysIn(routes.excerpts);
  std::vector<int64_t> tokens, places;
  for (const TokenRuns& other : runs_) {
    routes.sent.push_back(AppendShared(own, KeysIn(ExcerptsFor(other, document_starts_, window)), tokens));
    routes.received.push_back(AppendShared(needed, other, places));
  }
  std::vector<int64_t> arrivals(places.size());
  for (int64_t arrival = 0; arrival < std::ssize(places); ++arrival) arrivals[places[arrival]] = arrival;
  routes.token_S = ToDevice(at::tensor(tokens), device);
  routes.by_sender_K = ToDevice(at::tensor(places), device);
  routes.by_excerpt_K = ToDevice(at::tensor(arrivals), device);
  for (int64_t key = 0; Excerpt& excerpt : routes.excerpts) {
    excerpt.first_column = excerpt.keys.start - *(std::ranges::upper_bound(whole_.row_starts, excerpt.keys.start) - 1);
    excerpt.keys.start = std::exchange(key, key + excerpt.keys.size);
  }
  return routes;
}

Attended ContextShare::Attend(const Qkv& in, const AttentionOptions& options, bool with_backward) {
  HeadGroups groups(*group_, RoutesFor(options.scores.window, in[0].device()), in);
  Attended attended{.out_TAD = groups.Forward(options)};
  if (with_backward) attended.backward = std::bind_front(&HeadGroups::Backward, std::move(groups));
  return attended;
}

}  // namespace muster
