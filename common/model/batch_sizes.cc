#include "common/model/batch_sizes.h"

#include <algorithm>
#include <ranges>

namespace muster {
namespace {

constexpr int64_t kMostRows = int64_t{1} << 61;

// Of floor((slope * i + offset) / divisor) over 0 <= i < count, by Euclid's algorithm.
int64_t SumOfFloors(int64_t count, int64_t slope, int64_t offset, int64_t divisor) {
  const int64_t whole = count * (count - 1) / 2 * (slope / divisor) + count * (offset / divisor);
  const int64_t top = slope % divisor * count + offset % divisor;
  return top < divisor ? whole : whole + SumOfFloors(top / divisor, divisor, top % divisor, slope % divisor);
}

}  // namespace

int64_t BatchSizes::RowsUpTo(int64_t step) const {
  const int64_t ramped = std::clamp<int64_t>(step, 0, ramp_steps);
  const int64_t in_ramp = ramped == 0 ? 0 : ramped * ramp_from + SumOfFloors(ramped, full - ramp_from, 0, ramp_steps);
  return in_ramp + std::min(step - ramped, kMostRows / full) * full;
}

int64_t BatchSizes::StepThatUses(int64_t rows, int64_t step) const {
  const int64_t ramp_end = std::max(step, ramp_steps), before = RowsUpTo(step);
  if (const int64_t after_ramp = rows - (RowsUpTo(ramp_end) - before); after_ramp > 0) {
    return ramp_end + (after_ramp + full - 1) / full;
  }
  return *std::ranges::partition_point(std::views::iota(step, ramp_end + 1),
                                       [&](int64_t last) { return RowsUpTo(last) - before < rows; });
}

}  // namespace muster
