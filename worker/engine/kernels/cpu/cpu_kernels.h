// The CPU's kernels: products in tiles, and all else as one pass of the loops over each row, on ATen's threads.
// The results depend on the kind of vector unit and the number of threads, and on nothing else.
#pragma once

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/kernels/loops/loops.h"

namespace muster {

using loops::Matrix;

// out = factor a b, or out += factor a b, for a[m, k] and b[k, n] in fp32. `out` is not transposed. It runs on ATen's
// threads, or inside one of them on that alone.
void Gemm(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix out, Write write, float factor = 1);

class CpuKernels : public Kernels {
 public:
  CpuKernels();

  void Gemm(const at::Tensor& a_MK, const at::Tensor& b_KN, const at::Tensor& out_MN, Write write) const override;
  at::Tensor Normalize(NormKind kind, const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                       double eps) const override;
  NormGradients NormalizeBackward(NormKind kind, const at::Tensor& dy, const at::Tensor& x, const at::Tensor& gain,
                                  double eps, const at::Tensor& d_residual) const override;
  at::Tensor Activate(ActivationKind kind, const at::Tensor& x_NW) const override;
  at::Tensor ActivateBackward(ActivationKind kind, const at::Tensor& dy_NF, const at::Tensor& x_NW) const override;
  at::Tensor Dropout(const DropoutSite& site, const at::Tensor& x_NW, const at::Tensor& row_ids_N,
                     const at::Tensor& bias_W, const at::Tensor& residual_NW) const override;
  void ApplyRope(const at::Tensor& x_TAD, const Angles& angles, Turn turn) const override;
  Attended Attend(const Qkv& in, const AttentionOptions& options, bool with_backward) const override;
  ExcerptsBackward AttendToExcerpts(const Qkv& in, const std::vector<Excerpt>& excerpts,
                                    const AttentionOptions& options, const at::Tensor& out_TAD) const override;
  at::Tensor CombineRows(const at::Tensor& x_NH, const at::Tensor& rows_TK, const at::Tensor& weights_TK,
                         const at::Tensor& start_TH) const override;
  std::array<at::Tensor, 2> CombineRowsBackward(const at::Tensor& dy_TH, const at::Tensor& x_NH,
                                                const at::Tensor& rows_TK, const at::Tensor& weights_TK) const override;
  at::Tensor SummarizeLogits(const at::Tensor& logits_TV, const at::Tensor& labels_T) const override;
  void LogitsToGradient(const at::Tensor& logits_TV, const at::Tensor& labels_T, const at::Tensor& log_sum_T,
                        const at::Tensor& weight_T, float z_weight) const override;
  at::Tensor SumsOfSquares(const at::Tensor& x, std::span<const Range> ranges) const override;
  at::Tensor SumOfBits(const at::Tensor& x) const override;
  at::Tensor AdamUpdate(const AdamState& state, const AdamTerms& terms, std::span<const AdamRun> runs,
                        const at::Tensor& rounded) const override;
};

}  // namespace muster
