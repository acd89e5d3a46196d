// The two gRPC services. Their handlers only translate.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/service/loop.h"
#include "coordinator/service/rendezvous.h"
#include "coordinator/store/log_store.h"
#include "coordinator/store/store.h"
#include "grpcpp/impl/service_type.h"
#include "proto/channel.h"
#include "proto/status.h"

namespace muster::coordinator {

// What handlers work with. It outlives them.
struct Backend {
  std::string token;
  std::unique_ptr<Store> store;
  std::unique_ptr<LogStore> logs;
  Rendezvous rendezvous;
  std::unique_ptr<Loop> loop;

  // Runs `handler` only if the call has the token.
  template <typename Handler>
  grpc::Status Serve(const grpc::ServerContextBase* context, const Handler& handler) const {
    const grpc::Status admitted = CheckToken(*context, token);
    return admitted.ok() ? ToGrpc(handler()) : admitted;
  }

  absl::Status ListMetrics(const v1::ListMetricsRequest& request, v1::ListMetricsResponse& response) const {
    ASSIGN_OR_RETURN(const std::string id, loop->JobId(request.job()));
    ASSIGN_OR_RETURN(response, store->ListMetrics(id, request.after_step(), request.limit()));
    return absl::OkStatus();
  }
};

std::unique_ptr<grpc::Service> MakeClientService(Backend& backend);
std::unique_ptr<grpc::Service> MakeNodeService(Backend& backend);

}  // namespace muster::coordinator
