#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace muster::agent {

// The memory of the smallest of these GPUs, each named as in CUDA_VISIBLE_DEVICES. 0 if NVML is missing or cannot say.
int64_t SmallestGpuMemoryBytes(const std::vector<std::string>& gpu_names);

}  // namespace muster::agent
