#include "coordinator/service/server.h"

#include <unistd.h>

#include <chrono>

#include "proto/files.h"
#include "proto/status.h"

namespace muster::coordinator {

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::filesystem::path& state_dir,
                                                      const std::string& listen) {
  std::unique_ptr<Server> server(new Server());
  Backend& backend = server->backend_;
  ASSIGN_OR_RETURN(backend.store, Store::Open(state_dir));
  // Only now is it sure that a file left here is not that of a running coordinator.
  server->address_file_ = state_dir / "address";
  unlink(server->address_file_.c_str());
  ASSIGN_OR_RETURN(backend.logs, LogStore::Open(state_dir));
  ASSIGN_OR_RETURN(backend.token, ReadOrCreateToken(state_dir / "admin.token"));
  ASSIGN_OR_RETURN(backend.loop, Loop::Start(*backend.store, *backend.logs, backend.rendezvous));
  server->client_service_ = MakeClientService(backend);
  server->node_service_ = MakeNodeService(backend);
  ASSIGN_OR_RETURN(server->running_, StartServer(listen, {server->client_service_.get(), server->node_service_.get()}));
  RETURN_IF_ERROR(ReplaceFile(server->address_file_, server->address() + "\n"));
  return server;
}

Server::~Server() {
  constexpr std::chrono::milliseconds kTimeForLastReplies(100);
  if (!running_.server) return;
  unlink(address_file_.c_str());
  backend_.loop->Stop();
  running_.server->Shutdown(std::chrono::system_clock::now() + kTimeForLastReplies);
}

}  // namespace muster::coordinator
