// The live memory of a generation's ranks, as a source for each other. Every function and method here that takes no
// plan is collective: all ranks call it, in the same order.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "worker/engine/runtime/byte_collectives.h"
#include "worker/engine/runtime/rank_state.h"
#include "worker/engine/state/source.h"

namespace muster {

// What one rank has in memory.
struct Holding {
  // 0: nothing.
  int64_t generation = 0;
  int64_t step = 0;
  int64_t history = 0;
  int64_t awaits_reduction = 0;
  int64_t has_last_reduction = 0;
  // Hashes of the list of slices that it holds, and of those that it needs now.
  int64_t held_slices = 0;
  int64_t needed_slices = 0;

  bool IsAt(int64_t at_step, int64_t at_history) const {
    return generation > 0 && step == at_step && history == at_history;
  }
};

// Indexed by rank. `needs` is what this rank's place in the new layout takes.
std::vector<Holding> GatherHoldings(Group& world, const RankState& state, const std::vector<LiveSlice>& needs);

// Lets each rank that missed the result of the last all-reduce finish its update, if any rank saw it. Returns whether
// one did.
bool FinishInterruptedStep(Group& world, const std::vector<Holding>& holdings, RankState& state);

// Moves slices of one step from the ranks that hold them to those that lack them.
class ReplicaTransfer {
 public:
  // Tells the ranks in need what the others hold.
  ReplicaTransfer(Group& world, const std::vector<Holding>& holdings, int64_t step, int64_t history,
                  const RankState& state);

  // Takes all that other ranks can give, in place of what an earlier call took.
  void Plan(FillPlan& plan);
  // `meanwhile` runs while the slices are on their way, and is told whether this rank gives any.
  void Run(const std::vector<LiveSlice>& needs, const std::function<void(bool gives)>& meanwhile);

 private:
  void Receive(int donor, const std::vector<LiveSlice>& needs, std::vector<Pending>& transfers);

  Group& world_;
  // Empty unless this rank is at the step.
  std::vector<LiveSlice> held_;
  // By the rank that would give them.
  std::map<int, std::vector<Slice>> offers_;
  std::map<int, std::vector<Piece>> pieces_;
};

}  // namespace muster
