// The text of a raw file of any form, in UTF-8 with "\n". That of a file of rows is JSONL.
#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/files.h"
#include "common/base/text_decoder.h"
#include "common/formats/data_files.h"
#include "muster/v1/job.pb.h"
#include "worker/engine/data/ingest_process.h"
#include "worker/engine/data/json_array.h"

namespace muster {

// The ingest helper reads tables and compressed files, from a descriptor that is opened here.
class FileText {
 public:
  static absl::StatusOr<FileText> Open(const DataFile& file, const v1::DataSpec& data, const std::stop_token& stop);

  // Appends a block. On a fault of the text, `text` ends where the fault is and `fault_is_here` is set.
  absl::Status Read(std::string& text, bool& fault_is_here);

  bool done() const { return done_; }
  // Of the file itself.
  int64_t bytes_read() const;
  bool holds_rows() const { return kind_ != DataFile::Kind::kText; }
  // Whether a line of the text has the number of a row of the file, since the file's own lines tell nothing.
  bool counts_rows() const;

 private:
  absl::Status ReadBlock(std::string& block);

  std::filesystem::path path_;
  DataFile::Kind kind_ = DataFile::Kind::kText;
  Fd fd_;
  int64_t size_ = 0;
  // Of what the file or the helper has given.
  int64_t offset_ = 0;
  bool done_ = false;
  std::unique_ptr<IngestProcess> helper_;
  TextDecoder decoder_;
  JsonArraySplitter splitter_;
};

}  // namespace muster
