#include "worker/data/chunk_reader.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "proto/status.h"
#include "proto/text_file.h"
#include "worker/data/unicode.h"

namespace muster {
namespace {

constexpr int64_t kReadBlockBytes = 1 << 16;
// How much text on each side of a cut is tokenised to prove it harmless. Far longer than any token.
constexpr size_t kCutContextBytes = 512;
// A longer run of one kind of character, such as a genome, is cut inside.
constexpr size_t kLongestWordBytes = 1 << 20;
constexpr size_t kLongestRowBytes = 1 << 28;

// Whether the ids before `at` are the same with and without the text after it.
bool TokensEndAt(const Tokenizer& tokenizer, std::string_view text, size_t at) {
  const std::string_view before = TextTail(text.substr(0, at), kCutContextBytes);
  const std::vector<int32_t> alone = tokenizer.Encode(before);
  const std::vector<int32_t> joined =
      tokenizer.Encode(text.substr(at - before.size(), before.size() + kCutContextBytes));
  return std::ranges::mismatch(alone, joined).in1 == alone.end();
}

}  // namespace

ChunkReader::ChunkReader(std::span<const DataFile> files, const Tokenizer& tokenizer, size_t chunk_bytes)
    : files_(files), tokenizer_(tokenizer), chunk_bytes_(chunk_bytes) {}

absl::StatusOr<std::optional<Chunk>> ChunkReader::Next() {
  if (buffer_.file == files_.size()) return std::nullopt;
  if (!fd_.valid()) RETURN_IF_ERROR(OpenNextFile());
  const bool by_line = files_[buffer_.file].kind == DataFile::Kind::kJsonl;
  ASSIGN_OR_RETURN(const size_t cut, by_line ? FindLineEnd() : FindTokenBoundary());

  Chunk chunk = std::move(buffer_);
  chunk.bytes_read = bytes_read_;
  chunk.ends_file = offset_ == size_ && cut == chunk.text.size();
  if (chunk.ends_file) {
    fd_ = Fd();
    buffer_ = {.file = chunk.file + 1};
    return chunk;
  }
  const std::string_view text = chunk.text;
  const size_t context = by_line ? 0 : TextTail(text.substr(0, cut), kCutContextBytes).size();
  buffer_ = {.file = chunk.file,
             .text = std::string(text.substr(cut - context)),
             .context_bytes = context,
             .first_line = chunk.first_line + std::ranges::count(text.substr(0, cut - context), '\n')};
  chunk.text.resize(cut);
  return chunk;
}

absl::Status ChunkReader::OpenNextFile() {
  const std::filesystem::path& path = files_[buffer_.file].path;
  ASSIGN_OR_RETURN(fd_, OpenFile(path, O_RDONLY));
  struct stat info{};
  if (fstat(fd_.get(), &info) != 0) return FileError("cannot read", path);
  size_ = info.st_size;
  std::string head(std::min<int64_t>(size_, 1024), '\0');
  RETURN_IF_ERROR(ReadAt(fd_, 0, head, path));
  offset_ = head.starts_with("\xEF\xBB\xBF") ? 3 : 0;
  bytes_read_ += offset_;
  wide_head_.clear();
  if (IsWideText(head)) {
    // Eight bytes may end between the halves of a surrogate pair.
    wide_head_ = head.substr(0, DecodeText(head.substr(0, 8)).ok() ? 8 : 10);
  } else if (head.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(absl::StrCat(
        path.string(), " holds zero bytes, so it is not text; save it as UTF-8, or use a glob that leaves it out"));
  }
  return absl::OkStatus();
}

absl::Status ChunkReader::Fill(size_t bytes) {
  while (buffer_.text.size() < bytes && offset_ < size_) {
    std::string block(std::min(kReadBlockBytes, size_ - offset_), '\0');
    RETURN_IF_ERROR(ReadAt(fd_, offset_, block, files_[buffer_.file].path));
    const int64_t start = offset_;
    if (wide_head_.empty()) {
      buffer_.text += block;
      offset_ += block.size();
    } else {
      RETURN_IF_ERROR(AppendWide(std::move(block)));
    }
    bytes_read_ += offset_ - start;
  }
  return absl::OkStatus();
}

absl::Status ChunkReader::AppendWide(std::string block) {
  const std::string head = offset_ == 0 ? "" : wide_head_;
  absl::StatusOr<std::string> text = DecodeText(head + block);
  if (!text.ok() && offset_ + block.size() < size_) {
    // Half a surrogate pair waits for the next block.
    block.resize(block.size() - 2);
    text = DecodeText(head + block);
  }
  if (!text.ok()) return FaultInBuffer("the UTF-16 or UTF-32 text after this is broken; save the file as UTF-8");
  buffer_.text.append(*text, DecodeText(head).value_or("").size());
  offset_ += block.size();
  return absl::OkStatus();
}

absl::StatusOr<size_t> ChunkReader::FindLineEnd() {
  for (size_t from = chunk_bytes_; from < kLongestRowBytes + chunk_bytes_; from = buffer_.text.size()) {
    RETURN_IF_ERROR(Fill(from + 1));
    if (const size_t end = buffer_.text.find('\n', from); end != std::string::npos) return end + 1;
    if (offset_ == size_) return buffer_.text.size();
  }
  return FaultInBuffer("the line is longer than 256 MiB; put one JSON object on each line");
}

absl::StatusOr<size_t> ChunkReader::FindTokenBoundary() {
  const size_t earliest = buffer_.context_bytes + std::max(chunk_bytes_, kCutContextBytes);
  for (size_t at = earliest;; ++at) {
    RETURN_IF_ERROR(Fill(at + kCutContextBytes));
    const std::string_view text = buffer_.text;
    if (at + kCutContextBytes > text.size()) return text.size();
    // Bytes that are not UTF-8 end the chunk, whose check then reports them.
    if (ContinuesCharacter(text[at])) {
      if (std::ranges::all_of(text.substr(at, 4), ContinuesCharacter)) return at + 4;
      continue;
    }
    const Character::Kind before = LastCharacter(text.substr(0, at)).kind();
    const bool word_ends = before != Character::Kind::kSpace && before != FirstCharacter(text.substr(at)).kind();
    if ((word_ends || at > earliest + kLongestWordBytes) && TokensEndAt(tokenizer_, text, at)) return at;
  }
}

absl::Status ChunkReader::FaultInBuffer(std::string_view message) const {
  return absl::InvalidArgumentError(absl::StrCat(files_[buffer_.file].path.string(), " line ",
                                                 buffer_.first_line + std::ranges::count(buffer_.text, '\n'), ": ",
                                                 message));
}

}  // namespace muster
