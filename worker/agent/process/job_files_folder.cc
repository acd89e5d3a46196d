#include "worker/agent/process/job_files_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/job/job_files.h"
#include "worker/agent/storage/file_system.h"

namespace muster::agent {
namespace {

constexpr const char* kListOfCopiedFiles = ".muster-files";

absl::StatusOr<std::filesystem::path> PrivateTemporaryFolder(const std::string& job_id) {
  std::filesystem::path folder = std::filesystem::temp_directory_path() / absl::StrCat("muster-", job_id);
  RETURN_IF_ERROR(MakeFolders(folder, 0700));
  struct stat facts{};
  if (lstat(folder.c_str(), &facts) == 0 && S_ISDIR(facts.st_mode) && facts.st_uid == geteuid()) return folder;
  return absl::PermissionDeniedError(absl::StrCat(folder.string(), " is someone else's; remove it"));
}

// A file that is right already stays, since another rank may be reading it. Nothing is synced: each start looks again.
absl::Status PutFile(const std::filesystem::path& path, std::string_view content, bool executable) {
  if (const auto held = ReadFile(path);
      held.ok() && *held == content && (!executable || access(path.c_str(), X_OK) == 0)) {
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  const std::string draft = storage::NewDraftOf(path);
  {
    ASSIGN_OR_RETURN(const Fd file, OpenFile(draft, O_WRONLY | O_CREAT | O_EXCL, executable ? 0777 : 0666));
    RETURN_IF_ERROR(WriteAll(file, content, path));
  }
  return rename(draft.c_str(), path.c_str()) == 0 ? absl::OkStatus() : FileError("cannot write", path);
}

}  // namespace

absl::StatusOr<std::filesystem::path> UnpackJobFiles(const v1::JobFiles& files, const std::string& job_id,
                                                     const std::filesystem::path& output_dir) {
  RETURN_IF_ERROR(CheckJobFiles(files));
  std::filesystem::path folder = output_dir / "files";
  if (output_dir.empty()) {
    ASSIGN_OR_RETURN(folder, PrivateTemporaryFolder(job_id));
  }
  std::set<std::string> names;
  for (const v1::JobFiles::File& file : files.files()) names.insert(file.path());
  const std::string before = ReadFile(folder / kListOfCopiedFiles).value_or("");
  for (const std::string_view name : absl::StrSplit(before, '\0', absl::SkipEmpty())) {
    if (!names.contains(std::string(name)) && StaysBelowItsFolder(name)) unlink((folder / name).c_str());
  }
  for (const v1::JobFiles::File& file : files.files()) {
    RETURN_IF_ERROR(PutFile(folder / file.path(), file.content(), file.executable()));
  }
  RETURN_IF_ERROR(PutFile(folder / kListOfCopiedFiles, absl::StrJoin(names, std::string_view("\0", 1)), false));
  return folder;
}

}  // namespace muster::agent
