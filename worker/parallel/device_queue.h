// The work that a rank's thread has given its GPU, which runs it later and in order.
#pragma once

#include <cstdint>

namespace muster {

class DeviceQueue {
 public:
  virtual ~DeviceQueue() = default;

  // Puts a mark behind all that is queued, and returns its number. Only the step's thread calls it.
  virtual int64_t Mark() = 0;
  // The last mark that the device has passed. Any thread may ask, and it never blocks.
  virtual int64_t Passed() const = 0;
  // Throws if queued work has failed, after which the next mark may never be passed.
  virtual void Check() = 0;
};

}  // namespace muster
