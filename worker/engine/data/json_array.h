// Reads a file that is one JSON array as if it were JSONL.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace muster {

// Takes a file's text block by block. An array comes out with one object on each line, and any other text as it is.
class JsonArraySplitter {
 public:
  // On INVALID_ARGUMENT, `lines` ends where the fault is.
  absl::Status Append(std::string_view block, bool last, std::string& lines);

  bool found_array() const { return form_ == Form::kArray; }

 private:
  enum class Form { kUnknown, kLines, kArray };

  // Takes the current object's part off `block`.
  void CopyObject(std::string_view& block, std::string& lines);

  Form form_ = Form::kUnknown;
  int64_t leading_newlines_ = 0;
  // The array counts too.
  int64_t open_brackets_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace muster
