#include "worker/engine/model/rotary.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "worker/engine/device/host_copy.h"

namespace muster {
namespace {

// In fp32 and in this order, as the checkpoints that Muster imports were trained.
at::Tensor PlainFrequencies(double theta, int64_t dim) {
  return 1 / at::pow(theta, at::arange(0, dim, 2, at::kFloat) / dim);
}

// Llama 3 keeps the short wavelengths, and blends by how often one fits the original length.
at::Tensor KeptByLlama3(const at::Tensor& frequencies, const RopeScaling& scaling) {
  const at::Tensor turns = frequencies * (static_cast<double>(scaling.original_max_positions) / (2 * std::numbers::pi));
  return ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1);
}

// YaRN (Peng et al., 2023) blends by a pair's number instead.
at::Tensor KeptByYarn(double theta, int64_t dim, const RopeScaling& scaling) {
  const auto pair_with = [&](double turns) {
    const double wavelength = static_cast<double>(scaling.original_max_positions) / turns;
    return static_cast<double>(dim) * std::log(wavelength / (2 * std::numbers::pi)) / (2 * std::log(theta));
  };
  const double fast = pair_with(scaling.beta_fast);
  const double slow = pair_with(scaling.beta_slow);
  const double low = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(scaling.truncate ? std::ceil(slow) : slow, static_cast<double>(dim - 1));
  return 1 - ((at::arange(dim / 2, at::kFloat) - low) / (high == low ? 1e-3 : high - low)).clamp(0, 1);
}

std::vector<at::Tensor> ScaledFrequencies(double theta, int64_t dim, const RopeScaling& scaling) {
  const at::Tensor plain = PlainFrequencies(theta, dim);
  if (scaling.type == RopeType::kLinear) return {plain / scaling.factor};
  if (scaling.type == RopeType::kLongRope) {
    return {plain / at::tensor(scaling.short_factors, at::kFloat),
            plain / at::tensor(scaling.long_factors, at::kFloat)};
  }
  const at::Tensor kept =
      scaling.type == RopeType::kYarn ? KeptByYarn(theta, dim, scaling) : KeptByLlama3(plain, scaling);
  return {(1 - kept) * plain / scaling.factor + kept * plain};
}

// For each token, the length of its own document, or in decoding of the whole text.
at::Tensor TextLengths(const Pass& pass) {
  const TokenBatch& rows = pass.rows;
  if (pass.cache != nullptr) {
    return at::full_like(rows.positions_T, std::max(rows.position_limit, pass.cache->text_length));
  }
  return rows.document_end_T;
}

}  // namespace

Rotary::Rotary(const Architecture& model)
    : turned_{model.latent ? model.head_dim - model.RopeDim() : 0, model.RopeDim()},
      interleaved_(model.rope_interleaved) {
  if (const std::optional<RopeScaling>& scaling = model.rope_scaling) {
    usual_ = {ScaledFrequencies(model.rope_theta, turned_.size, *scaling), scaling->attention_factor};
    longest_short_text_ = scaling->original_max_positions;
  } else {
    usual_.frequencies_J = {PlainFrequencies(model.rope_theta, turned_.size)};
  }
  if (model.sliding_rope_theta) sliding_.frequencies_J = {PlainFrequencies(*model.sliding_rope_theta, turned_.size)};
}

void Rotary::Apply(Rotation rotation, const Qkv& qkv, const Pass& pass, Turn turn) {
  const Angles angles = AnglesOf(rotation == Rotation::kSliding ? sliding_ : usual_, pass);
  for (const int i : {0, 1}) TurnHeads(qkv[i], angles, turn);
}

Angles Rotary::AnglesOf(Table& table, const Pass& pass) const {
  const at::Tensor& positions_T = pass.rows.positions_T;
  if (table.positions < pass.rows.position_limit) {
    table.positions = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(pass.rows.position_limit)));
    std::vector<at::Tensor> parts;
    for (const at::Tensor& frequencies_J : table.frequencies_J) {
      parts.push_back(at::outer(at::arange(table.positions, at::kFloat), frequencies_J));
    }
    const at::Tensor angles_PJ = at::cat(parts);
    table.cos_PJ = ToDevice(angles_PJ.cos() * table.attention_factor, positions_T.device());
    table.sin_PJ = ToDevice(angles_PJ.sin() * table.attention_factor, positions_T.device());
  }
  if (table.frequencies_J.size() == 1) return {table.cos_PJ, table.sin_PJ, positions_T};
  return {table.cos_PJ, table.sin_PJ, positions_T + (TextLengths(pass) > longest_short_text_) * table.positions};
}

void Rotary::TurnHeads(const at::Tensor& x_TAD, const Angles& angles, Turn turn) const {
  if (turned_.size == x_TAD.size(2) && !interleaved_) return KernelsFor(x_TAD).ApplyRope(x_TAD, angles, turn);
  // The kernel pairs the two halves of a whole head, so it gets a copy in that form.
  const at::Tensor part = x_TAD.narrow(2, turned_.start, turned_.size);
  const at::Tensor pairs_TA2J = interleaved_ ? part.unflatten(2, {-1, 2}).mT() : part.unflatten(2, {2, -1});
  const at::Tensor copy_TA2J = pairs_TA2J.clone(at::MemoryFormat::Contiguous);
  KernelsFor(x_TAD).ApplyRope(copy_TA2J.flatten(2), angles, turn);
  pairs_TA2J.copy_(copy_TA2J);
}

}  // namespace muster
