// An engine's part in one generation: all that must stop when the generation does.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "muster/v1/worker.grpc.pb.h"
#include "worker/engine/comm/monitor.h"
#include "worker/engine/comm/transport.h"

namespace muster {

// A local mirror of a checkpoint in object storage, which the worker keeps while this lives.
struct StagedCheckpoint {
  ~StagedCheckpoint();

  std::string folder;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReader<v1::StagingProgress>> stream;
};

// Its calls to the worker block until they are answered, and throw Interrupted once it is aborted.
class Generation : public KeyStore, public std::enable_shared_from_this<Generation> {
 public:
  Generation(v1::Assignment assignment, std::shared_ptr<v1::EngineService::Stub> stub, std::string engine_id);

  const v1::Assignment& assignment() const { return assignment_; }
  const v1::JobSpec& spec() const { return assignment_.spec(); }
  int64_t number() const { return assignment_.generation().generation(); }
  int rank() const { return assignment_.rank(); }
  c10::Device device() const;
  Monitor& monitor() { return monitor_; }

  // Call it before anything reads the job's files.
  void Confine();
  // Call it once.
  Transport& OpenTransport();

  // Wakes whatever the generation is blocked on. Any thread may call it, more than once. When it returns it has
  // finished with the process's sockets, so the next generation may open its own.
  void Abort();

  void Set(const std::string& key, const std::string& value) override;
  std::vector<std::string> Get(const std::vector<std::string>& keys) override;
  v1::Sources FindSources();
  absl::StatusOr<v1::Buffer> BorrowBuffer(int64_t bytes, const v1::SavePoint& secured);
  absl::StatusOr<v1::Snapshot> DescribeSnapshot(const v1::SnapshotSource& source);
  // The buffer stays readable while `use` runs.
  absl::Status WithSnapshot(const v1::SnapshotSource& source, const std::function<void(const v1::Buffer&)>& use);
  // Of the shards, only `files` come whole. Throws if the storage fails, which says nothing of the checkpoint.
  std::unique_ptr<StagedCheckpoint> StageCheckpoint(const std::string& url, const std::set<std::string>& files);
  absl::StatusOr<v1::Profile> SaveProfile(const v1::Profile& profile, std::string_view trace);
  // The pin in output_dir, after writing `pin` there unless it is null. The wait for the storage counts as progress.
  absl::StatusOr<v1::InputPin> ExchangePin(const v1::InputPin* pin);
  v1::PinRequest PinRequest(const v1::InputPin* pin) const;
  // Writes `files` as the assets of that run. With none, it reads them. It waits as ExchangePin does.
  absl::StatusOr<v1::RunAssets> ExchangeAssets(const std::string& output_dir,
                                               const std::map<std::string, std::string>& files);

 private:
  absl::Status Call(const std::function<grpc::Status(grpc::ClientContext*)>& call);
  absl::Status Call(grpc::ClientContext& context, const std::function<grpc::Status(grpc::ClientContext*)>& call);
  absl::Status CallStorage(const std::function<grpc::Status(grpc::ClientContext*)>& call);
  // For what only the end of the generation can refuse.
  void CallCoordinator(const std::function<grpc::Status(grpc::ClientContext*)>& call);
  v1::SnapshotSourceRequest RequestFor(const v1::SnapshotSource& source) const;

  v1::Assignment assignment_;
  const std::shared_ptr<v1::EngineService::Stub> stub_;
  const std::string engine_id_;
  Monitor monitor_;

  std::mutex mutex_;
  std::set<grpc::ClientContext*> calls_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace muster
