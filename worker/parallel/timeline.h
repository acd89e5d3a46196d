// Where a rank's step spends its time, as its host thread sees it.
#pragma once

#include <array>
#include <chrono>
#include <string>
#include <utility>
#include <vector>

namespace muster {

enum class Activity { kOther, kForward, kBackward, kCommunication, kWaiting, kUpdate, kData };
inline constexpr std::array kActivityNames = {"other",   "forward", "backward", "communication",
                                              "waiting", "update",  "data"};
inline constexpr size_t kActivities = kActivityNames.size();

// For the step's thread alone. Each moment counts for the innermost activity.
class Timeline {
 public:
  // The wall clock, so that the traces of several nodes line up.
  using Clock = std::chrono::system_clock;

  struct Span {
    Activity activity;
    std::string name;
    Clock::time_point start;
    Clock::time_point end;
  };

  // Counts its own life as `activity`.
  class Scope {
   public:
    Scope(Timeline& timeline, Activity activity, std::string name)
        : timeline_(timeline), span_{activity, std::move(name), Clock::now()}, outer_(timeline.Switch(activity)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      timeline_.Switch(outer_);
      span_.end = Clock::now();
      if (timeline_.recording_) timeline_.spans_.push_back(std::move(span_));
    }

   private:
    Timeline& timeline_;
    Span span_;
    Activity outer_;
  };

  Activity current() const { return current_; }

  // Since the call before.
  std::array<double, kActivities> TakeSeconds() {
    Switch(current_);
    return std::exchange(seconds_, {});
  }

  void StartRecording() { recording_ = true; }
  std::vector<Span> StopRecording() {
    recording_ = false;
    return std::exchange(spans_, {});
  }

 private:
  Activity Switch(Activity next) {
    const auto now = std::chrono::steady_clock::now();
    seconds_[static_cast<size_t>(current_)] += std::chrono::duration<double>(now - std::exchange(since_, now)).count();
    return std::exchange(current_, next);
  }

  Activity current_ = Activity::kOther;
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  std::array<double, kActivities> seconds_{};
  bool recording_ = false;
  std::vector<Span> spans_;
};

}  // namespace muster
