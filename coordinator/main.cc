#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#include <csignal>
#include <iostream>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/host/secrets.h"
#include "common/rpc/channel.h"
#include "coordinator/server.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

namespace {

constexpr const char* kDefaultHttpAddress = "127.0.0.1:7471";

// Each worker takes a few sockets, and the usual soft limit is 1,024.
void AllowManyDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

struct Flags {
  std::string state_dir = muster::DefaultCoordinatorStateDir();
  std::string listen{muster::kDefaultCoordinatorAddress};
  std::string http;
  std::string tls_dir;
  std::vector<std::string> webhooks;
  bool insecure = false;
  int rate_limit = muster::coordinator::Throttle::kDefaultCallsPerSecond;
};

absl::StatusOr<muster::coordinator::ServerOptions> CheckFlags(const Flags& flags) {
  ASSIGN_OR_RETURN(const muster::Tls tls, muster::LoadTls(flags.tls_dir, /*serves=*/true));
  RETURN_IF_ERROR(muster::WithContext(muster::CheckListenAddress(flags.listen, tls, flags.insecure), "--listen"));
  const std::string http = flags.http.empty() ? kDefaultHttpAddress : flags.http;
  const bool serves_http = http != "off";
  if (serves_http) {
    RETURN_IF_ERROR(muster::WithContext(muster::CheckListenAddress(http, tls, flags.insecure), "--http"));
  }
  for (const std::string& url : flags.webhooks) {
    RETURN_IF_ERROR(muster::WithContext(muster::coordinator::CheckWebhookUrl(url), "--webhook"));
  }
  return muster::coordinator::ServerOptions{.state_dir = flags.state_dir,
                                            .listen = flags.listen,
                                            .http = serves_http ? http : "",
                                            .http_may_move = flags.http.empty(),
                                            .tls = tls,
                                            .tls_key_file = muster::TlsKeyFile(flags.tls_dir),
                                            .webhooks = flags.webhooks,
                                            .calls_per_second = flags.rate_limit};
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Places training jobs on workers, and keeps them training when machines fail.", "muster-coordinator");
  app.add_option("--state-dir", flags.state_dir, "Holds the database, the ranks' logs and admin.token")
      ->type_name("DIR")
      ->capture_default_str();
  app.add_option("--listen", flags.listen, "Where to serve gRPC. Port 0 takes a free one, which DIR/address then names")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_option("--http", flags.http,
                 absl::StrCat("Where to serve the dashboard and HTTP routes, or `off`. Default: ", kDefaultHttpAddress,
                              ", or a free port if that is taken. DIR/http-address names it"))
      ->type_name("HOST:PORT");
  app.add_option("--tls-dir", flags.tls_dir,
                 "This host's folder from `muster tls`. Default: $MUSTER_TLS_DIR, or no TLS")
      ->type_name("DIR");
  app.add_option("--webhook", flags.webhooks,
                 "Posts incidents, spikes and ended jobs there, as Slack takes them. May be repeated")
      ->type_name("URL")
      ->envname("MUSTER_WEBHOOKS")
      ->delimiter(' ');
  app.add_flag("--insecure", flags.insecure, "Allows listening beyond loopback without TLS");
  app.add_option("--rate-limit", flags.rate_limit, "Calls a second for each token. Workers are never limited")
      ->type_name("N")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
  app.set_version_flag("--version", std::string("muster-coordinator ") + muster::Version());
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const auto options = CheckFlags(flags);
  if (!options.ok()) {
    std::cerr << "muster-coordinator: " << options.status().message() << '\n';
    return 2;
  }

  // Each arena keeps the memory of the largest reply that it ever held, and the default is eight for each core.
  mallopt(M_ARENA_MAX, 2);
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  AllowManyDescriptors();
  spdlog::set_default_logger(spdlog::stderr_color_mt("coordinator"));

  const auto server = muster::coordinator::Server::Start(*options);
  if (!server.ok()) {
    std::cerr << "muster-coordinator: " << server.status().message() << '\n';
    return 1;
  }
  muster::NoteSecret(options->state_dir);
  if (options->tls.enabled()) muster::NoteSecret(options->tls_key_file);
  spdlog::info("listening on {}{}, with its state in {}", (*server)->address(),
               options->tls.enabled() ? " with TLS" : "", flags.state_dir);
  if (!options->http.empty())
    spdlog::info("serving HTTP on {}; `muster dashboard` prints a link", (*server)->http_address());
  int signal = 0;
  sigwait(&stop_signals, &signal);
  spdlog::info("shutting down; running jobs go on training");
  return 0;
}
