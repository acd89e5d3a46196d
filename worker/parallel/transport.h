// Makes and breaks the c10d backends of one generation.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "worker/parallel/device_queue.h"

namespace c10d {
class Backend;
class Work;
}  // namespace c10d

namespace muster {

// Where ranks meet. Its keys last for one generation. Both calls may come from any thread.
class KeyStore {
 public:
  virtual ~KeyStore() = default;
  virtual void Set(const std::string& key, const std::string& value) = 0;
  // Blocks until all are set. Throws Interrupted if the generation ends first.
  virtual std::vector<std::string> Get(const std::vector<std::string>& keys) = 0;
};

// The coordinator calls a hang long before this. It only ends a wait that nobody is left to cancel.
inline constexpr std::chrono::hours kCollectiveTimeout{24};

class Transport {
 public:
  virtual ~Transport() = default;

  // Blocks until all members of the group `name` have called it, or Abort is called.
  virtual std::shared_ptr<c10d::Backend> Connect(const std::string& name, int index, int size) = 0;

  // Runs `start`, which starts operations on this transport's backends.
  virtual void Launch(const std::function<void()>& start) { start(); }

  // Makes what this thread computes next follow the operation. With a queue, that waits and this returns at once.
  // Without, it blocks, and throws if the operation failed.
  virtual void Await(c10d::Work& work) = 0;
  virtual DeviceQueue* queue() { return nullptr; }

  // Wakes every operation on this transport's backends, for good. It may come from any thread.
  virtual void Abort() = 0;

  // Where the backends want their tensors.
  virtual c10::Device device() const = 0;
};

// Listens on `host`. Its Abort shuts down every TCP connection of the process, which must have no others.
std::unique_ptr<Transport> MakeGlooTransport(std::shared_ptr<KeyStore> store, std::string host);

// Throws in a build without CUDA.
std::unique_ptr<Transport> MakeNcclTransport(std::shared_ptr<KeyStore> store, c10::Device device);

// Makes `device` this thread's own, and sets how it computes.
void UseDevice(c10::Device device, bool deterministic);

struct GpuMemory {
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
};

// What this process's tensors take on a GPU.
GpuMemory MemoryOn(c10::Device gpu);

// The GPUs that this build can use. It starts CUDA, after which a process cannot fork.
int CountGpus();

}  // namespace muster
