#include "worker/engine/weights/draft_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftEnding = ".muster-draft";

absl::StatusOr<std::vector<fs::path>> FolderEntries(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  if (error) return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot list ", folder.string()));
  return entries;
}

absl::Status CheckHoldsOnlyDraft(const fs::path& target) {
  ASSIGN_OR_RETURN(const std::vector<fs::path> entries, FolderEntries(target));
  for (const fs::path& entry : entries) {
    if (entry.filename() == kDraftEnding) continue;
    return absl::InvalidArgumentError(absl::StrCat(target.string(), " is not empty: it holds ",
                                                   entry.filename().string(), "; choose a new or empty folder"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<DraftFolder>> DraftFolder::Start(const fs::path& target) {
  std::error_code error;
  fs::path resolved = fs::weakly_canonical(fs::absolute(target, error), error);
  if (error)
    return absl::InvalidArgumentError(absl::StrCat("cannot write to \"", target.string(), "\": ", error.message()));
  if (!resolved.has_filename()) resolved = resolved.parent_path();

  fs::path draft = resolved.parent_path() / absl::StrCat(".", resolved.filename().string(), kDraftEnding);
  if (fs::is_directory(resolved, error)) {
    // It may be a mount point or someone's current folder, so it is filled rather than replaced.
    RETURN_IF_ERROR(CheckHoldsOnlyDraft(resolved));
    draft = resolved / kDraftEnding;
  } else if (fs::exists(fs::symlink_status(resolved, error))) {
    return absl::InvalidArgumentError(absl::StrCat(resolved.string(), " is a file; choose a new or empty folder"));
  }
  RETURN_IF_ERROR(MakeFolders(draft));
  ASSIGN_OR_RETURN(Fd lock, OpenFile(draft, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::FailedPreconditionError(absl::StrCat("another process is writing ", resolved.string()));
  }
  ASSIGN_OR_RETURN(const std::vector<fs::path> leftovers, FolderEntries(draft));
  for (const fs::path& file : leftovers) {
    fs::remove_all(file, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot remove " + file.string());
  }
  return std::make_unique<DraftFolder>(std::move(resolved), std::move(draft), std::move(lock));
}

DraftFolder::DraftFolder(fs::path target, fs::path draft, Fd lock)
    : target_(std::move(target)), draft_(std::move(draft)), lock_(std::move(lock)) {}

DraftFolder::~DraftFolder() {
  std::error_code ignored;
  if (!draft_.empty()) fs::remove_all(draft_, ignored);
}

absl::Status DraftFolder::Stream(std::string_view name, absl::FunctionRef<absl::Status(AppendBytes append)> write) {
  const fs::path shown = target_ / name;
  const fs::path folder = (draft_ / name).parent_path();
  RETURN_IF_ERROR(MakeFolders(folder));
  ASSIGN_OR_RETURN(const Fd fd, OpenFile(draft_ / name, O_WRONLY | O_CREAT | O_EXCL));
  RETURN_IF_ERROR(write([&](std::string_view bytes) {
    bytes_ += std::ssize(bytes);
    return WriteAll(fd, bytes, shown);
  }));
  files_.emplace_back(name);
  RETURN_IF_ERROR(SyncFile(fd, shown));
  return folder == draft_ ? absl::OkStatus() : SyncFolderNames(folder);
}

absl::Status DraftFolder::Write(std::string_view name, std::string_view bytes) {
  return Stream(name, [&](AppendBytes append) { return append(bytes); });
}

absl::Status DraftFolder::Publish() {
  if (draft_.parent_path() == target_) {
    RETURN_IF_ERROR(CheckHoldsOnlyDraft(target_));
    std::set<fs::path> moved;
    for (const fs::path file : files_) {
      // A folder moves with its first file.
      const fs::path name = *file.begin();
      if (moved.insert(name).second && rename((draft_ / name).c_str(), (target_ / name).c_str()) != 0)
        return FileError("cannot write", target_ / name);
    }
    return SyncFolderNames(target_);
  }
  RETURN_IF_ERROR(SyncFolderNames(draft_));
  // This fails if someone has put anything there meanwhile.
  if (rename(draft_.c_str(), target_.c_str()) != 0) return FileError("cannot make the folder", target_);
  draft_.clear();
  return SyncFolderNames(target_.parent_path());
}

}  // namespace muster
