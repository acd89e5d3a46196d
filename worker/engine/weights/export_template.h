// The chat templates of an export.
#pragma once

#include "absl/status/status.h"
#include "common/formats/chat_format.h"
#include "common/formats/run_assets.h"

namespace muster {

// Puts the format's templates in place of those among `files`, with `chat.variables` as their defaults.
absl::Status ExportTemplates(const ChatFormat& format, const v1::ChatSpec& chat, Assets& files);

}  // namespace muster
