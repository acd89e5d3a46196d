// The core's state as callers see it.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/core/state.h"

namespace muster::coordinator {

struct JobView {
  // Without incidents, which only the store has.
  v1::Job job;
  // Apart from `job` and shared, so that a large job's are copied on the reader's thread.
  std::shared_ptr<const std::vector<v1::Rank>> ranks;
};

std::shared_ptr<const std::vector<v1::Rank>> RankList(const Job& job);
// Without ranks and incidents.
v1::Job Summarize(const State& state, const Job& job);
v1::Node Summarize(const State& state, const Node& node);
absl::StatusOr<v1::Sources> ListSources(const Job& job);

}  // namespace muster::coordinator
