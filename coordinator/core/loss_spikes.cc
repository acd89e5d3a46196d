#include "coordinator/core/loss_spikes.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/formats/spikes.h"
#include "common/job/kept_samples.h"
#include "common/job/step_samples.h"
#include "coordinator/core/incidents.h"
#include "coordinator/core/rollbacks.h"

namespace muster::coordinator {
namespace {

constexpr int kMostSpikesListed = 50;

// Its steps have been abandoned, so a later spike may begin at the same one.
bool IsSettled(const v1::Spike& spike) { return spike.outcome() >= v1::SPIKE_OUTCOME_CORRUPTION; }

// Elsewhere two runs of the same steps may differ with no fault, so only the spike's return counts.
bool RepeatsItsBits(const Job& job) {
  const v1::JobSpec& spec = job.record.spec();
  return spec.train().deterministic() && !spec.resources().mixed_hardware();
}

// The replayed spike takes the place of all that were seen from there on.
v1::Spike& SettleReplayed(Job& job, v1::SpikeOutcome outcome) {
  v1::Spike settled = job.record.rollbacks().replayed().spike();
  job.record.mutable_rollbacks()->clear_replayed();
  settled.set_outcome(outcome);
  auto& spikes = *job.status().mutable_spikes();
  const auto abandoned = [&](const v1::Spike& one) {
    return !IsSettled(one) && one.first_step() >= settled.first_step();
  };
  spikes.erase(std::remove_if(spikes.begin(), spikes.end(), abandoned), spikes.end());
  return *spikes.Add() = settled;
}

int64_t StepToGoBackTo(const Job& job, const v1::Failure& failure) {
  const int64_t start = job.record.rollbacks().start_step();
  return start < failure.spike().spike().first_step() ? std::max(start, failure.trusted_step())
                                                      : failure.trusted_step();
}

void AddSkip(v1::DataSpec& data, const v1::SampleRange& range) {
  auto& ranges = *data.mutable_skip();
  const auto inside = [&](const v1::SampleRange& one) {
    return one.first() > range.first() && one.last() < range.last();
  };
  ranges.erase(std::remove_if(ranges.begin(), ranges.end(), inside), ranges.end());
  *ranges.Add() = range;
  std::sort(ranges.begin(), ranges.end(), [](const auto& a, const auto& b) { return a.first() < b.first(); });
}

// Those of the steps after `step`. If the last skip was too short, twice as many as then.
void SkipSamples(State& state, Job& job, const v1::LastingSpike& lasting, int64_t step) {
  v1::JobSpec& spec = *job.record.mutable_spec();
  Rollbacks& rollbacks = *job.record.mutable_rollbacks();
  const BatchSizes sizes = BatchSizesOf(spec);
  int64_t samples = sizes.RowsUpTo(lasting.spike().last_step()) - sizes.RowsUpTo(step);
  const int64_t cursor = std::max<int64_t>(0, lasting.sample_cursor() - samples);
  if (std::abs(step - rollbacks.skip_step()) <= spec.recovery().spike_steps()) {
    samples = std::max(samples, std::min(2 * rollbacks.skip_samples(), kMaxSamples / 2));
  }
  rollbacks.set_skip_step(step);
  rollbacks.set_skip_samples(samples);
  const KeptSamples kept(spec.data());
  v1::SampleRange& range = *SettleReplayed(job, v1::SPIKE_OUTCOME_SKIPPED).mutable_skipped();
  range.set_first(kept.SampleAt(cursor));
  range.set_last(kept.SampleAt(cursor + samples - 1));
  AddSkip(*spec.mutable_data(), range);
  std::string event = absl::StrFormat(
      "The spike came again in the replay, so it lies in the data. data.skip now has {first: %d, last: %d}",
      range.first(), range.last());
  if (spec.train().has_epochs()) {
    v1::OptimizerSpec& optimizer = *spec.mutable_optimizer();
    optimizer.clear_warmup_ratio();
    optimizer.set_warmup_steps(lasting.warmup_steps());
    optimizer.set_decay_steps(lasting.decay_steps());
    absl::StrAppend(&event, ". The run is shorter for it, so optimizer.warmup_steps is now ", lasting.warmup_steps(),
                    " and optimizer.decay_steps ", lasting.decay_steps(), ", which keeps the rate's curve");
  }
  state.Tell(job, v1::SEVERITY_WARNING, event);
}

}  // namespace

void NoteSpike(State& state, Job& job, const v1::Spike& spike) {
  auto& spikes = *job.status().mutable_spikes();
  const auto found = std::ranges::find_if(
      spikes, [&](const v1::Spike& one) { return !IsSettled(one) && one.first_step() == spike.first_step(); });
  if (found == spikes.end()) {
    *spikes.Add() = spike;
    if (spikes.size() > kMostSpikesListed) spikes.erase(spikes.begin());
    state.Announce(job, "spike", v1::SEVERITY_WARNING,
                   absl::StrFormat("Loss spike at step %d: %.4g, where %.4g is usual", spike.first_step(),
                                   spike.peak_loss(), spike.usual_loss()));
  } else if (found->outcome() == v1::SPIKE_OUTCOME_ONGOING) {
    *found = spike;
    if (spike.outcome() == v1::SPIKE_OUTCOME_ONGOING) return;
  } else {
    return;
  }
  state.Save(job);
  if (spike.outcome() == v1::SPIKE_OUTCOME_ONGOING) return;
  const bool lasts = spike.outcome() == v1::SPIKE_OUTCOME_LASTING;
  state.Tell(job, lasts ? v1::SEVERITY_WARNING : v1::SEVERITY_INFO,
             absl::StrCat("The spike of step ", spike.first_step(),
                          lasts ? " still lasts at step " : " ended with step ", spike.last_step()));
}

void FollowCommandLoss(State& state, Job& job, const v1::StepMetrics& row) {
  v1::SpikeWatch& watch = job.attempt.spike_watch;
  if (row.has_loss() && FollowSpike(row.step(), row.loss(), v1::RecoverySpec().spike_steps(), &watch)) {
    NoteSpike(state, job, watch.latest());
  }
}

void GoBackForSpike(State& state, Job& job, const v1::Failure& failure) {
  const v1::LastingSpike& lasting = failure.spike();
  Rollbacks& rollbacks = *job.record.mutable_rollbacks();
  const bool same_bits = lasting.history() == rollbacks.replayed().history();
  const bool came_again = rollbacks.has_replayed() && (same_bits || !RepeatsItsBits(job));
  if (!came_again) EndSpikeReplay(state, job);
  NoteSpike(state, job, lasting.spike());

  Budgets& budgets = *job.record.mutable_budgets();
  const int allowed = job.record.spec().recovery().max_spike_rollbacks();
  const int64_t step = StepToGoBackTo(job, failure);
  const std::string obstacle = came_again || budgets.spike_rollbacks() < allowed
                                   ? RollBack(state, job, step)
                                   : absl::StrCat("recovery.max_spike_rollbacks (", allowed, ") is spent");
  const std::string detail = obstacle.empty() ? failure.message() : absl::StrCat(failure.message(), "; ", obstacle);
  OpenIncident(state, job, MakeIncident(job, v1::CAUSE_LOSS_SPIKE, -1, detail), /*fatal=*/!obstacle.empty());
  if (!obstacle.empty()) return;
  if (came_again) return SkipSamples(state, job, lasting, step);
  budgets.set_spike_rollbacks(budgets.spike_rollbacks() + 1);
  *rollbacks.mutable_replayed() = lasting;
  *rollbacks.mutable_incident() = *job.record.open_incidents().rbegin();
  state.Tell(
      job, v1::SEVERITY_INFO,
      absl::StrCat("Replaying the steps up to ", lasting.spike().last_step(), ", to tell corruption from bad data"));
}

void WatchSpikeReplay(State& state, Job& job) {
  const Rollbacks& rollbacks = job.record.rollbacks();
  if (!rollbacks.has_replayed() || !job.generation().reached_running()) return;
  if (job.status().step() > rollbacks.replayed().spike().last_step() || job.generation().finished())
    EndSpikeReplay(state, job);
}

void EndSpikeReplay(State& state, Job& job) {
  if (!job.record.rollbacks().has_replayed()) return;
  state.Save(job);
  if (!RepeatsItsBits(job)) return job.record.mutable_rollbacks()->clear_replayed();
  const int64_t step = SettleReplayed(job, v1::SPIKE_OUTCOME_CORRUPTION).first_step();
  BlameSpikeOnCorruption(state, job);
  state.Tell(
      job, v1::SEVERITY_WARNING,
      absl::StrCat("The replay gave other bits, so the spike of step ", step, " was corruption. No data is skipped"));
}

}  // namespace muster::coordinator
