#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/rpc/channel.h"
#include "coordinator/http/http_server.h"
#include "coordinator/http/webhook.h"
#include "coordinator/service/services.h"

namespace muster::coordinator {

struct ServerOptions {
  std::filesystem::path state_dir;
  // HOST:PORT for gRPC, and for HTTP, where empty means none.
  std::string listen;
  std::string http;
  // If `http` cannot be had, takes a free port on loopback instead of failing.
  bool http_may_move = false;
  Tls tls;
  // Where its key was read from.
  std::filesystem::path tls_key_file;
  // URLs that are told of incidents, spikes and ended jobs.
  std::vector<std::string> webhooks;
  // For each token.
  int calls_per_second = Throttle::kDefaultCallsPerSecond;
};

// A whole coordinator. It serves until it is destroyed.
class Server {
 public:
  // By the time that STATE_DIR/address is written, it listens there, STATE_DIR/admin.token exists, and so does
  // STATE_DIR/http-address if it serves HTTP.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  ~Server();

  const std::string& address() const { return running_.address; }
  const std::string& http_address() const { return backend_.http_address; }

 private:
  Server() = default;
  void RemoveAddressFiles() const;

  std::filesystem::path state_dir_;
  std::vector<std::unique_ptr<Webhook>> webhooks_;
  Backend backend_;
  std::unique_ptr<HttpServer> http_;
  std::unique_ptr<grpc::Service> client_service_;
  std::unique_ptr<grpc::Service> node_service_;
  RunningServer running_;
};

}  // namespace muster::coordinator
