#include "coordinator/store/database.h"

#include <exception>
#include <stdexcept>
#include <utility>

#include "SQLiteCpp/Column.h"
#include "absl/strings/str_cat.h"
#include "proto/status.h"

namespace muster::coordinator {
namespace {

constexpr int kBusyTimeoutMs = 2000;
constexpr size_t kMostIdleReaders = 8;

}  // namespace

Connection::Connection(const std::filesystem::path& file, int flags)
    : database_(file.string(), flags, kBusyTimeoutMs) {}

SQLite::Statement& Connection::Prepare(const char* sql) {
  SQLite::Statement& statement = statements_.try_emplace(sql, database_, sql).first->second;
  statement.tryReset();
  return statement;
}

void Connection::Abandon() {
  for (auto& [sql, statement] : statements_) statement.tryReset();
  database_.tryExec("ROLLBACK");
}

void ParseColumn(const SQLite::Statement& row, int column, google::protobuf::MessageLite& message) {
  if (!message.ParseFromString(row.getColumn(column).getString())) {
    throw std::runtime_error(absl::StrCat("a stored ", message.GetTypeName(), " is damaged"));
  }
}

absl::Status Database::Guard(const std::function<absl::Status()>& body) const {
  try {
    return body();
  } catch (const std::exception& error) {
    return absl::UnavailableError(absl::StrCat(file_.string(), ": ", error.what()));
  }
}

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const std::filesystem::path& file,
                                                         std::span<const char* const> migrations) {
  std::unique_ptr<Database> database(new Database(file));
  int64_t version = 0;
  RETURN_IF_ERROR(database->Guard([&] {
    database->writer_ = std::make_unique<Connection>(file, SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE);
    version = database->writer_->Number("PRAGMA user_version");
    if (version > static_cast<int64_t>(migrations.size()) || version < 0) {
      return absl::FailedPreconditionError(absl::StrCat(file.string(), " has schema version ", version,
                                                        ", and this release knows only up to ", migrations.size(),
                                                        "; run the newer muster-coordinator that wrote it"));
    }
    database->writer_->Script("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216");
    return absl::OkStatus();
  }));
  for (; version < migrations.size(); ++version) {
    RETURN_IF_ERROR(database->Write(Sync::kNow, [&](Connection& connection) {
      connection.Script(absl::StrCat(migrations[version], "; PRAGMA user_version = ", version + 1));
      return absl::OkStatus();
    }));
  }
  return database;
}

absl::Status Database::Write(Sync sync, const std::function<absl::Status(Connection&)>& body) {
  const std::lock_guard lock(writer_mutex_);
  absl::Status status = Guard([&] {
    writer_->Script(sync == Sync::kNow ? "PRAGMA synchronous = FULL" : "PRAGMA synchronous = NORMAL");
    writer_->Run("BEGIN IMMEDIATE");
    RETURN_IF_ERROR(body(*writer_));
    writer_->Run("COMMIT");
    return absl::OkStatus();
  });
  if (!status.ok()) writer_->Abandon();
  return status;
}

absl::Status Database::Read(const std::function<void(Connection&)>& body) {
  std::unique_ptr<Connection> reader;
  if (const std::lock_guard lock(readers_mutex_); !idle_readers_.empty()) {
    reader = std::move(idle_readers_.back());
    idle_readers_.pop_back();
  }
  RETURN_IF_ERROR(Guard([&] {
    if (!reader) reader = std::make_unique<Connection>(file_, SQLite::OPEN_READONLY);
    body(*reader);
    return absl::OkStatus();
  }));
  reader->Abandon();
  const std::lock_guard lock(readers_mutex_);
  if (idle_readers_.size() < kMostIdleReaders) idle_readers_.push_back(std::move(reader));
  return absl::OkStatus();
}

}  // namespace muster::coordinator
