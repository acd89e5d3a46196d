#include <sys/stat.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "coordinator/service/job_watches.h"
#include "coordinator/service/services.h"
#include "muster/v1/client.grpc.pb.h"

namespace muster::coordinator {
namespace {

using grpc::ServerContext;
using JobStreamer = grpc::ServerUnaryStreamer<v1::JobRequest, grpc::ByteBuffer>;

// A server on every interface is reached by the name that the caller used for gRPC.
std::string DashboardAddress(const std::string& bound, std::string_view authority) {
  const size_t port = bound.rfind(':');
  if (!bound.starts_with("0.0.0.0:") && !bound.starts_with("[::]:")) return bound;
  const std::string_view host = authority.ends_with(']') ? authority : authority.substr(0, authority.rfind(':'));
  return absl::StrCat(host, bound.substr(port));
}

class ClientService final : public v1::ClientService::WithRawCallbackMethod_WatchJob<v1::ClientService::Service> {
 public:
  explicit ClientService(Backend& backend) : backend_(backend), watches_(backend) {
    // The generated handler would copy and encode a large job anew for each caller.
    MarkMethodStreamed(v1::Job::descriptor()->file()->service(0)->FindMethodByName("GetJob")->index(),
                       new grpc::internal::StreamedUnaryHandler<v1::JobRequest, grpc::ByteBuffer>(
                           [this](ServerContext* context, JobStreamer* call) { return SendJob(context, *call); }));
  }

  grpc::ServerWriteReactor<grpc::ByteBuffer>* WatchJob(grpc::CallbackServerContext* context,
                                                       const grpc::ByteBuffer* request) override {
    return watches_.Open(context, *request);
  }

  grpc::Status SubmitJob(ServerContext* context, const v1::SubmitJobRequest* request, v1::Job* job) override {
    const std::string fresh_id = absl::StrCat("job-", RandomName(10));
    return ChangeJob({context, __func__}, *job, [&](Cluster& cluster, const Caller& caller) {
      return cluster.Submit(caller, *request, fresh_id);
    });
  }

  grpc::Status SubmitJobs(ServerContext* context, const v1::SubmitJobsRequest* request,
                          v1::ListJobsResponse* response) override {
    std::vector<std::string> ids;
    absl::Status status = Command({context, __func__}, [&](Cluster& cluster, const Caller& caller) -> absl::Status {
      if (request->jobs_size() > kMaxJobsAtOnce) {
        return absl::InvalidArgumentError(
            absl::StrCat("these are ", request->jobs_size(), " jobs; submit at most ", kMaxJobsAtOnce, " at once"));
      }
      std::set<std::string> fresh;
      while (std::ssize(fresh) < request->jobs_size()) fresh.insert(absl::StrCat("job-", RandomName(10)));
      ASSIGN_OR_RETURN(ids, cluster.SubmitAll(caller, *request, {fresh.begin(), fresh.end()}));
      return absl::OkStatus();
    });
    for (size_t i = 0; i < ids.size() && status.ok(); ++i)
      status = CopyView(backend_.status->Job(ids[i]), *response->add_jobs());
    return ToGrpc(status);
  }

  grpc::Status CancelJob(ServerContext* context, const v1::JobRequest* request, v1::Job* job) override {
    return ChangeJob({context, __func__}, *job,
                     [&](Cluster& cluster, const Caller& caller) { return cluster.Cancel(caller, request->job()); });
  }

  grpc::Status PauseJob(ServerContext* context, const v1::JobRequest* request, v1::Job* job) override {
    return ChangeJob({context, __func__}, *job,
                     [&](Cluster& cluster, const Caller& caller) { return cluster.Pause(caller, request->job()); });
  }

  grpc::Status ResumeJob(ServerContext* context, const v1::JobRequest* request, v1::Job* job) override {
    return ChangeJob({context, __func__}, *job,
                     [&](Cluster& cluster, const Caller& caller) { return cluster.Resume(caller, request->job()); });
  }

  grpc::Status ContinueJob(ServerContext* context, const v1::ContinueJobRequest* request, v1::Job* job) override {
    return ChangeJob({context, __func__}, *job,
                     [&](Cluster& cluster, const Caller& caller) { return cluster.Continue(caller, *request); });
  }

  grpc::Status ResizeJob(ServerContext* context, const v1::ResizeJobRequest* request, v1::Job* job) override {
    return ChangeJob({context, __func__}, *job,
                     [&](Cluster& cluster, const Caller& caller) { return cluster.Resize(caller, *request); });
  }

  grpc::Status DeleteJob(ServerContext* context, const v1::JobRequest* request,
                         v1::DeleteJobResponse* response) override {
    const absl::Status deleted =
        Command({context, __func__}, [&](Cluster& cluster, const Caller& caller) -> absl::Status {
          ASSIGN_OR_RETURN(*response->mutable_id(), cluster.Delete(caller, request->job()));
          return absl::OkStatus();
        });
    return ToGrpc(deleted.ok() ? WithContext(backend_.logs->Delete(response->id()), "the job is gone, but not its logs")
                               : deleted);
  }

  grpc::Status ProfileJob(ServerContext* context, const v1::ProfileJobRequest* request,
                          v1::ProfileRequest* response) override {
    return ToGrpc(Command({context, __func__}, [&](Cluster& cluster, const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(*response, cluster.Profile(caller, *request));
      return absl::OkStatus();
    }));
  }

  grpc::Status GetJobSpec(ServerContext* context, const v1::JobRequest* request, v1::JobSpec* spec) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const Identity who, backend_.Identify({context, "GetJobSpec"}));
      ASSIGN_OR_RETURN(const Shared<v1::Job> job, backend_.status->Job(request->job()));
      ASSIGN_OR_RETURN(*spec, backend_.loop->Ask(&Cluster::Spec, job->message().id()));
      HideEnvFrom(who, job->message().owner(), *spec);
      return absl::OkStatus();
    });
  }

  grpc::Status ListJobs(ServerContext* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return backend_.Serve({context, __func__}, [&] { return CopyView(backend_.status->Jobs(*request), *response); });
  }

  grpc::Status ListCheckpoints(ServerContext* context, const v1::JobRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto checkpoints, backend_.loop->Ask(&Cluster::Checkpoints, request->job()));
      response->mutable_checkpoints()->Add(checkpoints.begin(), checkpoints.end());
      return absl::OkStatus();
    });
  }

  grpc::Status ListNodes(ServerContext* context, const v1::ListNodesRequest*,
                         v1::ListNodesResponse* response) override {
    return backend_.Serve({context, __func__}, [&] { return CopyView(backend_.status->Nodes(), *response); });
  }

  grpc::Status DrainNode(ServerContext* context, const v1::DrainNodeRequest* request, v1::Node* node) override {
    return ChangeNode({context, __func__}, request->node(), *node,
                      [&](Cluster& cluster, const Caller&) { return cluster.Drain(*request); });
  }

  grpc::Status CordonNode(ServerContext* context, const v1::CordonNodeRequest* request, v1::Node* node) override {
    return ChangeNode({context, __func__}, request->node(), *node,
                      [&](Cluster& cluster, const Caller&) { return cluster.Cordon(*request); });
  }

  grpc::Status ListMetrics(ServerContext* context, const v1::ListMetricsRequest* request,
                           v1::ListMetricsResponse* response) override {
    return backend_.Serve({context, __func__}, [&] { return backend_.ListMetrics(*request, *response); });
  }

  grpc::Status ListEvents(ServerContext* context, const v1::ListEventsRequest* request,
                          v1::ListEventsResponse* response) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, backend_.loop->JobId(request->job()));
      ASSIGN_OR_RETURN(*response, backend_.store->ListEvents(id, request->after_id()));
      return absl::OkStatus();
    });
  }

  grpc::Status ReadLogs(ServerContext* context, const v1::ReadLogsRequest* request,
                        v1::ReadLogsResponse* response) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string id, backend_.loop->JobId(request->job()));
      const std::optional<int> rank = request->has_rank() ? std::optional(request->rank()) : std::nullopt;
      int64_t cursor = request->cursor();
      if (request->has_tail()) {
        if (request->tail() < 0)
          return absl::InvalidArgumentError(absl::StrCat("tail is ", request->tail(), "; it must not be negative"));
        ASSIGN_OR_RETURN(cursor, backend_.logs->CursorBeforeTail(id, rank, request->tail()));
      }
      ASSIGN_OR_RETURN(*response, backend_.logs->Read(id, rank, cursor));
      return absl::OkStatus();
    });
  }

  grpc::Status Backup(ServerContext* context, const v1::BackupRequest*,
                      grpc::ServerWriter<v1::BackupChunk>* writer) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      constexpr int64_t kChunkBytes = 1 << 20;
      constexpr const char* kName = "the copy of the database";
      ASSIGN_OR_RETURN(const Fd copy, backend_.store->Backup());
      struct stat info{};
      if (fstat(copy.get(), &info) != 0) return FileError("cannot read", kName);
      v1::BackupChunk chunk;
      for (int64_t offset = 0; offset < info.st_size; offset += kChunkBytes) {
        RETURN_IF_ERROR(backend_.Identify({context, "Backup"}).status());
        chunk.mutable_data()->resize(std::min(kChunkBytes, info.st_size - offset));
        RETURN_IF_ERROR(ReadAt(copy, offset, *chunk.mutable_data(), kName));
        if (!writer->Write(chunk)) return absl::CancelledError("the caller has gone");
      }
      return absl::OkStatus();
    });
  }

  grpc::Status CreateToken(ServerContext* context, const v1::CreateTokenRequest* request, v1::Token* token) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(*token, backend_.access->Create(request->name(), request->role(), request->account()));
      return absl::OkStatus();
    });
  }

  grpc::Status ListTokens(ServerContext* context, const v1::ListTokensRequest*,
                          v1::ListTokensResponse* response) override {
    return backend_.Serve({context, __func__}, [&] {
      *response = backend_.access->List();
      return absl::OkStatus();
    });
  }

  grpc::Status RevokeToken(ServerContext* context, const v1::RevokeTokenRequest* request, v1::Token* token) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(*token, backend_.access->Revoke(request->name()));
      return absl::OkStatus();
    });
  }

  grpc::Status GetDashboardLink(ServerContext* context, const v1::GetDashboardLinkRequest*,
                                v1::DashboardLink* link) override {
    return backend_.Serve({context, __func__}, [&]() -> absl::Status {
      if (backend_.http_address.empty()) {
        return absl::FailedPreconditionError("the coordinator serves no dashboard; start it with --http HOST:PORT");
      }
      ASSIGN_OR_RETURN(const std::string_view token, BearerToken(*context));
      ASSIGN_OR_RETURN(const std::string secret, backend_.access->ViewerSecret(token));
      const grpc::string_ref authority = context->ExperimentalGetAuthority();
      link->set_url(absl::StrCat(backend_.serves_tls ? "https://" : "http://",
                                 DashboardAddress(backend_.http_address, {authority.data(), authority.size()}),
                                 "/#token=", secret));
      return absl::OkStatus();
    });
  }

 private:
  template <typename Result>
  using Act = std::function<Result(Cluster&, const Caller&)>;
  using Read = std::function<absl::Status(const Cluster&)>;

  template <typename Message>
  static absl::Status CopyView(const absl::StatusOr<Shared<Message>>& view, Message& reply) {
    if (view.ok()) reply = (*view)->message();
    return view.status();
  }

  grpc::Status SendJob(ServerContext* context, JobStreamer& call) {
    return backend_.Serve({context, "GetJob"}, [&]() -> absl::Status {
      v1::JobRequest request;
      if (!call.Read(&request)) return absl::InvalidArgumentError("the call holds no JobRequest");
      ASSIGN_OR_RETURN(const Shared<v1::Job> job, backend_.status->Job(request.job()));
      call.Write(grpc::ByteBuffer(&job->wire(), 1), grpc::WriteOptions().set_last_message());
      return absl::OkStatus();
    });
  }

  // Runs `act` for the caller, if it is admitted, and then `read` once what `act` did is on disk.
  absl::Status Command(const Rpc& rpc, const Act<absl::Status>& act, const Read& read = {}) {
    ASSIGN_OR_RETURN(const Identity who, backend_.Admit(rpc));
    const Caller caller{.name = who.name, .admin = who.role == v1::ROLE_ADMIN, .account = who.account};
    RETURN_IF_ERROR(backend_.loop->Call([&](Cluster& cluster) { return act(cluster, caller); }, read));
    backend_.status->Invalidate();
    return absl::OkStatus();
  }

  // Replies with the job whose id `act` returns.
  grpc::Status ChangeJob(const Rpc& rpc, v1::Job& job, const Act<absl::StatusOr<std::string>>& act) {
    absl::StatusOr<std::string> id;
    const absl::Status changed =
        Command(rpc, [&](Cluster& cluster, const Caller& caller) { return (id = act(cluster, caller)).status(); });
    return ToGrpc(changed.ok() ? CopyView(backend_.status->Job(*id), job) : changed);
  }

  grpc::Status ChangeNode(const Rpc& rpc, const std::string& name, v1::Node& node, const Act<absl::Status>& act) {
    return ToGrpc(Command(rpc, act, [&](const Cluster& cluster) {
      node = cluster.ViewNode(name);
      return absl::OkStatus();
    }));
  }

  Backend& backend_;
  JobWatches watches_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeClientService(Backend& backend) { return std::make_unique<ClientService>(backend); }

}  // namespace muster::coordinator
