// A job as people read it: at one moment, or followed while it runs.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/commands/connection.h"
#include "client/ui/terminal.h"

namespace muster::client {

// Paused, completed, failed or cancelled: nothing more happens unless someone asks.
bool IsAtRest(const v1::Job& job);

// "120/200"
std::string StepsOf(const v1::Job& job);
// "-" where there is none.
std::string LossText(bool known, double loss);
inline bool HasLoss(const v1::Job& job) { return job.step() > job.empty_steps(); }
// "tiny (job-79a8edada5) is PAUSED at step 120/200: the reason"
std::string JobHeadline(const v1::Job& job);
// "[###.......] step 60/200  loss 2.1043  1m10s left  8,120 tokens/s", for a terminal of this width.
std::string ProgressBar(const v1::Job& job, int columns);
// "data 2 x tensor 1 x pipeline 2, 1f1b"
std::string LayoutText(const v1::ParallelSpec& layout);
Table RankTable(const std::vector<v1::Rank>& ranks);
std::string EventLine(const v1::Event& event);
Colour SeverityColour(v1::Severity severity);
void PrintJobStatus(const v1::Job& job);
void PrintJobBriefly(const v1::Job& job, bool json);
// Takes away what a JobFollower drew on a terminal.
void ClearProgressBar();

// Every event after `after_id`.
absl::StatusOr<std::vector<v1::Event>> FetchEvents(Connection& coordinator, const std::string& job, int64_t after_id);

// The rows after a step, up to the one that `job` had reached at least. A job that steps quickly always has another.
absl::StatusOr<std::vector<v1::StepMetrics>> FetchMetrics(Connection& coordinator, const v1::Job& job, int64_t after);

// OK only if the job completed. The error of a failed `command` job ends the program with the failed rank's status.
absl::Status OutcomeOf(const v1::Job& job);

// Gives that, and prints how a job at rest ended, with the culprit's last log lines if it failed.
absl::Status ReportOutcome(Connection& coordinator, const v1::Job& job, bool json);

// Shows a job's events and progress on standard error.
class JobFollower {
 public:
  JobFollower(Connection* coordinator, std::string job) : coordinator_(coordinator), id_(std::move(job)) {}

  // Fetches the job and shows what is new.
  absl::StatusOr<v1::Job> Refresh();

 private:
  void ShowProgress(const v1::Job& job);

  Connection* coordinator_;
  std::string id_;
  int64_t last_event_ = 0;
  int64_t shown_step_ = 0;
  absl::Time shown_at_ = absl::InfinitePast();
  absl::Duration line_period_ = absl::Seconds(2);
};

}  // namespace muster::client
