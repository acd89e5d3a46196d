// Where tensors' memory comes from. On the CPU, large flat buffers are huge pages outside the heap.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace muster {

// Sets up the heap of a process that trains, so that a steady step faults in no page. A step frees and allocates the
// same activations again and again.
void KeepFreedMemory();

// For what lives long. Its pages cost nothing until they are touched.
at::Tensor AllocateZeros(int64_t size, const at::TensorOptions& options);

// How much of the host's memory all calls of that have taken.
size_t BytesOfZerosSoFar();

// For a standby: faults in a little more of the `bytes` that AllocateZeros will draw on first, and says whether all are
// ready. The kernel may take them back whenever it is short of memory. With 0 it gives up what is left.
bool PrepareZeros(size_t bytes);

// Uninitialised, for what comes and goes with each layer. The last few are used again. From the heap, each would
// leave a hole that the small activations around it keep open, until the holes add up to the whole model.
at::Tensor AllocateScratch(int64_t size, const at::TensorOptions& options);

}  // namespace muster
