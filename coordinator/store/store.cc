#include "coordinator/store/store.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>
#include <variant>

#include "SQLiteCpp/Column.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/formats/save_point.h"
#include "coordinator/store/database.h"

namespace muster::coordinator {
namespace {

// A released migration never changes; add another. Each `record` is a message of records.proto or client.proto.
constexpr std::array kStoreMigrations = {R"sql(
  CREATE TABLE jobs (id TEXT PRIMARY KEY, record BLOB NOT NULL);
  CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);
  CREATE TABLE generations (job TEXT PRIMARY KEY, latest INTEGER NOT NULL);
  CREATE TABLE checkpoints (job TEXT, generation INTEGER, step INTEGER, record BLOB NOT NULL,
                            PRIMARY KEY (job, generation, step)) WITHOUT ROWID;
  CREATE TABLE metrics (job TEXT, step INTEGER, generation INTEGER NOT NULL, record BLOB NOT NULL,
                        PRIMARY KEY (job, step)) WITHOUT ROWID;
  CREATE TABLE incidents (job TEXT, number INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, number));
  CREATE TABLE events (job TEXT, id INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, id)) WITHOUT ROWID;
  CREATE TABLE tokens (name TEXT, role INTEGER, hash TEXT, create_time REAL, revoke_time REAL)
)sql",
                                         R"sql(
  ALTER TABLE tokens ADD COLUMN account TEXT NOT NULL DEFAULT '';
  CREATE TABLE files (job TEXT PRIMARY KEY, record BLOB NOT NULL)
)sql"};

// Holds copies while they are made.
constexpr const char* kBackupFolder = "backups-in-progress";

struct ChangeWriter {
  Connection& db;
  const std::string& job;

  absl::Status operator()(const IssueGeneration& issue) const {
    if (const int64_t latest = db.Number("SELECT latest FROM generations WHERE job = ?", job); issue.number <= latest) {
      return absl::AbortedError(
          absl::StrCat("cannot issue generation ", issue.number, " of job ", job, ": its latest is ", latest));
    }
    db.Run("REPLACE INTO generations VALUES (?, ?)", job, issue.number);
    return absl::OkStatus();
  }

  absl::Status operator()(const PutCheckpoint& put) const {
    const v1::Checkpoint& checkpoint = put.record.checkpoint();
    db.Run("REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", job, checkpoint.generation(), checkpoint.step(), put.record);
    return absl::OkStatus();
  }

  absl::Status operator()(const ForgetCheckpoint& forget) const {
    db.Run("DELETE FROM checkpoints WHERE job = ? AND generation = ? AND step = ?", job, forget.point.generation(),
           forget.point.step());
    return absl::OkStatus();
  }

  absl::Status operator()(const PutRow& row) const {
    db.Run("REPLACE INTO metrics VALUES (?, ?, ?, ?)", job, row.metrics.step(), row.generation, row.metrics);
    return absl::OkStatus();
  }

  absl::Status operator()(const RollBackRows& rollback) const {
    db.Run("DELETE FROM metrics WHERE job = ? AND step > ? AND generation < ?", job, rollback.restore.step(),
           rollback.restore.generation());
    return absl::OkStatus();
  }

  absl::Status operator()(const IncidentRecord& record) const {
    db.Run("REPLACE INTO incidents VALUES (?, ?, ?)", job, record.index(), record.incident());
    return absl::OkStatus();
  }

  absl::Status operator()(const PutFiles& put) const {
    db.Run("REPLACE INTO files VALUES (?, ?)", job, *put.files);
    return absl::OkStatus();
  }

  absl::Status operator()(const ForgetJob&) const {
    for (const char* sql : {"DELETE FROM jobs WHERE id = ?", "DELETE FROM generations WHERE job = ?",
                            "DELETE FROM checkpoints WHERE job = ?", "DELETE FROM metrics WHERE job = ?",
                            "DELETE FROM incidents WHERE job = ?", "DELETE FROM events WHERE job = ?",
                            "DELETE FROM files WHERE job = ?"}) {
      db.Run(sql, job);
    }
    return absl::OkStatus();
  }

  absl::Status operator()(v1::Event event) const {
    event.set_id(db.Number("SELECT max(id) FROM events WHERE job = ?", job) + 1);
    db.Run("INSERT INTO events VALUES (?, ?, ?)", job, event.id(), event);
    return absl::OkStatus();
  }
};

bool MustSync(const Decision& decision) {
  return !decision.jobs.empty() || !decision.nodes.empty() ||
         !std::ranges::all_of(decision.changes, [](const Change& change) {
           return std::holds_alternative<PutRow>(change.what) || std::holds_alternative<v1::Event>(change.what);
         });
}

void LoadDetails(Connection& db, StoredJob& job, bool with_rows) {
  const std::string& id = job.record.status().id();
  if (!job.record.has_owned_by_admin()) {
    // A name may have passed from one token to another, so it is the token of the job's day that counts.
    auto& token = db.Query("SELECT role FROM tokens WHERE name = ? AND create_time <= ? ORDER BY create_time DESC",
                           job.record.status().owner(), job.record.status().submit_time());
    job.record.set_owned_by_admin(token.executeStep() && token.getColumn(0).getInt() == v1::ROLE_ADMIN);
    token.reset();
  }
  for (auto& row = db.Query("SELECT record FROM checkpoints WHERE job = ?", id); row.executeStep();) {
    ParseColumn(row, 0, job.checkpoints.emplace_back());
  }
  if (job.record.status().state() != v1::JOB_STATE_COMPLETED) {
    auto& last = db.Query("SELECT record FROM metrics WHERE job = ? ORDER BY step DESC LIMIT 1", id);
    if (last.executeStep()) ParseColumn(last, 0, job.last_row);
  }
  if (!with_rows) return;
  for (auto& row = db.Query("SELECT generation, step FROM metrics WHERE job = ? ORDER BY step", id);
       row.executeStep();) {
    job.rows.Add(v1::MakeSavePoint(row.getColumn(0).getInt64(), row.getColumn(1).getInt64()));
  }
}

}  // namespace

Store::Store(std::filesystem::path state_dir, Fd lock, std::unique_ptr<Database> database)
    : state_dir_(std::move(state_dir)), lock_(std::move(lock)), database_(std::move(database)) {}

Store::~Store() = default;

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::filesystem::path& state_dir) {
  RETURN_IF_ERROR(MakeFolders(state_dir, 0700));
  absl::StatusOr<Fd> lock = LockFile(state_dir / "lock");
  if (absl::IsFailedPrecondition(lock.status())) {
    return absl::FailedPreconditionError(absl::StrCat("another coordinator is already using ", state_dir.string(),
                                                      "; stop it, or choose another --state-dir"));
  }
  RETURN_IF_ERROR(lock.status());
  ASSIGN_OR_RETURN(std::unique_ptr<Database> database, Database::Open(state_dir / "coordinator.db", kStoreMigrations));
  std::error_code ignored;
  std::filesystem::remove_all(state_dir / kBackupFolder, ignored);
  return std::unique_ptr<Store>(new Store(state_dir, *std::move(lock), std::move(database)));
}

absl::StatusOr<StoredState> Store::Load() {
  StoredState state;
  RETURN_IF_ERROR(database_->Read([&](Connection& db) {
    for (auto& row = db.Query("SELECT record FROM nodes"); row.executeStep();) {
      ParseColumn(row, 0, state.nodes.emplace_back());
    }
    for (auto& row = db.Query("SELECT record FROM jobs"); row.executeStep();) {
      ParseColumn(row, 0, state.jobs.emplace_back().record);
      StoredJob& job = state.jobs.back();
      LoadDetails(db, job, /*with_rows=*/job.record.status().state() != v1::JOB_STATE_COMPLETED);
    }
  }));
  return state;
}

absl::StatusOr<StoredJob> Store::LoadJob(const std::string& id, bool with_rows) {
  absl::StatusOr<StoredJob> job = absl::NotFoundError(absl::StrCat("the database lacks job ", id));
  RETURN_IF_ERROR(database_->Read([&](Connection& db) {
    auto& row = db.Query("SELECT record FROM jobs WHERE id = ?", id);
    if (!row.executeStep()) return;
    ParseColumn(row, 0, job.emplace().record);
    LoadDetails(db, *job, with_rows);
  }));
  return job;
}

absl::Status Store::Commit(const Decision& decision) {
  if (!decision.HasWrites()) return absl::OkStatus();
  return database_->Write(MustSync(decision) ? Database::Sync::kNow : Database::Sync::kLater, [&](Connection& db) {
    for (const std::string& name : decision.forgotten_nodes) db.Run("DELETE FROM nodes WHERE name = ?", name);
    for (const JobRecord& job : decision.jobs) db.Run("REPLACE INTO jobs VALUES (?, ?)", job.status().id(), job);
    for (const NodeRecord& node : decision.nodes) db.Run("REPLACE INTO nodes VALUES (?, ?)", node.info().name(), node);
    for (const Change& change : decision.changes) {
      RETURN_IF_ERROR(std::visit(ChangeWriter{.db = db, .job = change.job_id}, change.what));
    }
    return absl::OkStatus();
  });
}

absl::Status Store::CheckRoom() const {
  constexpr uintmax_t kMinRoomBytes = 256 << 10;
  return database_->CheckRoom(kMinRoomBytes);
}

absl::StatusOr<v1::ListMetricsResponse> Store::ListMetrics(const std::string& job_id, int64_t after_step, int limit) {
  // Rows of a model with many experts are wide, and a reply must stay below gRPC's usual limit.
  constexpr int kMaxBytes = 3 << 20;
  if (limit < 0) return absl::InvalidArgumentError(absl::StrCat("limit is ", limit, "; it must not be negative"));
  v1::ListMetricsResponse response;
  RETURN_IF_ERROR(database_->Read([&](Connection& db) {
    auto& row = db.Query("SELECT record FROM metrics WHERE job = ? AND step > ? ORDER BY step LIMIT ?", job_id,
                         after_step, limit == 0 ? kMaxRows : std::min(limit, kMaxRows));
    for (int bytes = 0; bytes < kMaxBytes && row.executeStep(); bytes += row.getColumn(0).getBytes()) {
      ParseColumn(row, 0, *response.add_metrics());
    }
  }));
  return response;
}

absl::StatusOr<v1::ListEventsResponse> Store::ListEvents(const std::string& job_id, int64_t after_id) {
  v1::ListEventsResponse response;
  RETURN_IF_ERROR(database_->Read([&](Connection& db) {
    auto& row = db.Query("SELECT record FROM events WHERE job = ? AND id > ? ORDER BY id LIMIT ?", job_id, after_id,
                         kMaxEvents);
    while (row.executeStep()) ParseColumn(row, 0, *response.add_events());
  }));
  return response;
}

absl::StatusOr<v1::JobFiles> Store::ReadFiles(const std::string& job_id) {
  absl::StatusOr<v1::JobFiles> files = absl::NotFoundError(absl::StrCat("the database has no files of job ", job_id));
  RETURN_IF_ERROR(database_->Read([&](Connection& db) {
    auto& row = db.Query("SELECT record FROM files WHERE job = ?", job_id);
    if (row.executeStep()) ParseColumn(row, 0, files.emplace());
  }));
  return files;
}

absl::Status Store::ReadIncidents(v1::Job& job) {
  return database_->Read([&](Connection& db) {
    auto& row = db.Query("SELECT record FROM incidents WHERE job = ? ORDER BY number DESC", job.id());
    // A cleared field keeps its memory, and a copy does not.
    for (v1::Incident incident; row.executeStep(); *job.add_incidents() = incident) {
      ParseColumn(row, 0, incident);
      if (job.incidents_size() >= kIncidentsWithLogTail) incident.clear_log_tail();
    }
    std::ranges::reverse(*job.mutable_incidents());
  });
}

absl::StatusOr<Fd> Store::Backup() {
  int64_t bytes = 0;
  RETURN_IF_ERROR(database_->Read([&](Connection& db) {
    bytes = (db.Number("PRAGMA page_count") - db.Number("PRAGMA freelist_count")) * db.Number("PRAGMA page_size");
  }));
  if (const absl::Status room = database_->CheckRoom(bytes + database_->ReservedBytes()); !room.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("a backup is first made beside the database, but ", room.message()));
  }
  RETURN_IF_ERROR(MakeFolders(state_dir_ / kBackupFolder, 0700));
  const std::filesystem::path copy = state_dir_ / kBackupFolder / absl::StrCat(syscall(SYS_gettid), ".db");
  const absl::Cleanup remove_name = [&] { unlink(copy.c_str()); };
  RETURN_IF_ERROR(database_->Read([&](Connection& db) { db.Run("VACUUM INTO ?", copy.string()); }));
  return OpenFile(copy, O_RDONLY);
}

}  // namespace muster::coordinator
