// A job that runs the user's own program: each generation starts it afresh for each rank.
#pragma once

#include <future>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "worker/agent/jobs/hosted_job.h"
#include "worker/agent/jobs/job_snapshots.h"

namespace muster::agent {

class CommandJob : public HostedJob {
 public:
  using HostedJob::HostedJob;

  void AddTo(v1::NodeReport& report) const override;

 private:
  class CommandRankRunner;

  std::unique_ptr<RankRunner> MakeRankRunner(int slot) override;
  void NoticeDirective(bool new_generation) override;
  absl::StatusOr<bool> Prepare() override;
  absl::StatusOr<bool> Meet();
  absl::StatusOr<bool> FetchFiles();
  // A program that keeps state is also started in order to save it.
  bool running() const { return directive().command() == v1::COMMAND_RUN || (directive().keeps_state() && !aborted()); }

  // This generation's, from when the programs before it have left this node.
  std::optional<Task> rendezvous_;
  std::shared_future<absl::StatusOr<Meeting>> meeting_;
  std::optional<Task> fetching_files_;
  std::shared_future<absl::StatusOr<v1::JobFiles>> files_;
  JobSnapshots snapshots_{*this};
};

}  // namespace muster::agent
