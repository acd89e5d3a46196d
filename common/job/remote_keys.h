// The keys of a job that take s3:// and hf:// URLs.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/formats/remote.h"
#include "common/job/keys/diagnostics.h"
#include "muster/v1/job.pb.h"

namespace muster {

// Empty for a key that names nothing for Muster to read.
std::optional<RemoteInput> RemoteInputOf(std::string_view key);

// Whether the ranks read what the key names.
inline bool RanksRead(std::string_view key) { return key.starts_with("model.") || key.starts_with("data."); }

// What is wrong with a URL at that key, if anything.
std::optional<std::string> UrlFault(std::string_view key, std::string_view url);

// Nodes that resolved a branch each for itself could get different files.
void CheckHubNamesPinned(v1::JobSpec spec, Diagnostics* diagnostics);

// The job's own token for the Hub, or else empty.
std::string HubTokenOf(const v1::JobSpec& spec);

}  // namespace muster
