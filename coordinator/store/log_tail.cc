#include "coordinator/store/log_tail.h"

#include <exception>

#include "SQLiteCpp/Column.h"
#include "absl/strings/str_cat.h"
#include "coordinator/store/database.h"

namespace muster::coordinator {

absl::StatusOr<int64_t> CursorBeforeTail(const std::filesystem::path& state_dir, const std::string& job_id,
                                         std::optional<int> rank, int64_t lines) {
  const std::filesystem::path file = state_dir / "logs.db";
  try {
    Connection db(file, SQLite::OPEN_READONLY);
    return rank ? db.Number("SELECT id FROM lines WHERE job = ? AND rank = ? ORDER BY id DESC LIMIT 1 OFFSET ?", job_id,
                            *rank, lines)
                : db.Number("SELECT id FROM lines WHERE job = ? ORDER BY id DESC LIMIT 1 OFFSET ?", job_id, lines);
  } catch (const std::exception& error) {
    return absl::UnavailableError(absl::StrCat(file.string(), ": ", error.what()));
  }
}

}  // namespace muster::coordinator
