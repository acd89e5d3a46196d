#include "worker/agent/storage/mirror.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/remote.h"
#include "spdlog/spdlog.h"
#include "worker/agent/storage/in_parallel.h"

namespace muster::storage {

namespace fs = std::filesystem;

namespace {

constexpr int kObjectsInFlight = 4;
constexpr int kRangesInFlight = 4;
constexpr int64_t kStartBytes = 64 << 10;
constexpr std::chrono::milliseconds kMirrorPollPeriod{20};
constexpr std::chrono::duration<double> kFirstRetryDelay{0.05};
constexpr std::chrono::duration<double> kLongestRetryDelay{5};
// No bucket's name starts with a dot.
constexpr std::string_view kRecordsFolder = ".records";
constexpr std::string_view kHeldFolder = ".held";
constexpr std::string_view kLeaseFile = ".lease";
constexpr std::string_view kLeasedUse = "restore";

absl::Status WriteAtOffset(const fs::path& file, int64_t offset, std::string_view bytes) {
  ASSIGN_OR_RETURN(const Fd fd, OpenFile(file, O_WRONLY));
  if (lseek(fd.get(), offset, SEEK_SET) < 0) return FileError("cannot write", file);
  return WriteAll(fd, bytes, file);
}

// So that a disk which is too small says so before anything is fetched, and not once it has been filled.
absl::Status ReserveRoom(const Fd& fd, const Object& object, const fs::path& mirror) {
  if (TEMP_FAILURE_RETRY(fallocate(fd.get(), 0, 0, object.bytes)) == 0) return absl::OkStatus();
  const int error = errno;
  // Not every file system can reserve.
  if (error != ENOSPC && error != EDQUOT) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(absl::ErrnoToStatus(error, absl::StrCat("cannot keep the ", object.bytes, " bytes of ", object.url,
                                                           " in ", mirror.parent_path().string()))
                       .message(),
                   "; make room, or move the cache with --cache-dir or MUSTER_CACHE_DIR"));
}

// Whether the file was not removed, or replaced, between its opening and its locking.
bool IsStillAt(const Fd& fd, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(fd.get(), &opened) == 0 && stat(path.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

std::vector<fs::path> ChildrenOf(const fs::path& folder) {
  std::vector<fs::path> children;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    children.push_back(it->path());
  }
  return children;
}

// Gives a copy that is in use another name, since NFS would take it from its readers along with its last. LockFile
// makes the file if it seems to be missing, so a look-up that NFS has cached cannot hide one.
void KeepIfHeld(const fs::path& file, const fs::path& mirror) {
  struct stat info{};
  if (!absl::IsFailedPrecondition(LockFile(file).status()) || stat(file.c_str(), &info) != 0) return;
  MakeFolders(mirror / kHeldFolder).IgnoreError();
  std::error_code ignored;
  fs::create_hard_link(file, mirror / kHeldFolder / absl::StrCat(info.st_ino), ignored);
}

// The same time on every node, which changes with the object's bytes. That spares engines hashing a copy.
absl::Status SetTimeOfCopy(const Fd& fd, const Object& object, const fs::path& file) {
  constexpr uint64_t kNanoseconds = 1'000'000'000;
  const timespec time{static_cast<time_t>(object.modified),
                      static_cast<int64_t>(std::stoull(Checksum(object.etag), nullptr, 16) % kNanoseconds)};
  return futimens(fd.get(), std::array{time, time}.data()) == 0 ? absl::OkStatus() : FileError("cannot write", file);
}

void RemoveUnlessLeased(const fs::path& folder) {
  const fs::path lease = folder / kLeaseFile;
  const absl::StatusOr<Fd> lock = LockFile(lease);
  if (!lock.ok() || !IsStillAt(*lock, lease)) return;
  std::error_code ignored;
  for (const fs::path& child : ChildrenOf(folder)) {
    if (child != lease) fs::remove_all(child, ignored);
  }
  fs::remove(lease, ignored);
  fs::remove(folder, ignored);
}

}  // namespace

Mirror::Mirror(ObjectStore& store, fs::path folder, MirrorProgress& progress, Options options)
    : store_(store), folder_(std::move(folder)), progress_(progress), options_(std::move(options)) {}

absl::StatusOr<std::string> Mirror::PathOf(std::string_view url) const {
  ASSIGN_OR_RETURN(const std::string normal, NormalRemote(url));
  const std::string below = normal.substr(kS3Scheme.size());
  if (below.starts_with('.')) return absl::InvalidArgumentError(absl::StrCat(normal, " does not start with a bucket"));
  return (folder_ / below).string();
}

absl::Status Mirror::Pause(std::chrono::duration<double> delay) {
  for (; delay.count() > 0 && !options_.stop.stop_requested(); delay -= kMirrorPollPeriod) {
    ++progress_.ticks;
    std::this_thread::sleep_for(kMirrorPollPeriod);
  }
  return options_.stop.stop_requested() ? absl::CancelledError("the files are no longer wanted") : absl::OkStatus();
}

absl::Status Mirror::Persist(const std::function<absl::Status()>& request) {
  const auto start = std::chrono::steady_clock::now();
  for (std::chrono::duration<double> delay{0};; delay = std::min(2 * delay + kFirstRetryDelay, kLongestRetryDelay)) {
    RETURN_IF_ERROR(Pause(delay));
    absl::Status status = request();
    ++progress_.ticks;
    if (!absl::IsUnavailable(status) || std::chrono::steady_clock::now() - start >= options_.patience) return status;
    if (delay.count() == 0) spdlog::warn("waiting for the storage: {}", status.message());
  }
}

absl::StatusOr<Listing> Mirror::List(const std::string& prefix, ObjectStore::Depth depth) {
  absl::StatusOr<Listing> listing;
  RETURN_IF_ERROR(Persist([&] { return (listing = store_.List(prefix, depth)).status(); }));
  // Some tools make an empty object to stand for a folder.
  std::erase_if(listing->objects, [](const Object& object) { return object.url.ends_with('/'); });
  return listing;
}

absl::StatusOr<std::string> Mirror::ReadRange(const Object& object, int64_t start, int64_t bytes) {
  bytes = std::min(bytes, object.bytes - start);
  if (bytes <= 0) return "";
  absl::StatusOr<std::string> data;
  const absl::Status status = Persist([&] { return (data = store_.Get(object, start, bytes)).status(); });
  if (absl::IsNotFound(status) || absl::IsAborted(status)) {
    return absl::AbortedError(absl::StrCat(object.url, " was changed or removed while it was being fetched"));
  }
  RETURN_IF_ERROR(status);
  progress_.bytes += bytes;
  return data;
}

absl::StatusOr<std::string> Mirror::Read(const Object& object) { return ReadRange(object, 0, object.bytes); }

absl::StatusOr<std::string> Mirror::ReadStart(const Object& object) {
  ASSIGN_OR_RETURN(std::string start, ReadRange(object, 0, kStartBytes));
  uint64_t length = 0;
  if (!object.url.ends_with(".safetensors") || start.size() < sizeof(length)) return start;
  std::memcpy(&length, start.data(), sizeof(length));
  // The reader says what is wrong with such a file.
  if (length > kLongestSafetensorsHeader) return start;
  // No tensor's bytes come along, since a check that compares two tensors must see both or neither.
  const auto header = static_cast<int64_t>(sizeof(length) + length);
  ASSIGN_OR_RETURN(const std::string rest, ReadRange(object, std::ssize(start), header - std::ssize(start)));
  return start.append(rest).substr(0, header);
}

absl::Status Mirror::Download(const Object& object, bool whole, const fs::path& file) {
  ASSIGN_OR_RETURN(const Fd fd, OpenFile(file, O_WRONLY | O_CREAT | O_TRUNC));
  if (whole) RETURN_IF_ERROR(ReserveRoom(fd, object, folder_));
  if (ftruncate(fd.get(), object.bytes) != 0) return FileError("cannot write", file);
  const int64_t range = options_.range_bytes;
  RETURN_IF_ERROR(InParallel(whole ? (object.bytes + range - 1) / range : 1, kRangesInFlight, [&](int64_t index) {
    const absl::StatusOr<std::string> bytes = whole ? ReadRange(object, index * range, range) : ReadStart(object);
    return bytes.ok() ? WriteAtOffset(file, index * range, *bytes) : bytes.status();
  }));
  RETURN_IF_ERROR(SetTimeOfCopy(fd, object, file));
  return SyncFile(fd, file);
}

absl::Status Mirror::FetchOne(const Object& object, bool whole) {
  ASSIGN_OR_RETURN(const fs::path file, PathOf(object.url));
  // Says what the copy holds, and is its lock.
  const fs::path record = folder_ / kRecordsFolder / Checksum(object.url);
  const std::string version = absl::StrCat(
      object.etag.empty() ? absl::StrCat(static_cast<int64_t>(object.modified)) : object.etag, " ", object.bytes);
  const auto is_current = [&] {
    const std::string held = ReadFile(record).value_or("");
    std::error_code ignored;
    return (held == version + " whole" || (!whole && held == version + " start")) &&
           fs::file_size(file, ignored) == object.bytes;
  };
  absl::StatusOr<Fd> lock;
  while (true) {
    lock = LockFile(record);
    if (is_current()) return absl::OkStatus();
    if (!absl::IsFailedPrecondition(lock.status())) break;
    RETURN_IF_ERROR(Pause(kMirrorPollPeriod));
  }
  RETURN_IF_ERROR(lock.status());

  const fs::path draft = record.string() + ".draft";
  const absl::Cleanup remove_draft = [&] { unlink(draft.c_str()); };
  RETURN_IF_ERROR(Download(object, whole, draft));
  RETURN_IF_ERROR(MakeFolders(file.parent_path()));
  // A folder whose objects are gone may be in the way.
  rmdir(file.c_str());
  KeepIfHeld(file, folder_);
  if (rename(draft.c_str(), file.c_str()) != 0) return FileError("cannot replace", file);
  // The record must never be newer than the name, even after a crash.
  RETURN_IF_ERROR(SyncFolderNames(file.parent_path()));
  if (ftruncate(lock->get(), 0) != 0) return FileError("cannot write", record);
  return WriteAll(*lock, version + (whole ? " whole" : " start"), record);
}

absl::Status Mirror::Fetch(const std::vector<Object>& objects, const Wholeness& whole) {
  RETURN_IF_ERROR(MakeFolders(folder_ / kRecordsFolder));
  for (const fs::path& kept : ChildrenOf(folder_ / kHeldFolder)) {
    if (LockFile(kept).ok()) unlink(kept.c_str());
  }
  return InParallel(std::ssize(objects), kObjectsInFlight,
                    [&](int64_t index) { return FetchOne(objects[index], whole(objects[index])); });
}

absl::Status Mirror::Prune(std::string_view url, const std::function<bool(const std::string&)>& is_gone) {
  ASSIGN_OR_RETURN(const fs::path folder, PathOf(url));
  for (const fs::path& child : ChildrenOf(folder)) {
    const std::string child_url = (fs::path(url) / child.filename()).string();
    std::error_code ignored;
    if (fs::is_directory(child, ignored)) {
      RETURN_IF_ERROR(Prune(child_url, is_gone));
    } else if (is_gone(child_url)) {
      KeepIfHeld(child, folder_);
      if (unlink(child.c_str()) != 0 && errno != ENOENT) return FileError("cannot remove", child);
    }
  }
  return absl::OkStatus();
}

fs::path MirrorFolder(const fs::path& cache_dir, std::string_view use, std::string_view store) {
  return MirrorsFolder(cache_dir) / absl::StrCat(use, "-", Checksum(store));
}

absl::StatusOr<std::unique_ptr<MirrorLease>> MirrorLease::Take(const fs::path& cache_dir, std::string_view store,
                                                               std::string_view url) {
  const fs::path folder = MirrorFolder(cache_dir, kLeasedUse, absl::StrCat(store, " ", url));
  const fs::path lease = folder / kLeaseFile;
  // It goes round again only when another process has just removed the folder.
  while (true) {
    RETURN_IF_ERROR(MakeFolders(folder));
    absl::StatusOr<Fd> lock = OpenFile(lease, O_RDWR | O_CREAT);
    if (absl::IsNotFound(lock.status())) continue;
    RETURN_IF_ERROR(lock.status());
    if (TEMP_FAILURE_RETRY(flock(lock->get(), LOCK_SH)) != 0) return FileError("cannot lock", lease);
    if (IsStillAt(*lock, lease)) return std::make_unique<MirrorLease>(folder, *std::move(lock));
  }
}

MirrorLease::~MirrorLease() {
  // A child that is being started may hold the descriptor too, so closing it is not enough.
  flock(lock_.get(), LOCK_UN);
  for (const fs::path& folder : ChildrenOf(folder_.parent_path())) {
    if (folder.filename().native().starts_with(kLeasedUse)) RemoveUnlessLeased(folder);
  }
}

}  // namespace muster::storage
