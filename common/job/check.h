// Checks of a resolved job that touch no file, so the coordinator's core can make them too.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/base/limits.h"
#include "common/job/keys/diagnostics.h"
#include "muster/v1/job.pb.h"

namespace muster {

// INVALID_ARGUMENT with one line for each fault. parallel.auto is one, since the job must be ready to place.
absl::Status CheckJob(const v1::JobSpec& spec);
// The same checks, less those that rest on a key which `diagnostics` already doubts.
void CheckJob(const v1::JobSpec& spec, Diagnostics* diagnostics);

// INVALID_ARGUMENT with the first few dozen of these lines, each cut to a readable length.
absl::Status RefuseJob(std::vector<std::string> lines);

// The layout with another data degree, `zero_group` and `expert` lowered to divide it, and `min_data` to fit it.
v1::ParallelSpec WithDataDegree(const v1::ParallelSpec& layout, int data);
// The same on fewer data ranks, in a way that keeps the bits wherever there is one.
v1::ParallelSpec Shrunk(const v1::ParallelSpec& layout, int data);
// The fewest data ranks that the job trains on in that layout. Experts that are shared out have no such way.
int LeastData(const v1::JobSpec& spec, const v1::ParallelSpec& layout);

// The layout of one process.
v1::ParallelSpec SingleRankLayout();

// The job's precision, or what `auto` means on that kind of device.
v1::Precision PrecisionOn(const v1::JobSpec& spec, bool gpu);
// Puts `precision` in place of `auto`. Any other job stays as it is.
void SettlePrecision(v1::JobSpec* spec, v1::Precision precision);

}  // namespace muster
