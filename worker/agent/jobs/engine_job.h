// A job that trains a model: an engine for each rank.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/jobs/hosted_job.h"
#include "worker/agent/jobs/job_snapshots.h"
#include "worker/agent/storage/staging.h"

namespace muster::agent {

class EngineJob : public HostedJob {
 public:
  using HostedJob::HostedJob;

  void Hear(Engine& engine, const v1::EngineReport& report);
  absl::Status Lend(Engine& engine, std::shared_ptr<SharedBuffer> buffer);
  void AddTo(v1::NodeReport& report) const override;

 private:
  class EngineRankRunner;

  std::unique_ptr<RankRunner> MakeRankRunner(int slot) override;
  void NoticeDirective(bool new_generation) override;
  absl::StatusOr<bool> Prepare() override;
  bool AwaitsStaging() const;
  absl::Status KeepSnapshot(Engine& engine, const v1::FilledSnapshot& filled);

  // From the job's first rank here.
  std::optional<Staging> staging_;
  // The newest that an engine here has reported.
  v1::InputPin pin_;
  JobSnapshots snapshots_{*this};
};

}  // namespace muster::agent
