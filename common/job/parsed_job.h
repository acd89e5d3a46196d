// A job as the user wrote it, before any default: the file and the --set flags, bound to a JobSpec by reflection.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/job/keys/diagnostics.h"
#include "common/job/keys/document.h"
#include "muster/v1/job.pb.h"

namespace muster {

struct ParsedJob {
  // Holds only the values that were sound, with absolute paths.
  v1::JobSpec spec;
  // Each key that could not be read is muted here, so that it causes no further fault.
  Diagnostics diagnostics;
  // The file's name for messages, or empty if there is none.
  std::string source;
  // Where each key stands, as DocumentNode::line.
  std::map<std::string, int, std::less<>> lines;
  // Keys that were filled from others, and the key that the user wrote.
  std::map<std::string, std::string> aliases;
  // Keys that have the value of the run which the job goes on with, or are absent as they are there.
  std::set<std::string> kept;
  // What to add to a fault of the key, from its value as it was typed.
  std::map<std::string, std::string> hints;

  // OK, or INVALID_ARGUMENT with a line for each fault, in the order of the file.
  absl::Status Report() const;
};

// Applies each KEY=VALUE of `sets` to the document, whose relative paths start at `folder`.
ParsedJob ParseJob(DocumentNode document, const std::vector<std::string>& sets, const std::filesystem::path& folder);

// Absolute and normal, with `~` expanded and no closing slash.
std::filesystem::path AbsolutePath(std::string_view path, const std::filesystem::path& folder);
// The same, but a URL only loses its closing slash.
std::string AbsolutePathOrUrl(std::string_view path, const std::filesystem::path& folder);

}  // namespace muster
