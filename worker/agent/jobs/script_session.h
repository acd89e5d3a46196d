// Serves script.proto to one run of a job's own program. Only the event loop's thread uses it.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "muster/v1/script.pb.h"
#include "worker/agent/jobs/job_snapshots.h"

namespace muster::agent {

class ScriptSession {
 public:
  // All three must outlive it.
  ScriptSession(const HostedJob& job, JobSnapshots& snapshots, Program& program, int rank);

  void Hear(std::string_view packet);
  // Sends a reply that has become ready, and the status if it has changed.
  void Reconcile();

  bool opened() const { return account_.keeps_state(); }
  bool restored() const { return account_.restored_from() != v1::RESTORED_FROM_UNSPECIFIED; }
  bool stopped() const { return stopped_; }
  // Why no other attempt can succeed, if the program has said so.
  const std::string& fatal() const { return fatal_; }
  // Its part of the rank's report. `progress` counts the requests.
  const v1::RankReport& account() const { return account_; }

 private:
  struct Answer {
    v1::ScriptReply reply;
    // Whose memory goes with the reply.
    SnapshotPtr snapshot;
  };

  absl::Status Serve(const v1::ScriptRequest& request);
  // Has a task work it out.
  absl::Status AnswerLater(std::function<absl::StatusOr<Answer>(const std::stop_token&)> work);
  void SendAnswer(const absl::StatusOr<Answer>& answer);
  absl::Status Lend(int64_t bytes);
  absl::Status Keep(const v1::ScriptRequest::Filled& files);
  bool Send(const v1::ScriptReply& reply, const SharedBuffer* memory = nullptr);

  const HostedJob& job_;
  JobSnapshots& snapshots_;
  Program& program_;
  const int rank_;
  v1::RankReport account_;
  bool stopped_ = false;
  std::string fatal_;
  std::optional<Task> answering_;
  std::future<absl::StatusOr<Answer>> answer_;
  // What is being fetched, and what has been.
  v1::ScriptRequest::Source fetching_;
  std::vector<SnapshotPtr> fetched_;
  std::shared_ptr<SharedBuffer> loan_;
  std::string told_;
};

}  // namespace muster::agent
