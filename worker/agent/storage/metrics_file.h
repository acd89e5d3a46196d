// An output_dir's metrics.jsonl and TensorBoard event file.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/state.pb.h"
#include "worker/agent/storage/file_system.h"

namespace muster::storage {

class MetricsFile {
 public:
  // The next rows after a step, in order. None: there are no more.
  using RowReader = std::function<absl::StatusOr<std::vector<v1::StepMetrics>>(int64_t after_step)>;

  // Rows of the file up to `keep_through_step` are an earlier job's, and stay.
  MetricsFile(FileSystem& files, const std::filesystem::path& output_dir, int64_t keep_through_step);

  // Appends the new rows. It rewrites the files instead the first time, after an error, and after a rollback. Where the
  // storage cannot append, new rows wait for a rewrite, which is due now and then.
  absl::Status Update(const RowReader& source);

  // Hands `send` the rows that are to stay and that the source lacks, in order and some thousands at a time.
  using RowSender = std::function<absl::Status(const std::vector<v1::StepMetrics>&)>;
  absl::Status SendEarlierRows(const RowReader& source, const RowSender& send);

  // The step after which Append may go on. Nothing if only Update can bring the files up to date.
  std::optional<int64_t> AppendableAfter();
  absl::Status Append(const std::vector<v1::StepMetrics>& rows);

 private:
  struct Writers {
    FileWriter& lines;
    FileWriter& events;
  };

  // Whether all that was written is still true, and still there.
  absl::StatusOr<bool> IsIntact(const RowReader& source);
  absl::Status AddNewRows(const RowReader& source);
  absl::Status Replace(const RowReader& source);
  absl::Status Rewrite(const RowReader& source);
  absl::Status ReadEarlierRows(const RowSender& take);
  absl::Status KeepEarlierRows(const Writers& writers);
  absl::Status CopyRows(const RowReader& source, const Writers& writers);
  absl::Status Write(const std::vector<v1::StepMetrics>& rows, const Writers& writers);

  FileSystem& files_;
  const std::filesystem::path path_;
  const std::filesystem::path events_folder_;
  const int64_t keep_through_step_;
  bool written_ = false;
  // Kept open, so that a node which lost this task without knowing appends only to files that were replaced.
  std::unique_ptr<FileWriter> open_lines_;
  std::unique_ptr<FileWriter> open_events_;
  std::chrono::steady_clock::time_point next_rewrite_;
  std::string events_name_;
  // Rows have no time of their own, so an event's is that of the first event file plus the seconds of the steps so far.
  int64_t first_time_ = 0;
  double step_seconds_ = 0;
  int64_t bytes_ = 0;
  int64_t last_step_ = 0;
  // Empty until a row of this job is written.
  std::string last_line_;
};

}  // namespace muster::storage
