#include "worker/engine/data/token_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace muster {
namespace {

enum StoreArray { kTextArray, kConversationArray, kStartArray };
constexpr std::array kStoreArrayNames = {"text", "conversations", "conversation_starts"};
// A Summary, then the FileStarts.
constexpr const char* kStoreSummaryName = "summary";

}  // namespace

absl::StatusOr<TokenStore> TokenStore::Open(const std::filesystem::path& folder, size_t files) {
  absl::Status damaged = absl::DataLossError(absl::StrCat(folder.string(), " is damaged"));
  TokenStore store;
  ASSIGN_OR_RETURN(store.hold_, HoldFile(folder / kStoreSummaryName));
  ASSIGN_OR_RETURN(store.summary_, Mapping::Open(folder / kStoreSummaryName));
  if (store.summary_.size() != sizeof(Summary) + (files + 1) * sizeof(FileStart)) return damaged;
  ASSIGN_OR_RETURN(store.text_, Mapping::Open(folder / kStoreArrayNames[kTextArray]));
  ASSIGN_OR_RETURN(store.conversations_, Mapping::Open(folder / kStoreArrayNames[kConversationArray]));
  ASSIGN_OR_RETURN(store.conversation_starts_, Mapping::Open(folder / kStoreArrayNames[kStartArray]));
  const FileStart& end = store.file_starts().back();
  if (store.text_.size() != end.tokens * TokenWidth(static_cast<TokenType>(store.summary().token_type)) ||
      store.conversations_.size() != store.summary().conversation_bytes ||
      store.conversation_starts_.size() != end.conversations * sizeof(int64_t)) {
    return damaged;
  }
  return store;
}

void TokenStore::RemoveUnlessOpen(const std::filesystem::path& folder) {
  std::error_code ignored;
  {
    // This makes the file if it seems to be missing, so a look-up that NFS has cached cannot hide a reader.
    const absl::StatusOr<Fd> lock = LockFile(folder / kStoreSummaryName);
    // A full disk can keep a draft from getting a summary, but not an open store from having one.
    if (!lock.ok() && (!absl::IsResourceExhausted(lock.status()) || PathExists(folder / kStoreSummaryName))) return;
    std::filesystem::remove(folder / kStoreSummaryName, ignored);
  }
  std::filesystem::remove_all(folder, ignored);
}

std::span<const TokenStore::FileStart> TokenStore::file_starts() const {
  return {reinterpret_cast<const FileStart*>(summary_.data() + sizeof(Summary)),
          (summary_.size() - sizeof(Summary)) / sizeof(FileStart)};
}

TokenSpan TokenStore::Text(size_t file) const {
  const auto type = static_cast<TokenType>(summary().token_type);
  const int64_t first = file_starts()[file].tokens;
  return {text_.data() + first * TokenWidth(type), file_starts()[file + 1].tokens - first, type};
}

Conversation TokenStore::GetConversation(int64_t index) const {
  const int64_t start = reinterpret_cast<const int64_t*>(conversation_starts_.data())[index];
  return Conversation(reinterpret_cast<const int32_t*>(conversations_.data()) + start);
}

absl::Status TokenStoreWriter::Create(const std::filesystem::path& folder, int64_t id_limit) {
  folder_ = folder;
  summary_.token_type = static_cast<int64_t>(id_limit <= 1 << 16 ? TokenType::kU16 : TokenType::kI32);
  for (size_t i = 0; i < arrays_.size(); ++i) {
    ASSIGN_OR_RETURN(arrays_[i], OpenFile(folder / kStoreArrayNames[i], O_WRONLY | O_CREAT | O_EXCL));
  }
  return absl::OkStatus();
}

absl::Status TokenStoreWriter::Write(size_t array, std::string_view bytes) {
  if (array == kTextArray) text_digest_.AddBytes(bytes);
  if (array == kConversationArray) conversation_digest_.AddBytes(bytes);
  return WriteAll(arrays_[array], bytes, folder_ / kStoreArrayNames[array]);
}

absl::Status TokenStoreWriter::Append(ChunkTokens tokens, bool ends_file) {
  if (static_cast<TokenType>(summary_.token_type) == TokenType::kU16) {
    const std::vector<uint16_t> narrow(tokens.text.begin(), tokens.text.end());
    RETURN_IF_ERROR(Write(kTextArray, RawBytes<uint16_t>(narrow)));
  } else {
    RETURN_IF_ERROR(Write(kTextArray, RawBytes<int32_t>(tokens.text)));
  }
  for (int64_t& start : tokens.conversation_starts) {
    if (const Conversation conversation(&tokens.conversations[start]); conversation.stretches() > 0) {
      summary_.earliest_answer = std::min<int64_t>(summary_.earliest_answer, conversation.stretch_start(0));
    }
    start += summary_.conversation_bytes / sizeof(int32_t);
  }
  RETURN_IF_ERROR(Write(kConversationArray, RawBytes<int32_t>(tokens.conversations)));
  RETURN_IF_ERROR(Write(kStartArray, RawBytes<int64_t>(tokens.conversation_starts)));
  if (tokens.longest.tokens > summary_.longest.tokens) summary_.longest = tokens.longest;
  summary_.documents += tokens.documents;
  summary_.conversation_bytes += tokens.conversations.size() * sizeof(int32_t);
  written_.tokens += tokens.text.size();
  written_.conversations += tokens.conversation_starts.size();
  if (!ends_file) return absl::OkStatus();
  written_.digest = text_digest_.value() ^ (conversation_digest_.value() << 1);
  file_starts_.push_back(written_);
  return absl::OkStatus();
}

absl::Status TokenStoreWriter::Finish() {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    RETURN_IF_ERROR(SyncFile(arrays_[i], folder_ / kStoreArrayNames[i]));
  }
  summary_.text_digest = text_digest_.value();
  summary_.conversation_digest = conversation_digest_.value();
  return ReplaceFile(folder_ / kStoreSummaryName, absl::StrCat(RawBytes<TokenStore::Summary>({&summary_, 1}),
                                                               RawBytes<TokenStore::FileStart>(file_starts_)));
}

}  // namespace muster
