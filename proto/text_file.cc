#include "proto/text_file.h"

#include <fcntl.h>
#include <unistd.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "proto/files.h"
#include "proto/status.h"

namespace muster {
namespace {

using std::string_view_literals::operator""sv;

struct TextEncoding {
  size_t unit_bytes = 1;
  bool big_endian = false;
  size_t mark_bytes = 0;
};

TextEncoding DetectEncoding(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return {1, false, 3};
  if (bytes.starts_with("\xFF\xFE\0\0"sv)) return {4, false, 4};
  if (bytes.starts_with("\0\0\xFE\xFF"sv)) return {4, true, 4};
  if (bytes.starts_with("\xFF\xFE")) return {2, false, 2};
  if (bytes.starts_with("\xFE\xFF")) return {2, true, 2};
  std::string zeros(bytes.substr(0, 8));
  for (char& byte : zeros) byte = byte == 0 ? '0' : 'x';
  if (zeros == "x000x000") return {4, false, 0};
  if (zeros == "000x000x") return {4, true, 0};
  if (zeros.starts_with("x0x0")) return {2, false, 0};
  if (zeros.starts_with("0x0x")) return {2, true, 0};
  return {};
}

absl::Status BadCharacterAfter(std::string_view good_text, std::string_view what) {
  return absl::InvalidArgumentError(
      absl::StrFormat("line %d: %s; save the file as UTF-8", std::ranges::count(good_text, '\n') + 1, what));
}

absl::StatusOr<std::string> DecodeWideText(std::string_view bytes, const TextEncoding& encoding) {
  const auto take_unit = [&]() -> uint32_t {
    uint32_t unit = 0;
    for (size_t i = 0; i < encoding.unit_bytes; ++i) {
      unit = unit << 8 | static_cast<uint8_t>(bytes[encoding.big_endian ? i : encoding.unit_bytes - 1 - i]);
    }
    bytes.remove_prefix(encoding.unit_bytes);
    return unit;
  };
  std::string text;
  text.reserve(bytes.size() / encoding.unit_bytes);
  while (bytes.size() >= encoding.unit_bytes) {
    uint32_t code = take_unit();
    if (encoding.unit_bytes == 2 && code >> 10 == 0xD800 >> 10 && bytes.size() >= 2) {
      const uint32_t low = take_unit();
      if (low >> 10 == 0xDC00 >> 10) code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    if (utf8proc_codepoint_valid(static_cast<int32_t>(code)) == 0) {
      return BadCharacterAfter(text, absl::StrFormat("U+%04X is not a character", code));
    }
    std::array<uint8_t, 4> encoded{};
    text.append(encoded.begin(), encoded.begin() + utf8proc_encode_char(static_cast<int32_t>(code), encoded.data()));
  }
  if (!bytes.empty()) return BadCharacterAfter(text, "the text ends in the middle of a character");
  return text;
}

}  // namespace

bool IsWideText(std::string_view head) { return DetectEncoding(head).unit_bytes > 1; }

size_t ValidUtf8Length(std::string_view text) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  size_t at = 0;
  while (at < text.size()) {
    int32_t code = 0;
    const auto left = static_cast<utf8proc_ssize_t>(text.size() - at);
    const utf8proc_ssize_t length = bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, left, &code);
    if (length <= 0) break;
    at += length;
  }
  return at;
}

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  const TextEncoding encoding = DetectEncoding(bytes);
  bytes.remove_prefix(encoding.mark_bytes);
  if (encoding.unit_bytes > 1) return DecodeWideText(bytes, encoding);
  const size_t valid = ValidUtf8Length(bytes);
  if (valid == bytes.size()) return std::string(bytes);
  return BadCharacterAfter(bytes.substr(0, valid),
                           absl::StrFormat("the byte 0x%02X is not UTF-8", static_cast<uint8_t>(bytes[valid])));
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& file, size_t max_bytes) {
  ASSIGN_OR_RETURN(const Fd fd, OpenFile(file, O_RDONLY));
  std::string bytes;
  std::array<char, 1 << 16> block;
  while (const ssize_t count = TEMP_FAILURE_RETRY(read(fd.get(), block.data(), block.size()))) {
    if (count < 0) return FileError("cannot read", file);
    bytes.append(block.data(), count);
    if (bytes.size() > max_bytes) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s is larger than %d bytes; is it the right file?", file.string(), max_bytes));
    }
  }
  const absl::StatusOr<std::string> text = DecodeText(bytes);
  if (!text.ok()) return WithContext(text.status(), file.string());
  return absl::StrReplaceAll(*text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

}  // namespace muster
