#include "worker/engine/tokenizer/tokenizer.h"

#include "common/base/status.h"
#include "common/base/text_file.h"
#include "muster/v1/job.pb.h"

namespace muster {
namespace {

class BytesTokenizer final : public Tokenizer {
 public:
  BytesTokenizer() {
    for (int byte = 0; byte < kBytesEndToken; ++byte) decoded_.emplace_back(1, static_cast<char>(byte));
    decoded_.emplace_back();
  }

  std::vector<int32_t> Encode(std::string_view text) const override {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    return {bytes, bytes + text.size()};
  }
};

}  // namespace

std::string Tokenizer::Decode(std::span<const int32_t> ids) const {
  std::string bytes;
  for (const int32_t id : ids) {
    if (id >= 0 && id < size()) bytes += decoded_[id];
  }
  return RepairUtf8(std::string_view(bytes).substr(drop_first_space_ && bytes.starts_with(' ') ? 1 : 0));
}

absl::StatusOr<std::unique_ptr<Tokenizer>> LoadTokenizer(const std::string& resolved_data_tokenizer) {
  v1::DataSpec data;
  data.set_tokenizer(resolved_data_tokenizer);
  return LoadTokenizer(data);
}

absl::StatusOr<std::unique_ptr<Tokenizer>> LoadTokenizer(const v1::DataSpec& resolved) {
  ASSIGN_OR_RETURN(const TokenizerDescription description, DescribeTokenizer(resolved));
  if (std::holds_alternative<std::monostate>(description.model)) return std::make_unique<BytesTokenizer>();
  auto tokenizer = std::holds_alternative<BpeDescription>(description.model) ? MakeBpeTokenizer(description)
                                                                             : MakeSentencePieceTokenizer(description);
  RETURN_IF_ERROR(WithContext(tokenizer.status(), "cannot use the tokenizer " + resolved.tokenizer()));
  (*tokenizer)->added_tokens_ = description.added;
  return tokenizer;
}

}  // namespace muster
