// The file operations that change an output_dir. Any of them may block for as long as the storage does.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/files.h"

namespace muster::storage {

class FileWriter {
 public:
  virtual ~FileWriter() = default;
  virtual absl::Status Write(std::string_view bytes) = 0;
  virtual absl::Status Sync() = 0;
};

struct FileInfo {
  int64_t bytes = 0;
  // Seconds since 1970.
  double modified = 0;
};

// A crash may lose bytes that were not synced, and names whose folder was not. A missing path is NOT_FOUND.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<FileWriter>> Create(const std::filesystem::path& file) = 0;
  virtual absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to) = 0;
  // Its parent must exist. It may exist itself.
  virtual absl::Status MakeFolder(const std::filesystem::path& folder) = 0;
  virtual absl::Status SyncFolder(const std::filesystem::path& folder) = 0;
  // A file, or a folder with all that it holds. It may be missing.
  virtual absl::Status Remove(const std::filesystem::path& path) = 0;

  virtual absl::StatusOr<std::string> Read(const std::filesystem::path& file) = 0;
  virtual absl::StatusOr<FileInfo> Stat(const std::filesystem::path& path) = 0;
  virtual absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& folder) = 0;
  // Keeps readers away while the descriptor is open. It is not valid if someone is reading the file now.
  virtual absl::StatusOr<Fd> TryLock(const std::filesystem::path& file) = 0;
};

FileSystem& LocalFileSystem();

inline constexpr std::string_view kDraftSuffix = ".tmp";

// Has `fill` write a draft, then syncs it, renames it and syncs the folder, so a crash leaves the old file or the whole
// new one. Returns the file, still open at its end.
absl::StatusOr<std::unique_ptr<FileWriter>> Publish(FileSystem& files, const std::filesystem::path& file,
                                                    const std::function<absl::Status(FileWriter&)>& fill);
absl::Status PublishBytes(FileSystem& files, const std::filesystem::path& file, std::string_view bytes);

// Makes one folder, and syncs its name.
absl::Status MakeLastingFolder(FileSystem& files, const std::filesystem::path& folder);

absl::StatusOr<bool> Exists(FileSystem& files, const std::filesystem::path& path);

}  // namespace muster::storage
