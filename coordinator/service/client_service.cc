#include <sys/stat.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/service/services.h"
#include "muster/v1/client.grpc.pb.h"

namespace muster::coordinator {
namespace {

using grpc::ServerContext;

class ClientService final : public v1::ClientService::Service {
 public:
  explicit ClientService(Backend& backend) : backend_(backend) {}

  grpc::Status SubmitJob(ServerContext* context, const v1::SubmitJobRequest* request, v1::Job* job) override {
    const std::string fresh_id = absl::StrCat("job-", RandomName(10));
    return ServeJob(context, *job, [&](Cluster& cluster) { return cluster.Submit(*request, fresh_id); });
  }

  grpc::Status GetJob(ServerContext* context, const v1::JobRequest* request, v1::Job* job) override {
    return ServeJob(context, *job, [&](Cluster& cluster) { return cluster.JobId(request->job()); });
  }

  grpc::Status CancelJob(ServerContext* context, const v1::JobRequest* request, v1::Job* job) override {
    return ServeJob(context, *job, [&](Cluster& cluster) { return cluster.Cancel(request->job()); });
  }

  grpc::Status PauseJob(ServerContext* context, const v1::JobRequest* request, v1::Job* job) override {
    return ServeJob(context, *job, [&](Cluster& cluster) { return cluster.Pause(request->job()); });
  }

  grpc::Status ResumeJob(ServerContext* context, const v1::JobRequest* request, v1::Job* job) override {
    return ServeJob(context, *job, [&](Cluster& cluster) { return cluster.Resume(request->job()); });
  }

  grpc::Status ResizeJob(ServerContext* context, const v1::ResizeJobRequest* request, v1::Job* job) override {
    return ServeJob(context, *job, [&](Cluster& cluster) { return cluster.Resize(*request); });
  }

  grpc::Status GetJobSpec(ServerContext* context, const v1::JobRequest* request, v1::JobSpec* spec) override {
    return ServeRead(context, [&](const Cluster& cluster) -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, cluster.JobId(request->job()));
      *spec = cluster.Spec(id);
      return absl::OkStatus();
    });
  }

  grpc::Status ListJobs(ServerContext* context, const v1::ListJobsRequest*, v1::ListJobsResponse* response) override {
    return ServeRead(context, [&](const Cluster& cluster) {
      *response = cluster.ListJobs();
      return absl::OkStatus();
    });
  }

  grpc::Status ListCheckpoints(ServerContext* context, const v1::JobRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    return ServeRead(context, [&](const Cluster& cluster) -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, cluster.JobId(request->job()));
      for (v1::Checkpoint& checkpoint : cluster.Checkpoints(id)) *response->add_checkpoints() = std::move(checkpoint);
      return absl::OkStatus();
    });
  }

  grpc::Status ListNodes(ServerContext* context, const v1::ListNodesRequest*,
                         v1::ListNodesResponse* response) override {
    return ServeRead(context, [&](const Cluster& cluster) {
      *response = cluster.ListNodes();
      return absl::OkStatus();
    });
  }

  grpc::Status DrainNode(ServerContext* context, const v1::DrainNodeRequest* request, v1::Node* node) override {
    return backend_.Serve(context, [&] {
      return backend_.loop->Call([&](Cluster& cluster) { return cluster.Drain(*request); },
                                 [&](const Cluster& cluster) {
                                   *node = cluster.ViewNode(request->node());
                                   return absl::OkStatus();
                                 });
    });
  }

  grpc::Status ListMetrics(ServerContext* context, const v1::ListMetricsRequest* request,
                           v1::ListMetricsResponse* response) override {
    return backend_.Serve(context, [&] { return backend_.ListMetrics(*request, *response); });
  }

  grpc::Status ListEvents(ServerContext* context, const v1::ListEventsRequest* request,
                          v1::ListEventsResponse* response) override {
    return backend_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, backend_.loop->JobId(request->job()));
      ASSIGN_OR_RETURN(*response, backend_.store->ListEvents(id, request->after_id()));
      return absl::OkStatus();
    });
  }

  grpc::Status ReadLogs(ServerContext* context, const v1::ReadLogsRequest* request,
                        v1::ReadLogsResponse* response) override {
    return backend_.Serve(context, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, backend_.loop->JobId(request->job()));
      const std::optional<int> rank = request->has_rank() ? std::optional(request->rank()) : std::nullopt;
      ASSIGN_OR_RETURN(*response, backend_.logs->Read(id, rank, request->cursor()));
      return absl::OkStatus();
    });
  }

  grpc::Status Backup(ServerContext* context, const v1::BackupRequest*,
                      grpc::ServerWriter<v1::BackupChunk>* writer) override {
    return backend_.Serve(context, [&]() -> absl::Status {
      constexpr int64_t kChunkBytes = 1 << 20;
      constexpr const char* kName = "the copy of the database";
      ASSIGN_OR_RETURN(const Fd copy, backend_.store->Backup());
      struct stat info{};
      if (fstat(copy.get(), &info) != 0) return FileError("cannot read", kName);
      v1::BackupChunk chunk;
      for (int64_t offset = 0; offset < info.st_size; offset += kChunkBytes) {
        chunk.mutable_data()->resize(std::min(kChunkBytes, info.st_size - offset));
        RETURN_IF_ERROR(ReadAt(copy, offset, *chunk.mutable_data(), kName));
        if (!writer->Write(chunk)) return absl::CancelledError("the caller has gone");
      }
      return absl::OkStatus();
    });
  }

 private:
  grpc::Status ServeRead(ServerContext* context, const std::function<absl::Status(const Cluster&)>& read) {
    return backend_.Serve(context, [&] { return backend_.loop->Call({}, read); });
  }

  // Replies with the job whose id `act` returns, as it stands once what `act` did is on disk.
  grpc::Status ServeJob(ServerContext* context, v1::Job& job,
                        const std::function<absl::StatusOr<std::string>(Cluster&)>& act) {
    return backend_.Serve(context, [&]() -> absl::Status {
      absl::StatusOr<std::string> id;
      JobView view;
      RETURN_IF_ERROR(backend_.loop->Call([&](Cluster& cluster) { return (id = act(cluster)).status(); },
                                          [&](const Cluster& cluster) {
                                            view = cluster.ViewJob(*id);
                                            return absl::OkStatus();
                                          }));
      job = std::move(view.job);
      job.mutable_ranks()->Add(view.ranks->begin(), view.ranks->end());
      return backend_.store->ReadIncidents(job);
    });
  }

  Backend& backend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeClientService(Backend& backend) { return std::make_unique<ClientService>(backend); }

}  // namespace muster::coordinator
