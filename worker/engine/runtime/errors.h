// From a status to an exception, which is how the engine and LibTorch fail.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "muster/v1/node.pb.h"

namespace muster {

// The job cannot go on, however often it is tried.
class FatalError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// This node cannot read a checkpoint, which another node or a later try may.
class StorageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Some of the run's state is not to be built on, for corruption or for a loss spike.
class Setback : public std::runtime_error {
 public:
  explicit Setback(v1::Failure found) : std::runtime_error(found.message()), failure(std::move(found)) {}

  v1::Failure failure;
};

// Throws FatalError where the status blames the job or its files, and std::runtime_error otherwise.
inline void ThrowIfError(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status)) throw FatalError(message);
  throw std::runtime_error(message);
}

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

}  // namespace muster
