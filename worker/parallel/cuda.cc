// All that needs CUDA's own headers.

#include <ATen/Context.h>

#include <cstdlib>
#include <stdexcept>

#include "worker/parallel/transport.h"

#ifdef MUSTER_CUDA

#include <ATen/ATen.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <future>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "worker/parallel/abortable_connect.h"
#include "worker/parallel/c10d_store.h"
#include "worker/parallel/monitor.h"

namespace muster {
namespace {

// A launch takes microseconds. One that takes this long waits for something that only the abort will end.
constexpr std::chrono::milliseconds kLaunchPatience{100};

// A number in host memory that the GPU writes. Reading it needs no call to CUDA, where even a query can block behind
// another thread's call, and would then silence the heartbeat of a rank that only waits for a peer.
class MarkCounter {
 public:
  // A process has one GPU. The counter is never freed, since a queued kernel may still write to it.
  static MarkCounter& Of(c10::Device device) {
    static auto* const counter = new MarkCounter(device);
    return *counter;
  }

  int64_t Mark() {
    on_device_.fill_(++marks_);
    return marks_;
  }

  int64_t Passed() const { return std::atomic_ref(*passed_).load(std::memory_order_acquire); }

 private:
  explicit MarkCounter(c10::Device device) {
    const c10::cuda::CUDAGuard guard(device);
    void* host = nullptr;
    void* mapped = nullptr;
    C10_CUDA_CHECK(cudaHostAlloc(&host, sizeof(int64_t), cudaHostAllocMapped));
    C10_CUDA_CHECK(cudaHostGetDevicePointer(&mapped, host, /*flags=*/0));
    passed_ = new (host) int64_t{0};
    on_device_ = at::from_blob(mapped, {1}, [](void*) {}, at::TensorOptions(device).dtype(at::kLong), device);
  }

  int64_t marks_ = 0;
  int64_t* passed_ = nullptr;
  at::Tensor on_device_;
};

void ConfigureNccl() {
  // The coordinator decides when a generation is over. LibTorch's watchdog would end the survivors instead.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", /*overwrite=*/1);
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", /*overwrite=*/1);
  setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/1);
  setenv("TORCH_NCCL_PROPAGATE_ERROR", "0", /*overwrite=*/1);
  setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0", /*overwrite=*/1);
  // After an error the watchdog would sleep for a minute, holding a lock, to let others write debugging dumps.
  setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0", /*overwrite=*/1);
  // With blocking waits there is no watchdog, and it is the watchdog that notices NCCL's errors.
  setenv("TORCH_NCCL_BLOCKING_WAIT", "0", /*overwrite=*/1);
  // Schedules and restores give all ranks one order of transfers, so running them one by one is safe.
  setenv("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0", /*overwrite=*/0);
  // Nothing would dump the flight recorder, which takes time at every launch.
  setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "0", /*overwrite=*/0);
  // Rings and trees connect with the group, where an abort can leave them behind, and not inside a step.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
  // Several groups are busy at once, and could deadlock if two GPUs began their kernels in different orders.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*overwrite=*/0);
}

class NcclTransport : public Transport, public DeviceQueue {
 public:
  NcclTransport(std::shared_ptr<KeyStore> store, c10::Device device)
      : store_(std::move(store)), device_(device), marks_(MarkCounter::Of(device)) {
    ConfigureNccl();
  }

  std::shared_ptr<c10d::Backend> Connect(const std::string& name, int index, int size) override {
    // A collective that waits for free multiprocessors behind a large product holds up all its peers.
    auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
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

  void Launch(const std::function<void()>& start) override {
    const std::lock_guard lock(launching_);
    if (connecting_.aborted()) throw Interrupted("the generation was aborted");
    start();
  }

  // LibTorch keeps the tensors until this call. Its `wait` would meet an error by aborting one communicator alone.
  void Await(c10d::Work& work) override { work.synchronize(); }

  DeviceQueue* queue() override { return this; }
  int64_t Mark() override { return marks_.Mark(); }
  int64_t Passed() const override { return marks_.Passed(); }

  void Check() override {
    // For its exception, if a kernel has faulted.
    c10::cuda::getCurrentCUDAStream(device_.index()).query();
    const std::lock_guard lock(mutex_);
    for (const auto& backend : backends_) {
      if (backend->getError() != c10d::ErrorType::SUCCESS) {
        throw Interrupted("NCCL reported an error among " + backend->getGroupUid());
      }
    }
  }

  // All at once, since one communicator's abort waits for kernels that may be queued behind another's.
  void Abort() override {
    connecting_.Abort();
    // An abort frees the communicator, which a launch must not be using.
    const std::unique_lock no_launch(launching_, kLaunchPatience);
    const std::lock_guard lock(mutex_);
    std::vector<std::future<void>> aborts;
    for (const auto& backend : backends_) {
      aborts.push_back(std::async(std::launch::async, [this, backend] {
        const c10::cuda::CUDAGuard guard(device_);
        backend->abort();
      }));
    }
    aborts.clear();
    backends_.clear();
    // No operation may touch a tensor that nobody waited for once it is freed. A fault shows again in the next call.
    const c10::cuda::CUDAGuard guard(device_);
    cudaDeviceSynchronize();
  }

  c10::Device device() const override { return device_; }

 private:
  std::shared_ptr<KeyStore> store_;
  c10::Device device_;
  MarkCounter& marks_;
  AbortableConnect connecting_;
  std::timed_mutex launching_;
  // Guards `backends_`.
  std::mutex mutex_;
  std::vector<std::shared_ptr<c10d::Backend>> backends_;
};

}  // namespace

std::unique_ptr<Transport> MakeNcclTransport(std::shared_ptr<KeyStore> store, c10::Device device) {
  return std::make_unique<NcclTransport>(std::move(store), device);
}

void UseDevice(c10::Device device, bool deterministic) {
  if (device.is_cpu()) return;
  if (deterministic) {
    // cuBLAS repeats its results only with a fixed workspace, and NCCL only if the NVLink switch does not add.
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
    setenv("NCCL_NVLS_ENABLE", "0", /*overwrite=*/0);
  }
  at::globalContext().setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  // Otherwise cuBLAS may keep the partial sums of a long product in 16 bits.
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  c10::cuda::set_device(device.index());
  // Only making a tensor would do this, and a group may connect first.
  at::globalContext().lazyInitDevice(device.type());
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
