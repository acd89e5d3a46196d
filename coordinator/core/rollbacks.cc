#include "coordinator/core/rollbacks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/generations.h"

namespace muster::coordinator {
namespace {

// The start is no stand-in for a checkpoint that was lost.
bool CanGoBackTo(const Job& job, int64_t step) {
  const int64_t first = job.record.rollbacks().first_checkpoint_step();
  const auto serves = [&](const v1::Checkpoint& one) { return one.step() <= step; };
  return std::ranges::any_of(UsableCheckpoints(job), serves) || first == 0 || first > step;
}

}  // namespace

std::string RollBack(State& state, Job& job, int64_t step) {
  if (!CanGoBackTo(job, step)) return absl::StrCat("no checkpoint of step ", step, " or before is left to go back to");
  DisownMemory(job);
  Rollbacks& rollbacks = *job.record.mutable_rollbacks();
  auto& points = *rollbacks.mutable_points();
  while (!points.empty() && points.rbegin()->step() >= step) points.RemoveLast();
  *points.Add() = v1::MakeSavePoint(job.generation().number(), step);
  std::erase_if(job.checkpoints, [&](const auto& entry) {
    if (entry.first.step() <= step) return false;
    if (IsStartOfAnotherJob(state, entry.second.checkpoint())) *rollbacks.add_spared() = entry.first;
    state.decision.changes.push_back({job.id(), ForgetCheckpoint{entry.first}});
    return true;
  });
  if (UsableCheckpoints(job).empty()) {
    job.record.clear_has_committed();
    rollbacks.clear_first_checkpoint_step();
  }
  state.Save(job);
  return "";
}

void StartHistoryAnew(Job& job) {
  Rollbacks& rollbacks = *job.record.mutable_rollbacks();
  rollbacks.set_start_step(LastCheckpointStep(job));
  rollbacks.set_verified_step(rollbacks.start_step());
  rollbacks.clear_replayed();
}

void BlameSpikeOnCorruption(State& state, Job& job) {
  IncidentRecord* record = job.record.mutable_rollbacks()->mutable_incident();
  for (IncidentRecord& open : *job.record.mutable_open_incidents()) {
    if (open.index() == record->index()) record = &open;
  }
  v1::Incident& incident = *record->mutable_incident();
  incident.set_cause(v1::CAUSE_CORRUPTION);
  incident.set_detail(absl::StrCat(incident.detail(), "; the replay gave other bits"));
  state.decision.changes.push_back({job.id(), *record});
}

}  // namespace muster::coordinator
