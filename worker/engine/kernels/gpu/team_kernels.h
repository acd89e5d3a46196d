// The kernels of a GPU. Products and attention are ATen's, and the rest are the programs of programs.h.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <vector>

#include "worker/engine/kernels/gpu/launch.h"

namespace muster {

// launch.h says what a `Launcher` is.
template <typename Launcher>
class TeamKernels : public Kernels {
 public:
  at::Tensor GroupedGemm(const at::Tensor& a_MK, const at::Tensor& b_GKN, const RowGroups& groups) const override {
    if (!MultipliesAsOne(a_MK, b_GKN, groups)) return Kernels::GroupedGemm(a_MK, b_GKN, groups);
    return at::_grouped_mm(a_MK, b_GKN, groups.ends_G());
  }

  void GemmWithinGroups(const at::Tensor& a_KM, const at::Tensor& b_KN, const RowGroups& groups,
                        const at::Tensor& out_GMN, Write write) const override {
    if (!MultipliesAsOne(a_KM, b_KN, groups)) return Kernels::GemmWithinGroups(a_KM, b_KN, groups, out_GMN, write);
    using T = c10::BFloat16;
    const at::Tensor products = at::_grouped_mm(a_KM.t(), b_KN, groups.ends_G()).flatten(0, 1);
    const int64_t width = products.size(1);
    Launch call(products.device(), &Launcher::Address);
    const programs::AddGroupProducts<T> program{static_cast<int>(out_GMN.size(1)),
                                                width,
                                                write,
                                                call.Scalars<const int32_t>(groups.ends_G()),
                                                call.Rows<const T>(products),
                                                call.Rows<float>(out_GMN.view({-1, width}))};
    call.Run<Launcher, T>(products.size(0), width, program);
  }

  at::Tensor Normalize(NormKind kind, const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                       double eps) const override {
    return AddAndNormalize(kind, x, {}, gain, shift, eps).normed;
  }

  Normalized AddAndNormalize(NormKind kind, const at::Tensor& x, const at::Tensor& addend, const at::Tensor& gain,
                             const at::Tensor& shift, double eps) const override {
    const Normalized result{addend.defined() ? x.new_empty(x.sizes()) : at::Tensor(), x.new_empty(x.sizes())};
    Run(x, x.numel() / x.size(-1), x.size(-1), [&]<typename T>(Launch& call, T) {
      return programs::Normalize<T>{
          ShapeOf(call, kind, x, eps), call.Rows<const T>(x),      call.Rows<const T>(addend), call.Rows<T>(result.sum),
          call.Rows<T>(result.normed), call.Vector<const T>(gain), call.Vector<const T>(shift)};
    });
    return result;
  }

  NormGradients NormalizeBackward(NormKind kind, const at::Tensor& dy, const at::Tensor& x, const at::Tensor& gain,
                                  double eps, const at::Tensor& d_residual) const override {
    // Enough teams to fill a GPU, and few enough that their sums stay in its cache.
    const int64_t width = x.size(-1), runs = x.numel() / width;
    const int64_t each = 1 + runs / std::clamp<int64_t>((1 << 21) / width, 1024, 16384);
    const bool shifts = kind == NormKind::kLayer;
    const at::Tensor sums_2BW = x.new_zeros({shifts ? 2 : 1, at::divup(runs, each), width}, at::kFloat);
    Run(x, sums_2BW.size(1), width, [&]<typename T>(Launch& call, T) {
      return programs::NormalizeBackward<T>{ShapeOf(call, kind, x, eps),
                                            runs,
                                            each,
                                            call.Rows<const T>(x),
                                            call.Rows<const T>(d_residual),
                                            call.Rows<T>(dy),
                                            call.Vector<const T>(gain),
                                            call.Rows<float>(sums_2BW[0]),
                                            call.Rows<float>(shifts ? sums_2BW[1] : at::Tensor())};
    });
    const at::Tensor totals = sums_2BW.sum(1);
    return {totals[0], shifts ? totals[1] : at::Tensor()};
  }

  at::Tensor Activate(ActivationKind kind, const at::Tensor& x_NW) const override {
    const std::array<at::Tensor, 2> x = GateAndValue(kind, x_NW);
    at::Tensor y_NF = x_NW.new_empty(x[0].sizes());
    Run(x_NW, y_NF.size(0), y_NF.size(1), [&]<typename T>(Launch& call, T) {
      return programs::Activate<T>{GateOf(kind), y_NF.size(1), call.Rows<const T>(x[0]), call.Rows<const T>(x[1]),
                                   call.Rows<T>(y_NF)};
    });
    return y_NF;
  }

  at::Tensor ActivateBackward(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW) const override {
    at::Tensor dx_NW = x_NW.new_empty(x_NW.sizes());
    const std::array<at::Tensor, 2> x = GateAndValue(kind, x_NW), dx = GateAndValue(kind, dx_NW);
    Run(x_NW, dy_NF.size(0), dy_NF.size(1), [&]<typename T>(Launch& call, T) {
      return programs::ActivateBackward<T>{GateOf(kind),
                                           dy_NF.size(1),
                                           call.Rows<const T>(x[0]),
                                           call.Rows<const T>(x[1]),
                                           call.Rows<const T>(dy_NF),
                                           call.Rows<T>(dx[0]),
                                           call.Rows<T>(dx[1])};
    });
    return dx_NW;
  }

  at::Tensor Dropout(const DropoutSite& site, const at::Tensor& x_NW, const at::Tensor& row_ids_N,
                     const at::Tensor& bias_W, const at::Tensor& residual_NW) const override {
    if (site.rate == 0 && !bias_W.defined() && !residual_NW.defined()) return x_NW;
    at::Tensor y_NW = x_NW.new_empty(x_NW.sizes());
    Run(x_NW, x_NW.size(0), x_NW.size(1), [&]<typename T>(Launch& call, T) {
      return programs::Dropout<T>{site.key,
                                  static_cast<uint64_t>(site.threshold()),
                                  site.boost(),
                                  site.first_column,
                                  x_NW.size(1),
                                  call.Scalars<const int64_t>(row_ids_N),
                                  call.Rows<const T>(x_NW),
                                  call.Rows<const T>(residual_NW),
                                  call.Rows<T>(y_NW),
                                  call.Vector<const T>(bias_W)};
    });
    return y_NW;
  }

  void ApplyRope(const at::Tensor& x_TAD, const Angles& angles, Turn turn) const override {
    const auto heads = static_cast<int>(x_TAD.size(1));
    const auto pairs = static_cast<int>(x_TAD.size(2) / 2);
    Run(x_TAD, x_TAD.size(0), heads * pairs, [&]<typename T>(Launch& call, T) {
      call.RequireAligned(pairs * x_TAD.element_size());
      return programs::ApplyRope<T>{heads,
                                    pairs,
                                    turn == Turn::kForward ? 1.0F : -1.0F,
                                    call.Scalars<const int64_t>(angles.positions_T),
                                    call.Rows<const float>(angles.cos_PJ),
                                    call.Rows<const float>(angles.sin_PJ),
                                    call.Rows<T>(x_TAD)};
    });
  }

  at::Tensor CombineRows(const at::Tensor& x_NH, const at::Tensor& rows_TK, const at::Tensor& weights_TK,
                         const at::Tensor& start_TH) const override {
    at::Tensor sum_TH = x_NH.new_empty({rows_TK.size(0), x_NH.size(1)});
    const auto program = [&]<typename T, typename Start>(Launch& call, T, Start) {
      return programs::CombineRows<T, Start>{rows_TK.size(1),
                                             x_NH.size(1),
                                             call.Scalars<const int64_t>(rows_TK),
                                             call.Scalars<const float>(weights_TK),
                                             call.Rows<const Start>(start_TH),
                                             call.Rows<const T>(x_NH),
                                             call.Rows<T>(sum_TH)};
    };
    if (start_TH.defined() && start_TH.scalar_type() == at::kFloat) {
      Run(x_NH, sum_TH.size(0), sum_TH.size(1), [&](Launch& call, auto type) { return program(call, type, 0.0F); });
    } else {
      Run(x_NH, sum_TH.size(0), sum_TH.size(1), [&](Launch& call, auto type) { return program(call, type, type); });
    }
    return sum_TH;
  }

  std::array<at::Tensor, 2> CombineRowsBackward(const at::Tensor& dy_TH, const at::Tensor& x_NH,
                                                const at::Tensor& rows_TK,
                                                const at::Tensor& weights_TK) const override {
    const at::Tensor dx_NH = x_NH.new_empty(x_NH.sizes());
    const at::Tensor d_weights_TK = weights_TK.new_empty(weights_TK.sizes());
    Run(x_NH, dy_TH.size(0), dy_TH.size(1), [&]<typename T>(Launch& call, T) {
      return programs::CombineRowsBackward<T>{rows_TK.size(1),
                                              x_NH.size(1),
                                              call.Scalars<const int64_t>(rows_TK),
                                              call.Scalars<const float>(weights_TK),
                                              call.Scalars<float>(d_weights_TK),
                                              call.Rows<const T>(dy_TH),
                                              call.Rows<const T>(x_NH),
                                              call.Rows<T>(dx_NH)};
    });
    return {dx_NH, d_weights_TK};
  }

  at::Tensor SummarizeLogits(const at::Tensor& logits_TV, const at::Tensor& labels_T) const override {
    at::Tensor summary_T2 = logits_TV.new_empty({logits_TV.size(0), 2}, at::kFloat);
    Run(logits_TV, logits_TV.size(0), logits_TV.size(1), [&]<typename T>(Launch& call, T) {
      return programs::SummarizeLogits<T>{logits_TV.size(1), call.Scalars<const int64_t>(labels_T),
                                          call.Rows<const T>(logits_TV), call.Scalars<float>(summary_T2)};
    });
    return summary_T2;
  }

  void LogitsToGradient(const at::Tensor& logits_TV, const at::Tensor& labels_T, const at::Tensor& log_sum_T,
                        const at::Tensor& weight_T, float z_weight) const override {
    const at::Tensor log_sums = log_sum_T.contiguous();
    Run(logits_TV, logits_TV.size(0), logits_TV.size(1), [&]<typename T>(Launch& call, T) {
      return programs::LogitsToGradient<T>{logits_TV.size(1),
                                           call.Scalars<const int64_t>(labels_T),
                                           call.Scalars<const float>(log_sums),
                                           call.Scalars<const float>(weight_T),
                                           z_weight,
                                           call.Rows<T>(logits_TV)};
    });
  }

  at::Tensor SumsOfSquares(const at::Tensor& x, std::span<const Range> ranges) const override {
    std::vector<programs::FlatRun> flat;
    for (const Range& range : ranges) flat.push_back({.range = range});
    Launch call(x.device(), &Launcher::Address);
    const auto [runs, rows] = call.Runs(std::move(flat));
    const at::Tensor of_rows = x.new_empty({rows}, at::kDouble);
    at::Tensor of_runs = x.new_empty({runs.count}, at::kDouble);
    const programs::SquaresOfRows squares{runs, call.Vector<const float>(x), call.Scalars<double>(of_rows)};
    call.Run<Launcher, float>(rows, kFlatWidth, squares);
    const programs::SumRowsOfRuns sums{runs, call.Scalars<const double>(of_rows), call.Scalars<double>(of_runs)};
    call.RunUnpacked<Launcher>(runs.count, kFlatWidth, sums);
    return of_runs;
  }

  at::Tensor SumOfBits(const at::Tensor& x) const override {
    constexpr int64_t kMaxTeams = 1024;
    const int64_t each = (1 + x.numel() / (kMaxTeams * programs::kFlatRow)) * programs::kFlatRow;
    const at::Tensor sums = x.new_empty({at::divup(x.numel(), each)}, at::kLong);
    Launch call(x.device(), &Launcher::Address);
    const programs::SumOfBits program{x.numel(), each, call.Vector<const float>(x), call.Scalars<int64_t>(sums)};
    call.Run<Launcher, float>(sums.numel(), each, program);
    return sums.sum();
  }

  at::Tensor AdamUpdate(const AdamState& state, const AdamTerms& terms, std::span<const AdamRun> runs,
                        const at::Tensor& rounded) const override {
    std::vector<programs::FlatRun> flat;
    for (const auto& [range, decay, rate] : runs) {
      flat.push_back({.range = range, .decay = static_cast<float>(decay), .rate = static_cast<float>(rate)});
    }
    Launch call(state.weight.device(), &Launcher::Address);
    const auto on_device = call.Runs(std::move(flat));
    const at::Tensor bits = state.weight.new_empty({on_device.second, 2}, at::kLong);
    WithType(rounded.defined() ? rounded : state.weight, [&]<typename T>(T) {
      const programs::Adam<T> program{FactorsOf(terms, {}),
                                      on_device.first,
                                      call.Vector<const float>(state.grad),
                                      call.Vector<float>(state.weight),
                                      call.Vector<float>(state.m),
                                      call.Vector<float>(state.v),
                                      call.Vector<T>(rounded),
                                      call.Scalars<int64_t>(bits)};
      call.Run<Launcher, float>(on_device.second, kFlatWidth, program);
    });
    return bits.sum(0);
  }

 private:
  // A thread of a flat program takes several packs, which spreads the cost of finding its run.
  static constexpr int64_t kFlatWidth = programs::kFlatRow / 4;

  // Calls `body` with a value of x's type.
  template <typename Body>
  static void WithType(const at::Tensor& x, const Body& body) {
    if (x.scalar_type() == at::kBFloat16) return body(c10::BFloat16());
    if (x.scalar_type() == at::kHalf) return body(c10::Half());
    body(0.0F);
  }

  // `make` gives the program for a call and a value of x's type.
  template <typename Make>
  static void Run(const at::Tensor& x, int64_t rows, int64_t width, const Make& make) {
    WithType(x, [&]<typename T>(T type) {
      Launch call(x.device(), &Launcher::Address);
      const auto program = make(call, type);
      call.Run<Launcher, T>(rows, width, program);
    });
  }

  static programs::NormShape ShapeOf(Launch& call, NormKind kind, const at::Tensor& x, double eps) {
    if (x.dim() == 3) call.RequireAligned(x.size(2) * x.element_size());
    return {kind == NormKind::kLayer, x.dim() == 3 ? static_cast<int>(x.size(1)) : 1, x.size(-1),
            static_cast<float>(eps)};
  }

  static std::array<at::Tensor, 2> GateAndValue(ActivationKind kind, const at::Tensor& x_NW) {
    if (!IsGated(kind)) return {x_NW, at::Tensor()};
    return {x_NW.slice(1, 0, x_NW.size(1) / 2), x_NW.slice(1, x_NW.size(1) / 2)};
  }

  // What at::_grouped_mm asks of its operands, and that its result has no padding between rows.
  static bool MultipliesAsOne(const at::Tensor& a, const at::Tensor& b, const RowGroups& groups) {
    constexpr int64_t kPack = programs::kPackBytes / sizeof(c10::BFloat16);
    const auto suits = [](const at::Tensor& x) {
      const auto aligned = [](int64_t stride) { return stride == 1 || stride % kPack == 0; };
      return x.scalar_type() == at::kBFloat16 && x.numel() > 0 && x.storage_offset() % kPack == 0 &&
             x.size(-1) % kPack == 0 && std::ranges::all_of(x.strides(), aligned);
    };
    return suits(a) && suits(b) && groups.ends_G().numel() < 1024 && Launcher::HasGroupedProduct(a.device());
  }
};

}  // namespace muster
