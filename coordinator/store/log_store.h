// The ranks' log lines, in STATE_DIR/logs.db. It is a file of its own, so that logs never hold up a decision.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "muster/v1/node.pb.h"

namespace muster::coordinator {

class Database;

// Past either, the oldest lines go.
struct LogLimits {
  int64_t job_bytes = int64_t{64} << 20;
  int64_t total_bytes = int64_t{1} << 30;
};

// Safe to use from any thread.
class LogStore {
 public:
  static absl::StatusOr<std::unique_ptr<LogStore>> Open(const std::filesystem::path& state_dir, LogLimits limits = {});
  ~LogStore();

  // Drops a batch that it has had before. UNAVAILABLE: the disk is nearly full, and the rest is kept for decisions.
  absl::Status Append(const v1::AppendLogsRequest& batch);
  absl::StatusOr<v1::ReadLogsResponse> Read(const std::string& job_id, std::optional<int> rank, int64_t cursor);
  // The cursor from which Read gives the last `lines` lines.
  absl::StatusOr<int64_t> CursorBeforeTail(const std::string& job_id, std::optional<int> rank, int64_t lines);
  absl::Status Delete(const std::string& job_id);
  // Gives the incident its culprit's last lines, if it has a culprit and no lines yet.
  absl::Status FillTail(const std::string& job_id, v1::Incident& incident);

 private:
  LogStore(std::unique_ptr<Database> database, LogLimits limits);

  const std::unique_ptr<Database> database_;
  const LogLimits limits_;
};

}  // namespace muster::coordinator
