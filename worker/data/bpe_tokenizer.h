// The pipeline of a Hugging Face tokenizer.json: added tokens, normalisers, splits, then BPE on each word.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "proto/data/tokenizer_files.h"
#include "worker/data/tokenizer.h"

namespace muster {

// The description's model is a BpeDescription.
absl::StatusOr<std::unique_ptr<Tokenizer>> MakeBpeTokenizer(const TokenizerDescription& description);

}  // namespace muster
