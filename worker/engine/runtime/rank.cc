#include "worker/engine/runtime/rank.h"

#include <ATen/Parallel.h>

#include <cstdlib>
#include <limits>
#include <memory>

#include "common/base/fault_point.h"
#include "common/base/json.h"
#include "spdlog/spdlog.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/kernels/memory.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/first_state.h"
#include "worker/engine/runtime/job_config.h"
#include "worker/engine/runtime/job_inputs.h"
#include "worker/engine/runtime/restore.h"
#include "worker/engine/runtime/run_length.h"
#include "worker/engine/runtime/step_loop.h"
#include "worker/engine/runtime/worker_link.h"

namespace muster {
namespace {

class Rank {
 public:
  explicit Rank(WorkerLink& link) : link_(link), inputs_(link) {}

  void Serve(Generation& generation) {
    try {
      Train(generation);
    } catch (const Interrupted& error) {
      if (generation.monitor().aborted()) {
        spdlog::info("generation {} was aborted", generation.number());
        link_.SendPhase(v1::PHASE_ABORTED);
      } else {
        Fail(v1::FAILURE_KIND_COLLECTIVE, error.what());
        // Wakes the ranks that wait for this one, before the coordinator can.
        generation.Abort();
      }
    } catch (const Setback& setback) {
      Suffer(setback.failure, generation);
    } catch (const FatalError& error) {
      Fail(v1::FAILURE_KIND_FATAL, error.what());
    } catch (const StorageError& error) {
      Fail(v1::FAILURE_KIND_STORAGE, error.what());
    } catch (const c10::AcceleratorError& error) {
      // A CUDA context does not recover from most errors, so a standby takes over.
      spdlog::error("{}", error.what_without_backtrace());
      std::_Exit(EXIT_FAILURE);
    } catch (const c10::OutOfMemoryError& error) {
      Fail(v1::FAILURE_KIND_OUT_OF_MEMORY, error.what_without_backtrace());
    } catch (const std::bad_alloc&) {
      Fail(v1::FAILURE_KIND_OUT_OF_MEMORY, "the system refused an allocation");
    } catch (const c10::Error& error) {
      Fail(v1::FAILURE_KIND_ERROR, error.what_without_backtrace());
    } catch (const std::exception& error) {
      Fail(v1::FAILURE_KIND_ERROR, error.what());
    }
    // Until then the connections stay, since a slower rank may still be reading the last collective.
    if (!generation.monitor().aborted()) link_.WaitForAbort();
    generation.Abort();
    inputs_.StopHashing();
    for (Trainer* trainer : {state_.trainer.get(), next_trainer_.get()}) {
      if (trainer == nullptr) continue;
      trainer->mesh().Disconnect();
      trainer->DropPending();
    }
    next_trainer_.reset();
  }

 private:
  void Fail(const v1::Failure& failure) {
    spdlog::log(failure.kind() == v1::FAILURE_KIND_COLLECTIVE ? spdlog::level::warn : spdlog::level::err, "{}",
                failure.message());
    link_.Update([&](v1::RankReport& report) { *report.mutable_failure() = failure; });
    link_.SendPhase(v1::PHASE_FAILED);
  }

  void Fail(v1::FailureKind kind, const std::string& message) {
    v1::Failure failure;
    failure.set_kind(kind);
    failure.set_message(message);
    Fail(failure);
  }

  void Suffer(const v1::Failure& failure, const Generation& generation) {
    const bool spread = failure.kind() == v1::FAILURE_KIND_CORRUPTION && failure.has_trusted_step();
    if (spread || std::ranges::count(failure.suspects(), generation.rank()) > 0) state_.generation = 0;
    if (spread) {
      unheeded_ = {generation.number(), failure};
      unheeded_->second.clear_suspects();
    }
    Fail(failure);
  }

  // Another failure may have ended that generation before the coordinator heard of this one.
  void RepeatUnheededCorruption(const Generation& generation) {
    const auto found = std::exchange(unheeded_, std::nullopt);
    if (found && generation.assignment().oldest_usable_generation() <= found->first) throw Setback(found->second);
  }

  void Train(Generation& generation) {
    const v1::JobSpec& spec = generation.spec();
    link_.SendPhase(v1::PHASE_PREPARING);
    RepeatUnheededCorruption(generation);
    for (const auto& [name, value] : generation.assignment().env())
      setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
    at::set_num_threads(spec.resources().threads_per_rank());
    generation.Confine();
    UseDevice(generation.device(), spec.train().deterministic());
    if (state_.generation < generation.assignment().oldest_usable_generation()) state_.generation = 0;
    if (state_.trainer && FrozenWeightsDiffer(*state_.trainer)) state_.trainer->frozen_digest().reset();
    Trainer& trainer = TrainerFor(generation);

    link_.SendPhase(v1::PHASE_CONNECTING);
    FaultPoint("connect");
    trainer.mesh().Connect(generation.OpenTransport(), generation.monitor());
    std::optional<JobRows> unread = RowsIfOnlySaving(trainer.mesh().world());
    JobRows rows = unread ? *unread : inputs_.Open(generation, trainer.mesh().world());
    link_.SendPhase(v1::PHASE_RESTORING);
    std::string base_checksum = unread ? "" : LoadBase(spec, trainer);
    Restored restored = Restore(link_, generation, state_, trainer);
    // With nothing to save, the run is at its start, which the inputs are part of.
    if (unread && restored.from == v1::RESTORED_FROM_START) {
      rows = inputs_.Open(generation, trainer.mesh().world());
      base_checksum = LoadBase(spec, trainer);
      unread.reset();
    }
    if (!unread) {
      ConfirmBase(spec, base_checksum, &restored.scalars);
      inputs_.Confirm(generation, trainer, restored);
      if (spec.has_dpo()) PrepareReference(generation, trainer, restored, rows);
    }
    rows.total_steps = std::numeric_limits<int64_t>::max();
    if (rows.length || spec.train().has_steps()) {
      trainer.SetLrSchedule(SettleLength(spec, rows.length, &restored.scalars));
      rows.total_steps = restored.scalars.total_steps();
      link_.Update([&](v1::RankReport& report) { report.set_total_steps(rows.total_steps); });
    }
    Adopt(restored, generation);
    RunSteps(link_, generation, state_, rows, snapshot_memory_, restored.checkpoint_step);
  }

  // The first weights take the place of the state while they score what the run has not needed so far.
  void PrepareReference(Generation& generation, Trainer& trainer, Restored& restored, JobRows& rows) {
    const bool at_start = restored.from == v1::RESTORED_FROM_START && !generation.spec().has_fork_from();
    const bool scored = inputs_.AddReference(generation, trainer, restored.scalars, rows, [&] {
      if (at_start) return;
      state_.generation = 0;
      FillFirstWeights(generation.spec(), trainer);
    });
    if (!scored || at_start) return;
    const v1::TrainerState confirmed = restored.scalars;
    restored = Restore(link_, generation, state_, trainer);
    restored.scalars.set_data_fingerprint(confirmed.data_fingerprint());
    // It may now be at an earlier step.
    PrepareReference(generation, trainer, restored, rows);
  }

  // A generation that is to stop takes no step, so it saves whether or not the data can be read. All ranks call it.
  std::optional<JobRows> RowsIfOnlySaving(Group& world) {
    const bool stops = link_.directive().command() == v1::COMMAND_STOP_TO_CHECKPOINT;
    const int64_t samples = inputs_.samples().value_or(0);
    const std::vector<int64_t> sums = world.Sum<int64_t>({stops ? 1 : 0, samples > 0 ? 1 : 0, samples});
    if (sums[0] == 0) return std::nullopt;
    JobRows rows;
    if (sums[1] > 0) rows.length = sums[2] / sums[1];
    return rows;
  }

  // In an unchanged place the state stays where it is. Otherwise it is kept beside the new one, as a source.
  Trainer& TrainerFor(Generation& generation) {
    const Layout layout = ToLayout(generation.spec().parallel());
    if (state_.trainer && state_.trainer->mesh().layout() == layout &&
        state_.trainer->mesh().rank() == generation.rank()) {
      return *state_.trainer;
    }
    if (state_.generation == 0) state_.trainer.reset();
    try {
      MakeNextTrainer(generation, layout);
    } catch (const c10::OutOfMemoryError&) {
      // The device cannot hold both, so a snapshot or a checkpoint serves.
      next_trainer_.reset();
      state_ = {};
      MakeNextTrainer(generation, layout);
    }
    return *next_trainer_;
  }

  void MakeNextTrainer(Generation& generation, const Layout& layout) {
    // Its schedule is set once the state is restored.
    next_trainer_ =
        std::make_unique<Trainer>(ToTrainConfig(generation.spec(), /*total_steps=*/1), layout, generation.rank());
    const size_t before = BytesOfZerosSoFar();
    next_trainer_->Allocate(generation.device());
    state_bytes_ = static_cast<int64_t>(BytesOfZerosSoFar() - before);
    PrepareZeros(0);
  }

  void Adopt(const Restored& restored, Generation& generation) {
    if (state_.generation == 0) state_.step_ended = std::chrono::steady_clock::now();
    if (state_.generation == 0 || next_trainer_) state_.checksum = {};
    if (next_trainer_) state_.trainer = std::move(next_trainer_);
    state_.scalars = restored.scalars;
    state_.spike_steps = generation.spec().recovery().spike_steps();
    state_.trainer->counters() = ToCounters(restored.scalars);
    // A run that goes on without scaling must not keep the scale that it had.
    const LossScaling& scaling = state_.trainer->config().optimizer.scaling;
    if (scaling.factor == 1) state_.trainer->counters().loss_scale.value = scaling.initial;
    state_.trainer->StateChanged();
    state_.generation = generation.number();
    link_.Update([&](v1::RankReport& report) {
      report.set_restored_from(restored.from);
      report.set_restored_step(restored.scalars.step());
      report.set_step(restored.scalars.step());
      report.set_state_bytes(state_bytes_);
    });
    spdlog::info("generation {}: rank {} holds step {}, restored from: {}", generation.number(), generation.rank(),
                 restored.scalars.step(), EnumName(restored.from));
  }

  WorkerLink& link_;
  JobInputs inputs_;
  RankState state_;
  SnapshotMemory snapshot_memory_;
  // For this generation's place, until it is filled.
  std::unique_ptr<Trainer> next_trainer_;
  int64_t state_bytes_ = 0;
  // Corruption that spread, and the generation that found it.
  std::optional<std::pair<int64_t, v1::Failure>> unheeded_;
};

}  // namespace

void ServeAsRank(const std::string& socket, const std::string& engine_id) {
  WorkerLink link(socket, engine_id);
  Rank rank(link);
  link.StandBy(PrepareZeros);
  while (true) rank.Serve(*link.NextGeneration());
}

}  // namespace muster
