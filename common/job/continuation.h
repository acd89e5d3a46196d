// Whether a resolved job may go on with a run. These touch no file, so the coordinator's core can use them too.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "muster/v1/state.pb.h"

namespace muster {

// The key that gives the length of training.
std::string_view LengthKey(const v1::TrainSpec& train);

// A stored job, with what its release meant by the keys that it lacks and that now have other defaults.
v1::JobSpec WithStoredMeanings(v1::JobSpec spec);

// Where `path` of the earlier job is if it has moved together with the run's folder.
std::string MovedWithRun(const std::string& path, const v1::JobSpec& earlier, const v1::JobSpec& next);

// FAILED_PRECONDITION, naming the keys, if `next` has another model, data or seed than the run that it would continue.
absl::Status CheckContinuation(const v1::JobSpec& earlier, const v1::JobSpec& next);
// Also if it leaves the run no step to take, but asks for another result than the run has.
absl::Status CheckContinuation(const v1::Manifest& run, const v1::JobSpec& next);

// False where only the data can tell.
bool LeavesNoStep(const v1::Manifest& run, const v1::JobSpec& next);

// FAILED_PRECONDITION, naming the keys, unless `next` has the model of the run that it would fork from.
absl::Status CheckForkedModel(const v1::JobSpec& earlier, const v1::JobSpec& next);

}  // namespace muster
