// The kernels that run as programs.h's teams. Products and attention stay ATen's, which are cuBLAS and flash attention.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "worker/kernels/cuda/programs.h"
#include "worker/kernels/kernels.h"

namespace muster {

// `Launcher::Run(device, rows, width, program)` has a team run the program on each row, in order with the device's
// other work. `width` is how many elements a team has to share out.
template <typename Launcher>
class TeamKernels : public Kernels {
 public:
  at::Tensor Normalize(NormKind kind, const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                       double eps) const override {
    const programs::NormShape shape = ShapeOf(kind, x, eps);
    at::Tensor y = x.new_empty(x.sizes());
    Run(x, x.numel() / shape.width, shape.width, [&]<typename T>(T) {
      return programs::Normalize<T>{shape, RowsOf<T>(x), RowsOf<T>(y), Flat<T>(gain), Flat<T>(shift)};
    });
    return y;
  }

  NormGradients NormalizeBackward(NormKind kind, const at::Tensor& dy, const at::Tensor& x, const at::Tensor& gain,
                                  double eps, const at::Tensor& d_residual) const override {
    // Enough teams to fill a GPU, and few enough that their sums stay in its cache.
    constexpr int64_t kMostTeams = 1024;
    const programs::NormShape shape = ShapeOf(kind, x, eps);
    const int64_t runs = x.numel() / shape.width;
    const int64_t each = 1 + runs / kMostTeams;
    const at::Tensor sums = x.new_zeros({Pieces(runs, each), shape.centred ? 2 : 1, shape.width}, at::kFloat);
    Run(x, sums.size(0), shape.width, [&]<typename T>(T) {
      return programs::NormalizeBackward<T>{
          shape, runs, each, RowsOf<T>(x), RowsOf<T>(dy), RowsOf<T>(d_residual), Flat<T>(gain), RowsOf<float>(sums)};
    });
    const at::Tensor totals = sums.sum(0);
    return {totals[0], shape.centred ? totals[1] : at::Tensor()};
  }

  at::Tensor Activate(ActivationKind kind, const at::Tensor& x_NW) const override {
    return ActivateEitherWay(kind, {}, x_NW);
  }

  at::Tensor ActivateBackward(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW) const override {
    return ActivateEitherWay(kind, dy_NF, x_NW);
  }

  at::Tensor Dropout(const DropoutSite& site, const at::Tensor& x_NW, const at::Tensor& row_ids_N,
                     const at::Tensor& bias_W, const at::Tensor& residual_NW) const override {
    if (site.rate == 0 && !bias_W.defined() && !residual_NW.defined()) return x_NW;
    at::Tensor y_NW = x_NW.new_empty(x_NW.sizes());
    Run(x_NW, x_NW.size(0), x_NW.size(1), [&]<typename T>(T) {
      return programs::Dropout<T>{site.key,
                                  static_cast<uint64_t>(site.threshold()),
                                  site.boost(),
                                  x_NW.size(1),
                                  Flat<int64_t>(row_ids_N),
                                  RowsOf<T>(x_NW),
                                  RowsOf<T>(residual_NW),
                                  RowsOf<T>(y_NW),
                                  Flat<T>(bias_W)};
    });
    return y_NW;
  }

  void Rotate(const at::Tensor& x_TAD, const Angles& angles, Turn turn) const override {
    const auto heads = static_cast<int>(x_TAD.size(1));
    const auto pairs = static_cast<int>(x_TAD.size(2) / 2);
    Run(x_TAD, x_TAD.size(0), heads * pairs, [&]<typename T>(T) {
      return programs::Rotate<T>{heads,
                                 pairs,
                                 turn == Turn::kForward ? 1.0F : -1.0F,
                                 Flat<int64_t>(angles.positions_T),
                                 RowsOf<float>(angles.cos_PJ),
                                 RowsOf<float>(angles.sin_PJ),
                                 RowsOf<T>(x_TAD)};
    });
  }

  at::Tensor CombineRows(const at::Tensor& x_NH, const at::Tensor& rows_TK, const at::Tensor& weights_TK,
                         const at::Tensor& start_TH) const override {
    const at::Tensor start = start_TH.defined() ? start_TH.to(at::kFloat) : start_TH;
    at::Tensor sum_TH = x_NH.new_empty({rows_TK.size(0), x_NH.size(1)});
    Run(x_NH, sum_TH.size(0), sum_TH.size(1), [&]<typename T>(T) {
      return programs::CombineRows<T>{rows_TK.size(1),           x_NH.size(1),         RowsOf<int64_t>(rows_TK),
                                      RowsOf<float>(weights_TK), RowsOf<float>(start), RowsOf<T>(x_NH),
                                      RowsOf<T>(sum_TH)};
    });
    return sum_TH;
  }

  std::array<at::Tensor, 2> CombineRowsBackward(const at::Tensor& dy_TH, const at::Tensor& x_NH,
                                                const at::Tensor& rows_TK,
                                                const at::Tensor& weights_TK) const override {
    const at::Tensor dx_NH = x_NH.new_empty(x_NH.sizes());
    const at::Tensor d_weights_TK = weights_TK.new_empty(weights_TK.sizes());
    Run(x_NH, dy_TH.size(0), dy_TH.size(1), [&]<typename T>(T) {
      return programs::CombineRowsBackward<T>{rows_TK.size(1),
                                              x_NH.size(1),
                                              RowsOf<int64_t>(rows_TK),
                                              RowsOf<float>(weights_TK),
                                              RowsOf<float>(d_weights_TK),
                                              RowsOf<T>(dy_TH),
                                              RowsOf<T>(x_NH),
                                              RowsOf<T>(dx_NH)};
    });
    return {dx_NH, d_weights_TK};
  }

  at::Tensor SummarizeLogits(const at::Tensor& logits_TV, const at::Tensor& labels_T) const override {
    at::Tensor summary_T2 = logits_TV.new_empty({logits_TV.size(0), 2}, at::kFloat);
    Run(logits_TV, logits_TV.size(0), logits_TV.size(1), [&]<typename T>(T) {
      return programs::SummarizeLogits<T>{logits_TV.size(1), Flat<int64_t>(labels_T), RowsOf<T>(logits_TV),
                                          RowsOf<float>(summary_T2)};
    });
    return summary_T2;
  }

  void LogitsToGradient(const at::Tensor& logits_TV, const at::Tensor& labels_T, const at::Tensor& log_sum_T,
                        const at::Tensor& weight_T) const override {
    const at::Tensor log_sums = log_sum_T.contiguous();
    Run(logits_TV, logits_TV.size(0), logits_TV.size(1), [&]<typename T>(T) {
      return programs::LogitsToGradient<T>{logits_TV.size(1), Flat<int64_t>(labels_T), Flat<float>(log_sums),
                                           Flat<float>(weight_T), RowsOf<T>(logits_TV)};
    });
  }

  at::Tensor SumOfSquares(const at::Tensor& x) const override {
    const at::Tensor sums = x.new_empty({Pieces(x.numel(), programs::kFlatRow)}, at::kDouble);
    Launch(x, sums.numel(), programs::kFlatRow, programs::SumOfSquares{x.numel(), Flat<float>(x), Flat<double>(sums)});
    return sums.sum();
  }

  void AdamUpdate(const AdamState& state, const AdamTerms& terms, double rate) const override {
    const int64_t size = state.weight.numel();
    Launch(state.weight, Pieces(size, programs::kFlatRow), programs::kFlatRow,
           programs::Adam{FactorsOf(terms, rate), size, Flat<float>(state.grad), Flat<float>(state.weight),
                          Flat<float>(state.m), Flat<float>(state.v)});
  }

 private:
  static int64_t Pieces(int64_t total, int64_t each) { return (total + each - 1) / each; }

  template <typename T>
  static programs::Rows<T> RowsOf(const at::Tensor& x) {
    if (!x.defined()) return {nullptr, 0};
    CheckRowsAreContiguous(x);
    return {x.mutable_data_ptr<T>(), x.stride(0)};
  }

  template <typename T>
  static T* Flat(const at::Tensor& x) {
    TORCH_CHECK(!x.defined() || x.is_contiguous(), "a kernel takes contiguous vectors");
    return x.defined() ? x.mutable_data_ptr<T>() : nullptr;
  }

  static programs::NormShape ShapeOf(NormKind kind, const at::Tensor& x, double eps) {
    return {kind == NormKind::kLayer, x.dim() == 3 ? x.size(1) : 1, x.size(-1), static_cast<float>(eps)};
  }

  template <typename Program>
  static void Launch(const at::Tensor& x, int64_t rows, int64_t width, const Program& program) {
    if (rows > 0) Launcher::Run(x.device(), rows, width, program);
  }

  // `make` gives the program for a value of x's type.
  template <typename Make>
  static void Run(const at::Tensor& x, int64_t rows, int64_t width, const Make& make) {
    if (x.scalar_type() == at::kBFloat16) return Launch(x, rows, width, make(c10::BFloat16()));
    if (x.scalar_type() == at::kHalf) return Launch(x, rows, width, make(c10::Half()));
    Launch(x, rows, width, make(0.0F));
  }

  static at::Tensor ActivateEitherWay(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW) {
    const bool has_value = kind == ActivationKind::kSwiGlu;
    const int64_t width = x_NW.size(1) / (has_value ? 2 : 1);
    at::Tensor result = x_NW.new_empty({x_NW.size(0), dy_NF.defined() ? x_NW.size(1) : width});
    Run(x_NW, x_NW.size(0), width, [&]<typename T>(T) {
      return programs::Activate<T>{GateOf(kind),    has_value,        width,
                                   RowsOf<T>(x_NW), RowsOf<T>(dy_NF), RowsOf<T>(result)};
    });
    return result;
  }
};

}  // namespace muster
