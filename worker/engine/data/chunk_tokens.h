// Turns chunks of raw files into documents and conversations.
#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/data/chat_renderer.h"
#include "worker/engine/data/chunk_reader.h"

namespace muster {

// It is stored as it is, so it has no padding.
struct LongestConversation {
  int64_t tokens = 0;
  int64_t file = 0;
  int64_t line = 0;
  int64_t counts_rows = 0;

  // INVALID_ARGUMENT, with its place, if the job would have to cut it and may not. `files` are those that were read.
  absl::Status CheckFits(const v1::JobSpec& spec, std::span<const DataFile> files) const;
};

struct ChunkTokens {
  // Documents or a part of one, with the start token before each and the end token after it.
  std::vector<int32_t> text;
  int64_t documents = 0;
  // Stored Conversations, and where each starts. A row of preferences gives two: the chosen, then the rejected.
  std::vector<int32_t> conversations;
  std::vector<int64_t> conversation_starts;
  LongestConversation longest;
};

// For one thread. It starts a ChatRenderer at the first conversation. After an error it is of no more use.
class ChunkTokenizer {
 public:
  // The arguments outlive it. Markers that the tokenizer lacks are refused, unless they can be noted in `lacking`.
  ChunkTokenizer(const v1::JobSpec& spec, const Tokenizer& tokenizer, std::stop_token stop = {},
                 std::vector<std::string>* lacking = nullptr);

  // The first bad row is INVALID_ARGUMENT, with its file and line.
  absl::StatusOr<ChunkTokens> Tokenize(const Chunk& chunk, const DataFile& file);

  // Absent until a conversation has come.
  const std::optional<ChatRenderer>& renderer() const { return renderer_; }

 private:
  // Each leaves `line_` at its fault.
  absl::Status AddRows(const Chunk& chunk);
  absl::Status AddWaitingConversations(const Chunk& chunk);

  void AddText(std::string_view text, size_t context_bytes, bool starts_document, bool ends_document);
  void AddDocument(std::string_view text);
  absl::Status AddRow(const nlohmann::json& row, std::string_view text);
  bool IsConversation(const nlohmann::json& row) const;
  absl::Status NoteMarkers(const std::vector<std::string>& markers);

  const v1::DataSpec& data_;
  bool preferences_;
  const Tokenizer& tokenizer_;
  std::stop_token stop_;
  std::vector<std::string>* lacking_;
  std::optional<ChatRenderer> renderer_;

  // Of the current chunk.
  ChunkTokens tokens_;
  int64_t line_ = 0;
  // Its conversations go to the renderer together.
  std::string waiting_rows_;
  std::vector<int64_t> waiting_lines_;
};

}  // namespace muster
