// What a tokenizer's files say. Reading them refuses whatever the encoder lacks, so a job finds that out at submit.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace muster {

namespace v1 {
class DataSpec;
}

// Ids 0 to 255 are bytes, and 256 ends a document.
inline constexpr std::string_view kBytesTokenizer = "bytes";
inline constexpr int32_t kBytesEndToken = 256;

// Is found in the text before anything else splits it.
struct AddedToken {
  std::string text;
  int32_t id = 0;
  bool single_word = false;
  bool strip_left = false;
  bool strip_right = false;
  // Is looked for after the text has been normalised.
  bool normalized = false;
};

struct NormalizerStep {
  enum class Kind { kNfc, kNfd, kNfkc, kNfkd, kPrepend, kReplace };

  Kind kind = Kind::kNfc;
  std::string from;
  std::string to;
};

// Changes each piece of text, then splits it.
struct SplitStep {
  enum class Prefix { kNever, kFirst, kAlways };
  enum class Matches { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

  // Stands for each space.
  std::string space = " ";
  // Which pieces get a `space` in front, if they have none.
  Prefix prefix = Prefix::kNever;
  // A regular expression. Empty: the piece stays whole.
  std::string pattern;
  Matches matches = Matches::kIsolated;
  bool invert = false;
};

// A Hugging Face tokenizer.json.
struct BpeDescription {
  std::vector<NormalizerStep> normalizers;
  std::vector<SplitStep> splits;
  // By id. An id that the file leaves out is empty.
  std::vector<std::string> pieces;
  struct Merge {
    int32_t left, right, result;
  };
  // The most urgent first.
  std::vector<Merge> merges;
  std::optional<int32_t> unknown;
  // Pieces are spelled in GPT-2's alphabet of one character a byte.
  bool byte_level = false;
  bool byte_fallback = false;
  bool fuse_unknown = false;
  // A word that is a piece is not put together from merges.
  bool ignore_merges = false;
  // Decoding turns this into a space, and may drop the space that starts a text.
  std::string decoded_space;
  bool drop_first_space = false;
};

struct SentencePieceDescription {
  // The serialised model.
  std::string model;
  // The model's dummy prefix follows each added token too, as under transformers' `legacy`.
  bool prefix_after_added = false;
};

struct TokenizerDescription {
  // The first alternative is `bytes`.
  std::variant<std::monostate, BpeDescription, SentencePieceDescription> model;
  std::vector<AddedToken> added;
  // One more than the highest id.
  int size = 0;
  std::optional<int32_t> end_token;
  std::optional<int32_t> prompt_start;
};

// The tokenizer.json or SentencePiece model in a folder, if it has one.
std::optional<std::filesystem::path> FindTokenizerFile(const std::filesystem::path& folder);

// The files, present or not, that decide the ids of a resolved data.tokenizer.
std::vector<std::filesystem::path> TokenizerSources(const std::string& tokenizer);

// Of a resolved data.tokenizer. Every error is INVALID_ARGUMENT and names the file.
absl::StatusOr<TokenizerDescription> DescribeTokenizer(const std::string& tokenizer);

// The same with data.added_tokens at the end of `added`, as special tokens. As in transformers, one that the vocabulary
// has already keeps its id, and the others take those from the file's `size` on.
absl::StatusOr<TokenizerDescription> DescribeTokenizer(const v1::DataSpec& data);

}  // namespace muster
