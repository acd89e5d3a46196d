#pragma once

#include "worker/kernels/kernels.h"

namespace muster {

// Defined only in a CUDA build.
const Kernels& CudaKernels();

}  // namespace muster
