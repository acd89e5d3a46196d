// Brings a job's hf:// inputs into its owner's mirror, through the ingest helper.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/remote.h"
#include "muster/v1/job.pb.h"
#include "worker/agent/host/threads.h"
#include "worker/agent/process/environment.h"

namespace muster::agent {

// The helper runs as the worker's account, in a folder that no job can write. An admin's job uses that account's login
// and the files in its cache. Any other has only its own token, and what its owner's jobs have fetched.
class HubMirror {
 public:
  HubMirror(const NodeEnvironment& node, const JobEnvironment& job, const v1::JobSpec& spec);

  // As a MirrorFetcher, for whole files. It waits out an outage for up to `patience`, and raises `ticks` all along.
  absl::StatusOr<std::string> Fetch(const std::string& url, RemoteInput input, Seconds patience,
                                    std::atomic<int64_t>& ticks, const std::stop_token& stop) const;

 private:
  absl::StatusOr<std::string> RunHelper(const std::string& url, RemoteInput input, std::atomic<int64_t>& ticks,
                                        const std::stop_token& stop) const;

  std::filesystem::path folder_;
  bool admin_;
  std::vector<std::string> variables_;
};

}  // namespace muster::agent
