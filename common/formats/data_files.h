// The files that an entry of data.train or data.eval stands for.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"

namespace muster {

struct DataFile {
  // kJsonl is also for a JSON array, and kCsv for TSV.
  enum class Kind { kText, kJsonl, kMegatron, kCsv, kParquet, kArrow };

  // Of a Megatron pair, the .bin.
  std::filesystem::path path;
  Kind kind = Kind::kText;
  // With gzip or zstd.
  bool compressed = false;

  bool holds_rows() const { return kind != Kind::kText && kind != Kind::kMegatron; }
  bool operator==(const DataFile&) const = default;
};

struct DataListing {
  struct LeftOut {
    std::filesystem::path path;
    // Such as "which is in data.eval".
    std::string reason;
  };

  // Sorted, and never empty.
  std::vector<DataFile> files;
  std::vector<LeftOut> left_out;
};

// `entry` is a file, a Megatron prefix, a folder (with all below it) or a glob, in which `**` spans folders. Folders
// and wildcards pass over hidden names. They leave out a README and the like, and with `train` the files of data.eval
// unless those are all there is. Every error is INVALID_ARGUMENT.
absl::StatusOr<DataListing> ListDataEntry(const std::string& entry, const v1::DataSpec& data, bool train);

// The files that `pattern` stands for below `base`, by the same rules. Folders and wildcards also pass over what
// `passes_over` names. It stops once it has found more than `enough`.
absl::StatusOr<std::vector<std::filesystem::path>> FindFiles(
    const std::filesystem::path& base, const std::filesystem::path& pattern,
    const std::function<bool(const std::filesystem::path&)>& passes_over, size_t enough);

// Only the entry's files.
absl::StatusOr<std::vector<DataFile>> MatchDataFiles(const std::string& entry,
                                                     const v1::DataSpec& data = v1::DataSpec::default_instance(),
                                                     bool train = false);

// Whether release 0.1 resolved it. Such a run must keep its tokens, so it takes every file of a folder, CSV as text,
// and only the role and the content of a message.
inline bool IsOfFirstRelease(const v1::DataSpec& data) {
  return data.chat().has_template_() && !data.chat().has_train_on();
}

// The same for one file, whose name is no glob.
absl::StatusOr<DataFile> ClassifyDataFile(const std::filesystem::path& path);

// The .idx of a Megatron .bin.
std::filesystem::path IndexOf(std::filesystem::path bin);

}  // namespace muster
