// What a job's own program may restore from, and fetching it. Both functions block, so they are for a task's thread.
#pragma once

#include <stop_token>

#include "absl/status/statusor.h"
#include "muster/v1/script.pb.h"
#include "worker/agent/jobs/hosted_job.h"

namespace muster::agent {

// The newest step first, and of one step the snapshots before the checkpoint.
absl::StatusOr<v1::ScriptReply::Sources> ListScriptSources(const NodeFacilities& node, const v1::JobDirective& job,
                                                           const std::stop_token& stop);

// Where the source lies is looked up here, and never taken from the program. NOT_FOUND or DATA_LOSS: it is lost.
absl::StatusOr<SnapshotPtr> FetchForScript(const NodeFacilities& node, const v1::JobDirective& job,
                                           const v1::ScriptRequest::Fetch& wanted, const std::stop_token& stop);

// Its slices are the files of torch.distributed.checkpoint, whose sizes must be multiples of four.
v1::Snapshot DescribeScriptFiles(const v1::GenerationId& generation, int rank, int ranks,
                                 const v1::ScriptRequest::Filled& files);
v1::ScriptRequest::Filled ScriptFilesOf(const v1::Snapshot& snapshot);

}  // namespace muster::agent
