// Names on the Hugging Face Hub: hf://[datasets/]OWNER/NAME[@REVISION][/PATH]. `muster-ingest fetch` mirrors them, and
// python/muster/ingest/fetch.py is the other side of its arguments and its answer.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/formats/remote.h"

namespace muster {

struct HubName {
  // Empty if `url` is no such name.
  static std::optional<HubName> Parse(std::string_view url);
  std::string url() const;
  // The revision is a commit, and so gives the same files on every node and on every day.
  bool pinned() const;

  // With "datasets/" before it if it is one.
  std::string repository;
  // Each may be empty.
  std::string revision;
  std::string path;
};

// What to add to the error about a path that the user typed, if it is missing from `folder` and looks like a name on
// the Hub or its address. Otherwise empty.
std::string SuggestHubName(std::string_view typed, const std::filesystem::path& folder, RemoteInput input);

std::vector<std::string> HubFetchArguments(std::string_view url, RemoteInput input,
                                           const std::filesystem::path& mirror);
// As a MirrorFetcher's result, or RESOURCE_EXHAUSTED if the disk is full.
absl::StatusOr<std::string> ReadHubFetchAnswer(std::string_view url, int wait_status, std::string_view output);

}  // namespace muster
