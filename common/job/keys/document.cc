#include "common/job/keys/document.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/base/text_file.h"

namespace muster {
namespace {

using Kind = DocumentNode::Kind;

constexpr size_t kMaxNesting = 16;
constexpr size_t kLongestKey = 1024;
// In both, keys count, and so do the copies made for anchors and aliases.
constexpr size_t kMaxDocumentValues = 1'000'000;
constexpr size_t kMaxDocumentTextBytes = 32 << 20;

std::string TooManyValues() { return absl::StrCat("it has more than ", kMaxDocumentValues, " keys and values"); }
std::string TooDeep() { return absl::StrCat("it is nested more than ", kMaxNesting, " levels deep"); }

// Tells a limit from a fault of syntax.
struct PastLimit : YAML::ParserException {
  using ParserException::ParserException;
};

// Builds the tree from the parser's events, which unlike yaml-cpp's own tree lets it bound what aliases expand to.
class TreeBuilder : public YAML::EventHandler {
 public:
  DocumentNode TakeRoot() { return std::exchange(root_, {}); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { Finish({.line = mark.line + 1}, anchor); }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw YAML::ParserException(mark, "an alias stands inside its own anchor");
    DocumentNode copy = found->second;
    copy.line = mark.line + 1;
    Charge(copy, open_.size());
    Finish(std::move(copy), YAML::NullAnchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    RefuseCustomTag(mark, tag);
    Finish({.kind = Kind::kScalar, .text = value, .line = mark.line + 1, .quoted = tag != "?"}, anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    Open(Kind::kList, mark, tag, anchor);
  }
  void OnSequenceEnd() override { Close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    Open(Kind::kMap, mark, tag, anchor);
  }
  void OnMapEnd() override { Close(); }

 private:
  struct OpenNode {
    DocumentNode node;
    YAML::anchor_t anchor;
    std::optional<DocumentNode> key;
  };

  template <typename Error = YAML::ParserException>
  [[noreturn]] static void Refuse(int line, const std::string& message) {
    YAML::Mark mark;
    mark.line = line - 1;
    throw Error(mark, message);
  }

  static void RefuseCustomTag(const YAML::Mark& mark, const std::string& tag) {
    if (tag.size() > 1 && tag[0] == '!') Refuse(mark.line + 1, "the tag " + tag + " is not supported; write the value");
  }

  void Charge(const DocumentNode& node, size_t depth) {
    bytes_ += node.name.size() + node.text.size();
    if (++values_ > kMaxDocumentValues || bytes_ > kMaxDocumentTextBytes) {
      Refuse<PastLimit>(node.line,
                        anchors_.empty() ? TooManyValues() : "its aliases expand to too much; write the values out");
    }
    if (depth > kMaxNesting) Refuse<PastLimit>(node.line, TooDeep());
    for (const DocumentNode& child : node.children) Charge(child, depth + 1);
  }

  void Open(Kind kind, const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor) {
    RefuseCustomTag(mark, tag);
    open_.push_back({.node = {.kind = kind, .line = mark.line + 1}, .anchor = anchor});
    if (open_.size() > kMaxNesting) Refuse<PastLimit>(mark.line + 1, TooDeep());
  }

  void Close() {
    OpenNode closed = std::move(open_.back());
    open_.pop_back();
    Finish(std::move(closed.node), closed.anchor);
  }

  void Finish(DocumentNode node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) Charge(anchors_[anchor] = node, 0);
    if (open_.empty()) {
      root_ = std::move(node);
      return;
    }
    OpenNode& parent = open_.back();
    // The parser can repeat an empty entry without end on malformed input.
    Charge({.line = node.line}, 0);
    if (parent.node.kind == Kind::kMap) {
      if (!parent.key) {
        if (node.kind != Kind::kScalar) Refuse(node.line, "a key is missing here, or is not plain text");
        if (node.text.size() > kLongestKey) {
          Refuse<PastLimit>(node.line, absl::StrCat("a key is longer than ", kLongestKey, " bytes"));
        }
        parent.key = std::move(node);
        return;
      }
      node.name = std::move(parent.key->text);
      node.line = parent.key->line;
      parent.key.reset();
    }
    parent.node.children.push_back(std::move(node));
  }

  std::vector<OpenNode> open_;
  std::map<YAML::anchor_t, DocumentNode> anchors_;
  DocumentNode root_;
  size_t values_ = 0;
  size_t bytes_ = 0;
};

std::optional<uint32_t> SurrogateAt(std::string_view text, uint32_t first) {
  uint32_t code = 0;
  if (text.size() < 6 || !text.starts_with("\\u") || !absl::SimpleHexAtoi(text.substr(2, 4), &code)) return {};
  return code - first < 0x400 ? std::optional(code - first) : std::nullopt;
}

// Whether the first line that is no comment starts with a brace.
bool IsBraced(std::string_view text) {
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::string_view content = absl::StripLeadingAsciiWhitespace(line);
    if (!content.empty() && !content.starts_with('#') && !content.starts_with("//")) return content.starts_with('{');
  }
  return false;
}

// DeepSpeed's own reader takes // comments. Only those are cut that cannot be a part of a YAML value.
std::string_view WithoutSlashComment(std::string_view line) {
  const std::string_view content = absl::StripLeadingAsciiWhitespace(line);
  if (content.starts_with("//")) return "";
  if (content.empty() || !absl::StrContains("\"{}]", content[0])) return line;
  bool quoted = false;
  for (size_t i = 0; i < line.size() && (quoted || line[i] != '\''); ++i) {
    if (line[i] == '"') quoted = !quoted;
    if (quoted && line[i] == '\\') ++i;
    if (!quoted && line.substr(i).starts_with(" // ")) return line.substr(0, i);
  }
  return line;
}

// JSON is YAML, but for tabs as indentation and escapes in surrogate pairs.
void AppendJsonLineAsYaml(std::string_view json, std::string& yaml) {
  while (!json.empty()) {
    const auto high = SurrogateAt(json, 0xD800);
    if (const auto low = high ? SurrogateAt(json.substr(6), 0xDC00) : std::nullopt) {
      absl::StrAppendFormat(&yaml, "\\U%08X", 0x10000 + (*high << 10 | *low));
      json.remove_prefix(12);
      continue;
    }
    const std::string_view piece = json.substr(0, json[0] == '\\' ? 2 : 1);
    yaml += piece == "\t" ? " " : piece;
    json.remove_prefix(piece.size());
  }
}

// Lines keep their numbers.
std::string JsonAsYaml(std::string_view json) {
  std::string yaml;
  for (const std::string_view line : absl::StrSplit(json, '\n')) {
    AppendJsonLineAsYaml(WithoutSlashComment(line), yaml);
    yaml += '\n';
  }
  yaml.pop_back();
  return yaml;
}

// The parser holds all the tokens between two brackets before it reports the first, so TreeBuilder would be too late.
// Brackets in quotes count too, for which the limits leave room.
std::optional<std::string> BracketFault(std::string_view text) {
  constexpr int kMaxOpenBrackets = 10'000;
  int open = 0;
  size_t marks = 0;
  for (const char next : text) {
    const bool opens = next == '[' || next == '{';
    if (open > 0 && (next == ']' || next == '}')) --open;
    if (opens && ++open > kMaxOpenBrackets) return TooDeep();
    if ((opens || next == ',' || next == ':') && ++marks > kMaxDocumentValues) return TooManyValues();
  }
  return std::nullopt;
}

// What pasting or habit left on this line that YAML cannot read, or "".
std::string CommonSlipIn(std::string_view line, bool braced) {
  const std::string_view content = absl::StripLeadingAsciiWhitespace(line);
  if (content.empty() || content.starts_with('#')) return "";
  if (!braced && line.find('\t') < line.size() - content.size()) return "is indented with a tab; YAML needs spaces";
  if (content.starts_with("```")) return "is a Markdown fence; remove it";
  if (content.starts_with("//") && braced) return "";
  if (content.starts_with("//") || content.starts_with("/*")) return "is not a comment in YAML; start it with #";
  // Values may hold any character, so only the one that follows the key and its colon is judged.
  const auto in_key = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("_\"{", c); };
  std::string_view after_key = content.substr(std::ranges::find_if_not(content, in_key) - content.begin());
  if (after_key.starts_with(':')) after_key.remove_prefix(1);
  const bool ascii = after_key.empty() || absl::ascii_isascii(after_key[0]);
  const std::string_view lookalike = ascii ? "" : LookalikeIn(after_key.substr(0, 3));
  return lookalike.empty() ? ""
                           : absl::StrCat("has ", lookalike, ", as pasted text often does; type it again in ASCII");
}

}  // namespace

absl::StatusOr<DocumentNode> ParseDocument(std::string_view text, std::string_view source) {
  const auto error_at = [&](int line, std::string_view message) {
    return absl::InvalidArgumentError(absl::StrFormat("%s:%d: %s", source, line, message));
  };
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos) {
    return error_at(std::ranges::count(text.substr(0, zero), '\n') + 1, "holds a zero byte; is it a text file?");
  }
  if (const auto fault = BracketFault(text)) return error_at(1, *fault);
  const bool braced = IsBraced(text);
  std::istringstream stream((braced ? JsonAsYaml(text) : std::string(text)) + "\n");
  try {
    YAML::Parser parser(stream);
    TreeBuilder builder;
    parser.HandleNextDocument(builder);
    DocumentNode root = builder.TakeRoot();
    // A closing "---" is harmless. The count is bounded because the parser never gets past a stray comma.
    for (int extra = 0; parser.HandleNextDocument(builder); ++extra) {
      const DocumentNode more = builder.TakeRoot();
      if (more.kind != Kind::kNull || extra > 0)
        return error_at(more.line, "more follows the end of the job; remove it");
    }
    return root;
  } catch (const PastLimit& error) {
    return error_at(error.mark.line + 1, error.msg);
  } catch (const YAML::Exception& error) {
    // The parser often notices a line or more after the cause.
    int number = 0;
    for (const std::string_view line : absl::StrSplit(text, '\n')) {
      if (number++ > error.mark.line) break;
      if (const std::string slip = CommonSlipIn(line, braced); !slip.empty()) return error_at(number, slip);
    }
    return error_at(error.mark.line + 1, "not valid YAML or JSON: " + error.msg);
  }
}

}  // namespace muster
