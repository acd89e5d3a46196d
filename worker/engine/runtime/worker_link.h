// The engine's stream to its worker. Its own threads take directives and send heartbeats, whatever the step is doing.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "muster/v1/worker.grpc.pb.h"
#include "worker/engine/runtime/generation.h"

namespace muster {

// It lives as long as the process, which it ends when the worker goes.
class WorkerLink {
 public:
  WorkerLink(const std::string& socket, std::string engine_id);

  // Until the worker gives the first generation, calls `prepare` with the bytes to have ready until it says they are.
  void StandBy(const std::function<bool(size_t bytes)>& prepare);
  // Blocks until the worker gives a generation after the last one, and makes it the one that is reported and aborted.
  std::shared_ptr<Generation> NextGeneration();

  // The latest for the present generation.
  v1::EngineDirective directive() const;
  // Returns false if the generation is aborted first.
  bool WaitForCommand(v1::Command command);
  void WaitForAbort();

  // Changes the rank's report, which goes with the next message.
  void Update(const std::function<void(v1::RankReport&)>& change);
  // None of these three waits for the worker's answer, and only the first returns before the message is written.
  void SendRow(const v1::StepMetrics& metrics);
  void SendPhase(v1::Phase phase);
  void SendSnapshot(const v1::FilledSnapshot& snapshot);
  // Logs it, and shows it in the job's status and events for as long as the generation lasts.
  void Warn(std::string_view message);
  // For the worker to keep. It goes with the next message.
  void SendPin(const v1::InputPin& pin);
  // Has the worker write it to output_dir, and waits for at most a minute.
  absl::Status SavePin(const v1::PinRequest& request);

 private:
  void ReadDirectives();
  void SendHeartbeats();
  void Send(const v1::FilledSnapshot* snapshot);
  bool Ended() const;

  const std::string engine_id_;
  const std::shared_ptr<v1::EngineService::Stub> stub_;
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::EngineReport, v1::EngineDirective>> stream_;
  // Taken before `mutex_`.
  std::mutex write_mutex_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  v1::EngineDirective latest_;
  v1::EngineDirective present_;
  std::shared_ptr<Generation> generation_;
  v1::EngineReport outgoing_;
};

}  // namespace muster
