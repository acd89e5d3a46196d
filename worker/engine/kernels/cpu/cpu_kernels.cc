#include "worker/engine/kernels/cpu/cpu_kernels.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>
#include <functional>

#include "worker/engine/kernels/cpu/fp32_rows.h"

namespace muster {
namespace {

// In elements: less than this is not worth another thread.
constexpr int64_t kGrain = 1 << 14;

// Calls `body` with the number of each row of `first`, and a Fp32Rows for each tensor.
template <typename Body, typename... Tensors>
void ForEachRow(const Body& body, const at::Tensor& first, const Tensors&... rest) {
  if (first.numel() == 0) return;
  at::parallel_for(0, first.size(0), kGrain * first.size(0) / first.numel(), [&](int64_t from, int64_t to) {
    [&](auto... rows) {
      for (int64_t row = from; row < to; ++row) body(row, rows...);
    }(Fp32Rows(first), Fp32Rows(rest)...);
  });
}

// A small tensor, whole and contiguous, or null.
template <typename T>
class Values {
 public:
  explicit Values(const at::Tensor& x)
      : x_(x.defined() ? x.to(c10::CppTypeToScalarType<T>::value).contiguous() : x),
        data_(x.defined() ? x_.const_data_ptr<T>() : nullptr) {}

  const T* data() const { return data_; }
  T operator[](int64_t index) const { return data_[index]; }

 private:
  at::Tensor x_;
  const T* data_;
};

}  // namespace

CpuKernels::CpuKernels() {
  // So that ATEN_CPU_CAPABILITY holds for the loops too.
  const std::string capability = at::get_cpu_capability();
  loops::LimitVectorBits(capability == "AVX512" ? 512 : capability == "AVX2" ? 256 : 128);
}

at::Tensor CpuKernels::Normalize(NormKind kind, const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                                 double eps) const {
  RECORD_USER_SCOPE("Normalize");
  const Values<float> gains(gain);
  const Values<float> shifts(shift);
  const loops::Norm norm{kind, x.size(-1), gains.data(), shifts.data(), static_cast<float>(eps)};
  at::Tensor y = x.new_empty(x.sizes());
  const auto normalize = [&](int64_t row, Fp32Rows& in, Fp32Rows& out) {
    const float* values = in.Read(row);
    for (int64_t at = 0; at < in.width(); at += norm.width) loops::Normalize(norm, values + at, out.Blank(row) + at);
    out.Commit(row);
  };
  ForEachRow(normalize, x, y);
  return y;
}

NormGradients CpuKernels::NormalizeBackward(NormKind kind, const at::Tensor& dy, const at::Tensor& x,
                                            const at::Tensor& gain, double eps, const at::Tensor& d_residual) const {
  RECORD_USER_SCOPE("NormalizeBackward");
  // Each block of rows has sums of its own, which keeps them short and the threads apart.
  constexpr int64_t kBlock = 32;
  const Values<float> gains(gain);
  const loops::Norm norm{kind, x.size(-1), gains.data(), nullptr, static_cast<float>(eps)};
  const bool shifts = kind == NormKind::kLayer;
  const at::Tensor sums_B2W = at::zeros({at::divup(x.size(0), kBlock), shifts ? 2 : 1, norm.width}, at::kFloat);
  at::parallel_for(0, sums_B2W.size(0), 1, [&](int64_t from, int64_t to) {
    Fp32Rows inputs(x), residuals(d_residual), gradients(dy), sums(sums_B2W);
    for (int64_t row = from * kBlock; row < std::min(to * kBlock, x.size(0)); ++row) {
      const float* input = inputs.Read(row);
      const float* residual = residuals.Read(row);
      float* gradient = gradients.Read(row);
      float* sum = sums.Read(row / kBlock);
      for (int64_t at = 0; at < inputs.width(); at += norm.width) {
        loops::NormalizeBackward(norm, input + at, residual == nullptr ? nullptr : residual + at, gradient + at, sum,
                                 shifts ? sum + norm.width : nullptr);
      }
      gradients.Commit(row);
    }
  });
  const at::Tensor sums_2W = sums_B2W.sum(0);
  return {.gain = sums_2W[0], .shift = shifts ? sums_2W[1] : at::Tensor()};
}

at::Tensor CpuKernels::Activate(ActivationKind kind, const at::Tensor& x_NW) const {
  RECORD_USER_SCOPE("Activate");
  at::Tensor y_NF = x_NW.new_empty({x_NW.size(0), x_NW.size(1) / (IsGated(kind) ? 2 : 1)});
  const auto activate = [&](int64_t row, Fp32Rows& x, Fp32Rows& y) {
    loops::Activate(kind, x.Read(row), y.width(), y.Blank(row));
    y.Commit(row);
  };
  ForEachRow(activate, x_NW, y_NF);
  return y_NF;
}

at::Tensor CpuKernels::ActivateBackward(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW) const {
  RECORD_USER_SCOPE("ActivateBackward");
  at::Tensor dx_NW = x_NW.new_empty(x_NW.sizes());
  const auto backward = [&](int64_t row, Fp32Rows& dy, Fp32Rows& x, Fp32Rows& dx) {
    loops::ActivateBackward(kind, dy.Read(row), x.Read(row), dy.width(), dx.Blank(row));
    dx.Commit(row);
  };
  ForEachRow(backward, dy_NF, x_NW, dx_NW);
  return dx_NW;
}

at::Tensor CpuKernels::Dropout(const DropoutSite& site, const at::Tensor& x_NW, const at::Tensor& row_ids_N,
                               const at::Tensor& bias_W, const at::Tensor& residual_NW) const {
  RECORD_USER_SCOPE("Dropout");
  if (site.rate == 0 && !bias_W.defined() && !residual_NW.defined()) return x_NW;
  const Values<int64_t> ids(row_ids_N);
  const Values<float> bias(bias_W);
  at::Tensor y_NW = x_NW.new_empty(x_NW.sizes());
  const auto drop = [&](int64_t row, Fp32Rows& x, Fp32Rows& residual, Fp32Rows& y) {
    loops::Dropout(site, ids[row], x.Read(row), bias.data(), residual.Read(row), y.width(), y.Blank(row));
    y.Commit(row);
  };
  ForEachRow(drop, x_NW, residual_NW, y_NW);
  return y_NW;
}

void CpuKernels::ApplyRope(const at::Tensor& x_TAD, const Angles& angles, Turn turn) const {
  RECORD_USER_SCOPE("ApplyRope");
  const Values<int64_t> positions(angles.positions_T);
  const auto rotate = [&, heads = x_TAD.size(1)](int64_t token, Fp32Rows& x, Fp32Rows& cos, Fp32Rows& sin) {
    loops::ApplyRope(cos.Read(positions[token]), sin.Read(positions[token]), turn == Turn::kForward ? 1 : -1, heads,
                     cos.width(), x.Read(token));
    x.Commit(token);
  };
  ForEachRow(rotate, x_TAD, angles.cos_PJ, angles.sin_PJ);
}

at::Tensor CpuKernels::CombineRows(const at::Tensor& x_NH, const at::Tensor& rows_TK, const at::Tensor& weights_TK,
                                   const at::Tensor& start_TH) const {
  RECORD_USER_SCOPE("CombineRows");
  const Values<int64_t> rows(rows_TK);
  const Values<float> weights(weights_TK);
  at::Tensor sum_TH = x_NH.new_empty({rows_TK.size(0), x_NH.size(1)});
  const auto combine = [&, each = rows_TK.size(1)](int64_t token, Fp32Rows& sums, Fp32Rows& x, Fp32Rows& starts) {
    float* sum = sums.Blank(token);
    const float* start = starts.Read(token);
    start == nullptr ? std::fill_n(sum, sums.width(), 0) : std::copy_n(start, sums.width(), sum);
    for (int64_t i = token * each; i < (token + 1) * each; ++i) {
      if (rows[i] < 0) continue;
      loops::Scale(weights.data() == nullptr ? 1 : weights[i], x.Read(rows[i]), x.width(), sum, Write::kAdd);
    }
    sums.Commit(token);
  };
  ForEachRow(combine, sum_TH, x_NH, start_TH);
  return sum_TH;
}

std::array<at::Tensor, 2> CpuKernels::CombineRowsBackward(const at::Tensor& dy_TH, const at::Tensor& x_NH,
                                                          const at::Tensor& rows_TK,
                                                          const at::Tensor& weights_TK) const {
  RECORD_USER_SCOPE("CombineRowsBackward");
  const Values<int64_t> rows(rows_TK);
  const Values<float> weights(weights_TK);
  const at::Tensor dx_NH = x_NH.new_empty(x_NH.sizes());
  const at::Tensor d_weights_TK = at::zeros(rows_TK.sizes(), at::kFloat);
  float* d_weights = d_weights_TK.mutable_data_ptr<float>();
  const auto spread = [&, each = rows_TK.size(1)](int64_t token, Fp32Rows& dys, Fp32Rows& x, Fp32Rows& dx) {
    const float* dy = dys.Read(token);
    for (int64_t i = token * each; i < (token + 1) * each; ++i) {
      if (rows[i] < 0) continue;
      d_weights[i] = loops::Dot(dy, x.Read(rows[i]), x.width());
      loops::Scale(weights[i], dy, dx.width(), dx.Blank(rows[i]), Write::kReplace);
      dx.Commit(rows[i]);
    }
  };
  ForEachRow(spread, dy_TH, x_NH, dx_NH);
  return {dx_NH, d_weights_TK};
}

at::Tensor CpuKernels::SummarizeLogits(const at::Tensor& logits_TV, const at::Tensor& labels_T) const {
  RECORD_USER_SCOPE("SummarizeLogits");
  const Values<int64_t> labels(labels_T);
  at::Tensor summary_T2 = at::empty({logits_TV.size(0), 2}, at::kFloat);
  const auto summarize = [&](int64_t token, Fp32Rows& rows, Fp32Rows& summaries) {
    const float* logits = rows.Read(token);
    float* summary = summaries.Blank(token);
    summary[0] = loops::LogSumExp(logits, rows.width());
    summary[1] = labels[token] >= 0 && labels[token] < rows.width() ? logits[labels[token]] : 0;
  };
  ForEachRow(summarize, logits_TV, summary_T2);
  return summary_T2;
}

void CpuKernels::LogitsToGradient(const at::Tensor& logits_TV, const at::Tensor& labels_T, const at::Tensor& log_sum_T,
                                  const at::Tensor& weight_T, float z_weight) const {
  RECORD_USER_SCOPE("LogitsToGradient");
  const Values<int64_t> labels(labels_T);
  const Values<float> log_sums(log_sum_T);
  const Values<float> weights(weight_T);
  const auto differentiate = [&](int64_t token, Fp32Rows& rows) {
    float* logits = rows.Read(token);
    loops::Exponentiate(logits, rows.width(), log_sums[token], weights[token] * (1 + 2 * z_weight * log_sums[token]));
    if (labels[token] >= 0 && labels[token] < rows.width()) logits[labels[token]] -= weights[token];
    rows.Commit(token);
  };
  ForEachRow(differentiate, logits_TV);
}

at::Tensor CpuKernels::SumsOfSquares(const at::Tensor& x, std::span<const Range> ranges) const {
  RECORD_USER_SCOPE("SumsOfSquares");
  const float* data = x.const_data_ptr<float>();
  const auto sum = [=](int64_t from, int64_t to, double) { return loops::SumOfSquares(data + from, to - from); };
  std::vector<double> sums;
  for (const auto [start, size] : ranges) {
    sums.push_back(at::parallel_reduce(start, start + size, kGrain, 0.0, sum, std::plus<>()));
  }
  return at::tensor(sums, at::kDouble);
}

at::Tensor CpuKernels::SumOfBits(const at::Tensor& x) const {
  RECORD_USER_SCOPE("SumOfBits");
  const float* values = x.const_data_ptr<float>();
  const auto add = [&](int64_t from, int64_t to, int64_t sum) {
    return sum + loops::SumOfBits(values + from, to - from);
  };
  return at::scalar_tensor(at::parallel_reduce(0, x.numel(), kGrain, int64_t{0}, add, std::plus<>()), at::kLong);
}

at::Tensor CpuKernels::AdamUpdate(const AdamState& state, const AdamTerms& terms, std::span<const AdamRun> runs,
                                  const at::Tensor& rounded) const {
  RECORD_USER_SCOPE("AdamUpdate");
  float* weight = state.weight.mutable_data_ptr<float>();
  const float* grad = state.grad.const_data_ptr<float>();
  float* m = state.m.mutable_data_ptr<float>();
  float* v = state.v.mutable_data_ptr<float>();
  std::atomic<int64_t> read = 0, written = 0;
  for (const AdamRun& run : runs) {
    const auto [start, size] = run.range;
    at::parallel_for(start, start + size, kGrain, [&](int64_t from, int64_t to) {
      const loops::StateBits bits =
          loops::Adam(FactorsOf(terms, run), to - from, grad + from, weight + from, m + from, v + from);
      read += bits.read;
      written += bits.written;
    });
    if (rounded.defined()) rounded.narrow(0, start, size).copy_(state.weight.narrow(0, start, size));
  }
  return at::tensor({read.load(), written.load()});
}

}  // namespace muster
