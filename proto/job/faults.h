// Collects what is wrong with a job, so that one check reports all of it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace muster {

class Faults {
 public:
  struct Fault {
    // Such as "model.heads" or "data.train[1]".
    std::string key;
    // Gives the value and the mend.
    std::string message;
  };

  void Add(std::string_view key, std::string_view message) { list_.push_back({std::string(key), std::string(message)}); }
  bool empty() const { return list_.empty(); }
  const std::vector<Fault>& list() const { return list_; }

 private:
  std::vector<Fault> list_;
};

}  // namespace muster
