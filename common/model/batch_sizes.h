// How many rows each step has.
#pragma once

#include <cstdint>

namespace muster {

// `step` counts the steps that are finished.
struct BatchSizes {
  int64_t full = 0;
  // The first step has `ramp_from` rows, and the one after `ramp_steps` steps is the first to be full.
  int64_t ramp_from = 0;
  int64_t ramp_steps = 0;

  int64_t RowsAfter(int64_t step) const {
    return step >= ramp_steps ? full : ramp_from + (full - ramp_from) * step / ramp_steps;
  }
  // Of all the steps so far. It stops growing far above any run's length, so that it never overflows.
  int64_t RowsUpTo(int64_t step) const;
  // The first step, from `step` on, by which `rows` more have been used.
  int64_t StepThatUses(int64_t rows, int64_t step) const;

  bool operator==(const BatchSizes&) const = default;
};

}  // namespace muster
