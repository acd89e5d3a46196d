#include "worker/engine/comm/group.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "worker/engine/device/host_copy.h"
#include "worker/engine/kernels/memory.h"
#include "worker/engine/kernels/terms.h"

namespace muster {
namespace {

using Kind = Collective::Kind;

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

// Of int64 values on their device. It also differs from one `number` to the next.
at::Tensor HashOnDevice(const at::Tensor& values, int64_t number) {
  const at::Tensor odd_factors =
      at::arange(1, 2 * values.numel(), 2, values.options()).mul_(static_cast<int64_t>(kGoldenRatio));
  const at::Tensor mixed = at::bitwise_right_shift(values, 29).bitwise_xor_(values).mul_(odd_factors);
  return mixed.sum(0, /*keepdim=*/true).add_(static_cast<int64_t>(Mix(number)));
}

}  // namespace

Group::Group(std::vector<int> ranks, int own_rank, Timeline* timeline, Audit* audit)
    : ranks_(std::move(ranks)),
      index_(static_cast<int>(std::ranges::find(ranks_, own_rank) - ranks_.begin())),
      name_(GroupName(ranks_)),
      timeline_(timeline),
      audit_(audit) {}

void Group::Connect(Transport& transport, Monitor& monitor) {
  monitor_ = &monitor;
  sums_ = 0;
  transport_ = &transport;
  device_ = transport.device();
  if (DeviceQueue* queue = transport.queue()) monitor.Follow(queue);
  if (size() == 1) return;
  monitor.Wait(name_, monitor.Start(name_), [&] { communicator_ = transport.Connect(name_, index_, size()); });
}

std::shared_ptr<Communicator> Group::Disconnect() {
  monitor_ = nullptr;
  transport_ = nullptr;
  return std::move(communicator_);
}

at::Tensor Group::ToHost(const at::Tensor& x) {
  if (x.is_cpu() || transport_ == nullptr || transport_->queue() == nullptr) return x.cpu();
  at::Tensor host = AllocatePinned(x.numel(), x.scalar_type(), x.device()).view(x.sizes());
  host.copy_(x, /*non_blocking=*/true);
  monitor_->CatchUp();
  return host;
}

std::string Group::LinkName(int from, int to) const { return c10::str("send ", ranks_[from], ">", ranks_[to]); }

Pending Group::Run(const std::string& label, const Collective& collective) {
  TORCH_CHECK(communicator_, label, " is not connected");
  const at::Tensor &in = collective.in, &out = collective.out;
  const bool audited = audit_->logs_collectives();
  if (audited && in.defined()) audit_->Note(Audit::Way::kGave, in);
  Collective placed = collective;
  bool copied = false;
  for (at::Tensor* x : {&placed.in, &placed.out}) {
    if (!x->defined()) continue;
    // Gloo would ignore the strides and say nothing.
    TORCH_CHECK(x->is_contiguous(), "collectives take contiguous tensors");
    if (x->device() == device_) continue;
    copied = true;
    if (x == &placed.in) placed.in = ToDevice(in, device_);
    if (x == &placed.out) placed.out = out.is_same(in) ? placed.in : at::empty_like(out, out.options().device(device_));
  }
  const int64_t number = monitor_->Start(label);
  Communicator::Await await;
  const auto launch = [&] { AsInterruption(label, [&] { await = communicator_->Start(placed); }); };
  if (!device_.is_cpu() && (number == 1 || collective.kind == Kind::kAllToAll)) {
    // NCCL opens a point-to-point link at its first use, which waits for the peer.
    monitor_->Wait(label, number, launch);
  } else {
    launch();
  }
  Pending result([this, label, number, await, placed, out = collective.out, copied, audited] {
    const bool idle = label != name_ || timeline_->current() == Activity::kWaiting;
    const Timeline::Scope scope(*timeline_, idle ? Activity::kWaiting : Activity::kCommunication, label);
    AsInterruption(label, [&] {
      monitor_->Wait(label, number, await);
      if (copied) monitor_->CatchUp();
      if (!placed.out.is_same(out)) out.copy_(placed.out);
    });
    if (audited && out.defined()) audit_->Note(Audit::Way::kGot, out);
    return out;
  });
  // Copies on the transport's device must not pile up: offloaded state is larger than a GPU.
  return copied ? Pending(result.Wait()) : result;
}

Pending Group::AllReduce(const at::Tensor& x) {
  if (size() == 1) return x;
  return Run(name_, {.kind = Kind::kAllReduce, .in = x, .out = x});
}

at::Tensor Group::Sum(const at::Tensor& terms) {
  if (size() == 1) return ToHost(terms);
  at::Tensor sums = AllReduce(ToDevice(terms, device_).clone()).Wait();
  if (device_.is_cpu()) return sums;
  // A member whose NCCL kernel is aborted passes on whatever it has, and the others cannot tell. So all add up a hash
  // of their results, to which a member that has been aborted by then adds 1.
  const at::Tensor hash = HashOnDevice(sums.view(at::kLong), ++sums_);
  const at::Tensor mismatch = AllReduce(hash + transport_->aborted_on_device()).Wait() - hash * size();
  const at::Tensor both = ToHost(at::cat({sums.view(at::kLong), mismatch}));
  if (both[-1].item<int64_t>() != 0) throw Interrupted(name_ + ": a member was aborted before or during a sum");
  return both.slice(0, 0, -1).view(terms.scalar_type());
}

template <typename T>
std::vector<T> Group::Sum(const std::vector<T>& terms) {
  const at::Tensor sums = Sum(at::tensor(terms));
  return {sums.const_data_ptr<T>(), sums.const_data_ptr<T>() + sums.numel()};
}

template std::vector<int64_t> Group::Sum(const std::vector<int64_t>&);
template std::vector<double> Group::Sum(const std::vector<double>&);

Pending Group::Broadcast(const at::Tensor& x, int root) {
  if (size() == 1) return x;
  return Run(name_, {.kind = Kind::kBroadcast, .in = x, .out = x, .peer = root});
}

Pending Group::CollectTerms(const at::Tensor& x, const std::vector<int64_t>& senders) {
  const at::Tensor parts = x.unflatten(0, {size(), -1});
  if (size() == 1) return parts;
  Collective exchange{.kind = Kind::kAllToAll, .in = parts};
  int64_t terms = size();
  if (std::ranges::count(senders, 0) > 0) {
    terms = c10::sum_integers(senders);
    exchange.in = parts.narrow(0, 0, size() * senders[index_]);
    exchange.sent_rows.assign(size(), senders[index_]);
    exchange.received_rows = senders;
  }
  exchange.out = AllocateScratch(terms * (x.numel() / size()), x.options()).view(WithRows(parts, terms));
  return Run(name_, exchange);
}

Pending Group::AllReduceInOrder(const at::Tensor& x) {
  if (size() == 1) return x;
  return CollectTerms(x).Then([this, x](const at::Tensor& terms) {
    const at::Tensor part = OwnPart(x).copy_(terms[0]);
    for (int member = 1; member < size(); ++member) part.add_(terms[member]);
    return AllGather(part, x).Wait();
  });
}

Pending Group::ReduceScatter(const at::Tensor& x) {
  if (size() == 1) return x;
  // Gloo's own takes three times as long as this exchange and a local sum.
  if (device_.is_cpu()) return CollectTerms(x).Then([](const at::Tensor& terms) { return terms.sum(0); });
  return Run(name_, {.kind = Kind::kReduceScatter, .in = x, .out = x.new_empty(WithRows(x, x.size(0) / size()))});
}

Pending Group::AllGather(const at::Tensor& part, const at::Tensor& whole) {
  if (size() == 1) return whole.copy_(part);
  return Run(name_, {.kind = Kind::kAllGather, .in = part, .out = whole});
}

Pending Group::AllGather(const at::Tensor& part) {
  if (size() == 1) return part;
  return AllGather(part, part.new_empty(WithRows(part, part.size(0) * size())));
}

Pending Group::AllToAll(const at::Tensor& x, std::vector<int64_t> sent_rows, std::vector<int64_t> received_rows) {
  if (size() == 1) return x;
  const int64_t rows = received_rows.empty() ? x.size(0) : c10::sum_integers(received_rows);
  return Run(name_, {.kind = Kind::kAllToAll,
                     .in = x,
                     .out = x.new_empty(WithRows(x, rows)),
                     .sent_rows = std::move(sent_rows),
                     .received_rows = std::move(received_rows)});
}

Pending Group::Send(const at::Tensor& x, int to) {
  return Run(LinkName(index_, to), {.kind = Kind::kSend, .in = x, .peer = to});
}

Pending Group::Receive(const at::Tensor& into, int from) {
  return Run(LinkName(from, index_), {.kind = Kind::kReceive, .out = into, .peer = from});
}

}  // namespace muster
