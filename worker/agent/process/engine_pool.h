// The node's engine processes, from their start as standbys to their end. Only the event loop's thread uses these.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/worker.pb.h"
#include "worker/agent/host/event_loop.h"
#include "worker/agent/host/threads.h"
#include "worker/agent/process/log_book.h"
#include "worker/agent/process/rank_process.h"
#include "worker/agent/snapshot/buffer_pool.h"

namespace muster::agent {

using EngineOutbox = Mailbox<v1::EngineDirective>;

struct Engine : RankProcess {
  struct Loan {
    std::shared_ptr<SharedBuffer> buffer;
    int64_t generation = 0;
  };

  // `buffers` is the socket on which it asks for snapshot memory.
  Engine(EventLoop& loop, LogBook& logs, std::unique_ptr<ChildProcess> child, Fd buffers);

  std::string id;
  // Closing it ends the engine's stream.
  const std::shared_ptr<EngineOutbox> outbox = std::make_shared<EngineOutbox>();
  // Empty for a standby.
  std::string job_id;
  bool attached = false;
  // The node's build has changed since it was started.
  bool outdated = false;
  // What it was last told to keep ready.
  int64_t standby_bytes = 0;
  // Its latest report, and when that came. Until it attaches, when it was started.
  v1::RankReport report;
  Seconds heard{0};
  // By buffer id.
  std::map<int64_t, Loan> loans;

 private:
  void AskToEnd() override;
  int Conclude(int child_status) override;

  const Fd buffers_;
};

class EnginePool {
 public:
  // `command` lacks only "--id ID".
  EnginePool(EventLoop& loop, LogBook& logs, std::vector<std::string> command, std::vector<std::string> environment);

  // The readiest standby, or else an engine that is just starting.
  absl::StatusOr<std::shared_ptr<Engine>> Take(const std::string& job_id);
  void KillAll();
  // After the build has changed. Only engines that are at work stay.
  void Outdate();
  // Null once it has ended.
  std::shared_ptr<Engine> Find(const std::string& id) const;

  // Starts standbys until there are `wanted`, unless engines are dying as they start. The one that Take would give
  // keeps `ready_bytes` of memory ready.
  void KeepStandbys(int wanted, Seconds heartbeat, int64_t ready_bytes);
  int loaded_standbys() const;
  bool empty() const { return engines_.empty(); }
  // Acts on exits and deadlines.
  void Tick();

 private:
  absl::StatusOr<std::shared_ptr<Engine>> Start();
  // Null if there is none.
  std::shared_ptr<Engine> ReadiestStandby() const;
  void BackOffIfStillborn(Engine& engine);
  void BackOff(std::string_view why);

  EventLoop& loop_;
  LogBook& logs_;
  const std::vector<std::string> command_;
  const std::vector<std::string> environment_;
  // Oldest first.
  std::vector<std::shared_ptr<Engine>> engines_;
  int64_t started_ = 0;
  Seconds heartbeat_ = kFirstHeartbeat;
  Backoff backoff_{Seconds(0.5), Seconds(60)};
  Seconds next_start_{0};
};

}  // namespace muster::agent
