#include <pthread.h>
#include <sys/resource.h>

#include <csignal>
#include <iostream>
#include <string>

#include "CLI/CLI.hpp"
#include "coordinator/service/server.h"
#include "proto/channel.h"
#include "proto/version.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

namespace {

// Each worker takes a few sockets, and the usual soft limit is 1,024.
void AllowManyDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

int main(int argc, char** argv) {
  std::string state_dir = muster::DefaultCoordinatorStateDir();
  std::string listen(muster::kDefaultCoordinatorAddress);
  CLI::App app("Places training jobs on workers, and keeps them training when machines fail.", "muster-coordinator");
  app.add_option("--state-dir", state_dir, "Holds the database, the ranks' logs and admin.token")
      ->type_name("DIR")
      ->capture_default_str();
  app.add_option("--listen", listen, "Where to serve gRPC. Port 0 takes a free one, which DIR/address then names")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.set_version_flag("--version", std::string("muster-coordinator ") + muster::Version());
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  AllowManyDescriptors();
  spdlog::set_default_logger(spdlog::stderr_color_mt("coordinator"));

  const auto server = muster::coordinator::Server::Start(state_dir, listen);
  if (!server.ok()) {
    std::cerr << "muster-coordinator: " << server.status().message() << '\n';
    return 1;
  }
  spdlog::info("listening on {}, with its state in {}", (*server)->address(), state_dir);
  int signal = 0;
  sigwait(&stop_signals, &signal);
  spdlog::info("shutting down; running jobs go on training");
  return 0;
}
