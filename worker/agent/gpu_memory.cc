#include "worker/agent/gpu_memory.h"

#include <dlfcn.h>

#include <algorithm>
#include <charconv>

namespace muster::agent {

namespace {

// The driver brings NVML, so it is loaded by name and the worker also runs where there is none.
class Nvml {
 public:
  // False if the function is missing or fails.
  template <typename... Arguments>
  bool Call(const char* name, Arguments... arguments) const {
    void* const function = library_ == nullptr ? nullptr : dlsym(library_, name);
    return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  int64_t MemoryBytes(const std::string& gpu_name) const {
    unsigned index = 0;
    const bool numbered = std::from_chars(gpu_name.data(), gpu_name.data() + gpu_name.size(), index).ec == std::errc();
    void* device = nullptr;
    const bool found = numbered ? Call("nvmlDeviceGetHandleByIndex_v2", index, &device)
                                : Call("nvmlDeviceGetHandleByUUID", gpu_name.c_str(), &device);
    struct {
      uint64_t total, free, used;
    } memory{};
    return found && Call("nvmlDeviceGetMemoryInfo", device, &memory) ? memory.total : 0;
  }

 private:
  void* const library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
};

}  // namespace

int64_t SmallestGpuMemoryBytes(const std::vector<std::string>& gpu_names) {
  if (gpu_names.empty()) return 0;
  const Nvml nvml;
  if (!nvml.Call("nvmlInit_v2")) return 0;
  std::vector<int64_t> sizes;
  for (const std::string& name : gpu_names) sizes.push_back(nvml.MemoryBytes(name));
  nvml.Call("nvmlShutdown");
  return std::ranges::min(sizes);
}

}  // namespace muster::agent
