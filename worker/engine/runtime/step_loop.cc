#include "worker/engine/runtime/step_loop.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>

#include "absl/strings/str_format.h"
#include "common/base/fault_point.h"
#include "common/formats/spikes.h"
#include "spdlog/spdlog.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/runtime/best_evaluations.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/integrity.h"
#include "worker/engine/runtime/planted_corruption.h"
#include "worker/engine/runtime/profiler.h"
#include "worker/engine/runtime/rank_spikes.h"
#include "worker/engine/runtime/snapshotter.h"

namespace muster {
namespace {

using Clock = std::chrono::steady_clock;

// After the snapshotter's.
constexpr size_t kStopFlag = Snapshotter::kControlFlags;
constexpr size_t kProfileFlag = kStopFlag + 1;
constexpr std::chrono::seconds kLogPeriod{10};
constexpr std::chrono::minutes kWriterPatience{10};
constexpr std::chrono::milliseconds kWriterPollPeriod{10};

double SecondsSince(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

bool IsStop(v1::Command command) {
  return command == v1::COMMAND_STOP_TO_MEMORY || command == v1::COMMAND_STOP_TO_CHECKPOINT;
}

void AddTime(const std::array<double, kActivities>& seconds, v1::TimeSplit* split) {
  const auto* fields = split->GetReflection();
  for (size_t i = 0; i < kActivities; ++i) {
    const auto* field = v1::TimeSplit::descriptor()->FindFieldByName(kActivityNames[i]);
    fields->SetDouble(split, field, fields->GetDouble(*split, field) + seconds[i]);
  }
}

class StepLoop {
 public:
  StepLoop(WorkerLink& link, Generation& generation, RankState& state, const JobRows& rows, SnapshotMemory& memory,
           int64_t checkpoint_step)
      : link_(link),
        generation_(generation),
        spec_(generation.spec()),
        state_(state),
        trainer_(*state.trainer),
        rows_(rows),
        eval_(rows.eval),
        snapshotter_(link, generation, state, memory, checkpoint_step),
        integrity_(generation, state, rows.total_steps),
        profiler_(link, generation, trainer_.mesh()) {}

  void Run() {
    // This also keeps any rank from showing as STEPPING before all hold their state.
    std::vector<double> sums = trainer_.mesh().world().Sum(ControlFlags());
    started_ = Clock::now();
    trainer_.mesh().timeline().TakeSeconds();
    if (!finished() && sums[kStopFlag] == 0) link_.SendPhase(v1::PHASE_STEPPING);
    if (!state_.checksum.taken()) state_.checksum.Take(trainer_);
    while (true) {
      ReportStep();
      if (sums[kStopFlag] == 0 && AsksForRollback(spec_, state_.scalars)) GoBackForSpike();
      const bool stopping = finished() || sums[kStopFlag] > 0;
      profiler_.AfterStep(step(), sums[kProfileFlag], stopping);
      if (stopping) return Stop();
      const Snapshotter::Decision due = snapshotter_.Decide(step(), sums);
      Protect(IsAmongBest() && AwaitWriter() ? Snapshotter::Decision{.snapshot = true, .checkpoint = true} : due);
      sums = TakeStep();
    }
  }

 private:
  int64_t step() const { return state_.scalars.step(); }
  bool finished() const { return step() >= rows_.total_steps; }
  bool IsMultipleOf(int64_t period) const { return period > 0 && step() % period == 0; }

  std::vector<double> ControlFlags() {
    const v1::EngineDirective directive = link_.directive();
    const auto own = snapshotter_.ControlFlags(directive, SecondsSince(started_));
    std::vector<double> control_flags(own.begin(), own.end());
    control_flags.push_back(IsStop(directive.command()) ? 1 : 0);
    control_flags.push_back(profiler_.ControlFlag(directive));
    return control_flags;
  }

  // Returns the sums of the control flags.
  std::vector<double> TakeStep() {
    if (FaultPoint("step")) throw std::runtime_error("a planted error");
    integrity_.ComputeGradients(rows_.train);
    if (step() + 1 < rows_.total_steps) trainer_.ReadAhead(rows_.train);
    if (FaultPoint("gradient"))
      trainer_.Gradients(Trainer::Part::kOwned).at(0).data[0] = std::numeric_limits<float>::infinity();
    const Clock::time_point stall = Clock::now();
    snapshotter_.Finish();
    stalled_seconds_ += SecondsSince(stall);
    if (const std::optional<double> before = std::exchange(stalled_before_checkpoint_, std::nullopt)) {
      spdlog::info("step {}: the checkpoint stalled the step loop for {:.1f} ms", step(),
                   1e3 * (stalled_seconds_ - *before));
    }
    FaultPoint("reduction");
    const at::Tensor integrity_flags = integrity_.Flags();
    const StepReduction reduction = trainer_.AllReduceStep(ControlFlags(), integrity_flags);
    integrity_.BeforeUpdate(std::span(reduction.control_flags).last(StateChecksum::kFlags));
    if (FaultPoint("update")) throw Interrupted("a planted loss of the all-reduce's result");
    state_.Apply(reduction);
    integrity_.AfterUpdate();
    snapshotter_.Charge(integrity_.TakeSeconds());
    PlantCorruption(trainer_);

    const int64_t in_a_row = state_.scalars.skipped_in_a_row();
    if (state_.scalars.last_metrics().overflow() && in_a_row >= spec_.train().max_skipped_steps()) {
      GiveUpOnSpike(step(), state_.scalars.mutable_spike_watch());
      if (AsksForRollback(spec_, state_.scalars)) return reduction.control_flags;
      link_.SendRow(state_.scalars.last_metrics());
      throw FatalError(absl::StrFormat("gradients were not finite in %d steps in a row, up to step %d: %s", in_a_row,
                                       step(), trainer_.FindNonFinite()));
    }
    return reduction.control_flags;
  }

  // A replay on the same hardware would repeat the errors of a rank that always makes them, and blame the data.
  void GoBackForSpike() {
    integrity_.Check();
    if (!finished()) integrity_.Replay(rows_.train);
    throw SetbackForSpike(state_.scalars, trainer_.config().optimizer.lr);
  }

  // Also for the restored step, whose evaluation or row the failure may have cut off.
  void ReportStep() {
    v1::StepMetrics& metrics = *state_.scalars.mutable_last_metrics();
    link_.Update([&](v1::RankReport& report) {
      const double seconds = SecondsSince(started_);
      report.set_step(step());
      report.set_stepping_seconds(seconds);
      AddTime(trainer_.mesh().timeline().TakeSeconds(), report.mutable_time_split());
      report.set_busy_seconds(seconds - report.time_split().communication() - report.time_split().waiting());
      if (!generation_.device().is_cpu()) {
        const GpuMemory memory = TheAccelerator().MemoryOn(generation_.device());
        report.set_memory_bytes(memory.bytes);
        report.set_peak_memory_bytes(memory.peak_bytes);
      }
      report.set_protection_seconds(snapshotter_.cost_seconds() + stalled_seconds_);
      report.set_skipped_steps(state_.scalars.skipped_steps());
      report.set_empty_steps(state_.scalars.empty_steps());
      if (generation_.rank() == 0) ReportSpike(state_.scalars.spike_watch(), report);
    });
    if (step() == 0) return;
    if (eval_ && !metrics.has_eval_loss() && (finished() || IsMultipleOf(spec_.eval().every())))
      Evaluate(*eval_, metrics);
    link_.SendRow(metrics);
    if (metrics.overflow())
      spdlog::info("step {}: skipped, since a gradient was not finite at scale {}", step(), metrics.loss_scale());
    if (finished() || Clock::now() >= next_log_) {
      spdlog::info("step {} of {}: loss {:.4f}, norm {:.3f}", step(), rows_.total_steps, metrics.loss(),
                   metrics.grad_norm());
      next_log_ = Clock::now() + kLogPeriod;
    }
  }

  // A rank that cannot read a row goes through the collectives with padding, and then all give evaluation up.
  void Evaluate(const SampleSource& source, v1::StepMetrics& metrics) {
    std::string fault;
    SampleSource padded = source;
    padded.read = [&](int64_t row) {
      try {
        return source.read(row);
      } catch (const std::runtime_error& error) {
        if (fault.empty()) fault = error.what();
        const int64_t size = source.measure(row).tokens;
        return Row{std::vector(size, 0), std::vector(size, -1), std::vector(size, 0)};
      }
    };
    const Evaluation evaluation = trainer_.Evaluate(padded);
    if (!fault.empty()) link_.Warn("Training goes on without evaluation: data.eval: " + fault);
    if (trainer_.mesh().world().Sum<int64_t>({fault.empty() ? 0 : 1})[0] > 0) return eval_.reset();
    // The result stays with the state, so it must not come from weights that have changed.
    integrity_.Check();
    metrics.set_eval_loss(evaluation.loss);
    if (!spec_.has_dpo()) metrics.set_eval_perplexity(evaluation.perplexity());
    spdlog::info("step {}: evaluation loss {:.4f}", step(), metrics.eval_loss());
    if (spec_.has_dpo()) spdlog::info("step {}: evaluation reward accuracy {:.3f}", step(), evaluation.loss_details[1]);
  }

  // Whether this step was evaluated well enough to be kept, and has no checkpoint yet.
  bool IsAmongBest() {
    const v1::StepMetrics& metrics = state_.scalars.last_metrics();
    // The loss that came with a checkpoint may be on other data, so it is no rival.
    return metrics.has_eval_loss() && step() > snapshotter_.checkpoint_step() && best_.Add(metrics.eval_loss());
  }

  // No later step can stand in for one of the best, so it waits its turn. All ranks call it, and get the same answer.
  bool AwaitWriter() {
    const Clock::time_point start = Clock::now();
    while (true) {
      const v1::EngineDirective directive = link_.directive();
      const bool gives_up = writer_is_stuck_ || IsStop(directive.command()) || Clock::now() - start > kWriterPatience;
      const std::vector<int64_t> sums =
          trainer_.mesh().world().Sum<int64_t>({snapshotter_.WriterIsBusy(directive) ? 1 : 0, gives_up ? 1 : 0});
      if (sums[0] == 0 || sums[1] > 0) {
        stalled_seconds_ += SecondsSince(start);
        if (!std::exchange(writer_is_stuck_, sums[0] > 0) && writer_is_stuck_) {
          link_.Warn(
              "A step that checkpoint.keep_best would keep was not saved, since earlier checkpoints are still "
              "being written");
        }
        return !writer_is_stuck_;
      }
      std::this_thread::sleep_for(kWriterPollPeriod);
    }
  }

  void Protect(const Snapshotter::Decision& decision) {
    const Clock::time_point stall = Clock::now();
    if (decision.checkpoint) stalled_before_checkpoint_ = stalled_seconds_;
    if (decision.checkpoint || (step() > 0 && IsMultipleOf(spec_.recovery().drift_check_every()))) integrity_.Check();
    if (decision.snapshot) snapshotter_.Begin(decision.checkpoint, SecondsSince(started_));
    stalled_seconds_ += SecondsSince(stall);
  }

  void Save(bool checkpoint) {
    snapshotter_.Begin(checkpoint, SecondsSince(started_));
    snapshotter_.Finish();
  }

  void Stop() {
    integrity_.Check(/*thorough=*/true);
    if (finished()) {
      const std::string digest = absl::StrFormat("%016x", WeightsDigest(trainer_));
      link_.Update([&](v1::RankReport& report) { report.set_weights_digest(digest); });
    }
    const bool lacks_checkpoint = step() > snapshotter_.checkpoint_step();
    const bool checkpoint = finished() || link_.directive().command() == v1::COMMAND_STOP_TO_CHECKPOINT;
    Save(lacks_checkpoint && checkpoint);
    spdlog::info("{} after step {}", finished() ? "finished" : "stopped", step());
    link_.SendPhase(finished() ? v1::PHASE_FINISHED : v1::PHASE_STOPPED);
    if (lacks_checkpoint && !checkpoint && link_.WaitForCommand(v1::COMMAND_STOP_TO_CHECKPOINT)) Save(true);
  }

  WorkerLink& link_;
  Generation& generation_;
  const v1::JobSpec& spec_;
  RankState& state_;
  Trainer& trainer_;
  const JobRows& rows_;
  // Absent once it has failed.
  std::optional<SampleSource> eval_;
  Snapshotter snapshotter_;
  Integrity integrity_;
  Profiler profiler_;
  BestEvaluations best_{spec_.checkpoint().keep_best()};
  bool writer_is_stuck_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point next_log_;
  double stalled_seconds_ = 0;
  // Set while a checkpoint is being copied.
  std::optional<double> stalled_before_checkpoint_;
};

}  // namespace

void RunSteps(WorkerLink& link, Generation& generation, RankState& state, const JobRows& rows, SnapshotMemory& memory,
              int64_t checkpoint_step) {
  StepLoop(link, generation, state, rows, memory, checkpoint_step).Run();
}

}  // namespace muster
