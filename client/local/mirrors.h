// Local mirrors of remote inputs. This program runs muster-worker to fetch from S3, and muster-ingest for the Hub.
#pragma once

#include "common/formats/remote.h"
#include "muster/v1/job.pb.h"

namespace muster::client {

// A MirrorFetcher.
absl::StatusOr<std::string> FetchMirror(std::string_view url, RemoteInput input, MirrorExtent extent,
                                        std::string_view hub_token = "");

// Downloads the job's hf:// inputs where the user can watch, so that workers on this machine find them in the cache.
absl::Status DownloadFromHub(v1::JobSpec spec);

// With the newest checkpoint's mirror in place of a remote output_dir or fork_from, if there is one within reach.
v1::JobSpec WithMirroredCheckpoints(v1::JobSpec spec);

}  // namespace muster::client
