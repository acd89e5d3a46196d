// A log of hashes of all that a rank gives to other ranks and gets from them while it computes gradients. Two runs of
// the same work must give the same log. If they do not, the first entry that differs tells whether this rank went
// wrong, or was handed something that had.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <utility>
#include <vector>

namespace muster {

class Audit {
 public:
  enum class Way { kGot, kGave };

  // While it lives, collectives are left out: those over data ranks differ when ranks swap their work.
  class Pause {
   public:
    explicit Pause(Audit& audit) : audit_(audit), was_paused_(std::exchange(audit.paused_, true)) {}
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { audit_.paused_ = was_paused_; }

   private:
    Audit& audit_;
    bool was_paused_;
  };

  void Start();
  // The entries in int64, on the device. The lowest bit of each is its Way.
  at::Tensor Stop();

  bool logs_collectives() const { return recording_ && !paused_; }
  // It does nothing unless started, and never waits for the device.
  void Note(Way way, const at::Tensor& x);

  // Tests set it to make the rank compute wrongly. It gets each gradient that is about to leave.
  std::function<void(const at::Tensor&)> sabotage;

 private:
  bool recording_ = false;
  bool paused_ = false;
  std::vector<at::Tensor> entries_;
};

}  // namespace muster
