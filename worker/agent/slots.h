// What the machine offers: its cores, GPUs and memory, and their division into slots.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"

namespace muster::agent {

struct Machine {
  // The logical CPUs that this process may use, by physical core, with neighbouring cores together.
  std::vector<std::vector<int>> cores;
  // Those that the engine can use: none unless it was built with CUDA.
  int gpus = 0;
  bool cuda_build = false;
  // The entries of CUDA_VISIBLE_DEVICES.
  std::vector<std::string> visible_gpus;
};

struct Slot {
  std::vector<int> cpus;
  std::optional<int> gpu;
  // That GPU as CUDA_VISIBLE_DEVICES would name it.
  std::string gpu_name;
};

struct SlotPlan {
  v1::Device device = v1::DEVICE_CPU;
  std::vector<Slot> slots;
  std::vector<int> node_cpus;
};

absl::StatusOr<Machine> ProbeMachine();

// How many of `installed` GPUs CUDA shows under this value of CUDA_VISIBLE_DEVICES.
int CountVisibleGpus(int installed, std::optional<std::string_view> visible_devices);

// Without a `device`, CUDA where there is a GPU. With 0 `slots`, one for each GPU or else for each physical core.
absl::StatusOr<SlotPlan> PlanSlots(const Machine& machine, std::optional<v1::Device> device, int slots);

// Both respect the limit of this process's control group.
int64_t TotalMemoryBytes();
int64_t AvailableMemoryBytes();

}  // namespace muster::agent
