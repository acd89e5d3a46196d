// Finds hardware that computes wrongly, by doing a step's work again and comparing the bits.
#pragma once

#include <optional>

#include "worker/engine/train/live_state.h"
#include "worker/engine/train/trainer.h"

namespace muster {

// As Trainer::ComputeGradients, after a pass in which each data rank does the work of another, or with `swaps` off or
// no other, its own. If the two differ, a third names the suspects, and the gradients are of no use. All ranks call it,
// and get the same answer.
std::optional<Corruption> ComputeGradientsTwice(Trainer& trainer, const SampleSource& source, bool swaps);

}  // namespace muster
