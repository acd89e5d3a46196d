#include "worker/engine/data/token_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/formats/chat_format.h"
#include "common/formats/tokenizer_files.h"
#include "worker/engine/data/tokenize_files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr auto kLockPollInterval = std::chrono::milliseconds(25);
constexpr const char* kRecipeLockName = "lock";

std::string RecipeName(std::span<const DataFile> files, const v1::JobSpec& spec) {
  DataDigest digest;
  for (const DataFile& file : files) digest.AddField(file.path.native());
  const v1::DataSpec& data = spec.data();
  v1::ChatSpec chat = data.chat();
  // Conversations are stored whole.
  chat.clear_truncate();
  for (const std::string& option : {data.tokenizer(), data.column(), ToJson(chat)}) digest.AddField(option);
  for (const std::string& token : data.added_tokens()) digest.AddField(token);
  digest.AddNumber(data.eod_id());
  digest.AddNumber(data.has_bos_id() ? data.bos_id() : -1);
  digest.AddNumber(spec.has_dpo() ? 1 : 0);
  return absl::StrCat("v", TokenStore::kVersion, "-", digest.hex());
}

// Returns its size. A missing file leaves zeros; reading it will say what is wrong.
int64_t AddSizeAndTime(const fs::path& path, DataDigest& digest) {
  struct stat info{};
  stat(path.c_str(), &info);
  digest.AddNumber(info.st_size);
  // A program can put the modification time back, but not the time of the last change.
  for (const timespec& time : {info.st_mtim, info.st_ctim}) {
    digest.AddNumber(time.tv_sec);
    digest.AddNumber(time.tv_nsec);
  }
  return info.st_size;
}

// A lack of descriptors or memory says nothing against an entry.
bool NeedsMaking(const absl::StatusOr<TokenStore>& store) {
  return !store.ok() && !absl::IsResourceExhausted(store.status());
}

// Older states, and the drafts of killed processes.
void RemoveOtherEntries(const fs::path& entry) {
  std::error_code error;
  for (fs::directory_iterator it(entry.parent_path(), error), end; !error && it != end; it.increment(error)) {
    if (it->path() != entry && it->path().filename() != kRecipeLockName) TokenStore::RemoveUnlessOpen(it->path());
  }
}

// NFS remembers for a while that a name was missing, so the entry may be there after all. Only a rename finds out.
absl::Status PublishEntry(const fs::path& draft, const fs::path& entry, size_t files) {
  if (rename(draft.c_str(), entry.c_str()) == 0) return absl::OkStatus();
  if (errno != ENOTEMPTY && errno != EEXIST) return FileError("cannot make", entry);
  if (!NeedsMaking(TokenStore::Open(entry, files))) return absl::OkStatus();
  // It is damaged, or still hidden. Under another name, those who have it open keep it.
  const fs::path aside = absl::StrCat(entry.string(), "-", absl::ToUnixNanos(absl::Now()));
  if (rename(entry.c_str(), aside.c_str()) != 0 || rename(draft.c_str(), entry.c_str()) != 0) {
    return FileError("cannot replace", entry);
  }
  TokenStore::RemoveUnlessOpen(aside);
  return absl::OkStatus();
}

// The lock file carries its holder's progress to those who wait.
void ShareProgress(const Fd& lock, int64_t bytes_done) {
  [[maybe_unused]] const ssize_t written = pwrite(lock.get(), &bytes_done, sizeof(bytes_done), 0);
}

int64_t SharedProgress(const fs::path& lock) {
  int64_t bytes_done = 0;
  std::ifstream(lock, std::ios::binary).read(reinterpret_cast<char*>(&bytes_done), sizeof(bytes_done));
  return bytes_done;
}

}  // namespace

struct TokenCache::SourceState {
  std::string name;
  uint64_t of_tokenizer = 0;
  int64_t data_bytes = 0;
};

TokenCache::SourceState TokenCache::ReadSourceState(std::span<const DataFile> files) const {
  SourceState state;
  DataDigest digest;
  for (const fs::path& path : TokenizerSources(spec_.data().tokenizer())) AddSizeAndTime(path, digest);
  state.of_tokenizer = digest.value();
  for (const fs::path& path : ChatFormatSources(spec_.data())) AddSizeAndTime(path, digest);
  for (const DataFile& file : files) state.data_bytes += AddSizeAndTime(file.path, digest);
  state.name = digest.hex();
  return state;
}

absl::StatusOr<TokenStore> TokenCache::Open(std::span<const DataFile> files) {
  ASSIGN_OR_RETURN(TokenStore store, OpenOrMake(files));
  RETURN_IF_ERROR(store.summary().longest.CheckFits(spec_, files));
  return store;
}

absl::StatusOr<TokenStore> TokenCache::OpenOrMake(std::span<const DataFile> files) {
  if (options_.cache_dir.empty()) return absl::FailedPreconditionError("raw data needs a folder for its tokens");
  const SourceState state = ReadSourceState(files);
  const fs::path entry = options_.cache_dir / RecipeName(files, spec_) / state.name;
  if (auto store = TokenStore::Open(entry, files.size()); !NeedsMaking(store)) return store;

  const absl::Status status = MakeUnlessThere(files, state, entry);
  if (absl::IsResourceExhausted(status)) {
    return absl::ResourceExhaustedError(
        absl::StrCat(status.message(), "; the token cache needs 2 to 4 bytes a token, so make room for ",
                     options_.cache_dir.string(), ", or move it with MUSTER_CACHE_DIR or the worker's --cache-dir"));
  }
  RETURN_IF_ERROR(status);
  return TokenStore::Open(entry, files.size());
}

absl::Status TokenCache::Report(int64_t bytes_done, const SourceState& state) const {
  if (!options_.on_progress || options_.on_progress(std::min(bytes_done, state.data_bytes), state.data_bytes)) {
    return absl::OkStatus();
  }
  return absl::CancelledError("preparing the data was cancelled");
}

absl::Status TokenCache::MakeUnlessThere(std::span<const DataFile> files, const SourceState& state,
                                         const fs::path& entry) {
  RETURN_IF_ERROR(MakeFolders(entry.parent_path()));
  const fs::path lock_path = entry.parent_path() / kRecipeLockName;
  while (true) {
    const absl::StatusOr<Fd> lock = LockFile(lock_path);
    // Listing makes a network file system notice what another node has made, which spares making it again.
    std::error_code ignored;
    if (lock.ok()) const fs::directory_iterator listing(entry.parent_path(), ignored);
    if (!NeedsMaking(TokenStore::Open(entry, files.size()))) return absl::OkStatus();
    if (lock.ok()) return Make(files, state, entry, *lock);
    if (!absl::IsFailedPrecondition(lock.status())) return lock.status();
    RETURN_IF_ERROR(Report(SharedProgress(lock_path), state));
    std::this_thread::sleep_for(kLockPollInterval);
  }
}

absl::Status TokenCache::Make(std::span<const DataFile> files, const SourceState& state, const fs::path& entry,
                              const Fd& lock) {
  RemoveOtherEntries(entry);
  const fs::path draft = entry.parent_path() / "draft";
  const absl::Cleanup remove_draft = [&] {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
  };
  RETURN_IF_ERROR(MakeFolders(draft));
  if (std::exchange(tokenizer_state_, state.of_tokenizer) != state.of_tokenizer) tokenizer_.reset();
  RETURN_IF_ERROR(TokenizeFiles(files, spec_, options_, tokenizer_, draft, [&](int64_t bytes_done) {
    ShareProgress(lock, bytes_done);
    return Report(bytes_done, state);
  }));
  if (ReadSourceState(files).name != state.name) {
    return absl::AbortedError(absl::StrCat("a file changed while ", files.front().path.string(),
                                           " and the rest were being tokenised; try again once they are complete"));
  }
  RETURN_IF_ERROR(PublishEntry(draft, entry, files.size()));
  return Report(state.data_bytes, state);
}

}  // namespace muster
