// An output_dir's metrics.jsonl, as a copy of the coordinator's rows.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/state.pb.h"
#include "worker/storage/file_system.h"

namespace muster::storage {

class MetricsFile {
 public:
  // The next rows after a step, in order. None: there are no more.
  using RowSource = std::function<absl::StatusOr<std::vector<v1::StepMetrics>>(int64_t after_step)>;

  // Rows of the file up to `keep_through_step` are an earlier job's, and stay.
  MetricsFile(FileSystem& files, const std::filesystem::path& output_dir, int64_t keep_through_step);

  // Appends the new rows. It rewrites the file instead the first time, after an error, and after a rollback.
  absl::Status Update(const RowSource& source);

 private:
  absl::Status Rewrite(const RowSource& source);
  absl::Status KeepEarlierRows(FileWriter& writer);
  absl::Status CopyRows(const RowSource& source, FileWriter& writer);
  absl::StatusOr<bool> CanAppend(const RowSource& source);
  absl::Status Write(FileWriter& writer, const std::string& lines);

  FileSystem& files_;
  const std::filesystem::path path_;
  const int64_t keep_through_step_;
  // Kept open, so that a node which lost this chore without knowing appends only to a file that was replaced.
  std::unique_ptr<FileWriter> open_;
  int64_t bytes_ = 0;
  int64_t last_step_ = 0;
  // Empty until a row of this job is written.
  std::string last_line_;
};

}  // namespace muster::storage
