#include "worker/kernels/kernels.h"

#include "worker/kernels/cpu/cpu_kernels.h"
#include "worker/kernels/cuda/cuda_kernels.h"

namespace muster {

void CheckRowsAreContiguous(const at::Tensor& x) {
  if (x.numel() == 0) return;
  for (int64_t dim = x.dim() - 1, expected = 1; dim > 0; expected *= x.size(dim--)) {
    TORCH_CHECK(x.size(dim) == 1 || x.stride(dim) == expected, "a kernel takes contiguous rows");
  }
}

const Kernels& KernelsFor([[maybe_unused]] at::Device device) {
#ifdef MUSTER_CUDA
  if (device.is_cuda()) return CudaKernels();
#endif
#ifdef MUSTER_CPU_KERNELS
  static const CpuKernels cpu;
  if (device.is_cpu()) return cpu;
#endif
  static const Kernels plain;
  return plain;
}

}  // namespace muster
