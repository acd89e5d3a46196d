// Jobs, nodes, generations, checkpoints, metrics, incidents and events, in STATE_DIR/coordinator.db.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/files.h"
#include "coordinator/core/decision.h"

namespace muster::coordinator {

class Database;

// Safe to use from any thread.
class Store {
 public:
  static constexpr int kMaxRows = 10000;
  static constexpr int kMaxEvents = 1000;
  // Only the newest come with their lines, or a status that is polled would grow by 2 KB with each.
  static constexpr int kIncidentsWithLogTail = 20;

  // Makes the folder if it is missing, and locks it. FAILED_PRECONDITION: another coordinator has it, or a newer
  // release wrote it.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::filesystem::path& state_dir);
  ~Store();

  absl::StatusOr<StoredState> Load();
  // A JobReader.
  absl::StatusOr<StoredJob> LoadJob(const std::string& id, bool with_rows);
  // All or nothing, and synced unless it holds only rows and events. ABORTED: it names a stale generation.
  absl::Status Commit(const Decision& decision);
  // UNAVAILABLE: the disk is so full that commits would soon fail.
  absl::Status CheckRoom() const;

  absl::StatusOr<v1::ListMetricsResponse> ListMetrics(const std::string& job_id, int64_t after_step, int limit);
  absl::StatusOr<v1::JobFiles> ReadFiles(const std::string& job_id);
  absl::StatusOr<v1::ListEventsResponse> ListEvents(const std::string& job_id, int64_t after_id);
  // Adds them to `job`, oldest first.
  absl::Status ReadIncidents(v1::Job& job);
  // A consistent copy of the database, in a file that has no name. FAILED_PRECONDITION: it would fill the disk.
  absl::StatusOr<Fd> Backup();

  // For those that keep a table of their own in it, or only read.
  Database& database() { return *database_; }

 private:
  Store(std::filesystem::path state_dir, Fd lock, std::unique_ptr<Database> database);

  const std::filesystem::path state_dir_;
  const Fd lock_;
  const std::unique_ptr<Database> database_;
};

}  // namespace muster::coordinator
