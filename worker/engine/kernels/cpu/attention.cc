#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "worker/engine/kernels/cpu/cpu_kernels.h"
#include "worker/engine/kernels/loops/loops.h"

// A block of one head's queries meets the keys from the start of its document or window to its own end, so no masked
// block is computed, and only one block's probabilities are ever held. The backward makes them again from each row's
// log-sum.

namespace muster {
namespace {

constexpr int64_t kQueriesInBlock = 64;

// One head of one document, in fp32.
class HeadCopy {
 public:
  HeadCopy(int64_t longest, int64_t head_dim) : memory_(at::empty({longest, head_dim}, at::kFloat)) {}

  Matrix matrix() const { return {memory_.mutable_data_ptr<float>(), memory_.size(1)}; }
  Matrix From(int64_t row) const { return matrix().From(row, 0); }

  Matrix Load(const at::Tensor& x_TAD, int64_t head, int64_t first, int64_t count) const {
    EachRow(x_TAD, head, first, count, [&](void* stored, float* row, int64_t size) {
      if (x_TAD.scalar_type() == at::kFloat)
        return static_cast<void>(std::copy_n(static_cast<float*>(stored), size, row));
      loops::Widen(HalfOf(x_TAD), stored, size, row);
    });
    return matrix();
  }

  void Store(const at::Tensor& x_TAD, int64_t head, int64_t first, int64_t count) const {
    EachRow(x_TAD, head, first, count, [&](void* stored, float* row, int64_t size) {
      if (x_TAD.scalar_type() == at::kFloat)
        return static_cast<void>(std::copy_n(row, size, static_cast<float*>(stored)));
      loops::Narrow(HalfOf(x_TAD), row, size, stored);
    });
  }

 private:
  static loops::Half HalfOf(const at::Tensor& x) {
    return x.scalar_type() == at::kBFloat16 ? loops::Half::kBf16 : loops::Half::kFp16;
  }

  template <typename Move>
  void EachRow(const at::Tensor& x_TAD, int64_t head, int64_t first, int64_t count, const Move& move) const {
    TORCH_CHECK(x_TAD.stride(2) == 1, "attention takes contiguous heads");
    const Matrix rows = matrix();
    const int64_t step = x_TAD.stride(0) * x_TAD.element_size();
    char* stored = static_cast<char*>(x_TAD.data_ptr()) + first * step + head * x_TAD.stride(1) * x_TAD.element_size();
    for (int64_t row = 0; row < count; ++row) move(stored + row * step, rows[row], rows.stride);
  }

  at::Tensor memory_;
};

// One thread's memory, and its work on an excerpt for one head of keys and the query heads that share it.
class ExcerptAttention {
 public:
  ExcerptAttention(const Qkv& in, const at::Tensor& log_sums_AT, const AttentionOptions& options, int64_t longest)
      : in_(in),
        options_(options),
        rule_(options.scores),
        log_sums_{log_sums_AT.mutable_data_ptr<float>(), log_sums_AT.size(1)},
        dim_(in[0].size(2)),
        value_dim_(in[2].size(2)),
        sharing_(in[0].size(1) / in[1].size(1)),
        scale_(rule_.scale ? static_cast<float>(*rule_.scale) : 1 / std::sqrt(static_cast<float>(dim_))),
        // A stride that is a large power of two would put all rows in the same sets of the cache.
        blocks_(at::empty({2, kQueriesInBlock, at::divup(WidestBlock(longest), 32) * 32 + 16}, at::kFloat)),
        k_(longest, dim_),
        v_(longest, value_dim_),
        dk_(longest, dim_),
        dv_(longest, value_dim_),
        q_(kQueriesInBlock, dim_),
        dq_(kQueriesInBlock, dim_),
        out_(kQueriesInBlock, value_dim_) {}

  void Forward(const Excerpt& excerpt, int64_t kv_head, const at::Tensor& out_TAD) const {
    k_.Load(in_[1], kv_head, excerpt.keys.start, excerpt.keys.size);
    v_.Load(in_[2], kv_head, excerpt.keys.start, excerpt.keys.size);
    const Matrix p = Block(0);
    EachBlock(excerpt, kv_head, [&](int64_t head, int64_t token, int64_t first, int64_t rows) {
      const auto [first_key, keys] = KeysOf(first, rows);
      const Matrix q = q_.Load(in_[0], head, token, rows);
      Gemm(rows, keys, dim_, q, k_.From(first_key).t(), p, Write::kReplace, scale_);
      for (int64_t row = 0; row < rows; ++row) {
        const Range seen = SeenBy(first + row, first_key);
        log_sums_[head][token + row] = loops::Softmax(p[row] + seen.start, seen.size);
        Drop(p[row], seen, excerpt.first_column + first_key, token + row, head);
        ZeroUnseen(p[row], seen, keys);
      }
      Gemm(rows, value_dim_, keys, p, v_.From(first_key), out_.matrix(), Write::kReplace);
      out_.Store(out_TAD, head, token, rows);
    });
  }

  void Backward(const Excerpt& excerpt, int64_t kv_head, const at::Tensor& dy_TAD, const Qkv& into) const {
    const auto [start, length] = excerpt.keys;
    k_.Load(in_[1], kv_head, start, length);
    v_.Load(in_[2], kv_head, start, length);
    const Matrix p = Block(0);
    const Matrix dp = Block(1);
    std::fill_n(dk_.matrix().data, length * dim_, 0);
    std::fill_n(dv_.matrix().data, length * value_dim_, 0);
    EachBlock(excerpt, kv_head, [&](int64_t head, int64_t token, int64_t first, int64_t rows) {
      const auto [first_key, keys] = KeysOf(first, rows);
      const Matrix k = k_.From(first_key);
      const Matrix q = q_.Load(in_[0], head, token, rows);
      const Matrix dy = out_.Load(dy_TAD, head, token, rows);
      Gemm(rows, keys, dim_, q, k.t(), p, Write::kReplace, scale_);
      Gemm(rows, keys, value_dim_, dy, v_.From(first_key).t(), dp, Write::kReplace);
      for (int64_t row = 0; row < rows; ++row) {
        const Range seen = SeenBy(first + row, first_key);
        Drop(dp[row], seen, excerpt.first_column + first_key, token + row, head);
        loops::SoftmaxBackward(p[row] + seen.start, dp[row] + seen.start, seen.size, log_sums_[head][token + row]);
        Drop(p[row], seen, excerpt.first_column + first_key, token + row, head);
        ZeroUnseen(p[row], seen, keys);
        ZeroUnseen(dp[row], seen, keys);
      }
      Gemm(keys, value_dim_, rows, p.t(), dy, dv_.From(first_key), Write::kAdd);
      Gemm(keys, dim_, rows, dp.t(), q, dk_.From(first_key), Write::kAdd, scale_);
      Gemm(rows, dim_, keys, dp, k, dq_.matrix(), Write::kReplace, scale_);
      dq_.Store(into[0], head, token, rows);
    });
    dk_.Store(into[1], kv_head, start, length);
    dv_.Store(into[2], kv_head, start, length);
  }

 private:
  // The keys that any of a block's queries meets.
  Range KeysOf(int64_t first, int64_t rows) const {
    return {rule_.FirstKey(first), first + rows - rule_.FirstKey(first)};
  }
  int64_t WidestBlock(int64_t longest) const {
    return rule_.window > 0 ? std::min(longest, rule_.window + kQueriesInBlock) : longest;
  }
  // Those of one query, counted from its block's first.
  Range SeenBy(int64_t query, int64_t first_key) const {
    const Range keys = KeysOf(query, 1);
    return {keys.start - first_key, keys.size};
  }

  void Drop(float* row, Range seen, int64_t first_column, int64_t token, int64_t head) const {
    if (options_.dropout.rate == 0) return;
    const DropoutSite site{options_.dropout.rate, options_.dropout.key, first_column + seen.start};
    const int64_t id = options_.dropout_ids_TA.accessor<const int64_t, 2>()[token][head];
    loops::Dropout(site, id, row + seen.start, nullptr, nullptr, seen.size, row + seen.start);
  }

  static void ZeroUnseen(float* row, Range seen, int64_t keys) {
    std::fill(row, row + seen.start, 0);
    std::fill(row + seen.start + seen.size, row + keys, 0);
  }

  Matrix Block(int64_t index) const {
    return {blocks_.mutable_data_ptr<float>() + index * blocks_.stride(0), blocks_.stride(1)};
  }

  // Gives `body` the head, the block's first query and that one's own key, and the number of queries.
  template <typename Body>
  void EachBlock(const Excerpt& excerpt, int64_t kv_head, const Body& body) const {
    for (int64_t head = kv_head * sharing_; head < (kv_head + 1) * sharing_; ++head) {
      for (const auto& [queries, own_key] : excerpt.runs) {
        for (int64_t done = 0; done < queries.size; done += kQueriesInBlock) {
          body(head, queries.start + done, own_key + done, std::min(kQueriesInBlock, queries.size - done));
        }
      }
    }
  }

  const Qkv& in_;
  const AttentionOptions& options_;
  ScoreRule rule_;
  Matrix log_sums_;
  int64_t dim_;
  int64_t value_dim_;
  int64_t sharing_;
  float scale_;
  at::Tensor blocks_;
  HeadCopy k_, v_, dk_, dv_, q_, dq_, out_;
};

// Threads take the excerpts as they become free, since lengths differ. Who computes one changes no bit of it.
template <typename Body>
void ForEachExcerpt(const Qkv& in, const std::vector<Excerpt>& excerpts, const at::Tensor& log_sums_AT,
                    const AttentionOptions& options, const Body& body) {
  const int64_t kv_heads = in[1].size(1);
  const int64_t tasks = std::ssize(excerpts) * kv_heads;
  int64_t longest = 0;
  for (const Excerpt& excerpt : excerpts) longest = std::max(longest, excerpt.keys.size);
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, tasks, 1, [&](int64_t, int64_t) {
    const ExcerptAttention attention(in, log_sums_AT, options, longest);
    for (int64_t task = next++; task < tasks; task = next++)
      body(attention, excerpts[task / kv_heads], task % kv_heads);
  });
}

}  // namespace

ExcerptsBackward CpuKernels::AttendToExcerpts(const Qkv& in, const std::vector<Excerpt>& excerpts,
                                              const AttentionOptions& options, const at::Tensor& out_TAD) const {
  RECORD_USER_SCOPE("Attend");
  if (options.softmax_in_input_type) return Kernels::AttendToExcerpts(in, excerpts, options, out_TAD);
  const at::Tensor log_sums_AT = at::empty({in[0].size(1), in[0].size(0)}, at::kFloat);
  ForEachExcerpt(in, excerpts, log_sums_AT, options, [&](const ExcerptAttention& attention, const auto&... place) {
    attention.Forward(place..., out_TAD);
  });
  return [excerpts, log_sums_AT, options](const at::Tensor& dy_TAD, const Qkv& again, const Qkv& into) {
    RECORD_USER_SCOPE("AttendBackward");
    ForEachExcerpt(again, excerpts, log_sums_AT, options, [&](const ExcerptAttention& attention, const auto&... place) {
      attention.Backward(place..., dy_TAD, into);
    });
  };
}

Attended CpuKernels::Attend(const Qkv& in, const AttentionOptions& options, bool with_backward) const {
  if (!options.can_fuse()) return Kernels::Attend(in, options, with_backward);
  std::vector<Excerpt> documents;
  for (size_t i = 1; i < options.document_starts.size(); ++i) {
    const Range tokens{options.document_starts[i - 1], options.document_starts[i] - options.document_starts[i - 1]};
    documents.push_back({tokens, {{tokens}}});
  }
  Attended attended{.out_TAD = in[0].new_empty({in[0].size(0), in[0].size(1), in[2].size(2)})};
  ExcerptsBackward backward = AttendToExcerpts(in, documents, options, attended.out_TAD);
  if (with_backward) {
    attended.backward = [in, backward = std::move(backward)](const at::Tensor& dy_TAD, const Qkv& into) {
      backward(dy_TAD, in, into);
    };
  }
  return attended;
}

}  // namespace muster
