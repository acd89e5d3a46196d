// What one check of `muster selftest` works with: a folder, a deadline, and ways to run jobs and the engine.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "client/local/local_cluster.h"
#include "muster/v1/tool.pb.h"

namespace muster::client {

struct Trial {
  // None: it runs on the CPU.
  std::vector<GpuInfo> gpus;
  // Real text to train on.
  std::filesystem::path text;
  // Its own, for job files and logs.
  std::filesystem::path folder;
  absl::Time deadline;
  // What it has found so far. These are shown even if it then fails.
  std::vector<std::string> lines;

  v1::Device device() const { return gpus.empty() ? v1::DEVICE_CPU : v1::DEVICE_CUDA; }

  // A small model of the text, changed by `sets` as by --set. Its file stays in the folder, for running it by hand.
  absl::StatusOr<v1::JobSpec> Job(const std::string& name, const std::vector<std::string>& sets) const;
  absl::StatusOr<v1::ToolResponse> RunTool(const v1::ToolRequest& request) const;
};

// A job on a private cluster with one slot a worker. Its destructor kills them all.
class TrialRun {
 public:
  static absl::StatusOr<TrialRun> Start(const Trial& trial, const v1::JobSpec& spec, int spare_workers = 0);
  // Trial::Job to its end. It fails if there was an incident.
  static absl::StatusOr<TrialRun> Undisturbed(const Trial& trial, const std::vector<std::string>& sets,
                                              const std::string& name = "undisturbed");

  // Fails with the job's reason if it ends first.
  absl::Status Until(std::string_view what, const std::function<bool(const v1::Job&)>& holds);
  absl::Status UntilCompleted();
  absl::StatusOr<v1::ListMetricsResponse> Metrics();

  // As of the last Until.
  const v1::Job& job() const { return job_; }
  LocalCluster& cluster() { return *cluster_; }

 private:
  TrialRun(std::unique_ptr<LocalCluster> cluster, Connection coordinator, Patience patience)
      : cluster_(std::move(cluster)), coordinator_(std::move(coordinator)), patience_(std::move(patience)) {}

  std::unique_ptr<LocalCluster> cluster_;
  Connection coordinator_;
  Patience patience_;
  v1::Job job_;
};

struct SelftestCheck {
  std::string name;
  // After which it counts as hung.
  absl::Duration limit;
  bool quick = false;
  std::function<absl::Status(Trial&)> run;
};

// Of the kernels, training and layouts.
std::vector<SelftestCheck> CorrectnessChecks();
// Of lost ranks, shrinking and corruption.
std::vector<SelftestCheck> RecoveryChecks();
std::vector<SelftestCheck> SpeedChecks();

}  // namespace muster::client
