#include <fcntl.h>
#include <sys/socket.h>
#include <torch/version.h>
#include <unistd.h>

#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "worker/parallel/c10d_store.h"
#include "worker/parallel/monitor.h"
#include "worker/parallel/transport.h"

static_assert(TORCH_VERSION_MAJOR == 2 && (TORCH_VERSION_MINOR == 10 || TORCH_VERSION_MINOR == 11),
              "check gloo_declarations.h against this LibTorch's ProcessGroupGloo.hpp, then allow its version here");

namespace muster {
namespace {

// Counts from when both ends have published their addresses, so only a dead peer or link meets it.
constexpr std::chrono::seconds kPairTimeout{60};

int SocketOption(int fd, int option) {
  int value = -1;
  socklen_t size = sizeof(value);
  return getsockopt(fd, SOL_SOCKET, option, &value, &size) == 0 ? value : -1;
}

// Gloo has no abort, but a waiter wakes when its socket closes. Listeners are spared: Gloo ends the process if one
// fails.
void ShutDownTcpConnections() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int number = std::stoi(entry.path().filename());
    if (SocketOption(number, SO_TYPE) != SOCK_STREAM) continue;
    // Through a copy, in case another thread closes the number and reuses it meanwhile.
    const int fd = fcntl(number, F_DUPFD_CLOEXEC, 0);
    if (fd < 0) continue;
    const int domain = SocketOption(fd, SO_DOMAIN);
    if ((domain == AF_INET || domain == AF_INET6) && SocketOption(fd, SO_ACCEPTCONN) == 0) shutdown(fd, SHUT_RDWR);
    close(fd);
  }
}

std::shared_ptr<c10d::Backend> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store, const std::string& host,
                                           int index, int size) {
  auto options = c10d::ProcessGroupGloo::Options::create(kPairTimeout);
  options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(host));
  return Share(c10::make_intrusive<c10d::ProcessGroupGloo>(store, index, size, options));
}

class GlooTransport : public Transport {
 public:
  GlooTransport(std::shared_ptr<KeyStore> store, std::string host) : store_(std::move(store)), host_(std::move(host)) {}

  // Nothing wakes Gloo while it waits for a peer to dial in, so it does that on a thread that can be left behind.
  std::shared_ptr<c10d::Backend> Connect(const std::string& name, int index, int size) override {
    struct Outcome {
      std::shared_ptr<c10d::Backend> backend;
      std::optional<std::string> error;
    };
    const auto outcome = std::make_shared<Outcome>();
    std::thread([=, shared = shared_, host = host_, store = c10::make_intrusive<C10dStore>(store_, name)] {
      Outcome result;
      try {
        result.backend = ConnectGloo(store, host, index, size);
      } catch (const std::exception& error) {
        result.error = error.what();
      }
      const std::lock_guard lock(shared->mutex);
      *outcome = std::move(result);
      shared->changed.notify_all();
    }).detach();

    std::unique_lock lock(shared_->mutex);
    shared_->changed.wait(lock, [&] { return shared_->aborted || outcome->backend || outcome->error; });
    if (outcome->backend && !shared_->aborted) return std::move(outcome->backend);
    throw Interrupted("connecting " + name + ": " + outcome->error.value_or("the generation was aborted"));
  }

  void Abort() override {
    {
      const std::lock_guard lock(shared_->mutex);
      shared_->aborted = true;
      shared_->changed.notify_all();
    }
    ShutDownTcpConnections();
  }

  c10::Device device() const override { return c10::kCPU; }

 private:
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    bool aborted = false;
  };

  std::shared_ptr<KeyStore> store_;
  std::string host_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace

std::unique_ptr<Transport> MakeGlooTransport(std::shared_ptr<KeyStore> store, std::string host) {
  return std::make_unique<GlooTransport>(std::move(store), std::move(host));
}

}  // namespace muster
