#include "worker/engine/data/file_text.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace muster {
namespace {

constexpr int64_t kReadBlockBytes = 1 << 16;

// Null for one that is read here.
const char* TableFormatOf(DataFile::Kind kind) {
  using enum DataFile::Kind;
  return kind == kCsv ? "csv" : kind == kParquet ? "parquet" : kind == kArrow ? "arrow" : nullptr;
}

}  // namespace

absl::StatusOr<FileText> FileText::Open(const DataFile& file, const v1::DataSpec& data, const std::stop_token& stop) {
  FileText text;
  text.path_ = file.path;
  text.kind_ = file.kind == DataFile::Kind::kCsv && IsOfFirstRelease(data) ? DataFile::Kind::kText : file.kind;
  ASSIGN_OR_RETURN(text.fd_, OpenFile(file.path, O_RDONLY));
  struct stat info{};
  if (fstat(text.fd_.get(), &info) != 0) return FileError("cannot read", file.path);
  text.size_ = info.st_size;
  const char* table = TableFormatOf(text.kind_);
  if (table == nullptr && !file.compressed) return text;
  auto helper =
      IngestProcess::Start({"read", table == nullptr ? "bytes" : table, data.column()}, text.fd_, "reading it", stop);
  RETURN_IF_ERROR(WithContext(helper.status(), file.path.string()));
  text.helper_ = *std::move(helper);
  return text;
}

absl::Status FileText::ReadBlock(std::string& block) {
  if (helper_ == nullptr) {
    block.resize(std::min(kReadBlockBytes, size_ - offset_));
    done_ = offset_ + std::ssize(block) == size_;
    return ReadAt(fd_, offset_, block, path_);
  }
  const absl::StatusOr<bool> more = helper_->Receive(block);
  done_ = more.ok() && !*more;
  if (more.ok()) return absl::OkStatus();
  // The helper names a line of CSV itself.
  const std::string_view message = more.status().message();
  return {more.status().code(), absl::StrCat(path_.string(), message.starts_with("line ") ? " " : ": ", message)};
}

absl::Status FileText::Read(std::string& text, bool& fault_is_here) {
  std::string block;
  RETURN_IF_ERROR(ReadBlock(block));
  fault_is_here = true;
  if (offset_ == 0 && block.starts_with("version https://git-lfs")) {
    return absl::InvalidArgumentError("the file is a Git LFS pointer; fetch the data itself with `git lfs pull`");
  }
  offset_ += std::ssize(block);
  std::string decoded;
  const bool may_be_array = kind_ == DataFile::Kind::kJsonl;
  absl::Status status = decoder_.Append(block, done_, may_be_array ? decoded : text);
  if (may_be_array) RETURN_IF_ERROR(splitter_.Append(decoded, done_ && status.ok(), text));
  if (status.ok()) return status;
  return absl::InvalidArgumentError(absl::StrCat(status.message(), ". A glob can leave the file out"));
}

int64_t FileText::bytes_read() const {
  if (done_) return size_;
  // The helper shares this descriptor's place in the file.
  return helper_ == nullptr ? offset_ : std::clamp<int64_t>(lseek(fd_.get(), 0, SEEK_CUR), 0, size_);
}

bool FileText::counts_rows() const {
  return kind_ == DataFile::Kind::kParquet || kind_ == DataFile::Kind::kArrow || splitter_.found_array();
}

}  // namespace muster
