#include "worker/storage/metrics_file.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/json.h"
#include "proto/status.h"

namespace muster::storage {

MetricsFile::MetricsFile(FileSystem& files, const std::filesystem::path& output_dir, int64_t keep_through_step)
    : files_(files), path_(output_dir / "metrics.jsonl"), keep_through_step_(keep_through_step) {}

absl::Status MetricsFile::Update(const RowSource& source) {
  ASSIGN_OR_RETURN(const bool can_append, CanAppend(source));
  absl::Status status = can_append ? CopyRows(source, *open_) : Rewrite(source);
  if (!status.ok()) open_.reset();
  return status;
}

absl::StatusOr<bool> MetricsFile::CanAppend(const RowSource& source) {
  if (open_ == nullptr) return false;
  const absl::StatusOr<FileInfo> info = files_.Stat(path_);
  if (!info.ok() || info->bytes != bytes_) return false;
  if (last_line_.empty()) return true;
  // A rollback that replaced any row of the file replaced its last.
  ASSIGN_OR_RETURN(const std::vector<v1::StepMetrics> rows, source(last_step_ - 1));
  return !rows.empty() && ToJson(rows.front()) == last_line_;
}

absl::Status MetricsFile::Rewrite(const RowSource& source) {
  bytes_ = 0;
  last_step_ = 0;
  last_line_.clear();
  const auto fill = [&](FileWriter& writer) {
    RETURN_IF_ERROR(KeepEarlierRows(writer));
    return CopyRows(source, writer);
  };
  ASSIGN_OR_RETURN(open_, Publish(files_, path_, fill));
  return absl::OkStatus();
}

absl::Status MetricsFile::KeepEarlierRows(FileWriter& writer) {
  if (keep_through_step_ == 0) return absl::OkStatus();
  const absl::StatusOr<std::string> text = files_.Read(path_);
  if (absl::IsNotFound(text.status())) return absl::OkStatus();
  RETURN_IF_ERROR(text.status());
  std::string kept;
  for (const std::string_view line : absl::StrSplit(*text, '\n')) {
    v1::StepMetrics row;
    // A line that does not parse was torn by a crash.
    if (!FromJson(line, &row).ok() || row.step() <= last_step_ || row.step() > keep_through_step_) continue;
    absl::StrAppend(&kept, line, "\n");
    last_step_ = row.step();
  }
  return Write(writer, kept);
}

absl::Status MetricsFile::CopyRows(const RowSource& source, FileWriter& writer) {
  while (true) {
    ASSIGN_OR_RETURN(const std::vector<v1::StepMetrics> rows, source(last_step_));
    if (rows.empty()) return absl::OkStatus();
    std::string lines;
    for (const v1::StepMetrics& row : rows) {
      last_step_ = row.step();
      last_line_ = ToJson(row);
      absl::StrAppend(&lines, last_line_, "\n");
    }
    RETURN_IF_ERROR(Write(writer, lines));
  }
}

absl::Status MetricsFile::Write(FileWriter& writer, const std::string& lines) {
  bytes_ += lines.size();
  return writer.Write(lines);
}

}  // namespace muster::storage
