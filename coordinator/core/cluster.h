// The coordinator's decisions, with no thread and no clock of its own, and no I/O but to read an archived job.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/core/decision.h"
#include "coordinator/core/state.h"
#include "coordinator/core/views.h"

namespace muster::coordinator {

// Who gives a command. Only a job's owner or an admin changes it; anyone else gets PERMISSION_DENIED.
struct Caller {
  std::string name;
  bool admin = false;
  std::string account;
};

// The caller works in rounds: SetTime, any number of events, Decide, commit, and only then send, reply and read.
// If a commit fails, this object is ahead of the disk: drop it, end every stream, and build another from the store.
class Cluster {
 public:
  // Rounds must come at least this often. Any more time between two is taken for a stall, and counts against nobody.
  static constexpr double kLongestRoundSeconds = 0.25;

  // `epoch` must differ from that of every core before, since tasks are named after it.
  // `peer_token` goes into every directive. `read_job` is for the jobs that are archived: see retention.h.
  Cluster(StoredState stored, JobReader read_job, absl::Time now, std::string epoch, std::string peer_token,
          Retention retention = {});
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  void SetTime(absl::Time now);
  Decision Decide();

  // Pass no more reports of a stream once it has closed, or a decision has ended it.
  void Report(StreamId stream, const v1::NodeReport& report);
  void StreamClosed(StreamId stream);

  // These follow client.proto, and return the job's id. A new job gets `fresh_id`.
  absl::StatusOr<std::string> Submit(const Caller& caller, const v1::SubmitJobRequest& request,
                                     const std::string& fresh_id);
  // With an id for each job.
  absl::StatusOr<std::vector<std::string>> SubmitAll(const Caller& caller, const v1::SubmitJobsRequest& request,
                                                     const std::vector<std::string>& fresh_ids);
  absl::StatusOr<std::string> Cancel(const Caller& caller, const std::string& job);
  absl::StatusOr<std::string> Pause(const Caller& caller, const std::string& job);
  absl::StatusOr<std::string> Resume(const Caller& caller, const std::string& job);
  absl::StatusOr<std::string> Continue(const Caller& caller, const v1::ContinueJobRequest& request);
  absl::StatusOr<std::string> Resize(const Caller& caller, const v1::ResizeJobRequest& request);
  // Its log lines are in a store of their own, and are the caller's to remove.
  absl::StatusOr<std::string> Delete(const Caller& caller, const std::string& job);
  absl::StatusOr<v1::ProfileRequest> Profile(const Caller& caller, const v1::ProfileJobRequest& request);
  // The caller checks that it is an admin who asks.
  absl::Status Drain(const v1::DrainNodeRequest& request);
  absl::Status Cordon(const v1::CordonNodeRequest& request);

  // These take an id, or a name for the newest job that has it.
  absl::StatusOr<std::string> JobId(const std::string& job) const;
  absl::StatusOr<JobView> ViewJob(const std::string& job) const;
  absl::StatusOr<v1::JobSpec> Spec(const std::string& job) const;
  absl::StatusOr<std::vector<v1::Checkpoint>> Checkpoints(const std::string& job) const;
  // REQUIRES: the node exists.
  v1::Node ViewNode(const std::string& name) const;

  // An archived job has only its id: pass the page to FillArchivedJobs.
  // INVALID_ARGUMENT: `after` is no page's `next`, or the limit is negative.
  absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) const;
  // By id, the generation and step of the live jobs and the `newest` last submitted, if they have taken a step.
  std::map<std::string, v1::SavePoint> RecentProgress(int newest) const;
  v1::ListNodesResponse ListNodes() const;
  absl::StatusOr<v1::Sources> FindSources(const v1::GenerationId& generation) const;

 private:
  template <typename View, typename Read>
  absl::StatusOr<View> ReadJob(const std::string& job, const Read& read) const;
  const JobSet& WatchedJobs() const { return state_.crowded() ? state_.awake : state_.active; }
  void WakeJobs(const JobSet& jobs);
  void Watch();
  // Until nothing is left to decide. Returns the jobs that it looked at.
  JobSet AdvanceJobs();
  absl::StatusOr<Job*> LookupOwn(const Caller& caller, const std::string& job);
  absl::StatusOr<Node*> LookupNode(const std::string& name);
  absl::Status CheckMayGoLive(const std::string& output_dir) const;
  absl::StatusOr<std::string> Stop(const Caller& caller, const std::string& name, v1::JobState goal);
  // Null if the request is new.
  absl::StatusOr<const std::string*> CheckSubmission(const Caller& caller, const v1::SubmitJobRequest& request,
                                                     const v1::JobFiles& files, const std::string& fresh_id) const;
  void AddJob(const Caller& caller, const v1::SubmitJobRequest& request, std::shared_ptr<const v1::JobFiles> files,
              const std::string& id);
  absl::Status CheckMayRun(const v1::JobSpec& spec, bool as_admin) const;
  void Enqueue(Job& job);
  // The job may be live or at rest.
  void GoOn(Job& job);

  State state_;
  Uptime next_watch_ = 0;
  Uptime next_schedule_ = 0;
  Uptime next_retention_ = 0;
  Uptime rest_until_ = 0;
};

absl::Status GenerationIsOver(const v1::GenerationId& generation);

}  // namespace muster::coordinator
