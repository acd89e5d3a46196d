// Limits that more than one part enforces. docs/limits.md lists all of them.
#pragma once

#include <cstdint>

namespace muster {

inline constexpr int64_t kMaxWorldSize = 65536;
inline constexpr int kMaxSlotsOnANode = 4096;
inline constexpr int kMaxJobsAtOnce = 1000;
// The format's own limit, without the length field.
inline constexpr int64_t kLongestSafetensorsHeader = 100'000'000;

}  // namespace muster
