#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/service/services.h"
#include "proto/channel.h"

namespace muster::coordinator {

// A whole coordinator. It serves until it is destroyed.
class Server {
 public:
  // By the time that STATE_DIR/address is written, it listens there and STATE_DIR/admin.token exists.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::filesystem::path& state_dir,
                                                       const std::string& listen);
  ~Server();

  const std::string& address() const { return running_.address; }

 private:
  Server() = default;

  std::filesystem::path address_file_;
  Backend backend_;
  std::unique_ptr<grpc::Service> client_service_;
  std::unique_ptr<grpc::Service> node_service_;
  RunningServer running_;
};

}  // namespace muster::coordinator
