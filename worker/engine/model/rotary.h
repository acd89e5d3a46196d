// Rotary positions (RoPE): the angles under each kind of scaling, and the part of a head that they turn.
#pragma once

#include <vector>

#include "worker/engine/model/parts.h"

namespace muster {

// One for all of a rank's blocks, which share its tables.
class Rotary {
 public:
  explicit Rotary(const Architecture& model);

  // Turns the queries and the keys in place. Turning back is the backward.
  void Apply(Rotation rotation, const Qkv& qkv, const Pass& pass, Turn turn);

 private:
  // It grows to the highest position seen.
  struct Table {
    // Under longrope two: for short texts and for long ones, whose rows come second.
    std::vector<at::Tensor> frequencies_J;
    double attention_factor = 1;
    int64_t positions = 0;
    at::Tensor cos_PJ;
    at::Tensor sin_PJ;
  };

  Angles AnglesOf(Table& table, const Pass& pass) const;
  void TurnHeads(const at::Tensor& x_TAD, const Angles& angles, Turn turn) const;

  // Of a head: its end in latent attention, and otherwise its start.
  Range turned_;
  bool interleaved_;
  int64_t longest_short_text_ = 0;
  Table usual_;
  Table sliding_;
};

}  // namespace muster
