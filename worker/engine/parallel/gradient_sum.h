// Sums one bucket's gradient over the data ranks in an order that follows from the job alone: by all-to-all and a local
// sum, which no transport can reorder. Fewer ranks than the job's give the same bits, by common/model/data_schedule.h.
//
// The terms of each ZeRO group are added in order, and then the groups' sums. At full size each group adds its own.
// With fewer ranks, all form one group, which keeps a sum for each logical one.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "common/model/data_schedule.h"
#include "worker/engine/parallel/mesh.h"

namespace muster {

// How a step's passes go through one bucket.
struct BucketPasses {
  // Units that add to it in each pass: two for a tied table.
  int uses = 1;
  // Of each logical rank.
  int64_t micro_batches = 1;
  // This rank does the work of the one that is so many data ranks further on.
  int rotation = 0;
};

// One for each step. Every member must make the same calls at the same points.
class GradientSum {
 public:
  // `whole` is the buffer that layers add to, unless each micro-batch has its own. `shard` takes the result.
  GradientSum(const DataGroups& holders, int zero, const BucketPasses& passes, at::Tensor whole, at::Tensor shard);

  enum class Start { kAfresh, kGoOn, kTakenOver };
  // Before each use. With kTakenOver it has filled `whole` with another rank's unfinished sum.
  Start Open();
  // Whether the present use is the last before `gradient` leaves this rank.
  bool Sends() const;
  // After each use. Returns whether it started an exchange, which holds memory until Finish.
  bool Close(const at::Tensor& gradient);
  void Finish();
  // After the last Finish. `shard` is complete once this is waited for.
  Pending SumOverReplicas();

 private:
  DataSchedule::Work WorkOf(int member) const;
  bool EndsPass() const { return term_per_use_ || (closed_ + 1) % passes_.uses == 0; }
  void AddTerms(const at::Tensor& terms, int use);
  void Conclude();

  DataGroups holders_;
  int zero_;
  BucketPasses passes_;
  at::Tensor whole_;
  at::Tensor shard_;
  // The ranks that add terms together, and how many logical ones they stand for.
  Group& members_;
  int logical_members_;
  bool term_per_use_;
  DataSchedule schedule_;
  // This rank's part of the members' sum.
  at::Tensor part_;

  int64_t closed_ = 0;
  // For each logical ZeRO group, and in it for each use that has terms of its own.
  std::vector<at::Tensor> sums_;
  std::vector<int64_t> terms_added_;
  std::optional<Pending> terms_;
  int use_of_terms_ = 0;
  Pending handover_;
  at::Tensor handed_;
  Pending spreading_;
};

}  // namespace muster
