#include "worker/data/token_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "proto/data/tokenizer_files.h"
#include "proto/status.h"
#include "worker/data/tokenize_files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr auto kLockPollInterval = std::chrono::milliseconds(25);

std::string RecipeName(std::span<const DataFile> files, const v1::DataSpec& data) {
  DataDigest digest;
  for (const DataFile& file : files) digest.AddField(file.path.native());
  const v1::ChatSpec chat = CompleteChat(data.chat());
  for (const std::string& option : {data.tokenizer(), data.column(), chat.begin(), chat.system(), chat.user(),
                                    chat.assistant(), chat.separator()}) {
    digest.AddField(option);
  }
  digest.AddNumber(data.eod_id());
  return absl::StrCat("v", TokenStore::kVersion, "-", digest.hex());
}

struct SourceState {
  std::string name;
  int64_t data_bytes = 0;
};

SourceState ReadSourceState(std::span<const DataFile> files, const v1::DataSpec& data) {
  DataDigest digest;
  const auto add = [&](const fs::path& path) {
    // A missing file leaves zeros; reading it will say what is wrong.
    struct stat info{};
    stat(path.c_str(), &info);
    for (const int64_t number : {info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec}) digest.AddNumber(number);
    return info.st_size;
  };
  SourceState state;
  for (const DataFile& file : files) state.data_bytes += add(file.path);
  for (const fs::path& path : TokenizerSources(data.tokenizer())) add(path);
  state.name = digest.hex();
  return state;
}

// Older states, damaged entries and the drafts of killed processes. Whoever has mapped one can go on reading it.
void RemoveEntries(const fs::path& cache_dir, const std::string& recipe) {
  std::error_code error;
  for (fs::directory_iterator it(cache_dir, error), end; !error && it != end; it.increment(error)) {
    std::error_code ignored;
    if (it->path().filename().native().starts_with(recipe + "-")) fs::remove_all(it->path(), ignored);
  }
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

absl::StatusOr<TokenStore> OpenCachedTokens(std::span<const DataFile> files, const v1::DataSpec& data,
                                            const PrepareOptions& options) {
  if (options.cache_dir.empty()) return absl::FailedPreconditionError("raw data needs a folder for its tokens");
  const std::string recipe = RecipeName(files, data);
  const SourceState state = ReadSourceState(files, data);
  const fs::path entry = options.cache_dir / absl::StrCat(recipe, "-", state.name);
  if (auto store = TokenStore::Open(entry, files.size()); store.ok()) return store;

  const auto report = [&](int64_t bytes_done) {
    if (!options.on_progress || options.on_progress(std::min(bytes_done, state.data_bytes), state.data_bytes)) {
      return absl::OkStatus();
    }
    return absl::CancelledError("preparing the data was cancelled");
  };
  RETURN_IF_ERROR(MakeFolders(options.cache_dir));
  const fs::path lock_path = options.cache_dir / (recipe + ".lock");
  absl::StatusOr<Fd> lock;
  while (true) {
    lock = LockFile(lock_path);
    if (auto store = TokenStore::Open(entry, files.size()); store.ok()) return store;
    if (!absl::IsFailedPrecondition(lock.status())) break;
    RETURN_IF_ERROR(report(SharedProgress(lock_path)));
    std::this_thread::sleep_for(kLockPollInterval);
  }
  RETURN_IF_ERROR(lock.status());

  RemoveEntries(options.cache_dir, recipe);
  const fs::path draft = entry.native() + ".draft";
  const absl::Cleanup remove_draft = [&] {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
  };
  RETURN_IF_ERROR(MakeFolders(draft));
  RETURN_IF_ERROR(TokenizeFiles(files, data, options, draft, [&](int64_t bytes_done) {
    ShareProgress(*lock, bytes_done);
    return report(bytes_done);
  }));
  if (ReadSourceState(files, data).name != state.name) {
    return absl::AbortedError(absl::StrCat("a file changed while ", files.front().path.string(),
                                           " and the rest were being tokenised; try again once they are complete"));
  }
  if (rename(draft.c_str(), entry.c_str()) != 0) return FileError("cannot make", entry);
  RETURN_IF_ERROR(report(state.data_bytes));
  return TokenStore::Open(entry, files.size());
}

}  // namespace muster
