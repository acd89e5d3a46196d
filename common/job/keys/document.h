// A YAML or JSON file as a tree that remembers where each value came from. It knows nothing of the keys' meaning.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace muster {

struct DocumentNode {
  enum class Kind { kNull, kScalar, kList, kMap };
  // The `line` of what --set gave.
  static constexpr int kCommandLine = -1;

  Kind kind = Kind::kNull;
  // Its key, if it stands in a map. A map keeps repeated keys, so that they can be reported.
  std::string name;
  std::string text;
  std::vector<DocumentNode> children;
  // Counted from 1. In a map it is the key's line.
  int line = 0;
  // Of a scalar: it is text, whatever it looks like.
  bool quoted = false;
};

// Reads one YAML or JSON document, with aliases expanded. An error starts with "`source`:LINE: ".
absl::StatusOr<DocumentNode> ParseDocument(std::string_view text, std::string_view source);

}  // namespace muster
