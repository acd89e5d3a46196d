// How Muster's programs find and trust each other: addresses, tokens, channels and servers.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "grpcpp/server.h"
#include "grpcpp/server_context.h"

namespace muster {

inline constexpr std::string_view kDefaultCoordinatorAddress = "127.0.0.1:7470";

std::filesystem::path HomeFolder();
// Under $XDG_STATE_HOME/muster or ~/.local/state/muster, so that on one machine the programs need no flags.
std::filesystem::path DefaultCoordinatorStateDir();
std::filesystem::path DefaultWorkerStateDir(std::string_view name);
// Under $MUSTER_CACHE_DIR, $XDG_CACHE_HOME/muster or ~/.cache/muster.
std::filesystem::path DefaultDataCacheDir();

// The flag if it is not empty, then MUSTER_ADDR or MUSTER_TOKEN_FILE, then the default.
std::string CoordinatorAddress(std::string_view flag);
std::filesystem::path TokenFile(std::string_view flag);

absl::StatusOr<std::string> ReadToken(const std::filesystem::path& file);
// Writes a random token with mode 0600 if the file is missing.
absl::StatusOr<std::string> ReadOrCreateToken(const std::filesystem::path& file);

// Every call on the channel carries `token`, unless that is empty. It ignores HTTP proxies, shares no connection with
// another channel, and reconnects within a fraction of a second.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const std::string& token);

// UNAUTHENTICATED unless the call carries `token`.
grpc::Status CheckToken(const grpc::ServerContextBase& context, std::string_view token);

struct RunningServer {
  std::unique_ptr<grpc::Server> server;
  // The address with port 0 replaced by the one that was bound.
  std::string address;
};

// Serves on HOST:PORT or unix:PATH, with health and reflection. It fails if another process has the port.
absl::StatusOr<RunningServer> StartServer(const std::string& address, const std::vector<grpc::Service*>& services);

}  // namespace muster
