#include "coordinator/core/history.h"

#include <algorithm>
#include <iterator>

namespace muster::coordinator {

bool InKeptHistory(const JobRecord& job, const v1::SavePoint& point) {
  // Restores rise in both generation and step, so the first later one is the lowest.
  const auto later = std::ranges::upper_bound(job.restores(), point.generation(), {}, &v1::SavePoint::generation);
  return later == job.restores().end() || later->step() >= point.step();
}

void AddRestore(JobRecord& job, const v1::SavePoint& restore) {
  auto& restores = *job.mutable_restores();
  while (!restores.empty() && restores.rbegin()->step() >= restore.step()) restores.RemoveLast();
  *restores.Add() = restore;
}

bool StepRuns::Add(const v1::SavePoint& row) {
  const int64_t step = row.step();
  if (const auto after = runs_.upper_bound(step); after != runs_.begin()) {
    auto& [first, run] = *std::prev(after);
    if (step <= run.last) {
      if (run.generation >= row.generation()) return false;
      if (step < run.last) runs_[step + 1] = run;
      run.last = step - 1;
      if (first == step) runs_.erase(step);
    }
  }
  const auto after = runs_.upper_bound(step);
  if (after != runs_.begin()) {
    Run& before = std::prev(after)->second;
    if (before.last == step - 1 && before.generation == row.generation()) {
      before.last = step;
      return true;
    }
  }
  runs_[step] = {.last = step, .generation = row.generation()};
  return true;
}

void StepRuns::RollBack(const v1::SavePoint& restore) {
  for (auto& [first, run] : runs_) {
    if (run.generation < restore.generation()) run.last = std::min(run.last, restore.step());
  }
  std::erase_if(runs_, [](const auto& entry) { return entry.second.last < entry.first; });
}

int64_t StepRuns::LastMissingStep() const {
  int64_t missing = last_step();
  for (auto run = runs_.rbegin(); run != runs_.rend() && run->second.last == missing; ++run) missing = run->first - 1;
  return missing;
}

}  // namespace muster::coordinator
