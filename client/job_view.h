// A job as people read it: at one moment, or followed while it runs.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/connection.h"

namespace muster::client {

// Paused, completed, failed or cancelled: nothing more happens unless someone asks.
bool IsAtRest(const v1::Job& job);

// "120/200"
std::string StepsOf(const v1::Job& job);
// "tiny (job-79a8edada5) is PAUSED at step 120/200: the reason"
std::string JobHeadline(const v1::Job& job);
void PrintJobStatus(const v1::Job& job);

// Every event after `after_id`.
absl::StatusOr<std::vector<v1::Event>> FetchEvents(Connection& coordinator, const std::string& job, int64_t after_id);

// Prints how a job at rest ended, with the culprit's last log lines if it failed. OK only if it completed.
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
