#include "coordinator/core/corruption.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/incidents.h"
#include "coordinator/core/loss_spikes.h"
#include "coordinator/core/rollbacks.h"

namespace muster::coordinator {
namespace {

constexpr int kCatchesToKeepOut = 2;

// The first suspected rank of each node.
using Suspects = NodeMap<int>;

Suspects SuspectsOf(State& state, const Job& job, const v1::Failure& failure) {
  Suspects suspects;
  for (const int rank : failure.suspects()) {
    Node* node = rank >= 0 && rank < job.world_size() ? state.FindNode(job.assignment(rank).node()) : nullptr;
    if (node != nullptr) suspects.try_emplace(node, rank);
  }
  return suspects;
}

// Of nodes that disagree with no third to decide, one that did so with another node before is the culprit.
void NarrowDown(const Job& job, Suspects& suspects) {
  Suspects again = suspects;
  std::erase_if(again, [&](const auto& one) {
    return std::ranges::count(job.record.rollbacks().suspects(), one.first->name()) == 0;
  });
  if (again.size() == 1) suspects = std::move(again);
}

void SetAside(State& state, Job& job, Node& node, int slot, bool caught) {
  NodeRecord& record = node.record;
  if (caught) record.set_catches(record.catches() + 1);
  if (record.catches() >= kCatchesToKeepOut) {
    record.set_kept_out_reason("it was caught corrupting a run twice");
  } else {
    record.mutable_selftest()->set_id(static_cast<int64_t>(state.time * 1e6));
    record.mutable_selftest()->set_slot(slot);
  }
  state.Tell(job, v1::SEVERITY_WARNING, absl::StrCat("Node ", node.name(), " ", DescribeSuspicion(node)));
  state.Vacate(job, node);
  state.Save(node);
  state.ClusterChanged();
}

}  // namespace

void UndoCorruption(State& state, Job& job, const v1::Failure& failure) {
  const bool spread = failure.has_trusted_step();
  Suspects suspects = SuspectsOf(state, job, failure);
  if (spread) NarrowDown(job, suspects);
  const bool caught = !suspects.empty() && (!spread || suspects.size() == 1);
  const auto name_of = [](std::string* out, const auto& one) { *out += one.first->name(); };
  std::string detail = failure.message();
  if (!suspects.empty()) {
    absl::StrAppend(&detail,
                    caught ? "; the fault lies with node " : "; a third node is needed to judge between nodes ",
                    absl::StrJoin(suspects, " and ", name_of));
  }
  Rollbacks& rollbacks = *job.record.mutable_rollbacks();
  std::string obstacle;
  if (spread) {
    EndSpikeReplay(state, job);
    rollbacks.set_verified_step(std::max(rollbacks.verified_step(), failure.trusted_step()));
    obstacle = RollBack(state, job, rollbacks.verified_step());
    DisownMemory(job);
    rollbacks.clear_suspects();
  }
  if (!obstacle.empty())
    absl::StrAppend(&detail, "; ", obstacle, ", and `muster resume` goes on from one that may be wrong");
  const int culprit = caught ? suspects.begin()->second : -1;
  OpenIncident(state, job, MakeIncident(job, v1::CAUSE_CORRUPTION, culprit, detail), /*fatal=*/!obstacle.empty());
  for (const auto& [node, rank] : suspects) {
    if (!caught) rollbacks.add_suspects(node->name());
    SetAside(state, job, *node, job.assignment(rank).slot(), caught);
  }
}

void NoteSelftest(State& state, Node& node, const v1::SelftestOutcome& outcome) {
  if (!node.record.has_selftest() || outcome.id() != node.record.selftest().id()) return;
  node.record.clear_selftest();
  if (!outcome.failure().empty()) node.record.set_kept_out_reason("it failed its selftest: " + outcome.failure());
  state.decision.notes.push_back(
      absl::StrCat("node ", node.name(), " ", node.suspect() ? DescribeSuspicion(node) : "passed its selftest"));
  state.Save(node);
  state.Redirect(node);
  state.ClusterChanged();
}

std::string DescribeSuspicion(const Node& node) {
  const std::string& reason = node.record.kept_out_reason();
  if (reason.empty()) return "is suspected of corrupting a run, and must pass `muster selftest --quick`";
  return absl::StrCat("stays out until `muster drain --undo`, since ", reason);
}

}  // namespace muster::coordinator
