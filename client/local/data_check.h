// What a job's data shows before the job is submitted.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"

namespace muster::client {

// Tries the first rows of a resolved job that starts a run. Returns it with the markers that its conversations need and
// its tokenizer lacks added as tokens. What this machine cannot try is left to the job.
absl::StatusOr<v1::JobSpec> CheckFirstRows(v1::JobSpec spec);

// As YAML comments: the files that each folder or glob gives, and those that it leaves out.
std::string DescribeDataFolders(const v1::JobSpec& spec);

}  // namespace muster::client
