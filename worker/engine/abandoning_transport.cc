#include "worker/engine/abandoning_transport.h"

#include <chrono>
#include <exception>
#include <future>
#include <mutex>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "spdlog/spdlog.h"
#include "worker/parallel/monitor.h"

namespace muster {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// With its sockets shut, an operation that is awake ends at once. One that has not by now touches no tensor again.
constexpr std::chrono::seconds kBackendStopLimit{1};

// The operations that a thread is blocked on.
struct Waits {
  std::mutex mutex;
  std::set<c10d::Work*> works;
  bool aborted = false;
};

class AbandonableWork : public c10d::Work {
 public:
  AbandonableWork(WorkPtr work, std::shared_ptr<Waits> waits) : work_(std::move(work)), waits_(std::move(waits)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    {
      const std::lock_guard lock(waits_->mutex);
      if (waits_->aborted) throw Interrupted("the generation was aborted");
      waits_->works.insert(this);
    }
    const absl::Cleanup forget = [&] {
      const std::lock_guard lock(waits_->mutex);
      waits_->works.erase(this);
    };
    if (!work_->wait(timeout)) throw Interrupted("the generation was aborted");
    return true;
  }

  // Gloo can abort a send or a receive. A collective can only be declared failed, by a call that is protected.
  void abort() override {
    if (c10d::isP2POp(work_->retrieveOpType())) return work_->abort();
    (*work_.*&AbandonableWork::finish)(std::make_exception_ptr(Interrupted("the generation was aborted")));
  }

 private:
  WorkPtr work_;
  std::shared_ptr<Waits> waits_;
};

// Has the operations that Group uses on a CPU. c10d::Backend refuses any other by name.
class AbandonableBackend : public c10d::Backend {
 public:
  AbandonableBackend(std::shared_ptr<c10d::Backend> gloo, std::shared_ptr<Waits> waits)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)), waits_(std::move(waits)) {}

  ~AbandonableBackend() override {
    std::packaged_task<void()> stop([gloo = std::move(gloo_)]() mutable { gloo.reset(); });
    const std::future<void> stopped = stop.get_future();
    std::thread(std::move(stop)).detach();
    if (stopped.wait_for(kBackendStopLimit) == std::future_status::timeout) {
      spdlog::warn("a collective did not notice the abort, and is left behind");
    }
  }

  const std::string getBackendName() const override { return gloo_->getBackendName(); }

  WorkPtr broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return Wrap(gloo_->broadcast(tensors, options));
  }
  WorkPtr allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return Wrap(gloo_->allreduce(tensors, options));
  }
  WorkPtr _allgather_base(at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions& options) override {
    return Wrap(gloo_->_allgather_base(out, in, options));
  }
  WorkPtr alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_rows, std::vector<int64_t>& in_rows,
                        const c10d::AllToAllOptions& options) override {
    return Wrap(gloo_->alltoall_base(out, in, out_rows, in_rows, options));
  }
  WorkPtr send(std::vector<at::Tensor>& tensors, int to, int tag) override {
    return Wrap(gloo_->send(tensors, to, tag));
  }
  WorkPtr recv(std::vector<at::Tensor>& tensors, int from, int tag) override {
    return Wrap(gloo_->recv(tensors, from, tag));
  }

 private:
  WorkPtr Wrap(WorkPtr work) const { return c10::make_intrusive<AbandonableWork>(std::move(work), waits_); }

  std::shared_ptr<c10d::Backend> gloo_;
  std::shared_ptr<Waits> waits_;
};

class AbandoningTransport : public Transport {
 public:
  explicit AbandoningTransport(std::unique_ptr<Transport> gloo) : gloo_(std::move(gloo)) {}

  std::shared_ptr<c10d::Backend> Connect(const std::string& name, int index, int size) override {
    return std::make_shared<AbandonableBackend>(gloo_->Connect(name, index, size), waits_);
  }

  void Abort() override {
    gloo_->Abort();
    const std::lock_guard lock(waits_->mutex);
    waits_->aborted = true;
    for (c10d::Work* work : waits_->works) work->abort();
  }

  c10::Device device() const override { return gloo_->device(); }

 private:
  std::unique_ptr<Transport> gloo_;
  std::shared_ptr<Waits> waits_ = std::make_shared<Waits>();
};

}  // namespace

std::unique_ptr<Transport> AbandonStuckOperations(std::unique_ptr<Transport> gloo) {
  return std::make_unique<AbandoningTransport>(std::move(gloo));
}

}  // namespace muster
