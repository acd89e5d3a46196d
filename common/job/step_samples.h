// Which samples the steps of a run train on. Each function takes a resolved job, and reads the manifests of its run.
// They pass over a remote output_dir or fork_from, so put a mirror in its place first.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "common/model/batch_sizes.h"
#include "muster/v1/state.pb.h"

namespace muster {

BatchSizes BatchSizesOf(const v1::JobSpec& spec);

// The step at which a run that stands at `state` ends. `samples` is what train.epochs or train.tokens comes to, if
// one sets the length. It reads nothing, and gives the same at every later step.
int64_t LastStepFrom(const v1::TrainerState& state, const v1::JobSpec& spec, std::optional<int64_t> samples);

// The same from the run's newest checkpoint, or else from its start.
int64_t LastStepOfRun(const v1::JobSpec& spec, std::optional<int64_t> samples);

// The samples used up before `step`. A run that was continued or forked may have changed train.global_batch, so this
// counts from the checkpoints around that step.
int64_t CursorBeforeStep(const v1::JobSpec& spec, int64_t step);

// From the first sample of one step to the last of another.
v1::SampleRange SamplesOfSteps(const v1::JobSpec& spec, int64_t first_step, int64_t last_step);

// INVALID_ARGUMENT: data.skip has changed among the samples that the run has used up, which would shift all later ones.
absl::Status CheckSkipLiesAhead(const v1::JobSpec& spec);

}  // namespace muster
