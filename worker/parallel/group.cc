#include "worker/parallel/group.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "worker/kernels/memory.h"
#include "worker/kernels/random.h"
#include "worker/parallel/host_copy.h"

namespace muster {
namespace {

// Above this, Gloo gathers faster by one broadcast in place from each member than through its temporary copies.
constexpr size_t kLargeGatherBytes = size_t{1} << 20;

template <typename Options>
Options Patient() {
  Options options;
  options.timeout = kCollectiveTimeout;
  return options;
}

// Every group is an arithmetic run of ranks, so three numbers name it.
std::string GroupName(const std::vector<int>& ranks) {
  if (ranks.size() <= 3) return "ranks " + c10::Join(",", ranks);
  return c10::str("ranks ", ranks[0], ",", ranks[1], "..", ranks.back());
}

template <typename Action>
void AsInterruption(const std::string& label, const Action& action) {
  try {
    action();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::AcceleratorError&) {
    throw;
  } catch (const c10::Error& error) {
    throw Interrupted(label + ": " + error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    throw Interrupted(label + ": " + error.what());
  }
}

std::vector<int64_t> WithRows(const at::Tensor& like, int64_t rows) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return shape;
}

}  // namespace

struct Group::Operation {
  at::Tensor in;
  at::Tensor out;
  std::vector<c10::intrusive_ptr<c10d::Work>> works;

  void Broadcast(c10d::Backend& backend, const at::Tensor& x, int root) {
    std::vector<at::Tensor> tensors = {x};
    auto options = Patient<c10d::BroadcastOptions>();
    options.rootRank = root;
    works.push_back(backend.broadcast(tensors, options));
  }
};

Group::Group(std::vector<int> ranks, int own_rank, Timeline* timeline)
    : ranks_(std::move(ranks)),
      index_(static_cast<int>(std::ranges::find(ranks_, own_rank) - ranks_.begin())),
      name_(GroupName(ranks_)),
      timeline_(timeline) {}

void Group::Connect(Transport& transport, Monitor& monitor) {
  monitor_ = &monitor;
  sums_ = 0;
  transport_ = &transport;
  device_ = transport.device();
  if (DeviceQueue* queue = transport.queue()) monitor.Follow(queue);
  if (size() == 1) return;
  monitor.Wait(name_, monitor.Start(name_), [&] { backend_ = transport.Connect(name_, index_, size()); });
}

std::shared_ptr<c10d::Backend> Group::Disconnect() {
  monitor_ = nullptr;
  transport_ = nullptr;
  return std::move(backend_);
}

at::Tensor Group::ToHost(const at::Tensor& x) {
  if (monitor_ != nullptr && !x.is_cpu()) monitor_->CatchUp();
  return x.cpu();
}

std::string Group::LinkName(int from, int to) const { return c10::str("send ", ranks_[from], ">", ranks_[to]); }

Pending Group::Run(const std::string& label, const at::Tensor& in, const at::Tensor& out,
                   const std::function<void(Operation&)>& start) {
  TORCH_CHECK(backend_, label, " is not connected");
  // Gloo would ignore the strides and say nothing.
  TORCH_CHECK(in.is_contiguous() && out.is_contiguous(), "collectives take contiguous tensors");
  Operation operation{.in = ToDevice(in, device_), .out = out};
  if (out.device() != device_) {
    operation.out = out.is_same(in) ? operation.in : at::empty_like(out, out.options().device(device_));
  }
  const bool copied = (in.numel() > 0 && in.device() != device_) || out.device() != device_;
  const int64_t number = monitor_->Start(label);
  const auto launch = [&] { AsInterruption(label, [&] { transport_->Launch([&] { start(operation); }); }); };
  if (number == 1 && !device_.is_cpu()) {
    // NCCL opens a point-to-point link at its first use, which waits for the peer.
    monitor_->Wait(label, number, launch);
  } else {
    launch();
  }
  Pending result([this, label, number, operation, out, copied] {
    const bool idle = label != name_ || timeline_->current() == Activity::kWaiting;
    const Timeline::Scope scope(*timeline_, idle ? Activity::kWaiting : Activity::kCommunication, label);
    AsInterruption(label, [&] {
      monitor_->Wait(label, number, [&] {
        for (const auto& work : operation.works) transport_->Await(*work);
      });
      if (copied) monitor_->CatchUp();
      if (!operation.out.is_same(out)) out.copy_(operation.out);
    });
    return out;
  });
  // Copies on the backend's device must not pile up: offloaded state is larger than a GPU.
  return copied ? Pending(result.Wait()) : result;
}

Pending Group::AllReduce(const at::Tensor& x) {
  if (size() == 1) return x;
  return Run(name_, x, x, [&](Operation& operation) {
    std::vector<at::Tensor> tensors = {operation.out};
    operation.works.push_back(backend_->allreduce(tensors, Patient<c10d::AllreduceOptions>()));
  });
}

template <typename T>
std::vector<T> Group::Sum(const std::vector<T>& terms) {
  const at::Tensor sums = AllReduce(at::tensor(terms)).Wait();
  if (!device_.is_cpu() && size() > 1) {
    // A member whose NCCL kernel is aborted passes on whatever it has, and the others cannot tell. So all compare a
    // hash of their results, which differs from one sum to the next. A member sends it only once its device has
    // finished all earlier work with no abort.
    const std::string_view bytes(static_cast<const char*>(sums.const_data_ptr()), sums.nbytes());
    const auto mark = static_cast<int64_t>(RandomKey(++sums_, bytes) >> 20);
    if (AllReduce(at::tensor({mark})).Wait().item<int64_t>() != mark * size()) {
      throw Interrupted(name_ + ": a member was aborted during a sum");
    }
  }
  return {sums.const_data_ptr<T>(), sums.const_data_ptr<T>() + sums.numel()};
}

template std::vector<int64_t> Group::Sum(const std::vector<int64_t>&);
template std::vector<double> Group::Sum(const std::vector<double>&);

Pending Group::Broadcast(const at::Tensor& x, int root) {
  if (size() == 1) return x;
  return Run(name_, x, x, [&](Operation& operation) { operation.Broadcast(*backend_, operation.out, root); });
}

// Gloo's own reduce-scatter takes three times as long as this exchange and a local sum.
Pending Group::CollectTerms(const at::Tensor& x) {
  return Exchange(x, AllocateScratch(x.numel(), x.options()).view_as(x), {}, {})
      .Then([members = size()](const at::Tensor& terms) { return terms.unflatten(0, {members, -1}); });
}

Pending Group::ReduceScatter(const at::Tensor& x, const at::Tensor& part, Write write) {
  Pending terms = device_.is_cpu() && size() > 1
                      ? CollectTerms(x)
                      : ReduceScatter(x).Then([](const at::Tensor& sum) { return sum.unsqueeze(0); });
  return std::move(terms).Then([part, write](const at::Tensor& each) {
    write == Write::kAdd ? part.add_(each[0]) : part.copy_(each[0]);
    for (int64_t member = 1; member < each.size(0); ++member) part.add_(each[member]);
    return part;
  });
}

Pending Group::ReduceScatter(const at::Tensor& x) {
  if (size() == 1) return x;
  if (device_.is_cpu()) return CollectTerms(x).Then([](const at::Tensor& terms) { return terms.sum(0); });
  return Run(name_, x, x.new_empty(WithRows(x, x.size(0) / size())), [&](Operation& operation) {
    operation.works.push_back(
        backend_->_reduce_scatter_base(operation.out, operation.in, Patient<c10d::ReduceScatterOptions>()));
  });
}

Pending Group::AllGather(const at::Tensor& part, const at::Tensor& whole) {
  if (size() == 1) return whole.copy_(part);
  return Run(name_, part, whole, [&](Operation& operation) {
    if (!device_.is_cpu() || whole.nbytes() < kLargeGatherBytes) {
      operation.works.push_back(
          backend_->_allgather_base(operation.out, operation.in, Patient<c10d::AllgatherOptions>()));
      return;
    }
    const std::vector<at::Tensor> parts = operation.out.chunk(size());
    if (parts[index_].data_ptr() != operation.in.data_ptr()) parts[index_].copy_(operation.in);
    for (int root = 0; root < size(); ++root) operation.Broadcast(*backend_, parts[root], root);
  });
}

Pending Group::AllGather(const at::Tensor& part) {
  if (size() == 1) return part;
  return AllGather(part, part.new_empty(WithRows(part, part.size(0) * size())));
}

Pending Group::AllToAll(const at::Tensor& x, std::vector<int64_t> sent_rows, std::vector<int64_t> received_rows) {
  if (size() == 1) return x;
  const int64_t rows = received_rows.empty() ? x.size(0) : c10::sum_integers(received_rows);
  return Exchange(x, x.new_empty(WithRows(x, rows)), std::move(sent_rows), std::move(received_rows));
}

Pending Group::Exchange(const at::Tensor& x, const at::Tensor& into, std::vector<int64_t> sent_rows,
                        std::vector<int64_t> received_rows) {
  return Run(name_, x, into, [&](Operation& operation) {
    operation.works.push_back(backend_->alltoall_base(operation.out, operation.in, received_rows, sent_rows,
                                                      Patient<c10d::AllToAllOptions>()));
  });
}

Pending Group::Send(const at::Tensor& x, int to) {
  // Nothing comes back, so the result is empty.
  return Run(LinkName(index_, to), x, at::empty({0}, at::TensorOptions(device_)), [&](Operation& operation) {
    std::vector<at::Tensor> tensors = {operation.in};
    operation.works.push_back(backend_->send(tensors, to, /*tag=*/0));
  });
}

Pending Group::Receive(const at::Tensor& into, int from) {
  return Run(LinkName(from, index_), at::empty({0}), into, [&](Operation& operation) {
    std::vector<at::Tensor> tensors = {operation.out};
    operation.works.push_back(backend_->recv(tensors, from, /*tag=*/0));
  });
}

}  // namespace muster
