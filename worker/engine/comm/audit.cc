#include "worker/engine/comm/audit.h"

#include <ATen/ATen.h>

#include "worker/engine/kernels/kernels.h"

namespace muster {

void Audit::Start() {
  recording_ = true;
  entries_.clear();
}

at::Tensor Audit::Stop() {
  recording_ = false;
  const std::vector<at::Tensor> entries = std::exchange(entries_, {});
  return entries.empty() ? at::empty({0}, at::kLong) : at::stack(entries);
}

void Audit::Note(Way way, const at::Tensor& x) {
  if (!recording_) return;
  const at::Tensor flat = x.flatten();
  const bool is_large = flat.scalar_type() == at::kFloat && flat.numel() > 0;
  const at::Tensor sum = is_large ? KernelsFor(flat).SumOfBits(flat) : flat.view(at::kShort).sum(at::kLong);
  entries_.push_back(sum * 2 + static_cast<int>(way));
}

}  // namespace muster
