#include "worker/engine/runtime/rank_spikes.h"

#include "absl/strings/str_format.h"
#include "common/formats/spikes.h"

namespace muster {

void ReportSpike(const v1::SpikeWatch& watch, v1::RankReport& report) {
  constexpr int kMostReported = 16;
  if (!watch.has_latest()) return;
  auto& spikes = *report.mutable_spikes();
  if (spikes.empty() || spikes.rbegin()->first_step() != watch.latest().first_step()) spikes.Add();
  *spikes.rbegin() = watch.latest();
  if (spikes.size() > kMostReported) spikes.erase(spikes.begin());
}

bool AsksForRollback(const v1::JobSpec& spec, const v1::TrainerState& state) {
  const v1::Spike& spike = state.spike_watch().latest();
  return spec.recovery().on_spike() == v1::SPIKE_ACTION_ROLLBACK && spike.outcome() == v1::SPIKE_OUTCOME_LASTING &&
         spike.last_step() == state.step();
}

Setback SetbackForSpike(const v1::TrainerState& state, const LrSchedule& lr) {
  const v1::Spike& spike = state.spike_watch().latest();
  v1::Failure failure;
  failure.set_kind(v1::FAILURE_KIND_LOSS_SPIKE);
  failure.set_message(absl::StrFormat("the loss rose from %.4g to %.4g in steps %d to %d, and has not come down",
                                      spike.usual_loss(), spike.peak_loss(), spike.first_step(), spike.last_step()));
  failure.set_trusted_step(StepBeforeSpike(spike.first_step()));
  v1::LastingSpike& lasting = *failure.mutable_spike();
  *lasting.mutable_spike() = spike;
  lasting.set_history(state.history());
  lasting.set_sample_cursor(state.sample_cursor());
  lasting.set_warmup_steps(lr.warmup_steps);
  lasting.set_decay_steps(lr.decay_steps);
  return Setback(failure);
}

}  // namespace muster
