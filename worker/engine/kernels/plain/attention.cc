#include <ATen/ATen.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/kernels/plain/widen.h"

// LibTorch picks among several fused kernels, each with a backward of its own, so this is the one file that lets
// autograd record: a graph from q, k and v to the output.

namespace muster {
namespace {

// Where no kernel takes a window, this many queries share a mask.
constexpr int64_t kQueriesInMask = 512;

at::Tensor HeadsFirst(const at::Tensor& x_TAD, int64_t length) {
  return x_TAD.unflatten(0, {-1, length}).transpose(1, 2);
}

at::Tensor TokensFirst(const at::Tensor& x_BASD) { return x_BASD.transpose(1, 2).flatten(0, 1); }

at::Tensor ForEachQueryHead(const at::Tensor& x_TGD, int64_t heads) {
  return x_TGD.unsqueeze(2).expand({-1, -1, heads / x_TGD.size(1), -1}).flatten(1, 2);
}

std::vector<int64_t> LengthsOf(const std::vector<int64_t>& starts) {
  std::vector<int64_t> lengths;
  for (size_t i = 1; i < starts.size(); ++i) lengths.push_back(starts[i] - starts[i - 1]);
  return lengths;
}

// Documents of one length. On a GPU, LibTorch takes cuDNN's kernel where it can, unless it must be deterministic: then
// it takes FlashAttention 2 with its ordered backward, or in fp32 the memory-efficient kernel.
at::Tensor FusedAttention(const Qkv& in, int64_t length, std::optional<double> scale) {
  const int64_t heads = in[0].size(1);
  // CUDA's fp32 kernel lacks grouped heads, and LibTorch would fall back to an unfused one.
  const bool repeat = !in[0].is_cpu() && in[0].scalar_type() == at::kFloat;
  const at::Tensor k = repeat ? ForEachQueryHead(in[1], heads) : in[1];
  const at::Tensor v = repeat ? ForEachQueryHead(in[2], heads) : in[2];
  return TokensFirst(at::scaled_dot_product_attention(HeadsFirst(in[0], length), HeadsFirst(k, length),
                                                      HeadsFirst(v, length), /*attn_mask=*/{}, /*dropout_p=*/0,
                                                      /*is_causal=*/true, scale,
                                                      /*enable_gqa=*/k.size(1) != heads));
}

// Here and below, the queries are the last tokens of those that the keys hold.
at::Tensor AllowedPairs(const Qkv& in, const ScoreRule& rule) {
  const int64_t past = in[1].size(0) - in[0].size(0);
  at::Tensor allowed = at::ones({in[0].size(0), in[1].size(0)}, in[0].options().dtype(at::kBool)).tril_(past);
  return rule.window > 0 ? allowed.triu_(past + 1 - rule.window) : allowed;
}

at::Tensor MaskedAttention(const Qkv& in, const ScoreRule& rule) {
  const int64_t fresh = in[0].size(0);
  const int64_t all = in[1].size(0);
  const at::Tensor allowed = AllowedPairs(in, rule);
  // CUDA's kernel for masks lacks grouped heads.
  const int64_t heads = in[0].is_cpu() ? in[1].size(1) : in[0].size(1);
  return TokensFirst(at::scaled_dot_product_attention(
      HeadsFirst(in[0], fresh), HeadsFirst(ForEachQueryHead(in[1], heads), all),
      HeadsFirst(ForEachQueryHead(in[2], heads), all), allowed, /*dropout_p=*/0, /*is_causal=*/false, rule.scale,
      /*enable_gqa=*/heads != in[0].size(1)));
}

// Under a window, each block of queries meets only the keys near it.
at::Tensor OneDocumentAttention(const Qkv& in, const ScoreRule& rule) {
  const int64_t length = in[0].size(0);
  if (rule.FirstKey(length - 1) == 0) return FusedAttention(in, length, rule.scale);
  std::vector<at::Tensor> outputs;
  for (int64_t first = 0; first < length; first += kQueriesInMask) {
    const int64_t end = std::min(length, first + kQueriesInMask);
    const int64_t key = rule.FirstKey(first);
    outputs.push_back(
        MaskedAttention({in[0].slice(0, first, end), in[1].slice(0, key, end), in[2].slice(0, key, end)}, rule));
  }
  return at::cat(outputs);
}

bool HasVariableLengthKernel(const at::Tensor& q_TAD) {
  return !q_TAD.is_cpu() && q_TAD.scalar_type() != at::kFloat && q_TAD.size(2) % 8 == 0 && q_TAD.size(2) <= 256;
}

at::Tensor VariableLengthAttention(const Qkv& in, const AttentionOptions& options) {
  const at::Tensor& starts = options.document_starts_D;
  const int64_t longest = std::ranges::max(LengthsOf(options.document_starts));
  std::optional<int64_t> keys_before, keys_after;
  if (options.scores.window > 0) {
    keys_before = options.scores.window - 1;
    keys_after = 0;
  }
  return std::get<0>(at::_flash_attention_forward(in[0], in[1], in[2], starts, starts, longest, longest,
                                                  /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false,
                                                  options.scores.scale, keys_before, keys_after));
}

// One call for each document skips the masked blocks altogether.
at::Tensor AttentionByDocument(const Qkv& in, const std::vector<int64_t>& lengths, const ScoreRule& rule) {
  const auto q = in[0].split_with_sizes(lengths);
  const auto k = in[1].split_with_sizes(lengths);
  const auto v = in[2].split_with_sizes(lengths);
  std::vector<at::Tensor> outputs;
  for (size_t i = 0; i < lengths.size(); ++i) outputs.push_back(OneDocumentAttention({q[i], k[i], v[i]}, rule));
  return at::cat(outputs);
}

at::Tensor ForbiddenPairs(const AttentionOptions& options, Range tokens, int64_t length) {
  const at::Tensor& starts = options.document_starts_D;
  const at::Tensor column_B1S1 =
      at::arange(tokens.start, tokens.start + tokens.size, starts.options()).view({-1, 1, length, 1});
  const at::Tensor document_B1S1 = at::bucketize(column_B1S1, starts, /*out_int32=*/true, /*right=*/true);
  const at::Tensor forbidden = (column_B1S1 < column_B1S1.mT()).logical_or_(document_B1S1 != document_B1S1.mT());
  if (options.scores.window > 0) forbidden.logical_or_(column_B1S1 - options.scores.window >= column_B1S1.mT());
  return forbidden;
}

// Of rows with `length` queries and `keys` keys each. `ids_TA` are the queries' own.
at::Tensor UnfusedAttention(const Qkv& in, const AttentionOptions& options, at::ScalarType input_type,
                            const at::Tensor& forbidden, const at::Tensor& ids_TA) {
  const int64_t heads = in[0].size(1), length = forbidden.size(-2), keys = forbidden.size(-1);
  // Scaling both operands keeps their product inside fp16's range.
  const std::optional<double>& given = options.scores.scale;
  const double scale = given ? std::sqrt(*given) : std::pow(static_cast<double>(in[0].size(2)), -0.25);
  const at::Tensor q = HeadsFirst(in[0] * scale, length);
  const at::Tensor k = HeadsFirst(ForEachQueryHead(in[1] * scale, heads), keys);
  const at::Tensor scores = at::matmul(q, k.mT()).to(options.softmax_in_input_type ? input_type : at::kFloat);
  at::Tensor weights_BASS = scores.masked_fill(forbidden, -std::numeric_limits<float>::infinity()).softmax(-1);
  if (options.dropout.rate > 0) {
    const at::Tensor ids = HeadsFirst(ids_TA, length).flatten().contiguous();
    const at::Tensor ones = at::ones({ids.numel(), keys}, weights_BASS.options());
    weights_BASS = weights_BASS * KernelsFor(ones).Dropout(options.dropout, ones, ids, {}, {}).view_as(scores);
  }
  const at::Tensor v = HeadsFirst(ForEachQueryHead(in[2], heads), keys);
  return TokensFirst(at::matmul(weights_BASS.to(v.scalar_type()), v));
}

at::Tensor PartOf(const at::Tensor& x, Range range) { return x.defined() ? x.narrow(0, range.start, range.size) : x; }

// `in` is those `tokens` of all, which are rows of one length.
at::Tensor UnfusedAttention(const Qkv& in, const AttentionOptions& options, at::ScalarType input_type, Range tokens,
                            int64_t length) {
  return UnfusedAttention(in, options, input_type, ForbiddenPairs(options, tokens, length),
                          PartOf(options.dropout_ids_TA, tokens));
}

bool AreEqual(const std::vector<int64_t>& lengths) { return std::ranges::min(lengths) == std::ranges::max(lengths); }

at::Tensor UnfusedByRow(const Qkv& in, const AttentionOptions& options, at::ScalarType input_type) {
  const std::vector<int64_t> lengths = LengthsOf(options.row_starts);
  if (AreEqual(lengths)) return UnfusedAttention(in, options, input_type, {0, in[0].size(0)}, lengths[0]);
  const std::array rows = {in[0].split_with_sizes(lengths), in[1].split_with_sizes(lengths),
                           in[2].split_with_sizes(lengths)};
  std::vector<at::Tensor> outputs;
  for (size_t i = 0; i < lengths.size(); ++i) {
    outputs.push_back(UnfusedAttention({rows[0][i], rows[1][i], rows[2][i]}, options, input_type,
                                       {options.row_starts[i], lengths[i]}, lengths[i]));
  }
  return at::cat(outputs);
}

at::Tensor AnyAttention(const Qkv& in, const AttentionOptions& options, at::ScalarType input_type) {
  if (!options.can_fuse()) return UnfusedByRow(in, options, input_type);
  const std::vector<int64_t> lengths = LengthsOf(options.document_starts);
  if (AreEqual(lengths) && options.scores.FirstKey(lengths[0] - 1) == 0) {
    return FusedAttention(in, lengths[0], options.scores.scale);
  }
  if (HasVariableLengthKernel(in[0])) return VariableLengthAttention(in, options);
  return AttentionByDocument(in, lengths, options.scores);
}

// LibTorch's fused kernels take heads of one width, so the narrower ones are filled up with zeros.
at::Tensor AttentionOfAnyWidths(Qkv in, AttentionOptions options, at::ScalarType input_type) {
  const int64_t head_dim = in[0].size(2);
  const int64_t value_dim = in[2].size(2);
  if (head_dim == value_dim) return AnyAttention(in, options, input_type);
  options.scores.scale = options.scores.scale.value_or(1 / std::sqrt(static_cast<double>(head_dim)));
  for (at::Tensor& x : in) x = at::constant_pad_nd(x, {0, std::max(head_dim, value_dim) - x.size(2)});
  return AnyAttention(in, options, input_type).narrow(2, 0, value_dim).contiguous();
}

// Autograd would hand a GPU's work to a thread of its own, and wake this one when it has queued it.
std::vector<at::Tensor> GradientsOnThisThread(const at::Tensor& out, const Qkv& leaves, const at::Tensor& dy) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit(
      [&, before = state.get_multithreading_enabled()] { state.set_multithreading_enabled(before); });
  state.set_multithreading_enabled(false);
  return torch::autograd::grad({out}, {leaves.begin(), leaves.end()}, {dy});
}

// Some of an excerpt's queries, and the keys from the first that any of them meets to the last one's own.
struct QueryBlock {
  Range queries;
  Range keys;
  int64_t first_column = 0;

  Qkv Of(const Qkv& all) const { return {PartOf(all[0], queries), PartOf(all[1], keys), PartOf(all[2], keys)}; }
};

std::vector<QueryBlock> BlocksOf(const std::vector<Excerpt>& excerpts, const ScoreRule& rule, int64_t most_queries) {
  std::vector<QueryBlock> blocks;
  for (const Excerpt& excerpt : excerpts) {
    for (const auto& [queries, own_key] : excerpt.runs) {
      for (int64_t done = 0; done < queries.size; done += blocks.back().queries.size) {
        const int64_t count = std::min(most_queries, queries.size - done), key = rule.FirstKey(own_key + done);
        blocks.push_back({{queries.start + done, count},
                          {excerpt.keys.start + key, own_key + done + count - key},
                          excerpt.first_column + key});
      }
    }
  }
  return blocks;
}

// From a block's part of the output's gradient, and its inputs, to their gradients.
using BlockBackward = std::function<std::vector<at::Tensor>(const at::Tensor& dy_TAD, const Qkv& in)>;

// FlashAttention aligns its causal mask with the last key.
BlockBackward AttendByFlash(const Qkv& in, const ScoreRule& rule, const at::Tensor& out_TAD) {
  const int64_t queries = in[0].size(0), keys = in[1].size(0);
  const at::Tensor ends = at::arange(2, in[0].options().dtype(at::kInt));
  const at::Tensor query_starts = ends * queries, key_starts = ends * keys;
  const auto before = rule.window > 0 ? std::optional(rule.window - 1) : std::nullopt;
  const auto after = rule.window > 0 ? std::optional<int64_t>(0) : std::nullopt;
  const auto [out, log_sums, random_state, unused, debug] =
      at::_flash_attention_forward(in[0], in[1], in[2], query_starts, key_starts, queries, keys, /*dropout_p=*/0,
                                   /*is_causal=*/true, /*return_debug_mask=*/false, rule.scale, before, after);
  out_TAD.copy_(out);
  return [=, scale = rule.scale](const at::Tensor& dy_TAD, const Qkv& again) {
    const auto [dq, dk, dv] = at::_flash_attention_backward(
        dy_TAD, again[0], again[1], again[2], out_TAD, log_sums, query_starts, key_starts, queries, keys,
        /*dropout_p=*/0, /*is_causal=*/true, random_state, unused, scale, before, after);
    return std::vector{dq, dk, dv};
  };
}

// Its backward computes the forward again.
BlockBackward AttendByMask(const Qkv& in, const QueryBlock& block, AttentionOptions options,
                           const at::Tensor& out_TAD) {
  options.dropout.first_column = block.first_column;
  const auto attend = [options, ids_TA = PartOf(options.dropout_ids_TA, block.queries)](const Qkv& given) {
    const Qkv wide = {Widen(given[0]), Widen(given[1]), Widen(given[2])};
    const at::ScalarType type = given[0].scalar_type();
    if (options.can_fuse()) return MaskedAttention(wide, options.scores).to(type);
    return UnfusedAttention(wide, options, type, AllowedPairs(wide, options.scores).logical_not(), ids_TA).to(type);
  };
  out_TAD.copy_(attend(in));
  return [attend](const at::Tensor& dy_TAD, const Qkv& again) {
    const c10::AutoGradMode recording(true);
    Qkv leaves = {again[0].detach(), again[1].detach(), again[2].detach()};
    for (at::Tensor& leaf : leaves) leaf.set_requires_grad(true);
    return GradientsOnThisThread(attend(leaves), leaves, dy_TAD);
  };
}

}  // namespace

ExcerptsBackward Kernels::AttendToExcerpts(const Qkv& in, const std::vector<Excerpt>& excerpts,
                                           const AttentionOptions& options, const at::Tensor& out_TAD) const {
  const bool flash = options.can_fuse() && HasVariableLengthKernel(in[0]) && in[0].size(2) == in[2].size(2);
  const std::vector<QueryBlock> blocks = BlocksOf(excerpts, options.scores, flash ? in[0].size(0) : kQueriesInMask);
  std::vector<BlockBackward> backwards;
  for (const QueryBlock& block : blocks) {
    const at::Tensor out = PartOf(out_TAD, block.queries);
    backwards.push_back(flash ? AttendByFlash(block.Of(in), options.scores, out)
                              : AttendByMask(block.Of(in), block, options, out));
  }
  return [blocks, backwards](const at::Tensor& dy_TAD, const Qkv& again, const Qkv& into) {
    const Qkv sums = {into[0], at::zeros_like(into[1], at::kFloat), at::zeros_like(into[2], at::kFloat)};
    for (size_t i = 0; i < blocks.size(); ++i) {
      const std::vector<at::Tensor> grads = backwards[i](PartOf(dy_TAD, blocks[i].queries), blocks[i].Of(again));
      const Qkv places = blocks[i].Of(sums);
      places[0].copy_(grads[0]);
      for (const int part : {1, 2}) places[part].add_(grads[part]);
    }
    for (const int part : {1, 2}) into[part].copy_(sums[part]);
  };
}

Attended Kernels::Attend(const Qkv& in, const AttentionOptions& options, bool with_backward) const {
  const at::ScalarType type = in[0].scalar_type();
  const c10::AutoGradMode recording(with_backward);
  Qkv leaves = {in[0].detach(), in[1].detach(), in[2].detach()};
  for (at::Tensor& leaf : leaves) leaf.set_requires_grad(with_backward);
  const at::Tensor out =
      AttentionOfAnyWidths({Widen(leaves[0]), Widen(leaves[1]), Widen(leaves[2])}, options, type).to(type);
  Attended attended{.out_TAD = out.detach()};
  if (with_backward) {
    attended.backward = [leaves, out](const at::Tensor& dy_TAD, const Qkv& into) {
      const auto grads = GradientsOnThisThread(out, leaves, dy_TAD);
      for (size_t i = 0; i < into.size(); ++i) into[i].copy_(grads[i]);
    };
  }
  return attended;
}

at::Tensor Kernels::AttendToPast(const Qkv& in, const ScoreRule& scores) const {
  return MaskedAttention({Widen(in[0]), Widen(in[1]), Widen(in[2])}, scores).to(in[0].scalar_type());
}

}  // namespace muster
