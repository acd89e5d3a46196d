// The one interface to collectives. Every reduction is a sum: callers divide for themselves.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "worker/engine/comm/audit.h"
#include "worker/engine/comm/monitor.h"
#include "worker/engine/comm/timeline.h"
#include "worker/engine/comm/transport.h"

namespace muster {

// A tensor that an operation in flight will give.
class Pending {
 public:
  Pending() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): a tensor is one that is there already.
  Pending(at::Tensor ready) : value_(std::move(ready)) {}
  explicit Pending(std::function<at::Tensor()> finish) : finish_(std::move(finish)) {}

  // Throws Interrupted if the operation failed. For a tensor on a GPU only the device waits, and a failure shows in
  // the next Sum or ToHost.
  at::Tensor Wait() {
    if (finish_) value_ = std::exchange(finish_, nullptr)();
    return value_;
  }

  // Runs `next` on the result, when that is waited for.
  Pending Then(std::function<at::Tensor(const at::Tensor&)> next) && {
    return Pending([first = std::move(*this), next = std::move(next)]() mutable { return next(first.Wait()); });
  }

 private:
  at::Tensor value_;
  std::function<at::Tensor()> finish_;
};

// Some ranks, of which this one is number `index()`. All members must start the same operations in the same order.
// Tensors must be contiguous, are split along dim 0, and may be on any device. A group of one communicates nothing.
class Group {
 public:
  // Waits count on `timeline`, and collectives in `audit`. Both must outlive the group.
  Group(std::vector<int> ranks, int own_rank, Timeline* timeline, Audit* audit);

  int size() const { return static_cast<int>(ranks_.size()); }
  int index() const { return index_; }
  // The same on all members, and on no other rank.
  const std::string& name() const { return name_; }
  Audit& audit() const { return *audit_; }
  at::Tensor OwnPart(const at::Tensor& whole) const { return whole.unflatten(0, {size(), -1})[index_]; }

  // Both must outlive the connection.
  void Connect(Transport& transport, Monitor& monitor);
  // Returns the communicator, whose destructor waits for its threads.
  std::shared_ptr<Communicator> Disconnect();

  // As `x.cpu()`, but an abort or a failed operation of any group ends the wait for the device. It is local.
  at::Tensor ToHost(const at::Tensor& x);

  // Of a vector of int64 or fp64 on any device, into host memory. It waits for the device once. An abort elsewhere
  // cannot spoil the result, or any operation that a member waited for before, unnoticed. So decisions may rest on it.
  at::Tensor Sum(const at::Tensor& terms);
  template <typename T>
  std::vector<T> Sum(const std::vector<T>& terms);

  // In place.
  Pending AllReduce(const at::Tensor& x);
  Pending Broadcast(const at::Tensor& x, int root);
  // This member's part of the sum.
  Pending ReduceScatter(const at::Tensor& x);
  // This member's part of each sender's `x`, along a new first dim. `senders` has 1 for those members and 0 for the
  // others, or is empty for all.
  Pending CollectTerms(const at::Tensor& x, const std::vector<int64_t>& senders = {});
  // As AllReduce, but adding in the members' order, wherever they are. Its second half starts with the wait.
  Pending AllReduceInOrder(const at::Tensor& x);
  // Into `whole`, of which `part` may be this member's own piece.
  Pending AllGather(const at::Tensor& part, const at::Tensor& whole);
  Pending AllGather(const at::Tensor& part);
  // Sends `sent_rows[i]` rows to member i. With no counts, the parts are equal.
  Pending AllToAll(const at::Tensor& x, std::vector<int64_t> sent_rows = {}, std::vector<int64_t> received_rows = {});
  // Messages between two members arrive in the order in which they were sent.
  Pending Send(const at::Tensor& x, int to);
  Pending Receive(const at::Tensor& into, int from);

 private:
  // Starts it, on copies where the transport wants another device. The result is `collective.out`.
  Pending Run(const std::string& label, const Collective& collective);
  std::string LinkName(int from, int to) const;

  std::vector<int> ranks_;
  int index_ = 0;
  std::string name_;
  std::shared_ptr<Communicator> communicator_;
  Transport* transport_ = nullptr;
  c10::Device device_ = c10::kCPU;
  Monitor* monitor_ = nullptr;
  Timeline* timeline_;
  Audit* audit_;
  int64_t sums_ = 0;
};

}  // namespace muster
