// The numbered records of a list of files: first those packed from its documents, then its conversations.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file_hold.h"
#include "common/formats/data_files.h"
#include "common/formats/megatron.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/data/block_check.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/data/token_cache.h"
#include "worker/engine/data/token_store.h"

namespace muster {

enum class DataUse {
  // Records of seq_len + 1 tokens that do not overlap. The short tail is dropped.
  kTrain,
  // Records overlap by one token, so that each token but the first is a target. The last is short.
  kEval,
};

class Corpus {
 public:
  // INVALID_ARGUMENT if the files give nothing to learn from.
  static absl::StatusOr<Corpus> Open(std::vector<DataFile> files, const v1::JobSpec& spec, DataUse use,
                                     TokenCache& cache, const JobMirrors& mirrors);

  int64_t records() const { return packed_records_ + conversations_ / record_conversations_; }
  Row Read(int64_t record) const;
  RowSize Measure(int64_t record) const;
  // Visits every conversation.
  double MeanRecordTokens() const;
  // The file that a record starts in.
  const std::filesystem::path& FileOf(int64_t record) const;

  struct Counts {
    int64_t documents = 0;
    int64_t tokens = 0;
    int64_t targets = 0;
    int64_t truncated_records = 0;
    int64_t records_without_targets = 0;
  };
  // Documents and tokens are those of all files; the rest is of the first `records`. Visits every conversation.
  Counts Count(int64_t records) const;

  const std::vector<DataFile>& files() const { return files_; }
  struct Content {
    // Tells the first file in which two corpora differ.
    uint64_t digest = 0;
    // Only for a Megatron file.
    std::unique_ptr<BlockCheck> check;
  };
  // One for each file.
  const std::vector<Content>& contents() const { return contents_; }
  uint64_t digest() const { return digest_; }
  bool has_conversations() const { return conversations_ > 0; }

 private:
  // A stretch of the documents' tokens.
  struct Segment {
    int64_t start = 0;
    TokenSpan span;
    size_t file = 0;
  };

  absl::Status OpenFiles(TokenCache& cache, const JobMirrors& mirrors);
  absl::Status OpenTokenFile(size_t index, bool mirrored, DataDigest& digest);
  void AddSegment(const TokenSpan& span, size_t file);
  absl::Status CheckHasTargets() const;
  std::vector<Segment>::const_iterator SegmentAt(int64_t token) const;
  void CopyTokens(int64_t first, int64_t count, int32_t* out) const;
  Row ReadPacked(int64_t record) const;
  // The `index`th of the record's.
  Conversation ConversationOf(int64_t record, int index) const;
  void AppendConversation(const Conversation& conversation, const std::filesystem::path& file, Row& row) const;

  std::vector<DataFile> files_;
  std::vector<Content> contents_;
  std::optional<TokenStore> store_;
  // For each file in the store, its place in `files_`.
  std::vector<size_t> stored_files_;
  std::vector<MegatronFile> token_files_;
  std::vector<FileHold> held_mirrors_;
  std::vector<Segment> segments_;
  int64_t tokens_ = 0;
  uint64_t digest_ = 0;

  int32_t seq_len_ = 0;
  // The tokens of a conversation that are read.
  int32_t conversation_limit_ = 0;
  // Two under DPO.
  int record_conversations_ = 1;
  int32_t vocab_ = 0;
  int32_t end_token_ = 0;
  bool reset_documents_ = false;
  // Tokens from the start of one packed record to the next.
  int64_t stride_ = 0;
  int64_t packed_records_ = 0;
  int64_t conversations_ = 0;
};

}  // namespace muster
