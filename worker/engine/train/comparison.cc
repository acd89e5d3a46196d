#include "worker/engine/train/comparison.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "worker/engine/train/live_state.h"

namespace muster {
namespace {

constexpr double kMaxRoundings = 24;

double RoundingOf(at::ScalarType type) { return type == at::kBFloat16 ? 0x1p-8 : 0x1p-11; }

void Start(const Experiment& experiment, Trainer& trainer) {
  experiment.start ? experiment.start(trainer) : FillInitialState(trainer, nullptr);
}

void RecordGradients(Trainer& trainer, double loss_scale, const std::vector<LiveSlice>& whole) {
  std::vector<LiveSlice> owned = trainer.Gradients(Trainer::Part::kOwned);
  for (LiveSlice& live : owned) live.data = live.data / loss_scale;
  CopyPieces(FillPlan(SlicesOf(whole)).Take(SlicesOf(owned)), owned, whole, trainer.mesh());
}

// Two runs that both overflow agree.
double RelativeDifference(double value, double reference) {
  if (value == reference || (!std::isfinite(value) && !std::isfinite(reference))) return 0;
  const double difference = std::abs(value - reference) / std::abs(reference);
  return std::isnan(difference) ? std::numeric_limits<double>::infinity() : difference;
}

// Plain loops, because ATen's threads would not survive the next fork.
Comparison::Gradient Measure(const std::string& name, const at::Tensor& gradient, const at::Tensor& reference) {
  Comparison::Gradient result{.name = name};
  const float* values = gradient.const_data_ptr<float>();
  const float* expected = reference.const_data_ptr<float>();
  for (int64_t i = 0; i < reference.numel(); ++i) {
    const double difference = static_cast<double>(values[i]) - expected[i];
    result.norm += static_cast<double>(expected[i]) * expected[i];
    result.difference += difference * difference;
    result.largest_element_difference = std::max(result.largest_element_difference, std::abs(difference));
  }
  result.norm = std::sqrt(result.norm);
  result.difference = std::sqrt(result.difference);
  return result;
}

// The step whose gradients `reference` holds, in fp32.
Trace ExactTrace(const Trace& reference, const Experiment& experiment) {
  if (experiment.config.compute.type == at::kFloat) return reference;
  Experiment exact = experiment;
  exact.config.compute.type = at::kFloat;
  exact.steps = 1;
  exact.start = [&](Trainer& trainer) {
    Start(experiment, trainer);
    trainer.counters().sample_cursor = reference.gradients_cursor;
  };
  return RunExperiment(exact, Layout());
}

}  // namespace

Trace RunExperiment(const Experiment& experiment, const Layout& layout) {
  Trace trace;
  std::vector<LiveSlice> whole;
  const std::vector<Parameter> parameters = LogicalParameters(experiment.config.model);
  int64_t elements = 0;
  for (const Parameter& parameter : parameters) elements += parameter.slice.flat_size;
  const at::Tensor memory = SharedZeros({elements}, at::kFloat);
  for (const Parameter& parameter : parameters) {
    elements -= parameter.slice.flat_size;
    whole.push_back({parameter.slice, memory.narrow(0, elements, parameter.slice.flat_size)});
    trace.gradients[parameter.slice.name] = whole.back().data;
  }
  const at::Tensor step_memory = SharedZeros({experiment.steps, sizeof(Trace::Step)}, at::kByte);
  const std::span steps(static_cast<Trace::Step*>(step_memory.data_ptr()), experiment.steps);

  const at::Tensor cursor = SharedZeros({}, at::kLong);
  RunLocalRanks(layout.world_size(), experiment.ranks, [&](const LocalRank& local) {
    Trainer trainer(experiment.config, layout, local.rank);
    trainer.Allocate(local.device);
    local.connect(trainer.mesh());
    Start(experiment, trainer);
    bool recorded = false;
    for (Trace::Step& step : steps) {
      if (local.rank == 0 && !recorded) cursor.fill_(trainer.counters().sample_cursor);
      trainer.ComputeGradients(experiment.rows);
      const StepResult result = trainer.Apply(trainer.AllReduceStep({}));
      if (local.rank == 0) step = {result.loss, result.grad_norm};
      if (result.overflow || result.targets == 0 || std::exchange(recorded, true)) continue;
      RecordGradients(trainer, result.loss_scale, whole);
    }
    if (const std::optional<Corruption> drift = FindDrift(trainer)) throw std::runtime_error(drift->message);
    if (!recorded) {
      throw std::runtime_error("no step gave a finite gradient; lower train.loss_scale.initial or run more steps");
    }
  });
  trace.steps.assign(steps.begin(), steps.end());
  trace.gradients_cursor = cursor.item<int64_t>();
  return trace;
}

double StepTolerance(at::ScalarType type) { return type == at::kFloat ? 1e-4 : 4 * RoundingOf(type); }

Comparison Compare(const Trace& trace, const Trace& reference, const Experiment& experiment) {
  Comparison result;
  std::vector<double> noise;
  double global_norm = 0;
  double global_noise = 0;
  double global_difference = 0;
  for (const auto& [name, exact] : ExactTrace(reference, experiment).gradients) {
    result.gradients.push_back(Measure(name, trace.gradients.at(name), exact));
    noise.push_back(Measure(name, reference.gradients.at(name), exact).difference);
    global_norm = std::hypot(global_norm, result.gradients.back().norm);
    global_noise = std::hypot(global_noise, noise.back());
    global_difference = std::hypot(global_difference, result.gradients.back().difference);
  }
  for (size_t i = 0; i < reference.steps.size(); ++i) {
    const auto& [loss, norm] = reference.steps[i];
    result.largest_loss_difference =
        std::max(result.largest_loss_difference, RelativeDifference(trace.steps[i].loss, loss));
    result.largest_norm_difference =
        std::max(result.largest_norm_difference, RelativeDifference(trace.steps[i].grad_norm, norm));
  }
  result.matches = std::max(result.largest_loss_difference, result.largest_norm_difference) <=
                   StepTolerance(experiment.config.compute.type);
  const double one_rounding = RoundingOf(experiment.config.compute.type);
  global_noise = std::min(global_noise, kMaxRoundings * one_rounding * global_norm);
  if (global_noise > 0 && global_difference > 2 * global_noise) result.matches = false;
  for (size_t i = 0; i < noise.size(); ++i) {
    Comparison::Gradient& gradient = result.gradients[i];
    // One tensor's noise may be low by chance, so it counts as at least the whole model's, in proportion.
    const double measured = std::min(noise[i], kMaxRoundings * one_rounding * (gradient.norm + global_norm / 100));
    const double rounding = std::max(measured, global_norm > 0 ? gradient.norm * global_noise / global_norm : 0);
    gradient.allowed = 1e-5 * gradient.norm + 1e-7 * global_norm + 3 * rounding;
    result.matches = result.matches && gradient.difference <= gradient.allowed;
  }
  return result;
}

}  // namespace muster
