// Collects what is wrong with a job, so that one check reports all of it.
#pragma once

#include <algorithm>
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

  void Add(std::string_view key, std::string_view message) {
    if (std::ranges::any_of(muted_, [&](const std::string& muted) { return Covers(muted, key); })) return;
    list_.push_back({std::string(key), std::string(message)});
  }

  // Drops later faults of this key or section, since they would only follow from one that is reported already.
  void Mute(std::string_view key) { muted_.emplace_back(key); }

  // Whether the key, a section above it or a key below it has a fault or is muted.
  bool Doubts(std::string_view key) const {
    const auto related = [&](const std::string& other) { return Covers(other, key) || Covers(key, other); };
    return std::ranges::any_of(muted_, related) || std::ranges::any_of(list_, related, &Fault::key);
  }

  bool empty() const { return list_.empty(); }
  const std::vector<Fault>& list() const { return list_; }

 private:
  static bool Covers(std::string_view section, std::string_view key) {
    return key.starts_with(section) &&
           (key.size() == section.size() || key[section.size()] == '.' || key[section.size()] == '[');
  }

  std::vector<Fault> list_;
  std::vector<std::string> muted_;
};

}  // namespace muster
