#include "worker/engine/data/chunk_reader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace muster {
namespace {

constexpr size_t kLongestRowBytes = 1 << 28;

}  // namespace

int64_t Chunk::LineAt(size_t place) const {
  const std::string_view before = std::string_view(text).substr(0, place);
  int64_t line = first_line;
  // Far quicker than std::count, and other threads wait for the reader.
  for (size_t at = before.find('\n'); at != std::string_view::npos; at = before.find('\n', at + 1)) ++line;
  return line;
}

std::string PlaceInFile(const DataFile& file, int64_t line, bool counts_rows) {
  return absl::StrCat(file.path.string(), counts_rows ? " row " : " line ", line);
}

ChunkReader::ChunkReader(std::span<const DataFile> files, const Tokenizer& tokenizer, size_t chunk_bytes,
                         const v1::DataSpec& data, std::stop_token stop)
    : files_(files), tokenizer_(tokenizer), chunk_bytes_(chunk_bytes), data_(data), stop_(std::move(stop)) {}

absl::StatusOr<std::optional<Chunk>> ChunkReader::Next() {
  if (buffer_.file == files_.size()) return std::nullopt;
  if (!source_) {
    ASSIGN_OR_RETURN(source_, FileText::Open(files_[buffer_.file], data_, stop_));
    buffer_.starts_file = true;
  }
  ASSIGN_OR_RETURN(const TextCut cut, source_->holds_rows() ? FindLineEnd() : FindTokenBoundary());

  Chunk chunk = std::move(buffer_);
  chunk.holds_rows = source_->holds_rows();
  chunk.counts_rows = source_->counts_rows();
  chunk.bytes_read = bytes_read_ + source_->bytes_read();
  chunk.ends_file = source_->done() && cut.at == chunk.text.size();
  if (chunk.ends_file) {
    source_.reset();
    bytes_read_ = chunk.bytes_read;
    buffer_ = {.file = chunk.file + 1};
    return chunk;
  }
  const size_t next_start = cut.at - cut.context_bytes;
  buffer_ = {.file = chunk.file,
             .text = chunk.text.substr(next_start),
             .context_bytes = cut.context_bytes,
             .first_line = chunk.LineAt(next_start)};
  chunk.text.resize(cut.at);
  return chunk;
}

absl::Status ChunkReader::Fill(size_t bytes) {
  while (buffer_.text.size() < bytes && !source_->done()) {
    bool fault_is_here = false;
    const absl::Status status = source_->Read(buffer_.text, fault_is_here);
    if (!status.ok()) return fault_is_here ? FaultAt(buffer_.text.size(), status.message()) : status;
  }
  return absl::OkStatus();
}

absl::StatusOr<TextCut> ChunkReader::FindLineEnd() {
  RETURN_IF_ERROR(Fill(chunk_bytes_));
  const size_t line_start = buffer_.text.rfind('\n', chunk_bytes_) + 1;
  for (size_t from = line_start;; from = buffer_.text.size()) {
    RETURN_IF_ERROR(Fill(from + 1));
    const size_t end = std::min(buffer_.text.find('\n', from), buffer_.text.size());
    if (end - line_start > kLongestRowBytes) {
      return FaultAt(line_start,
                     "the line is longer than 256 MiB; put one JSON object on each line, and keep a longer "
                     "document in a text file");
    }
    if (end < buffer_.text.size()) return TextCut{end + 1};
    if (source_->done()) return TextCut{end};
  }
}

absl::StatusOr<TextCut> ChunkReader::FindTokenBoundary() {
  const size_t earliest = buffer_.context_bytes + chunk_bytes_;
  for (size_t ahead = 1 << 12;; ahead *= 4) {
    RETURN_IF_ERROR(Fill(earliest + ahead));
    try {
      if (const std::optional<TextCut> cut = FindTextCut(tokenizer_, buffer_.text, earliest)) return *cut;
    } catch (const TokenizerGaveUp& error) {
      return FaultAt(earliest, error.what());
    }
    if (source_->done()) return TextCut{buffer_.text.size()};
  }
}

absl::Status ChunkReader::FaultAt(size_t place_in_buffer, std::string_view message) const {
  return absl::InvalidArgumentError(absl::StrCat(
      PlaceInFile(files_[buffer_.file], buffer_.LineAt(place_in_buffer), source_->counts_rows()), ": ", message));
}

}  // namespace muster
