#include "worker/engine/data/json_array.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/text_file.h"

namespace muster {

absl::Status JsonArraySplitter::Append(std::string_view block, bool last, std::string& lines) {
  if (form_ == Form::kUnknown) {
    const std::string_view rest = absl::StripLeadingAsciiWhitespace(block);
    leading_newlines_ += std::ranges::count(block.substr(0, block.size() - rest.size()), '\n');
    if (rest.empty()) return absl::OkStatus();
    block = rest;
    form_ = block.front() == '[' ? Form::kArray : Form::kLines;
    if (form_ == Form::kLines) lines.append(leading_newlines_, '\n');
  }
  if (form_ == Form::kLines) {
    lines += block;
    return absl::OkStatus();
  }
  while (!block.empty()) {
    const char byte = block.front();
    if (open_brackets_ > 1 || (open_brackets_ == 1 && byte == '{')) {
      CopyObject(block, lines);
      continue;
    }
    if (byte == (open_brackets_ == 0 ? '[' : ']')) {
      open_brackets_ = 1 - open_brackets_;
    } else if (!absl::ascii_isspace(byte) && (byte != ',' || open_brackets_ == 0)) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quoted(block), open_brackets_ == 0 ? " follows the end of the array; remove it"
                                             : R"( is not a JSON object; write each row like {"text": "..."})"));
    }
    block.remove_prefix(1);
  }
  if (!last || open_brackets_ == 0) return absl::OkStatus();
  return absl::InvalidArgumentError("the file ends before its JSON array does; fetch or write it again");
}

void JsonArraySplitter::CopyObject(std::string_view& block, std::string& lines) {
  const size_t start = lines.size();
  size_t taken = 0;
  do {
    const char byte = block[taken];
    if (in_string_) {
      in_string_ = escaped_ || byte != '"';
      escaped_ = !escaped_ && byte == '\\';
    } else if (byte == '"') {
      in_string_ = true;
    } else if (byte == '{' || byte == '[') {
      ++open_brackets_;
    } else if (byte == '}' || byte == ']') {
      --open_brackets_;
    }
  } while (++taken < block.size() && open_brackets_ > 1);
  lines += block.substr(0, taken);
  // Like a newline, a tab is white space between values and a fault inside a string.
  std::replace(lines.begin() + static_cast<ptrdiff_t>(start), lines.end(), '\n', '\t');
  if (open_brackets_ == 1) lines += '\n';
  block.remove_prefix(taken);
}

}  // namespace muster
