// The keys of each family's config.json that are not one field each: rotary positions, windows, and lists of blocks.
#pragma once

#include "common/formats/families.h"

namespace muster {

OtherKeys RopeKeys();
// With one window for all blocks.
OtherKeys MistralKeys();
OtherKeys MixtralKeys();
OtherKeys HunyuanDenseKeys();
OtherKeys Gemma3Keys();
OtherKeys Phi3Keys();
OtherKeys SmolLm3Keys();
OtherKeys DeepSeekV3Keys();

}  // namespace muster
