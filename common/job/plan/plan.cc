#include "common/job/plan/plan.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/formats/lora_targets.h"
#include "common/job/check.h"
#include "common/job/plan/estimate.h"
#include "common/job/resolve_model.h"

namespace muster {
namespace {

using Candidate = v1::Plan::Layout;

constexpr int kLargestMicroBatch = 16;
constexpr int kMaxStages = 128;
constexpr int kMaxContext = 1024;
// Of a row, on each context rank. Fewer are better shared out by rows.
constexpr int kFewestContextTokens = 512;

double Gibibytes(int64_t bytes) { return static_cast<double>(bytes) / 0x1p30; }

Candidate GivenLayout(const v1::JobSpec& spec) {
  Candidate given;
  *given.mutable_parallel() = spec.parallel();
  given.set_micro_batch(spec.train().micro_batch());
  given.set_recompute(spec.train().recompute());
  return given;
}

void AddOuterDegrees(const v1::JobSpec& spec, v1::ParallelSpec degrees, int64_t groups,
                     std::vector<v1::ParallelSpec>& all) {
  const v1::ModelSpec& model = spec.model();
  for (int pipeline = 1; pipeline <= std::min<int64_t>({model.layers(), groups, kMaxStages}); ++pipeline) {
    degrees.set_pipeline(pipeline);
    degrees.set_data(static_cast<int>(std::min<int64_t>(groups / pipeline, spec.train().global_batch())));
    const int replicas = degrees.data() * degrees.context();
    for (int expert = 1; expert <= std::min(replicas, std::max(model.moe().experts(), 1)); ++expert) {
      degrees.set_expert(expert);
      if (replicas % expert == 0 && model.moe().experts() % expert == 0) all.push_back(degrees);
    }
  }
}

// Tensor groups stay inside a node, and the data axis takes the slots that are left.
std::vector<v1::ParallelSpec> Degrees(const v1::JobSpec& spec, const Hardware& hardware) {
  const v1::ModelSpec& model = spec.model();
  const int64_t slots = std::min<int64_t>(int64_t{hardware.nodes} * hardware.slots_per_node, 65536);
  std::vector<v1::ParallelSpec> all;
  v1::JobSpec trial = spec;
  v1::ParallelSpec& parallel = *trial.mutable_parallel() = SingleRankLayout();
  for (int tensor = 1; tensor <= std::min(hardware.slots_per_node, model.heads()); ++tensor) {
    parallel.set_tensor(tensor);
    parallel.set_sequence(tensor > 1 && spec.data().seq_len() % tensor == 0);
    Diagnostics diagnostics;
    CheckJob(trial, &diagnostics);
    const auto is_about_layout = [](const Diagnostics::Fault& fault) {
      return (fault.key + fault.message).find("parallel.") != std::string::npos;
    };
    if (hardware.slots_per_node % tensor != 0 || std::ranges::any_of(diagnostics.list(), is_about_layout)) continue;
    const int64_t most_context =
        std::min<int64_t>({slots / tensor, spec.data().seq_len() / kFewestContextTokens, kMaxContext});
    for (int context = 1; context == 1 || context <= most_context; context *= 2) {
      v1::ParallelSpec inner = parallel;
      inner.set_context(context);
      AddOuterDegrees(spec, inner, slots / tensor / context, all);
    }
  }
  return all;
}

// The simplest come first, so that they win a tie.
std::vector<Candidate> Settings(const v1::JobSpec& spec, const v1::ParallelSpec& degrees, bool gpu) {
  std::vector<v1::Schedule> schedules = {v1::SCHEDULE_1F1B};
  if (degrees.pipeline() > 1) schedules.push_back(v1::SCHEDULE_ZERO_BUBBLE);
  if (degrees.pipeline() > 1 && spec.model().layers() >= 2 * degrees.pipeline())
    schedules.push_back(v1::SCHEDULE_INTERLEAVED);
  std::vector<Candidate> all;
  for (const v1::Schedule schedule : schedules) {
    for (int zero = 0; zero <= (degrees.data() * degrees.context() > 1 ? 3 : 0); ++zero) {
      for (int offload = 0; offload <= (gpu ? 1 : 0); ++offload) {
        Candidate& candidate = all.emplace_back();
        *candidate.mutable_parallel() = degrees;
        candidate.mutable_parallel()->set_schedule(schedule);
        candidate.mutable_parallel()->set_zero(zero);
        candidate.mutable_parallel()->set_offload(offload != 0);
      }
    }
  }
  return all;
}

std::optional<Candidate> FastestThatFits(const v1::JobSpec& spec, const v1::ParallelSpec& degrees, bool gpu,
                                         Estimator& estimator) {
  std::optional<Candidate> best;
  const int rows = (spec.train().global_batch() + degrees.data() - 1) / degrees.data();
  for (Candidate& candidate : Settings(spec, degrees, gpu)) {
    for (int micro_batch = 1; micro_batch <= std::min(rows, kLargestMicroBatch); micro_batch *= 2) {
      candidate.set_micro_batch(micro_batch);
      for (const v1::Recompute recompute : {v1::RECOMPUTE_NONE, v1::RECOMPUTE_SELECTIVE, v1::RECOMPUTE_FULL}) {
        candidate.set_recompute(recompute);
        estimator.Estimate(&candidate);
        if (candidate.fits()) break;
      }
      if (!candidate.fits()) break;
      if (!best || candidate.step_seconds() < best->step_seconds()) best = candidate;
    }
  }
  return best;
}

}  // namespace

v1::Plan MakePlan(const v1::JobSpec& spec, const Hardware& hardware) {
  v1::Plan plan;
  plan.set_parameters(CountParameters(spec.model()));
  const Architecture model = TunedArchitecture(spec);
  const double with_one_moment = spec.optimizer().type() == v1::OPTIMIZER_TYPE_MUON ? CountTrainedMatrices(model) : 0;
  plan.set_checkpoint_bytes(12 * static_cast<int64_t>(CountTrained(model)) - 4 * static_cast<int64_t>(with_one_moment));
  *plan.mutable_speeds() = hardware.speeds.value_or(NominalSpeeds(spec, hardware.gpu));
  plan.set_calibrated(hardware.speeds.has_value());
  Estimator estimator(spec, hardware);
  *plan.mutable_given() = GivenLayout(spec);
  estimator.Estimate(plan.mutable_given());
  std::vector<Candidate> fitting;
  for (const v1::ParallelSpec& degrees : Degrees(spec, hardware)) {
    if (auto best = FastestThatFits(spec, degrees, hardware.gpu, estimator)) fitting.push_back(*std::move(best));
  }
  std::ranges::stable_sort(fitting, {}, &Candidate::step_seconds);
  plan.mutable_layouts()->Assign(fitting.begin(), fitting.end());
  const double unit = (fitting.empty() ? plan.given() : fitting.front()).step_seconds();
  for (Candidate& layout : *plan.mutable_layouts()) layout.set_relative_step_time(layout.step_seconds() / unit);
  plan.mutable_given()->set_relative_step_time(plan.given().step_seconds() / unit);
  return plan;
}

absl::StatusOr<v1::JobSpec> ChooseLayout(const v1::JobSpec& spec, const Hardware& hardware) {
  const v1::Plan plan = MakePlan(spec, hardware);
  if (plan.layouts().empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "parallel: auto finds no layout that fits %d nodes of %d slots with %.1f GiB each; add nodes, or lower "
        "data.seq_len or the model's size",
        hardware.nodes, hardware.slots_per_node, Gibibytes(hardware.slot_memory_bytes)));
  }
  const Candidate& best = plan.layouts(0);
  v1::JobSpec chosen = spec;
  *chosen.mutable_parallel() = best.parallel();
  if (spec.parallel().has_min_data()) {
    chosen.mutable_parallel()->set_min_data(std::min(spec.parallel().min_data(), best.parallel().data()));
  }
  chosen.mutable_train()->set_micro_batch(best.micro_batch());
  chosen.mutable_train()->set_recompute(best.recompute());
  return chosen;
}

// With two stages on a rank, `interleaved` idles longer than `zero_bubble` and keeps more than `1f1b`.
v1::Schedule ChooseSchedule(const v1::JobSpec& spec, const Hardware& hardware) {
  Estimator estimator(spec, hardware);
  Candidate lean = GivenLayout(spec), busy = lean;
  lean.mutable_parallel()->set_schedule(v1::SCHEDULE_1F1B);
  busy.mutable_parallel()->set_schedule(v1::SCHEDULE_ZERO_BUBBLE);
  estimator.Estimate(&lean);
  estimator.Estimate(&busy);
  return (busy.fits() && busy.step_seconds() < lean.step_seconds() ? busy : lean).parallel().schedule();
}

std::optional<std::string> WarnIfTooLarge(const v1::JobSpec& spec, const Hardware& hardware) {
  if (!spec.command().empty() || hardware.slot_memory_bytes <= 0) return std::nullopt;
  Candidate given = GivenLayout(spec);
  Estimator(spec, hardware).Estimate(&given);
  if (given.fits()) return std::nullopt;
  const v1::Plan::Memory& memory = given.memory_bytes();
  return absl::StrFormat(
      "the job may not fit: a rank needs about %.1f GiB and a slot has %.1f GiB; `muster plan` lists layouts that fit",
      Gibibytes(memory.total() + (hardware.gpu ? 0 : memory.snapshots())), Gibibytes(hardware.slot_memory_bytes));
}

}  // namespace muster
