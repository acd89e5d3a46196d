// Fault points that make a rank behave as faulty hardware does, for the tests and `muster selftest`.
#pragma once

#include "worker/engine/train/trainer.h"

namespace muster {

// Call it after each update.
void PlantCorruption(Trainer& trainer);

}  // namespace muster
