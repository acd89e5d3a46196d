#include "worker/agent/storage/metrics_file.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "worker/agent/storage/tensorboard.h"

namespace muster::storage {

namespace {

constexpr std::chrono::seconds kShortestRewritePeriod{10};
// A long run's files are rewritten less often, so that this takes a twentieth of the time at most.
constexpr int kRestPerRewrite = 20;
constexpr size_t kEarlierRowsAtOnce = 4096;
constexpr std::string_view kEventFilePrefix = "events.out.tfevents.";
constexpr std::string_view kEventFileInfix = ".muster.";

// TensorBoard follows files in the order of their names, and never goes back in one.
struct EventFileName {
  static std::optional<EventFileName> Parse(std::string_view name) {
    if (!absl::ConsumePrefix(&name, kEventFilePrefix)) return std::nullopt;
    const std::pair<std::string_view, std::string_view> numbers = absl::StrSplit(name, kEventFileInfix);
    EventFileName parsed;
    // A draft counts as its file.
    const std::string_view serial = numbers.second.substr(0, numbers.second.find('.'));
    if (!absl::SimpleAtoi(numbers.first, &parsed.time) || !absl::SimpleAtoi(serial, &parsed.serial))
      return std::nullopt;
    return parsed;
  }

  std::string ToString() const {
    return absl::StrFormat("%s%d%s%06d", kEventFilePrefix, time, kEventFileInfix, serial);
  }

  int64_t time = 0;
  int64_t serial = 0;
};

// It stays, empty, since a TensorBoard that is following a file stops for good if that goes.
absl::Status RetireEventFile(FileSystem& files, const std::filesystem::path& file) {
  if (file.native().ends_with(kDraftSuffix)) return files.Remove(file);
  ASSIGN_OR_RETURN(const FileInfo info, files.Stat(file));
  return info.bytes == 0 ? absl::OkStatus() : PublishBytes(files, file, "");
}

// Those of writers that died, each as large as the file or an upload that is still open.
absl::Status RemoveDraftsOf(FileSystem& files, const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, files.List(file.parent_path()));
  for (const std::string& name : names) {
    const std::filesystem::path draft = file.parent_path() / name;
    if (name.ends_with(kDraftSuffix) && FileOfDraft(draft) == file.native()) RETURN_IF_ERROR(files.Remove(draft));
  }
  return absl::OkStatus();
}

}  // namespace

MetricsFile::MetricsFile(FileSystem& files, const std::filesystem::path& output_dir, int64_t keep_through_step)
    : files_(files),
      path_(output_dir / "metrics.jsonl"),
      events_folder_(output_dir / "tensorboard"),
      keep_through_step_(keep_through_step) {}

absl::Status MetricsFile::Update(const RowReader& source) {
  ASSIGN_OR_RETURN(const bool intact, IsIntact(source));
  absl::Status status = intact ? AddNewRows(source) : Replace(source);
  written_ = status.ok();
  return status;
}

std::optional<int64_t> MetricsFile::AppendableAfter() {
  if (!written_ || open_lines_ == nullptr) return std::nullopt;
  const absl::StatusOr<FileInfo> info = files_.Stat(path_);
  if (!info.ok() || info->bytes != bytes_ || !files_.Stat(events_folder_ / events_name_).ok()) return std::nullopt;
  return last_step_;
}

absl::Status MetricsFile::Append(const std::vector<v1::StepMetrics>& rows) {
  if (rows.empty()) return absl::OkStatus();
  last_step_ = rows.back().step();
  last_line_ = ToJson(rows.back());
  absl::Status status = Write(rows, {*open_lines_, *open_events_});
  written_ = status.ok();
  return status;
}

absl::StatusOr<bool> MetricsFile::IsIntact(const RowReader& source) {
  if (!written_ || (open_lines_ != nullptr && !AppendableAfter())) return false;
  if (last_line_.empty()) return true;
  // A rollback that replaced any row of the file replaced its last.
  ASSIGN_OR_RETURN(const std::vector<v1::StepMetrics> rows, source(last_step_ - 1));
  return !rows.empty() && ToJson(rows.front()) == last_line_;
}

absl::Status MetricsFile::AddNewRows(const RowReader& source) {
  if (open_lines_ != nullptr) return CopyRows(source, {*open_lines_, *open_events_});
  if (std::chrono::steady_clock::now() < next_rewrite_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<v1::StepMetrics> rows, source(last_step_));
  // The event file keeps its name, since it only grows.
  return rows.empty() ? absl::OkStatus() : Rewrite(source);
}

absl::Status MetricsFile::Replace(const RowReader& source) {
  RETURN_IF_ERROR(files_.MakeFolder(events_folder_));
  const absl::StatusOr<std::vector<std::string>> names = files_.List(events_folder_);
  if (!absl::IsNotFound(names.status())) RETURN_IF_ERROR(names.status());
  EventFileName next{.time = absl::ToUnixSeconds(absl::Now())};
  std::vector<std::string> replaced;
  for (const std::string& name : names.value_or(std::vector<std::string>())) {
    const std::optional<EventFileName> earlier = EventFileName::Parse(name);
    if (!earlier) continue;
    next = {.time = earlier->time, .serial = earlier->serial + 1};
    replaced.push_back(name);
  }
  events_name_ = next.ToString();
  first_time_ = next.time;
  RETURN_IF_ERROR(Rewrite(source));
  for (const std::string& name : replaced) RETURN_IF_ERROR(RetireEventFile(files_, events_folder_ / name));
  return RemoveDraftsOf(files_, path_);
}

absl::Status MetricsFile::Rewrite(const RowReader& source) {
  const auto start = std::chrono::steady_clock::now();
  step_seconds_ = 0;
  bytes_ = 0;
  last_step_ = 0;
  last_line_.clear();
  const auto fill_lines = [&](FileWriter& lines) -> absl::Status {
    const auto fill_events = [&](FileWriter& events) {
      RETURN_IF_ERROR(events.Write(FormatEventFileStart(first_time_)));
      RETURN_IF_ERROR(KeepEarlierRows({lines, events}));
      return CopyRows(source, {lines, events});
    };
    ASSIGN_OR_RETURN(open_events_, files_.Publish(events_folder_ / events_name_, fill_events));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(open_lines_, files_.Publish(path_, fill_lines));
  const auto end = std::chrono::steady_clock::now();
  next_rewrite_ = std::max(end + kShortestRewritePeriod, end + kRestPerRewrite * (end - start));
  return absl::OkStatus();
}

absl::Status MetricsFile::ReadEarlierRows(const RowSender& take) {
  if (keep_through_step_ == 0) return absl::OkStatus();
  const absl::StatusOr<std::string> text = files_.Read(path_);
  if (absl::IsNotFound(text.status())) return absl::OkStatus();
  RETURN_IF_ERROR(text.status());
  std::vector<v1::StepMetrics> rows;
  int64_t step = 0;
  for (const std::string_view line : absl::StrSplit(*text, '\n')) {
    v1::StepMetrics row;
    // A line that does not parse was torn by a crash.
    if (!FromJson(line, &row).ok() || row.step() <= step || row.step() > keep_through_step_) continue;
    step = row.step();
    rows.push_back(std::move(row));
    if (rows.size() == kEarlierRowsAtOnce) RETURN_IF_ERROR(take(std::exchange(rows, {})));
  }
  return rows.empty() ? absl::OkStatus() : take(rows);
}

absl::Status MetricsFile::KeepEarlierRows(const Writers& writers) {
  return ReadEarlierRows([&](const std::vector<v1::StepMetrics>& rows) {
    last_step_ = rows.back().step();
    return Write(rows, writers);
  });
}

absl::Status MetricsFile::SendEarlierRows(const RowReader& source, const RowSender& send) {
  return ReadEarlierRows([&](std::vector<v1::StepMetrics> rows) -> absl::Status {
    std::set<int64_t> known;
    for (int64_t after = rows.front().step() - 1; after < rows.back().step();) {
      ASSIGN_OR_RETURN(const std::vector<v1::StepMetrics> page, source(after));
      if (page.empty()) break;
      for (const v1::StepMetrics& row : page) known.insert(row.step());
      after = page.back().step();
    }
    std::erase_if(rows, [&](const v1::StepMetrics& row) { return known.contains(row.step()); });
    for (v1::StepMetrics& row : rows) {
      // The first release wrote 0 for a step with no target.
      if (row.tokens() == 0 && row.loss() == 0) row.clear_loss();
    }
    return rows.empty() ? absl::OkStatus() : send(rows);
  });
}

absl::Status MetricsFile::CopyRows(const RowReader& source, const Writers& writers) {
  while (true) {
    ASSIGN_OR_RETURN(const std::vector<v1::StepMetrics> rows, source(last_step_));
    if (rows.empty()) return absl::OkStatus();
    last_step_ = rows.back().step();
    last_line_ = ToJson(rows.back());
    RETURN_IF_ERROR(Write(rows, writers));
  }
}

absl::Status MetricsFile::Write(const std::vector<v1::StepMetrics>& rows, const Writers& writers) {
  std::string lines;
  std::string events;
  for (const v1::StepMetrics& row : rows) {
    if (std::isfinite(row.step_seconds())) step_seconds_ += row.step_seconds();
    absl::StrAppend(&lines, ToJson(row), "\n");
    events += FormatStepEvent(row, first_time_ + step_seconds_);
  }
  bytes_ += lines.size();
  RETURN_IF_ERROR(writers.events.Write(events));
  return writers.lines.Write(lines);
}

}  // namespace muster::storage
