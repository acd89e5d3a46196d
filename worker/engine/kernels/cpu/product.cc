#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/record_function.h>

#include <atomic>
#include <oneapi/dnnl/dnnl.hpp>

#include "worker/engine/kernels/cpu/cpu_kernels.h"

// Never ATen's MKL, which leaves AVX-512 unused on AMD's CPUs and has no fp32 sum of 16-bit products.

namespace muster {
namespace {

bool HasBf16Units() {
  constexpr auto kNeeded = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  static const bool has = (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNeeded) == kNeeded;
  return has;
}

// The strides of a dim of size 1 can be anything, so they are not used.
Matrix MatrixOf(const at::Tensor& x) {
  auto* data = static_cast<float*>(x.data_ptr());
  if (x.stride(1) == 1 || x.size(1) == 1) return {data, x.size(0) == 1 ? x.size(1) : x.stride(0)};
  TORCH_CHECK(x.stride(0) == 1 || x.size(0) == 1, "a product takes contiguous rows or columns");
  return {data, x.stride(1), /*transposed=*/true};
}

dnnl::memory MemoryOf(const at::Tensor& x, const dnnl::engine& engine) {
  using Type = dnnl::memory::data_type;
  const Matrix matrix = MatrixOf(x);
  const auto strides = matrix.transposed ? dnnl::memory::dims{1, matrix.stride} : dnnl::memory::dims{matrix.stride, 1};
  return {{x.sizes().vec(), x.scalar_type() == at::kFloat ? Type::f32 : Type::bf16, strides}, engine, x.data_ptr()};
}

// On AMX, oneDNN 3.13 reads each row of `a` to the end of a tile and multiplies the excess by zero, so a NaN between
// two rows would reach the result (oneDNN pull request 5603).
at::Tensor WithNothingPastItsRows(const at::Tensor& a_MK) {
  constexpr int64_t kTileDepth = 32;
  return a_MK.size(1) % kTileDepth == 0 || MatrixOf(a_MK).transposed ? a_MK : a_MK.contiguous();
}

// oneDNN keeps the code that it generates for each shape, in a cache of bounded size.
void GemmBf16(const at::Tensor& a_MK, const at::Tensor& b_KN, const at::Tensor& out_MN, Write write) {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const dnnl::memory a = MemoryOf(a_MK, engine), b = MemoryOf(b_KN, engine), out = MemoryOf(out_MN, engine);
  dnnl::post_ops after;
  if (write == Write::kAdd) after.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
  attributes.set_deterministic(true);
  dnnl::stream stream(engine);
  dnnl::matmul({engine, a.get_desc(), b.get_desc(), out.get_desc(), attributes})
      .execute(stream, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, out}});
  stream.wait();
}

// The loops' own product beats oneDNN's on a model's shapes, unless there are too few rows to repay its packing, or the
// CPU cannot fuse a multiply with an add.
bool PrefersTiles(int64_t rows) {
  constexpr int64_t kFewestRows = 6;
  static const bool fuses = at::get_cpu_capability().starts_with("AVX");
  return fuses && rows >= kFewestRows;
}

// Threads share the side of the result along which no operand is packed twice, or else the longer. They take ever
// smaller parts of it as they finish, since cores that others share run at changing speeds.
void TiledGemmOnThreads(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix out, Write write, float factor) {
  constexpr int64_t kWholeTiles = 48;
  constexpr int64_t kMinProductsAThread = 1 << 20;
  const int64_t threads =
      at::in_parallel_region() ? 1 : std::min<int64_t>(at::get_num_threads(), m * n * k / kMinProductsAThread);
  if (threads <= 1) return loops::TiledGemm(m, n, k, a, b, out, write, factor);
  const bool by_rows = m > n && (a.transposed || n < 2 * threads * kWholeTiles);
  // Each part packs the other operand anew, unless that is used where it lies.
  const bool parts_are_free = !by_rows && !a.transposed;
  const int64_t side = by_rows ? m : n, tiles = at::divup(side, kWholeTiles);
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t begin = next; begin < tiles; begin = next) {
      const int64_t taken = parts_are_free ? at::divup(tiles - begin, 2 * threads) : at::divup(tiles, threads);
      if (!next.compare_exchange_weak(begin, begin + taken)) continue;
      const int64_t first = begin * kWholeTiles, count = std::min(side - first, taken * kWholeTiles);
      by_rows ? loops::TiledGemm(count, n, k, a.From(first, 0), b, out.From(first, 0), write, factor)
              : loops::TiledGemm(m, count, k, a, b.From(0, first), out.From(0, first), write, factor);
    }
  });
}

}  // namespace

void Gemm(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix out, Write write, float factor) {
  if (PrefersTiles(m)) return TiledGemmOnThreads(m, n, k, a, b, out, write, factor);
  const dnnl::status status =
      dnnl::sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', m, n, k, factor, a.data, a.stride, b.data,
                  b.stride, write == Write::kAdd ? 1 : 0, out.data, out.stride);
  if (status == dnnl::status::out_of_memory) throw std::bad_alloc();
  TORCH_CHECK(status == dnnl::status::success, "oneDNN refused a product of ", m, " x ", k, " x ", n);
}

void CpuKernels::Gemm(const at::Tensor& a_MK, const at::Tensor& b_KN, const at::Tensor& out_MN, Write write) const {
  RECORD_USER_SCOPE("Gemm");
  if (a_MK.numel() == 0 || b_KN.numel() == 0) return Kernels::Gemm(a_MK, b_KN, out_MN, write);
  if (a_MK.scalar_type() == at::kBFloat16 && HasBf16Units()) {
    return GemmBf16(WithNothingPastItsRows(a_MK), b_KN, out_MN, write);
  }
  // Products of 16-bit values are exact in fp32, so widening gives what the units would.
  const at::Tensor a = a_MK.to(at::kFloat);
  const at::Tensor b = b_KN.to(at::kFloat);
  const bool wide = write == Write::kAdd || out_MN.scalar_type() == at::kFloat;
  const at::Tensor out = wide ? out_MN.to(at::kFloat) : at::empty(out_MN.sizes(), at::kFloat);
  muster::Gemm(a.size(0), b.size(1), a.size(1), MatrixOf(a), MatrixOf(b), MatrixOf(out), write);
  if (!out.is_same(out_MN)) out_MN.copy_(out);
}

}  // namespace muster
