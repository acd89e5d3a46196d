#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <new>

#include "worker/kernels/loops/loops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/loops/gemm.cc"
#include <hwy/foreach_target.h>

#include "worker/kernels/loops/vectors.h"

// A tile of the result stays in twelve registers while it sums over the depth. Its rows of `a` stay in the first cache,
// and meet a block of `b` that was laid out for the second.

HWY_BEFORE_NAMESPACE();
namespace muster::loops::HWY_NAMESPACE {
namespace {

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int kTileRows = 6;
constexpr int64_t kTileColumns = 2 * kLanes;
constexpr int64_t kBlockDepth = 512;
constexpr int64_t kBlockColumns = 128;
constexpr int64_t kBlockRows = 768;

using Quad = hn::FixedTag<float, 4>;

// Four lines of four values become four lines of `out`, `stride` apart.
HWY_INLINE void TransposeQuads(const float* x, int64_t x_stride, float* out, int64_t stride) {
  const auto line = [&](int index) HWY_ATTR { return hn::LoadU(Quad(), x + index * x_stride); };
  const auto low01 = hn::InterleaveLower(Quad(), line(0), line(1)),
             high01 = hn::InterleaveUpper(Quad(), line(0), line(1));
  const auto low23 = hn::InterleaveLower(Quad(), line(2), line(3)),
             high23 = hn::InterleaveUpper(Quad(), line(2), line(3));
  hn::StoreU(hn::ConcatLowerLower(Quad(), low23, low01), Quad(), out);
  hn::StoreU(hn::ConcatUpperUpper(Quad(), low23, low01), Quad(), out + stride);
  hn::StoreU(hn::ConcatLowerLower(Quad(), high23, high01), Quad(), out + 2 * stride);
  hn::StoreU(hn::ConcatUpperUpper(Quad(), high23, high01), Quad(), out + 3 * stride);
}

// Strips are contiguous, and have kWidth values at each depth. A last one that is narrower is filled up with zeros.
// Operands come from main memory in runs too short for the CPU to see coming, so these ask for them ahead.

// From an x whose lines run across the strips.
template <int64_t kWidth>
void PackAcross(Matrix x, int64_t depth, int64_t whole_width, float* strips) {
  constexpr int64_t kLinesAtOnce = 8;
  for (int64_t start = 0; start < depth; start += kLinesAtOnce) {
    for (int64_t first = 0; first < whole_width; first += kWidth) {
      for (int64_t p = start; p < std::min(depth, start + kLinesAtOnce); ++p) {
        hwy::Prefetch(x[p + kLinesAtOnce] + first + kWidth - 1);
        hwy::CopyBytes<kWidth * sizeof(float)>(x[p] + first, strips + first * depth + p * kWidth);
      }
    }
  }
}

// From an x whose lines run along them. It leaves the depth beyond a multiple of 4.
void PackAlong(Matrix x, int64_t depth, int64_t whole_width, float* strips) {
  for (int64_t first = 0; first < whole_width; first += kTileColumns) {
    for (int64_t p = 0; p + 4 <= depth; p += 4) {
      for (int64_t j = 0; j < kTileColumns; j += 4) {
        hwy::Prefetch(x[first + kTileColumns + j + p / 4 % 4] + p);
        TransposeQuads(x[first + j] + p, x.stride, strips + first * depth + p * kTileColumns + j, kTileColumns);
      }
    }
  }
}

// Cuts x[depth, width] into strips. Only those of kTileColumns can be cut from a transposed x.
template <int64_t kWidth>
void Pack(Matrix x, int64_t depth, int64_t width, float* strips) {
  const int64_t whole_width = width - width % kWidth;
  const int64_t packed_depth = x.transposed ? depth - depth % 4 : depth;
  (x.transposed ? PackAlong : PackAcross<kWidth>)(x, depth, whole_width, strips);
  for (int64_t first = 0; first < width; first += kWidth) {
    for (int64_t p = first < whole_width ? packed_depth : 0; p < depth; ++p) {
      for (int64_t j = 0; j < kWidth; ++j) {
        strips[first * depth + p * kWidth + j] = first + j < width ? *x.From(p, first + j).data : 0;
      }
    }
  }
}

struct Block {
  int64_t depth;
  int64_t columns;
  const float* strips;
  Write write;
  float factor;
};

// kRows rows of the result. With kPacked, `a` is a strip, and otherwise the rows where they lie.
template <int kRows, bool kPacked>
void MultiplyRows(const Block& block, Matrix a, Matrix out) {
  for (int64_t first = 0; first < block.columns; first += kTileColumns) {
    const float* b = block.strips + first * block.depth;
    std::array<Vec, 2 * kRows> sums;
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      sums[2 * i] = sums[2 * i + 1] = All(0);
      hwy::Prefetch(out[i] + first + kTileColumns - 1);
    }
#pragma GCC unroll 4
    for (int64_t p = 0; p < block.depth; ++p, b += kTileColumns) {
      const Vec left = hn::Load(Floats(), b), right = hn::Load(Floats(), b + kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const Vec x = All(kPacked ? a.data[p * kTileRows + i] : a[i][p]);
        sums[2 * i] = hn::MulAdd(x, left, sums[2 * i]);
        sums[2 * i + 1] = hn::MulAdd(x, right, sums[2 * i + 1]);
      }
    }
    const auto finish = [&](auto at, Vec sum, float* row) HWY_ATTR {
      at.Store(hn::MulAdd(sum, All(block.factor), block.write == Write::kAdd ? at(row) : All(0)), row);
    };
    if (first + kTileColumns <= block.columns) {
#pragma GCC unroll 12
      for (int i = 0; i < 2 * kRows; ++i) finish(Place<false>{first + i % 2 * kLanes}, sums[i], out[i / 2]);
    } else {
#pragma GCC unroll 12
      for (int i = 0; i < 2 * kRows; ++i) {
        const int64_t index = std::min(first + i % 2 * kLanes, block.columns);
        finish(Place<true>{index, static_cast<size_t>(block.columns - index)}, sums[i], out[i / 2]);
      }
    }
  }
}

template <bool kPacked>
constexpr std::array kMultiplyRows = {MultiplyRows<1, kPacked>, MultiplyRows<2, kPacked>, MultiplyRows<3, kPacked>,
                                      MultiplyRows<4, kPacked>, MultiplyRows<5, kPacked>, MultiplyRows<6, kPacked>};

// The size of the fewest equal parts, in whole `unit`s, that are at most `most`.
int64_t PartSize(int64_t size, int64_t most, int64_t unit) {
  return hwy::DivCeil(hwy::DivCeil(size, hwy::DivCeil(size, most)), unit) * unit;
}

}  // namespace

void TiledGemm(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix out, Write write, float factor) {
  thread_local const auto memory = hwy::AllocateAligned<float>((kBlockColumns + kBlockRows) * kBlockDepth);
  if (!memory) throw std::bad_alloc();
  float* b_strips = memory.get();
  float* a_strips = b_strips + kBlockColumns * kBlockDepth;
  const int64_t row_step = a.transposed ? PartSize(m, kBlockRows, kTileRows) : m;
  const int64_t column_step = PartSize(n, kBlockColumns, kTileColumns), depth_step = PartSize(k, kBlockDepth, 16);
  for (int64_t row = 0; row < m; row += row_step) {
    const int64_t rows = std::min(row_step, m - row);
    for (int64_t p = 0; p < k; p += depth_step) {
      const int64_t depth = std::min(depth_step, k - p);
      if (a.transposed) Pack<kTileRows>(a.From(row, p).t(), depth, rows, a_strips);
      for (int64_t column = 0; column < n; column += column_step) {
        const Block block{depth, std::min(column_step, n - column), b_strips, p == 0 ? write : Write::kAdd, factor};
        Pack<kTileColumns>(b.From(p, column), depth, block.columns, b_strips);
        for (int64_t i = 0; i < rows; i += kTileRows) {
          const int64_t last = std::min<int64_t>(kTileRows, rows - i) - 1;
          if (a.transposed) {
            kMultiplyRows<true>[last](block, {a_strips + i * depth}, out.From(row + i, column));
          } else {
            kMultiplyRows<false>[last](block, a.From(row + i, p), out.From(row + i, column));
          }
        }
      }
    }
  }
}

}  // namespace muster::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace muster::loops {

MUSTER_DISPATCH(void, TiledGemm,
                (int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix out, Write write, float factor),
                (m, n, k, a, b, out, write, factor))

}  // namespace muster::loops
#endif
