// The node's processes for `command` jobs. Only the event loop's thread uses these.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/jobs/report_reader.h"
#include "worker/agent/process/rank_process.h"
#include "worker/agent/process/supervisor.h"

namespace muster::agent {

// A user's program, with all that it starts. The child is its supervisor, which ends after all of them, unless it has a
// standby: then it rests, and can run the program again.
class Program : public RankProcess {
 public:
  struct Place {
    v1::GenerationId generation;
    int slot = 0;
  };
  struct Sockets {
    Fd control, reports, state;
  };
  using RowHandler = std::function<void(const v1::StepMetrics&)>;

  Program(EventLoop& loop, LogBook& logs, std::unique_ptr<ChildProcess> supervisor, Sockets sockets);

  // `launch` is as supervisor.h says. The program inherits the supervisor's pinning.
  // REQUIRES: it is new or resting.
  absl::Status Run(v1::JobSpec launch, Place place, RowHandler on_row);
  bool resting() const { return wait_status() && !reaped() && !retired_; }
  // It will not be run again, so its standby goes once the program has.
  void Retire();
  void Tick() override;

  // Takes each packet of script.proto. It may be empty.
  void OnScriptRequest(std::function<void(std::string_view)> handler) { on_request_ = std::move(handler); }
  // Never blocks, and says whether it was sent.
  bool SendToScript(std::string packet, const Fd& file) const;
  absl::Status StartStandby(const google::protobuf::RepeatedPtrField<std::string>& command);

  // From now on its end is neither a failure nor the end of its work.
  void ExpectStop() { stop_expected_ = stop_expected_ || (!wait_status() && !lingering_since_); }
  bool stopped() const { return stop_expected_ || dismissed(); }
  // Kills what a program that succeeded has left behind, once that has had `grace`.
  void LimitLingering(Seconds grace);

  pid_t pid() const override { return pid_; }
  const Place& place() const { return place_; }
  const ReportReader& reports() const { return *reader_; }
  Seconds age() const { return Clock::now() - started_; }
  // Why it could not be started, if so.
  const std::string& start_error() const { return start_error_; }

 private:
  void AskToEnd() override;
  void Kill() override;
  int Conclude(int child_status) override;
  std::vector<pid_t> Members() const override;
  void HearSupervisor(std::string_view packet);

  absl::Status Order(supervisor::Packet order, const v1::JobSpec& launch) const;
  void FinishReading();

  const Sockets sockets_;
  pid_t standby_ = 0;
  bool retired_ = false;
  // The supervisor has said that it rests, and the run's last output may be unread.
  bool rests_ = false;
  std::function<void(std::string_view)> on_request_;

  // The rest is of the latest run.
  v1::JobSpec launch_;
  Place place_;
  Clock::time_point started_;
  std::unique_ptr<ReportReader> reader_;
  pid_t pid_ = 0;
  std::string start_error_;
  std::optional<int> outcome_;
  std::optional<Seconds> lingering_since_;
  bool stop_expected_ = false;
};

class ProgramPool {
 public:
  // `environment` is the supervisors' own, which no job can change.
  ProgramPool(EventLoop& loop, LogBook& logs, std::filesystem::path worker_program,
              std::vector<std::string> environment);

  // Run it next.
  absl::StatusOr<std::shared_ptr<Program>> Start(const v1::Confinement& confinement, const v1::JobFiles& files);
  // False while a program that was dismissed is still on this slot, or is of an earlier generation of this job.
  // DEADLINE_EXCEEDED: it has long outlasted SIGKILL.
  absl::StatusOr<bool> IsClear(const Program::Place& place) const;
  void KillAll();
  void ExpectStops();
  // Some program has been told to end, and has neither done so nor long outlasted SIGKILL.
  bool AnyStopping() const;
  bool empty() const { return programs_.empty(); }
  // Acts on exits and deadlines.
  void Tick();

 private:
  EventLoop& loop_;
  LogBook& logs_;
  const std::filesystem::path worker_program_;
  const std::vector<std::string> environment_;
  std::vector<std::shared_ptr<Program>> programs_;
};

}  // namespace muster::agent
