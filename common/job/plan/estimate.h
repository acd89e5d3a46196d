// What one layout costs in memory, traffic and time. docs/planning.md gives the formulas.
#pragma once

#include <map>
#include <vector>

#include "common/job/plan/plan.h"
#include "common/model/tuning.h"
#include "muster/v1/tool.pb.h"

namespace muster {

// The micro-batches that each data rank runs in a step.
int CountMicroBatches(const v1::JobSpec& spec, const v1::Plan::Layout& layout);

v1::Speeds NominalSpeeds(const v1::JobSpec& spec, bool gpu);

// Seconds of one rank's step.
struct StepCosts {
  double passes = 0;
  // What compute does not hide.
  double traffic = 0;
  double bubble = 0;
  double update = 0;
  double orthogonalizing = 0;

  double all() const { return passes + traffic + bubble + update + orthogonalizing; }
};

class Estimator {
 public:
  // `spec` must outlive it.
  Estimator(const v1::JobSpec& spec, const Hardware& hardware);

  // Fills in all but `parallel`, `micro_batch`, `recompute` and `relative_step_time`. Returns the slowest rank's.
  StepCosts Estimate(v1::Plan::Layout* layout);

 private:
  std::vector<int> StageLayers(const Layout& layout);

  const v1::JobSpec& spec_;
  Architecture model_;
  ModelDescription description_;
  UnitKinds units_;
  Hardware hardware_;
  std::map<int, std::vector<int>> balanced_;
};

}  // namespace muster
