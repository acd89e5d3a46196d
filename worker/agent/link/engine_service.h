// What a worker serves to its own engines.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "grpcpp/impl/service_type.h"
#include "worker/agent/jobs/hosted_job.h"
#include "worker/agent/jobs/node.h"
#include "worker/agent/snapshot/buffer_pool.h"

namespace muster::agent {

// `own_address` is that of this node's PeerService. The event loop must run for as long as the service is served.
// `before_attach` is called, off that loop, when an engine has loaded and before it is told anything.
std::unique_ptr<grpc::Service> MakeEngineService(Node& node, const NodeFacilities& facilities, std::string own_address,
                                                 std::function<void()> before_attach);

}  // namespace muster::agent
