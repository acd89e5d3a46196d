// Local copies of objects, which the processes of a node share.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/files.h"
#include "worker/agent/storage/object_store.h"

namespace muster::storage {

struct MirrorProgress {
  std::atomic<int64_t> bytes = 0;
  // Rises with each request, and while it waits for the storage or for another process.
  std::atomic<int64_t> ticks = 0;
};

// An object is fetched under a lock of its own and renamed into place. A copy whose ETag and size are still the
// object's is left untouched, so what was tokenised from it stays valid. CANCELLED: `stop` was requested.
// RESOURCE_EXHAUSTED: the disk is full, and the copies that were there are as they were. A copy that is replaced or
// pruned stays on the disk for as long as it has a FileHold.
class Mirror {
 public:
  struct Options {
    // How long a request is tried again while the storage is unavailable.
    std::chrono::duration<double> patience{0};
    std::stop_token stop;
    int64_t range_bytes = 8 << 20;
  };
  // Whether a file is wanted whole. If not, it gets its size and its start: of safetensors, exactly the header.
  using Wholeness = std::function<bool(const Object&)>;

  Mirror(ObjectStore& store, std::filesystem::path folder, MirrorProgress& progress, Options options);

  // INVALID_ARGUMENT: the key has a part that would lead elsewhere, such as "..".
  absl::StatusOr<std::string> PathOf(std::string_view url) const;

  absl::StatusOr<Listing> List(const std::string& prefix, ObjectStore::Depth depth);
  absl::StatusOr<std::string> Read(const Object& object);
  absl::Status Fetch(const std::vector<Object>& objects, const Wholeness& whole);
  // Removes the copies below the folder `url` whose own URL `is_gone` accepts.
  absl::Status Prune(std::string_view url, const std::function<bool(const std::string&)>& is_gone);

 private:
  absl::Status FetchOne(const Object& object, bool whole);
  absl::Status Download(const Object& object, bool whole, const std::filesystem::path& file);
  absl::StatusOr<std::string> ReadRange(const Object& object, int64_t start, int64_t bytes);
  absl::StatusOr<std::string> ReadStart(const Object& object);
  absl::Status Persist(const std::function<absl::Status()>& request);
  absl::Status Pause(std::chrono::duration<double> delay);

  ObjectStore& store_;
  const std::filesystem::path folder_;
  MirrorProgress& progress_;
  const Options options_;
};

// The folder in a node's cache for one store's objects and one `use`. Uses differ in what may be missing from a file.
std::filesystem::path MirrorFolder(const std::filesystem::path& cache_dir, std::string_view use,
                                   std::string_view store);

// A folder for mirroring one checkpoint, which is removed when no process of the node holds it any more.
class MirrorLease {
 public:
  static absl::StatusOr<std::unique_ptr<MirrorLease>> Take(const std::filesystem::path& cache_dir,
                                                           std::string_view store, std::string_view url);
  MirrorLease(std::filesystem::path folder, Fd lock) : folder_(std::move(folder)), lock_(std::move(lock)) {}
  // Also removes the folders that killed processes left.
  ~MirrorLease();

  const std::filesystem::path& folder() const { return folder_; }

 private:
  const std::filesystem::path folder_;
  Fd lock_;
};

}  // namespace muster::storage
