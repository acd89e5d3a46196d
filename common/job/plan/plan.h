// Chooses layouts by arithmetic alone: no tensor is made, so any size takes milliseconds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"
#include "muster/v1/tool.pb.h"

namespace muster {

struct Hardware {
  int nodes = 1;
  int slots_per_node = 1;
  // Of a GPU, or a CPU node's memory divided by its slots.
  int64_t slot_memory_bytes = 0;
  bool gpu = false;
  // Absent: nominal ones.
  std::optional<v1::Speeds> speeds;
};

// Each of these takes a resolved job that has a model.

// For each way to cut the slots into data, context, tensor, pipeline and expert degrees, the fastest settings that fit.
v1::Plan MakePlan(const v1::JobSpec& spec, const Hardware& hardware);

// The job with the best layout, micro-batch and recompute. INVALID_ARGUMENT: none fits.
absl::StatusOr<v1::JobSpec> ChooseLayout(const v1::JobSpec& spec, const Hardware& hardware);

// For the job's own layout: the fastest that fits, or else the one that needs least.
v1::Schedule ChooseSchedule(const v1::JobSpec& spec, const Hardware& hardware);

// A sentence with the fix, if a rank of the job's own layout needs more than a slot has.
std::optional<std::string> WarnIfTooLarge(const v1::JobSpec& spec, const Hardware& hardware);

}  // namespace muster
