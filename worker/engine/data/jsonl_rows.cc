#include "worker/engine/data/jsonl_rows.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "worker/engine/tokenizer/unicode.h"

namespace muster {
namespace {

constexpr int kDeepestRow = 128;
// A parsed value takes up to 100 bytes, however short its text.
constexpr int kMaxRowValues = 1 << 22;

std::string_view SkipBlanksAndMarks(std::string_view line) {
  do {
    line = absl::StripLeadingAsciiWhitespace(line);
  } while (absl::ConsumePrefix(&line, "\uFEFF"));
  return line;
}

// The place of the quote that closes the string which opens at `start`, or the size of the text.
size_t ClosingQuote(std::string_view text, size_t start) {
  for (size_t at = text.find('"', start + 1); at != std::string_view::npos; at = text.find('"', at + 1)) {
    const size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
  return text.size();
}

size_t NonFiniteLength(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

// Takes the object that starts `line` off it, as standard JSON that is safe to parse, or the rest if it never closes.
// The result may lie in `fixed`.
absl::StatusOr<std::string_view> TakeObject(std::string_view& line, std::string& fixed) {
  int depth = 0;
  int values = 0;
  size_t copied = 0;
  size_t at = 0;
  do {
    const char byte = line[at];
    if (byte == '"') {
      at = ClosingQuote(line, at);
    } else if (byte == '}' || byte == ']') {
      --depth;
    } else if (byte == '{' || byte == '[' || byte == ',') {
      if (byte != ',' && ++depth > kDeepestRow) {
        return absl::InvalidArgumentError(
            absl::StrCat("the row is nested more than ", kDeepestRow, " deep; leave out the keys that are not read"));
      }
      if (++values > kMaxRowValues) {
        return absl::InvalidArgumentError(
            absl::StrCat("the row has more than ", kMaxRowValues, " values; leave out the keys that are not read"));
      }
    } else if (const size_t length = NonFiniteLength(line.substr(at)); length > 0) {
      absl::StrAppend(&fixed, line.substr(copied, at - copied), "null");
      copied = at + length;
      at = copied - 1;
    }
  } while (++at < line.size() && depth > 0);
  const std::string_view rest = line.substr(copied, at - copied);
  line.remove_prefix(copied + rest.size());
  return fixed.empty() ? rest : std::string_view(fixed.append(rest));
}

// The library's account of a fault, without the whole of the text that it had read.
std::string_view ParseFault(std::string_view what) {
  what = what.substr(0, what.find("; last read"));
  const size_t dash = what.find(" - ");
  return dash == std::string_view::npos ? what : what.substr(dash + 3);
}

absl::StatusOr<nlohmann::json> ParseObject(std::string_view text) {
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    if (error.byte > text.size()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the JSON in ", Quoted(text), " is not finished; put one whole object on each line, as `jq -c .` does"));
    }
    const size_t at = std::max<size_t>(error.byte, 1) - 1;
    return absl::InvalidArgumentError(absl::StrCat("the JSON is not valid at byte ", at + 1, ", near ",
                                                   Quoted(text.substr(at - TextTail(text.substr(0, at), 30).size())),
                                                   " (", ParseFault(error.what()), "); fix or remove the row"));
  } catch (const nlohmann::json::exception&) {
    return absl::InvalidArgumentError(absl::StrCat("a number in ", Quoted(text), " is too large; put it in quotes"));
  }
}

}  // namespace

absl::Status ForEachJsonRow(std::string_view line, JsonRowVisitor visit) {
  for (line = SkipBlanksAndMarks(line); !line.empty(); line = SkipBlanksAndMarks(line)) {
    if (line.front() == '[') {
      return absl::InvalidArgumentError("the row is a JSON array; put one object on each line, as `jq -c '.[]'` does");
    }
    if (line.front() != '{') {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(line), " is not a JSON object; put one object on each line, and nothing else"));
    }
    std::string fixed;
    ASSIGN_OR_RETURN(const std::string_view text, TakeObject(line, fixed));
    ASSIGN_OR_RETURN(const nlohmann::json row, ParseObject(text));
    RETURN_IF_ERROR(visit(row, text));
  }
  return absl::OkStatus();
}

}  // namespace muster
