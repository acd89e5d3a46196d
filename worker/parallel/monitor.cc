#include "worker/parallel/monitor.h"

namespace muster {

void Monitor::Tick() {
  if (aborted_) throw Interrupted("the generation was aborted");
  ++progress_;
}

int64_t Monitor::Start(const std::string& group) {
  Tick();
  const std::lock_guard lock(mutex_);
  return ++groups_[group].started;
}

void Monitor::Wait(const std::string& group, int64_t operation, const std::function<void()>& wait) {
  {
    const std::lock_guard lock(mutex_);
    groups_[group].waiting_for = operation;
  }
  wait();
  {
    const std::lock_guard lock(mutex_);
    groups_[group].waiting_for = 0;
  }
  // An aborted NCCL operation returns as if it had finished.
  Tick();
}

std::map<std::string, Monitor::GroupCounters> Monitor::groups() const {
  const std::lock_guard lock(mutex_);
  return groups_;
}

}  // namespace muster
