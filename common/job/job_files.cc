#include "common/job/job_files.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/data_files.h"
#include "common/job/keys/keys.h"

namespace muster {
namespace {

constexpr size_t kLongestCopiedPath = 1024;

absl::Status TooMuchToCopy(std::string_view excess) {
  return absl::InvalidArgumentError(
      absl::StrCat("files: at most ", kMaxCopiedFiles, " files and ", kMaxCopiedBytes >> 20, " MiB are copied, and ",
                   excess, "; list only code and settings, and give data by a path that every node has"));
}

absl::StatusOr<std::set<std::string>> PathsOfEntry(const std::string& entry, const v1::JobSpec& spec) {
  const std::filesystem::path base = spec.work_dir();
  const std::filesystem::path pattern = (base / entry).lexically_normal().lexically_relative(base);
  if (entry.empty() || pattern.empty() || *pattern.begin() == "..") {
    return absl::InvalidArgumentError(absl::StrCat(Quoted(entry), " is not below ", base.string(),
                                                   "; set work_dir to a folder that holds all the files"));
  }
  const auto passes_over = [&](const std::filesystem::path& found) {
    const std::filesystem::path path = found.lexically_normal();
    return path.filename() == "__pycache__" || path == spec.output_dir() || PathExists(path / "metrics.jsonl") ||
           PathExists(path / ".muster-files");
  };
  ASSIGN_OR_RETURN(const auto found, FindFiles(base, pattern, passes_over, kMaxCopiedFiles));
  if (found.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(entry), " matches no file in ", base.string(), "; correct it"));
  }
  std::set<std::string> paths;
  for (const std::filesystem::path& path : found) paths.insert(path.lexically_normal().lexically_relative(base));
  return paths;
}

}  // namespace

bool StaysBelowItsFolder(std::string_view path) {
  const std::vector<std::string_view> parts = absl::StrSplit(path, '/');
  return path.size() <= kLongestCopiedPath && !absl::StrContains(path, '\0') &&
         std::ranges::none_of(parts, [](std::string_view part) { return part.empty() || part == "." || part == ".."; });
}

absl::StatusOr<v1::JobFiles> CollectJobFiles(const v1::JobSpec& spec) {
  std::set<std::string> paths;
  for (int i = 0; i < spec.files_size(); ++i) {
    absl::StatusOr<std::set<std::string>> found = PathsOfEntry(spec.files(i), spec);
    RETURN_IF_ERROR(WithContext(found.status(), ItemKey("files", i)));
    paths.merge(*found);
    if (paths.size() > kMaxCopiedFiles) return TooMuchToCopy(absl::StrCat(Quoted(spec.files(i)), " makes more files"));
  }
  v1::JobFiles files;
  int64_t bytes = 0;
  for (const std::string& name : paths) {
    const std::filesystem::path path = std::filesystem::path(spec.work_dir()) / name;
    std::error_code error;
    const auto size = static_cast<int64_t>(std::filesystem::file_size(path, error));
    if (error || ValidUtf8Length(name) < name.size()) {
      return absl::InvalidArgumentError(absl::StrCat("files: ", Quoted(RepairUtf8(name)),
                                                     " is not a regular file with a name in UTF-8; leave it out"));
    }
    bytes += size;
    if (bytes > kMaxCopiedBytes) return TooMuchToCopy(absl::StrCat(name, ", of ", size, " bytes, makes more"));
    absl::StatusOr<std::string> content = ReadFile(path);
    if (!content.ok()) return absl::InvalidArgumentError(absl::StrCat("files: ", content.status().message()));
    v1::JobFiles::File& file = *files.add_files();
    file.set_path(name);
    file.set_content(*std::move(content));
    file.set_executable(access(path.c_str(), X_OK) == 0);
  }
  return files;
}

absl::Status CheckJobFiles(const v1::JobFiles& files) {
  if (files.files().empty()) return absl::InvalidArgumentError("files: the request brings none; use `muster submit`");
  int64_t bytes = 0;
  for (const v1::JobFiles::File& file : files.files()) {
    bytes += std::ssize(file.content());
    if (StaysBelowItsFolder(file.path())) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("files: ", Quoted(file.path()), " is not a plain path below a folder"));
  }
  if (files.files_size() <= kMaxCopiedFiles && bytes <= kMaxCopiedBytes) return absl::OkStatus();
  return TooMuchToCopy(absl::StrCat("these are ", files.files_size(), " files of ", bytes, " bytes"));
}

}  // namespace muster
