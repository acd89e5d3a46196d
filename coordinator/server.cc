#include "coordinator/server.h"

#include <unistd.h>

#include <chrono>
#include <utility>

#include "common/base/files.h"
#include "common/base/off_limits.h"
#include "common/base/status.h"

namespace muster::coordinator {
namespace {

constexpr const char* kAddressFile = "address";
constexpr const char* kHttpAddressFile = "http-address";

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  const std::filesystem::path& dir = options.state_dir;
  std::unique_ptr<Server> server(new Server());
  Backend& backend = server->backend_;
  ASSIGN_OR_RETURN(backend.store, Store::Open(dir));
  // Only now is it sure that a file left here is not that of a running coordinator.
  server->state_dir_ = dir;
  server->RemoveAddressFiles();
  ASSIGN_OR_RETURN(backend.logs, LogStore::Open(dir));
  ASSIGN_OR_RETURN(backend.access, Authenticator::Open(backend.store->database(), dir / "admin.token"));
  backend.throttle = std::make_unique<Throttle>(options.calls_per_second);
  backend.strangers = std::make_unique<Strangers>(*backend.access);
  for (const std::filesystem::path& secret : {dir, options.tls_key_file}) {
    if (!secret.empty()) backend.secret_paths.push_back(RealPath(secret));
  }
  // It must be handed out as it is, so it stays out of the database and its backups.
  ASSIGN_OR_RETURN(std::string peer_token, ReadOrCreateToken(dir / "peer.token"));
  for (const std::string& url : options.webhooks) {
    ASSIGN_OR_RETURN(std::string secret, ReadOrCreateToken(dir / "webhook.secret"));
    server->webhooks_.push_back(std::make_unique<Webhook>(url, std::move(secret)));
  }
  const auto announce = [&webhooks = server->webhooks_](const Notice& notice) {
    for (const auto& webhook : webhooks) webhook->Post(notice);
  };
  ASSIGN_OR_RETURN(backend.loop,
                   Loop::Start(*backend.store, *backend.logs, backend.rendezvous, std::move(peer_token), announce));
  backend.status = std::make_unique<StatusCache>(*backend.loop, *backend.store);
  backend.serves_tls = options.tls.enabled();

  if (!options.http.empty()) {
    const HttpSources sources{.loop = *backend.loop,
                              .store = *backend.store,
                              .logs = *backend.logs,
                              .authenticator = *backend.access,
                              .throttle = *backend.throttle,
                              .strangers = *backend.strangers,
                              .status = *backend.status};
    auto http = HttpServer::Start(options.http, options.tls, sources);
    if (!http.ok() && options.http_may_move) http = HttpServer::Start("127.0.0.1:0", options.tls, sources);
    RETURN_IF_ERROR(WithContext(http.status(), "--http"));
    server->http_ = *std::move(http);
    backend.http_address = server->http_->address();
  }
  server->client_service_ = MakeClientService(backend);
  server->node_service_ = MakeNodeService(backend);
  ASSIGN_OR_RETURN(server->running_,
                   StartServer(options.listen, {server->client_service_.get(), server->node_service_.get()},
                               options.tls, backend.strangers->MakeInterceptors()));
  if (server->http_) RETURN_IF_ERROR(ReplaceFile(dir / kHttpAddressFile, backend.http_address + "\n"));
  RETURN_IF_ERROR(ReplaceFile(dir / kAddressFile, server->address() + "\n"));
  return server;
}

Server::~Server() {
  constexpr std::chrono::milliseconds kTimeForLastReplies(100);
  if (!running_.server) return;
  RemoveAddressFiles();
  backend_.loop->Stop();
  backend_.strangers->Stop();
  running_.server->Shutdown(std::chrono::system_clock::now() + kTimeForLastReplies);
}

void Server::RemoveAddressFiles() const {
  for (const char* name : {kAddressFile, kHttpAddressFile}) unlink((state_dir_ / name).c_str());
}

}  // namespace muster::coordinator
