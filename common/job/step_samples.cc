#include "common/job/step_samples.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/remote.h"
#include "common/job/kept_samples.h"

namespace muster {
namespace {

absl::StatusOr<v1::Manifest> NewestManifestAt(const std::string& place) {
  ASSIGN_OR_RETURN(const std::filesystem::path checkpoint, FindCheckpoint(place));
  return ReadManifest(checkpoint);
}

// The run's own newest checkpoint and then the one that it forks from, as far as they can be read from here.
std::vector<v1::Manifest> ManifestsOfRun(const v1::JobSpec& spec) {
  std::vector<v1::Manifest> manifests;
  for (const std::string& place : {spec.output_dir(), spec.fork_from()}) {
    if (place.empty() || IsRemote(place)) continue;
    if (const absl::StatusOr<v1::Manifest> manifest = NewestManifestAt(place); manifest.ok()) {
      manifests.push_back(*manifest);
    }
  }
  return manifests;
}

// That of the run's last checkpoint before `step`, or else of its start.
v1::TrainerState StateBeforeStep(const v1::JobSpec& spec, int64_t step) {
  const auto points = ListMarkedCheckpoints(spec.output_dir()).value_or(std::vector<v1::SavePoint>());
  for (const v1::SavePoint& point : points | std::views::reverse) {
    if (point.step() >= step) continue;
    if (const auto manifest = ReadManifest(CheckpointPath(spec.output_dir(), point)); manifest.ok()) {
      return manifest->state();
    }
  }
  const absl::StatusOr<v1::Manifest> parent = NewestManifestAt(spec.fork_from());
  return parent.ok() && parent->state().step() < step ? parent->state() : v1::TrainerState();
}

}  // namespace

BatchSizes BatchSizesOf(const v1::JobSpec& spec) {
  return {spec.train().global_batch(), spec.train().batch_ramp().from(), spec.train().batch_ramp().steps()};
}

int64_t LastStepFrom(const v1::TrainerState& state, const v1::JobSpec& spec, std::optional<int64_t> samples) {
  if (!samples) return spec.train().steps();
  return BatchSizesOf(spec).StepThatUses(*samples - state.sample_cursor(), state.step());
}

int64_t LastStepOfRun(const v1::JobSpec& spec, std::optional<int64_t> samples) {
  const std::vector<v1::Manifest> manifests = ManifestsOfRun(spec);
  return LastStepFrom(manifests.empty() ? v1::TrainerState() : manifests.front().state(), spec, samples);
}

int64_t CursorBeforeStep(const v1::JobSpec& spec, int64_t step) {
  const BatchSizes sizes = BatchSizesOf(spec);
  const auto count_from = [&](const v1::TrainerState& known, int64_t to) {
    return std::min(known.sample_cursor(), kMaxSamples) + sizes.RowsUpTo(to - 1) - sizes.RowsUpTo(known.step());
  };
  const v1::TrainerState before = StateBeforeStep(spec, step);
  for (const v1::Manifest& manifest : ManifestsOfRun(spec)) {
    const v1::TrainerState& state = manifest.state();
    // A later checkpoint with another batch is of a later job.
    if (state.step() >= step && BatchSizesOf(manifest.spec()) != sizes) continue;
    // Counting back fails after a last step that was short, and counting on fails across a change of the batch.
    const int64_t short_by = count_from(before, state.step() + 1) - state.sample_cursor();
    if (short_by >= 0 && short_by < sizes.RowsAfter(state.step() - 1) && state.step() >= step) break;
    if (const int64_t cursor = count_from(state, step); cursor >= 0) return cursor;
  }
  return count_from(before, step);
}

v1::SampleRange SamplesOfSteps(const v1::JobSpec& spec, int64_t first_step, int64_t last_step) {
  const KeptSamples kept(spec.data());
  v1::SampleRange samples;
  samples.set_first(kept.SampleAt(CursorBeforeStep(spec, first_step)));
  samples.set_last(kept.SampleAt(CursorBeforeStep(spec, last_step) + BatchSizesOf(spec).RowsAfter(last_step - 1) - 1));
  return samples;
}

absl::Status CheckSkipLiesAhead(const v1::JobSpec& spec) {
  const std::vector<v1::Manifest> manifests = ManifestsOfRun(spec);
  if (manifests.empty()) return absl::OkStatus();
  const v1::DataSpec& before = manifests.front().spec().data();
  const v1::TrainerState& state = manifests.front().state();
  // A fork may turn to other data, or to another place in it.
  const bool same_data =
      std::ranges::equal(before.train(), spec.data().train()) && before.start_sample() == spec.data().start_sample();
  if (!same_data || state.sample_cursor() <= 0 || state.sample_cursor() > kMaxSamples) return absl::OkStatus();
  const int64_t last_used = KeptSamples(before).SampleAt(state.sample_cursor() - 1);
  if (KeptSamples(spec.data()).CountBelow(last_used + 1) == state.sample_cursor()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("data.skip: the run goes on from step %d, which has used the samples up to %d; keep the ranges "
                      "up to there as they were, or fork from an earlier step",
                      state.step(), last_used));
}

}  // namespace muster
