// What follows silent corruption: the run goes back, and the nodes that may be at fault must prove themselves.
#pragma once

#include <string>

#include "coordinator/core/state.h"

namespace muster::coordinator {

// For FAILURE_KIND_CORRUPTION in the job's latest generation.
void UndoCorruption(State& state, Job& job, const v1::Failure& failure);
void NoteSelftest(State& state, Node& node, const v1::SelftestOutcome& outcome);

// Such as "is running `muster selftest --quick`". REQUIRES: node.suspect().
std::string DescribeSuspicion(const Node& node);

}  // namespace muster::coordinator
