// Which layout fits the slots there are, and on which nodes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/state.h"

namespace muster::coordinator {

enum class Purpose {
  // Uses quarantined nodes as a last resort.
  kRun,
  // Takes no new slot on a quarantined node, since the job does not wait for it.
  kGrow,
  // Uses the job's slots on nodes that are leaving too, and any layout.
  kRescue,
};

struct Placement {
  v1::Device device = v1::DEVICE_CPU;
  v1::ParallelSpec layout;
  std::vector<RankAssignment> assignments;
};

// The layout that Place would choose.
std::optional<v1::ParallelSpec> LayoutThatFits(State& state, const Job& job, Purpose purpose,
                                               const JobSet& displaced = {});
// All ranks or none. The slots of `displaced` count as free.
std::optional<Placement> Place(State& state, const Job& job, Purpose purpose, const JobSet& displaced = {});
// Whether those alone have the slots for all ranks of its generation.
bool FitsOnNodesHeardSince(State& state, const Job& job, Uptime time);
// Such as "needs 4 CPU slots and can have 2; node b is lost".
std::string ExplainShortage(State& state, const Job& job);

// Two jobs with the same demand, and no slots, device or broken link so far, fit the same places. Empty for a job with
// pins, which is like no other.
std::string DemandOf(const Job& job);

bool SameLayout(const v1::ParallelSpec& a, const v1::ParallelSpec& b);

}  // namespace muster::coordinator
