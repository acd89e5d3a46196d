#include "worker/engine/parallel/gradient_sum.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "worker/engine/kernels/memory.h"

namespace muster {

GradientSum::GradientSum(const DataGroups& holders, int zero, const BucketPasses& passes, at::Tensor whole,
                         at::Tensor shard)
    : holders_(holders),
      zero_(zero),
      passes_(passes),
      whole_(std::move(whole)),
      shard_(std::move(shard)),
      members_(zero == 0 ? *holders.replica : *holders.shard),
      logical_members_(holders.shrunk() ? holders.logical_ranks() : members_.size()),
      term_per_use_(zero >= 2),
      schedule_(members_.size() / holders.context, logical_members_ / holders.context, passes.micro_batches,
                term_per_use_),
      part_(zero == 0 ? members_.OwnPart(shard_) : shard_),
      terms_added_(term_per_use_ ? passes.uses : 1) {
  sums_.resize(terms_added_.size() * (zero == 0 ? 1 : logical_members_ / holders.logical_shards));
}

DataSchedule::Work GradientSum::WorkOf(int member) const {
  return schedule_.At((member / holders_.context + passes_.rotation) % (members_.size() / holders_.context),
                      closed_ / passes_.uses);
}

GradientSum::Start GradientSum::Open() {
  Finish();
  if (term_per_use_) return Start::kAfresh;
  if (closed_ % passes_.uses > 0) return Start::kGoOn;
  const DataSchedule::Work work = WorkOf(members_.index());
  if (!work.takes_over) return work.index == 0 ? Start::kAfresh : Start::kGoOn;
  members_.audit().Note(Audit::Way::kGot, handed_);
  whole_.copy_(std::exchange(handed_, {}).flatten());
  return Start::kTakenOver;
}

bool GradientSum::Sends() const {
  const DataSchedule::Work work = WorkOf(members_.index());
  return EndsPass() && (work.ends_term || work.hands_over);
}

bool GradientSum::Close(const at::Tensor& gradient) {
  Audit& audit = members_.audit();
  if (Sends() && audit.sabotage) audit.sabotage(gradient);
  if (Sends()) audit.Note(Audit::Way::kGave, gradient);
  const int size = members_.size(), own = members_.index();
  std::vector<int64_t> ends(size), hands_over(size);
  for (int member = 0; member < size && EndsPass(); ++member) {
    ends[member] = WorkOf(member).ends_term ? 1 : 0;
    hands_over[member] = WorkOf(member).hands_over ? 1 : 0;
  }
  const bool any_ends = c10::sum_integers(ends) > 0, any_hands_over = c10::sum_integers(hands_over) > 0;
  const Audit::Pause pause(audit);
  if (any_ends) {
    terms_ = members_.CollectTerms(gradient, ends);
    use_of_terms_ = term_per_use_ ? static_cast<int>(closed_ % passes_.uses) : 0;
  }
  // All members take part, so that NCCL sees the operations of each in one order.
  if (any_hands_over) {
    std::vector<int64_t> sent(size), received(size);
    const int next = (own + holders_.context) % size;
    sent[(own + size - holders_.context) % size] = hands_over[own];
    received[next] = hands_over[next];
    handover_ = members_.AllToAll(gradient.unsqueeze(0).narrow(0, 0, hands_over[own]), sent, received);
  }
  ++closed_;
  return any_ends || any_hands_over;
}

void GradientSum::Finish() {
  if (at::Tensor handed = std::exchange(handover_, {}).Wait(); handed.defined() && handed.numel() > 0) {
    handed_ = std::move(handed);
  }
  if (!terms_) return;
  AddTerms(std::exchange(terms_, std::nullopt)->Wait(), use_of_terms_);
  if (terms_added_.back() == logical_members_ * (term_per_use_ ? passes_.micro_batches : 1)) Conclude();
}

void GradientSum::AddTerms(const at::Tensor& terms, int use) {
  const int64_t uses = std::ssize(terms_added_), group_size = logical_members_ / (std::ssize(sums_) / uses);
  for (const at::Tensor& term : terms.unbind()) {
    const int64_t group = terms_added_[use]++ % logical_members_ / group_size;
    at::Tensor& sum = sums_[group * uses + use];
    if (sum.defined()) {
      sum.add_(term);
      continue;
    }
    // Below ZeRO 2 the result's place is part of the buffer, which a rank with several terms still needs.
    const bool in_place = group == 0 && use == 0 && (term_per_use_ || !holders_.shrunk());
    sum = (in_place ? part_ : AllocateScratch(part_.numel(), part_.options())).copy_(term);
  }
}

void GradientSum::Conclude() {
  const size_t uses = terms_added_.size();
  for (size_t first = 0; first < sums_.size(); first += uses) {
    for (size_t use = 1; use < uses; ++use) sums_[first].add_(sums_[first + use]);
    if (first > 0) sums_[0].add_(sums_[first]);
  }
  if (!sums_[0].is_same(part_)) part_.copy_(sums_[0]);
  sums_.clear();
  const Audit::Pause pause(members_.audit());
  if (zero_ == 0 && members_.size() > 1) spreading_ = members_.AllGather(part_, shard_);
}

Pending GradientSum::SumOverReplicas() {
  TORCH_CHECK(sums_.empty(), "a gradient has had only ", closed_, " of its passes");
  return zero_ == 0 ? std::exchange(spreading_, {}) : holders_.replica->AllReduceInOrder(shard_);
}

}  // namespace muster
