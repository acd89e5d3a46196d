#include "worker/engine/weights/float_types.h"

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <bit>
#include <cmath>
#include <vector>

#include "absl/strings/str_cat.h"
#include "worker/engine/kernels/terms.h"

namespace muster {
namespace {

template <typename Narrow>
void WidenFrom(std::span<const uint16_t> stored, std::span<float> values) {
  for (size_t i = 0; i < stored.size(); ++i) values[i] = Narrow(stored[i], Narrow::from_bits());
}

template <typename Narrow>
bool NarrowTo(std::span<const float> values, std::span<uint16_t> stored) {
  bool fits = true;
  for (size_t i = 0; i < values.size(); ++i) {
    const Narrow narrow(values[i]);
    if (std::isinf(static_cast<float>(narrow)) && !std::isinf(values[i])) fits = false;
    stored[i] = narrow.x;
  }
  return fits;
}

}  // namespace

void WidenToFloat(std::string_view type, std::span<const uint16_t> stored, std::span<float> values) {
  type == "F16" ? WidenFrom<c10::Half>(stored, values) : WidenFrom<c10::BFloat16>(stored, values);
}

bool NarrowFromFloat(std::string_view type, std::span<const float> values, std::span<uint16_t> stored) {
  return type == "F16" ? NarrowTo<c10::Half>(values, stored) : NarrowTo<c10::BFloat16>(values, stored);
}

void RoundStochastically(std::string_view type, uint64_t first, std::span<float> values) {
  const uint32_t dropped = type == "BF16" ? 0xFFFF : type == "F16" ? 0x1FFF : 0;
  for (float& value : values) {
    const uint32_t bits = std::bit_cast<uint32_t>(value) + (RandomBits(0, ++first) & dropped);
    const auto rounded = std::bit_cast<float>(bits & ~dropped);
    if (std::isfinite(value) && std::isfinite(rounded)) value = rounded;
  }
}

absl::Status AppendAs(std::string_view type, std::string_view tensor, std::span<const float> values,
                      AppendBytes append) {
  if (type == "F32") return append({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  std::vector<uint16_t> narrow(values.size());
  if (!NarrowFromFloat(type, values, narrow)) {
    return absl::OutOfRangeError(absl::StrCat(tensor, " has a value too large for ", type, "; export in a wider type"));
  }
  return append({reinterpret_cast<const char*>(narrow.data()), narrow.size() * sizeof(uint16_t)});
}

}  // namespace muster
