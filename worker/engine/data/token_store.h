// The tokens of a list of raw files, as a folder of flat arrays that are read by mapping them.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file_hold.h"
#include "common/base/files.h"
#include "common/formats/token_span.h"
#include "worker/engine/data/chat.h"
#include "worker/engine/data/chunk_tokens.h"
#include "worker/engine/data/digest.h"

namespace muster {

class TokenStore {
 public:
  // Raise it when the layout changes, or the tokens that any input gives.
  static constexpr int kVersion = 4;

  struct Summary {
    int64_t token_type = 0;
    int64_t documents = 0;
    int64_t conversation_bytes = 0;
    // The lowest place of a supervised token in any conversation.
    int64_t earliest_answer = std::numeric_limits<int64_t>::max();
    uint64_t text_digest = 0;
    uint64_t conversation_digest = 0;
    LongestConversation longest;
  };

  // How much the files before some file hold.
  struct FileStart {
    int64_t tokens = 0;
    int64_t conversations = 0;
    uint64_t digest = 0;
  };

  // Fails unless the folder is whole, and was written for that many files.
  static absl::StatusOr<TokenStore> Open(const std::filesystem::path& folder, size_t files);
  // Leaves a folder that any process has open, on any machine.
  static void RemoveUnlessOpen(const std::filesystem::path& folder);

  const Summary& summary() const { return *reinterpret_cast<const Summary*>(summary_.data()); }
  // One for each file, and one for the end.
  std::span<const FileStart> file_starts() const;
  // The documents of a file.
  TokenSpan Text(size_t file) const;
  Conversation GetConversation(int64_t index) const;

 private:
  FileHold hold_;
  Mapping summary_;
  Mapping text_;
  Mapping conversations_;
  Mapping conversation_starts_;
};

class TokenStoreWriter {
 public:
  // In a folder that exists. Every id is below `id_limit`.
  absl::Status Create(const std::filesystem::path& folder, int64_t id_limit);
  // Chunks come in order.
  absl::Status Append(ChunkTokens tokens, bool ends_file);
  // Syncs all of it.
  absl::Status Finish();

 private:
  absl::Status Write(size_t array, std::string_view bytes);

  std::filesystem::path folder_;
  std::array<Fd, 3> arrays_;
  TokenStore::Summary summary_;
  std::vector<TokenStore::FileStart> file_starts_ = {{}};
  TokenStore::FileStart written_;
  DataDigest text_digest_;
  DataDigest conversation_digest_;
};

}  // namespace muster
