// The rule for continuing: a key that the job leaves unset keeps the run's value. It is applied before any default.
#pragma once

#include <string>
#include <vector>

#include "common/job/parsed_job.h"

namespace muster {

// For a job file, which was parsed with `sets`. A key that is written as `null` or `[]` is not unset. The layout counts
// as one key, and the keys that only say where and as what the job runs are never the run's.
// REQUIRES: the job has its name, its output_dir, and every section but those whose absence has a meaning.
void KeepValuesOfRun(v1::JobSpec run, const std::vector<std::string>& sets, ParsedJob* job);

// For a job that was made from the resolved job `stored` and `sets`.
void KeepValuesOfJob(const v1::JobSpec& stored, const std::vector<std::string>& sets, ParsedJob* job);

// Refuses a model.from that is known to hold other weights than those that the run began with.
void CheckFirstWeights(const v1::JobSpec& run, ParsedJob* job);

// Whether the run reads model.from for as long as it lasts, and not only at its start.
bool NeedsFirstWeights(const v1::JobSpec& spec);

// Once the job is resolved. Undoes what a default or a file did to the kept keys of `model`, and of `data` if asked.
void RestoreKeptValues(v1::JobSpec before, bool with_data, ParsedJob* job);

}  // namespace muster
