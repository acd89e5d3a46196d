// From the messages of the contract to the plain structs that the tensor code takes, and back.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"
#include "muster/v1/state.pb.h"
#include "worker/data/dataset.h"
#include "worker/train/trainer.h"

namespace muster {

// The job cannot go on, however often it is tried.
class FatalError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws FatalError where the status blames the job or its files, and std::runtime_error otherwise.
void ThrowIfError(const absl::Status& status);

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

// Both take a resolved spec.
TrainConfig ToTrainConfig(const v1::JobSpec& spec, int64_t total_steps);
Layout ToLayout(const v1::ParallelSpec& spec);

// `dataset` must outlive the result.
RowSource ToRowSource(const Dataset& dataset);

Counters ToCounters(const v1::TrainerState& state);
// Leaves the fields that Counters lacks.
void StoreCounters(const Counters& counters, v1::TrainerState* state);

double Perplexity(double loss);

}  // namespace muster
