// Cuts raw files into chunks of UTF-8 that threads can tokenise apart.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "common/formats/data_files.h"
#include "worker/engine/data/file_text.h"
#include "worker/engine/tokenizer/text_cuts.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {

struct Chunk {
  // Its place in the list of files.
  size_t file = 0;
  // Of rows, whole lines of JSONL. Every line ending is "\n". Not yet checked to be valid.
  std::string text;
  // `text` starts with this much of the chunk before, so that the rest is tokenised as it would be in place.
  size_t context_bytes = 0;
  // The line that `text` starts in.
  int64_t first_line = 1;
  // As FileText has them.
  bool holds_rows = false;
  bool counts_rows = false;
  bool starts_file = false;
  bool ends_file = false;
  // Of all files, once this chunk is done.
  int64_t bytes_read = 0;

  int64_t LineAt(size_t place) const;
};

// "chats.jsonl line 3", or "chats.parquet row 3".
std::string PlaceInFile(const DataFile& file, int64_t line, bool counts_rows);

// Where it cuts depends on the text alone, not on its encoding. Each file gives at least one chunk.
class ChunkReader {
 public:
  // The arguments outlive the reader.
  ChunkReader(std::span<const DataFile> files, const Tokenizer& tokenizer, size_t chunk_bytes,
              const v1::DataSpec& data = v1::DataSpec::default_instance(), std::stop_token stop = {});

  // Absent after the last one.
  absl::StatusOr<std::optional<Chunk>> Next();

 private:
  // Reads until the buffer holds `bytes` or the file ends.
  absl::Status Fill(size_t bytes);
  absl::StatusOr<TextCut> FindLineEnd();
  absl::StatusOr<TextCut> FindTokenBoundary();
  absl::Status FaultAt(size_t place_in_buffer, std::string_view message) const;

  std::span<const DataFile> files_;
  const Tokenizer& tokenizer_;
  size_t chunk_bytes_;
  const v1::DataSpec& data_;
  std::stop_token stop_;
  // Of the files that are done.
  int64_t bytes_read_ = 0;

  std::optional<FileText> source_;
  // The next chunk, with all that has been read beyond it.
  Chunk buffer_;
};

}  // namespace muster
