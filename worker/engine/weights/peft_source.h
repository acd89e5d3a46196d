// PEFT's adapter as a source of Muster's own tensors.
#pragma once

#include <memory>

#include "common/formats/peft_adapter.h"
#include "worker/engine/state/source.h"

namespace muster {

// Their products are to be multiplied by the scale of `adapter.lora`. PEFT stores whole rows for new tokens, so those
// of `base` are taken away from them. Throws if a file cannot be read.
std::unique_ptr<Source> OpenPeftAdapter(const PeftAdapter& adapter, Source& base);

}  // namespace muster
