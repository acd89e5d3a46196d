// The one thread that runs the core. It works in rounds: events, one commit for all of them, then messages and replies.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/locks.h"
#include "common/base/status.h"
#include "coordinator/core/cluster.h"
#include "coordinator/service/rendezvous.h"
#include "coordinator/store/log_store.h"
#include "coordinator/store/store.h"

namespace muster::coordinator {

// A node's stream. No call blocks.
class NodeLink {
 public:
  virtual ~NodeLink() = default;
  virtual void Send(v1::NodeUpdate update) = 0;
  virtual void End(const absl::Status& why) = 0;
  // The core has taken one of its reports.
  virtual void ReportTaken() = 0;
};

// Safe to use from any thread. After a failed commit it answers UNAVAILABLE for a moment, or for as long as the disk is
// full, and then starts afresh from the store, exactly as a restarted coordinator would.
class Loop {
 public:
  // The three must outlive it. `announce` runs on the loop's thread, and must not block.
  static absl::StatusOr<std::unique_ptr<Loop>> Start(Store& store, LogStore& logs, Rendezvous& rendezvous,
                                                     std::string peer_token,
                                                     std::function<void(const Notice&)> announce);
  ~Loop();

  // Ends every stream, and fails every later call.
  void Stop();

  // These do not block.
  StreamId OpenStream(std::shared_ptr<NodeLink> link);
  void Report(StreamId stream, v1::NodeReport report);
  // Ends the link once its reports are judged and committed, so that OK tells the node that they were.
  void CloseStream(StreamId stream);

  // Runs `change`, commits it, and, if both succeed, runs `read`. Either may be empty. Both run on the loop's thread,
  // so they must be quick. Blocks for one round.
  absl::Status Call(const std::function<absl::Status(Cluster&)>& change,
                    const std::function<absl::Status(const Cluster&)>& read);
  // Calls one of the core's const functions, as in Ask(&Cluster::Spec, job).
  template <typename Answer, typename Question>
  absl::StatusOr<Answer> Ask(absl::StatusOr<Answer> (Cluster::*read)(const Question&) const, const Question& question) {
    absl::StatusOr<Answer> answer;
    RETURN_IF_ERROR(Call({}, [&](const Cluster& cluster) { return (answer = (cluster.*read)(question)).status(); }));
    return answer;
  }
  absl::StatusOr<std::string> JobId(const std::string& job) { return Ask(&Cluster::JobId, job); }

 private:
  struct Task {
    // Runs only while there is a core.
    std::function<void()> apply;
    // Always runs, with the outcome of the round.
    std::function<void(const absl::Status&)> finish;
  };

  Loop(Store& store, LogStore& logs, Rendezvous& rendezvous, std::string peer_token)
      : store_(store), logs_(logs), rendezvous_(rendezvous), peer_token_(std::move(peer_token)) {}
  void Post(Task task);
  void Run();
  void RunRound(const std::vector<Task>& tasks);
  void BeginOutage(const absl::Status& cause);
  absl::Status Reload();
  absl::Status Settle();
  void EndStreams(const absl::Status& why);

  Store& store_;
  LogStore& logs_;
  Rendezvous& rendezvous_;
  const std::string peer_token_;

  // Only for the loop's thread. With no core, `outage_` says why.
  std::unique_ptr<Cluster> cluster_;
  absl::Status outage_;
  absl::Time outage_start_;
  std::map<StreamId, std::shared_ptr<NodeLink>> links_;
  // Those that closed in this round.
  std::map<StreamId, std::shared_ptr<NodeLink>> closed_links_;

  absl::Mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  StreamId last_stream_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::function<void(const Notice&)> announce_;
  std::thread thread_;
};

// Random, in lower-case hexadecimal.
std::string RandomName(int digits);

}  // namespace muster::coordinator
