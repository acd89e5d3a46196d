// Matrix products in any precision. A CPU without 16-bit units multiplies in fp32 and rounds the result, which is
// ten times faster than LibTorch's emulation and gives what the units would.
#pragma once

#include <ATen/core/Tensor.h>

namespace muster {

// `x` in the type that its device multiplies it in.
at::Tensor Widen(const at::Tensor& x);

at::Tensor Product(const at::Tensor& a_MK, const at::Tensor& b_KN);

// sum += a b, for an fp32 `sum`, with no temporary and no rounding to the operands' type.
void AddProduct(const at::Tensor& sum_MN, const at::Tensor& a_MK, const at::Tensor& b_KN);

}  // namespace muster
