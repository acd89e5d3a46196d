// Keeps the tokens of raw files, so that a node tokenises them once.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/formats/data_files.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/data/token_store.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {

// An entry is a folder RECIPE/STATE. RECIPE hashes the paths and options, and STATE the files' sizes and times, so
// finding an entry reads no data. It is written under RECIPE/lock and renamed into place when whole, and it replaces
// those of the recipe's older entries that no process has open.
class TokenCache {
 public:
  // The arguments outlive the cache.
  TokenCache(const v1::JobSpec& spec, const PrepareOptions& options) : spec_(spec), options_(options) {}

  // CANCELLED: options.on_progress said so. INVALID_ARGUMENT: the data is at fault.
  absl::StatusOr<TokenStore> Open(std::span<const DataFile> files);

 private:
  struct SourceState;

  absl::StatusOr<TokenStore> OpenOrMake(std::span<const DataFile> files);
  SourceState ReadSourceState(std::span<const DataFile> files) const;
  absl::Status Report(int64_t bytes_done, const SourceState& state) const;
  absl::Status MakeUnlessThere(std::span<const DataFile> files, const SourceState& state,
                               const std::filesystem::path& entry);
  absl::Status Make(std::span<const DataFile> files, const SourceState& state, const std::filesystem::path& entry,
                    const Fd& lock);

  const v1::JobSpec& spec_;
  const PrepareOptions& options_;
  // Loaded once for all the corpora of a blend, and again only if its files change.
  std::unique_ptr<Tokenizer> tokenizer_;
  uint64_t tokenizer_state_ = 0;
};

}  // namespace muster
