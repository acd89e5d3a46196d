// Text as people's editors save it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace muster {

// UTF-8 without a byte order mark, from UTF-8, or from UTF-16 or UTF-32 in either byte order. Wide text without a mark
// is known by the zero bytes of its first two characters. Line endings stay as they are. INVALID_ARGUMENT names the
// line of the first bad character, and not the file.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

// Whether a file that starts with `head` (8 bytes are enough) is UTF-16 or UTF-32.
bool IsWideText(std::string_view head);

// The length of the longest prefix that is valid UTF-8.
size_t ValidUtf8Length(std::string_view text);

// A small file that a person wrote, decoded, with every line ending as "\n". It may be a pipe.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& file, size_t max_bytes);

}  // namespace muster
