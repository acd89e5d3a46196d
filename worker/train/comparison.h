// Trains a few steps in a layout and in one process, and measures how far apart they come out.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "worker/train/local_ranks.h"
#include "worker/train/trainer.h"

namespace muster {

struct Experiment {
  TrainConfig config;
  RowSource rows;
  int steps = 3;
  // Fills a rank's state. Default: the seeded initialiser.
  std::function<void(Trainer&)> start;
  LocalRanksOptions ranks;
};

struct Trace {
  struct Step {
    double loss = 0;
    double grad_norm = 0;
  };

  std::vector<Step> steps;
  // Whole and unscaled, of the first step that did not overflow, which is the last with weights that no update has
  // moved.
  std::map<std::string, at::Tensor> gradients;
};

// Throws if the copies of any weight differ afterwards.
Trace RunExperiment(const Experiment& experiment, const Layout& layout);

// What counts as a match. A gradient may differ by `gradient` times its own norm plus `floor` times the global norm.
struct Tolerance {
  double gradient = 0;
  double floor = 0;
  // Relative, on each step's loss and norm.
  double step = 0;
};

Tolerance ToleranceFor(at::ScalarType type);

struct Comparison {
  struct Gradient {
    std::string name;
    double norm = 0;
    double difference = 0;
    double largest_element_difference = 0;
    double allowed = 0;
  };

  std::vector<Gradient> gradients;
  double largest_loss_difference = 0;
  double largest_norm_difference = 0;
  bool matches = false;
};

Comparison Compare(const Trace& trace, const Trace& reference, const Tolerance& tolerance);

}  // namespace muster
