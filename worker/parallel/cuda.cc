// All that needs CUDA's own headers.

#include <ATen/Context.h>

#include <cstdlib>
#include <stdexcept>

#include "worker/parallel/transport.h"

#ifdef MUSTER_CUDA

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include <future>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "worker/parallel/abortable_connect.h"
#include "worker/parallel/c10d_store.h"
#include "worker/parallel/monitor.h"

namespace muster {
namespace {

class NcclTransport : public Transport {
 public:
  NcclTransport(std::shared_ptr<KeyStore> store, c10::Device device) : store_(std::move(store)), device_(device) {
    // The coordinator decides when a generation is over. LibTorch's watchdog would end the survivors instead.
    setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", /*overwrite=*/1);
    setenv("TORCH_NCCL_ENABLE_MONITORING", "0", /*overwrite=*/1);
    setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/1);
    setenv("TORCH_NCCL_PROPAGATE_ERROR", "0", /*overwrite=*/1);
    setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0", /*overwrite=*/1);
    // After an error the watchdog would sleep for a minute, holding a lock, to let others write debugging dumps.
    setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0", /*overwrite=*/1);
  }

  std::shared_ptr<c10d::Backend> Connect(const std::string& name, int index, int size) override {
    auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = kCollectiveTimeout;
    options->group_name = name;
    // LibTorch polls a non-blocking communicator under the lock that its abort needs, and without noticing an abort.
    options->config.blocking = 1;
    const auto connect = [=, device = device_, store = c10::make_intrusive<C10dStore>(store_, name)] {
      const c10::cuda::CUDAGuard guard(device);
      auto owner = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, index, size, options);
      owner->setBoundDeviceId(device);
      owner->eagerConnectSingleDevice(device);
      return std::shared_ptr<c10d::Backend>(owner.get(), [owner](c10d::Backend*) mutable { owner.reset(); });
    };
    std::shared_ptr<c10d::Backend> backend = connecting_.Run(name, connect);
    const std::lock_guard lock(mutex_);
    if (connecting_.aborted()) throw Interrupted("connecting " + name + ": the generation was aborted");
    return backends_.emplace_back(std::move(backend));
  }

  // The host waits too, and not just the stream, so that a hang is blamed on the rank that this one waits for.
  void Await(c10d::Backend& backend, c10d::Work& work) override {
    while (!work.isCompleted()) {
      if (connecting_.aborted()) throw Interrupted("the generation was aborted");
      std::this_thread::yield();
    }
    work.wait();
    if (work.exception() || backend.getError() != c10d::ErrorType::SUCCESS)
      throw std::runtime_error("NCCL reported an error");
  }

  // All at once, since one communicator's abort waits for kernels that may be queued behind another's.
  void Abort() override {
    const std::lock_guard lock(mutex_);
    connecting_.Abort();
    std::vector<std::future<void>> aborts;
    for (const auto& backend : backends_) {
      aborts.push_back(std::async(std::launch::async, [this, backend] {
        const c10::cuda::CUDAGuard guard(device_);
        backend->abort();
      }));
    }
    aborts.clear();
    backends_.clear();
  }

  c10::Device device() const override { return device_; }

 private:
  std::shared_ptr<KeyStore> store_;
  c10::Device device_;
  std::mutex mutex_;
  AbortableConnect connecting_;
  std::vector<std::shared_ptr<c10d::Backend>> backends_;
};

}  // namespace

std::unique_ptr<Transport> MakeNcclTransport(std::shared_ptr<KeyStore> store, c10::Device device) {
  return std::make_unique<NcclTransport>(std::move(store), device);
}

void UseDevice(c10::Device device, bool deterministic) {
  if (device.is_cpu()) return;
  // cuBLAS repeats its results only with a fixed workspace.
  if (deterministic) setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  at::globalContext().setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  c10::cuda::set_device(device.index());
}

GpuMemory MemoryOn(c10::Device gpu) {
  const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto allocated = c10::cuda::CUDACachingAllocator::getDeviceStats(gpu.index()).allocated_bytes[all];
  return {.bytes = allocated.current, .peak_bytes = allocated.peak};
}

int CountGpus() { return c10::cuda::device_count(); }

}  // namespace muster

#else

namespace muster {
namespace {

[[noreturn]] void RefuseCuda() {
  throw std::runtime_error("this engine was built without CUDA; build it with `./run build --cuda`");
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the CUDA build keeps the store.
std::unique_ptr<Transport> MakeNcclTransport(std::shared_ptr<KeyStore> /*store*/, c10::Device /*device*/) {
  RefuseCuda();
}

void UseDevice(c10::Device device, bool /*deterministic*/) {
  if (!device.is_cpu()) RefuseCuda();
}

GpuMemory MemoryOn(c10::Device /*gpu*/) { RefuseCuda(); }

int CountGpus() { return 0; }

}  // namespace muster

#endif
