#include "worker/kernels/product.h"

#include <ATen/ATen.h>

namespace muster {
namespace {

bool CpuMultipliesIn(at::ScalarType type) {
#ifdef __x86_64__
  if (type == at::kBFloat16) return __builtin_cpu_supports("avx512bf16");
  if (type == at::kHalf) return __builtin_cpu_supports("avx512fp16");
#endif
  return type == at::kFloat;
}

}  // namespace

at::Tensor Widen(const at::Tensor& x) { return x.is_cpu() && !CpuMultipliesIn(x.scalar_type()) ? x.to(at::kFloat) : x; }

at::Tensor Product(const at::Tensor& a_MK, const at::Tensor& b_KN) {
  return at::mm(Widen(a_MK), Widen(b_KN)).to(a_MK.scalar_type());
}

void AddProduct(const at::Tensor& sum_MN, const at::Tensor& a_MK, const at::Tensor& b_KN) {
  if (a_MK.is_cpu() || a_MK.scalar_type() == at::kFloat) {
    sum_MN.addmm_(a_MK.to(at::kFloat), b_KN.to(at::kFloat));
    return;
  }
  at::Tensor out = sum_MN;
  at::addmm_out(out, sum_MN, a_MK, b_KN, at::kFloat);
}

}  // namespace muster
