// Reads the JSON lines in which a user's program reports its steps. docs/command-jobs.md describes them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "muster/v1/state.pb.h"
#include "worker/agent/host/threads.h"

namespace muster::agent {

// Allows `burst` things at once, and then `per_second` of them.
class RateLimit {
 public:
  RateLimit(double burst, double per_second) : burst_(burst), per_second_(per_second), left_(burst) {}
  bool Allows(Seconds now);

 private:
  double burst_;
  double per_second_;
  double left_;
  Seconds counted_{0};
};

// Times are counted from the program's start.
class ReportReader {
 public:
  struct Handlers {
    // Its steps never fall. A step comes again only with more values.
    std::function<void(const v1::StepMetrics&)> on_row;
    std::function<void(std::string_view)> on_warning;
  };

  explicit ReportReader(Handlers handlers);

  void Add(std::string_view bytes, Seconds now);
  // Of lines that come too fast only the newest is kept, until this finds that its turn has come.
  void Tick(Seconds now);
  // Reads what is left.
  void Finish(Seconds now);

  // The good lines so far.
  int64_t lines() const { return lines_; }
  // The step of the latest.
  int64_t step() const { return step_; }
  int64_t total_steps() const { return total_steps_; }

 private:
  void EndLine(Seconds now);
  void ReadHeldLine(Seconds now);
  absl::Status Read(std::string_view line, Seconds now);
  // Returns whether the row has changed.
  bool AddFurtherValues(const std::map<std::string, double>& values, Seconds now);
  void Warn(std::string_view warning, Seconds now);

  const Handlers handlers_;
  RateLimit line_limit_;
  RateLimit warning_limit_;
  std::string open_line_;
  std::optional<std::string> held_line_;
  bool said_too_fast_ = false;
  bool said_unknown_key_ = false;
  int64_t lines_ = 0;
  int64_t step_ = 0;
  int64_t total_steps_ = 0;
  // Of the latest row, or of a line before the first that told where the program starts.
  std::optional<int64_t> timed_step_;
  Seconds timed_at_{0};
  v1::StepMetrics row_;
  std::set<std::string> extra_names_;
};

}  // namespace muster::agent
