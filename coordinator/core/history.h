// A job's kept history: the steps that no rollback has abandoned.
#pragma once

#include <cstdint>
#include <map>

#include "coordinator/core/records.pb.h"

namespace muster::coordinator {

// False if a later generation restored at a step below this one.
bool InKeptHistory(const JobRecord& job, const v1::SavePoint& point);
void AddRestore(JobRecord& job, const v1::SavePoint& restore);

// Which steps have a stored row, and of which generation. It takes memory for each generation, not for each step.
class StepRuns {
 public:
  // False, and no change, if the step has a row of this generation or a later one.
  bool Add(const v1::SavePoint& row);
  void RollBack(const v1::SavePoint& restore);

  int64_t last_step() const { return runs_.empty() ? 0 : runs_.rbegin()->second.last; }
  // The highest step below last_step() that has no row, or 0.
  int64_t LastMissingStep() const;

 private:
  struct Run {
    int64_t last = 0;
    int64_t generation = 0;
  };
  // By first step. They do not overlap.
  std::map<int64_t, Run> runs_;
};

}  // namespace muster::coordinator
