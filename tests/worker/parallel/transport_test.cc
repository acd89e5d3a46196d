#include "worker/parallel/transport.h"

#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "tests/worker/train/fixtures.h"
#include "worker/parallel/gloo_waiters.h"

namespace muster {
namespace {

// For ranks that are threads of one process.
class ThreadKeys : public KeyStore {
 public:
  void Set(const std::string& key, const std::string& value) override { store_.Store::set(key, value); }

  std::vector<std::string> Get(const std::vector<std::string>& keys) override {
    std::vector<std::string> values(keys.size());
    std::ranges::transform(keys, values.begin(), [&](const std::string& key) { return store_.get_to_str(key); });
    return values;
  }

 private:
  c10d::HashStore store_;
};

// In a child, since this process forks and so must not start CUDA.
int GpusOfThisMachine() {
  const at::Tensor gpus = SharedZeros({}, at::kInt);
  OnRanks(1, [&](const LocalRank& /*local*/) { gpus.fill_(CountGpus()); });
  return gpus.item<int>();
}

TEST(GlooTransportTest, AnAbortInTheMiddleOfAMessageLeavesNoOperationBehind) {
  if (!FailGlooWaiters()) GTEST_SKIP() << "this LibTorch hides Gloo's functions";
  OnRanks(1, [](const LocalRank& /*local*/) {
    const auto keys = std::make_shared<ThreadKeys>();
    const std::array transports = {MakeGlooTransport(keys, "127.0.0.1"), MakeGlooTransport(keys, "127.0.0.1")};
    std::array<Monitor, 2> monitors;
    std::array<Mesh, 2> meshes = {Mesh({.data = 2}, 0), Mesh({.data = 2}, 1)};
    auto connecting = std::async(std::launch::async, [&] { meshes[1].Connect(*transports[1], monitors[1]); });
    meshes[0].Connect(*transports[0], monitors[0]);
    connecting.get();

    const std::array messages = {at::ones({1 << 27}, at::kByte), at::zeros({1 << 27}, at::kByte)};
    for (const int rank : {0, 1}) meshes[rank].world().Broadcast(messages[rank], 0);
    const volatile uint8_t* first = messages[1].const_data_ptr<uint8_t>();
    while (*first == 0) std::this_thread::yield();
    for (const int rank : {0, 1}) transports[rank]->Abort();
    for (const int rank : {0, 1}) {
      meshes[rank].Disconnect();
      EXPECT_EQ(messages[rank].storage().use_count(), 1) << "rank " << rank;
      EXPECT_EQ(messages[rank].use_count(), 1) << "rank " << rank;
    }
  });
}

TEST(NcclTransportTest, TheMonitorFollowsTheDevice) {
  if (GpusOfThisMachine() < 1) GTEST_SKIP() << "needs a GPU";
  OnRanks(1, [](const LocalRank& local) {
    const auto transport = MakeNcclTransport(std::make_shared<ThreadKeys>(), local.device);
    Monitor monitor;
    Mesh mesh({}, 0);
    mesh.Connect(*transport, monitor);
    const at::Tensor x = at::zeros({1 << 26}, local.device);
    for (int i = 0; i < 100; ++i) x.add_(1);
    monitor.Start("after the sums");
    EXPECT_EQ(mesh.world().ToHost(x[0]).item<float>(), 100);
    EXPECT_EQ(monitor.groups().at("after the sums").started, 1);
    monitor.Abort();
    transport->Abort();
    EXPECT_THROW(mesh.world().ToHost(x[0]), Interrupted);
  });
}

TEST(NcclTransportTest, WaitingForALatePeerHoldsTheDeviceAndNotTheThread) {
  if (GpusOfThisMachine() < 2) GTEST_SKIP() << "needs two GPUs";
  const at::Tensor returned = SharedZeros({}, at::kInt);
  OnRanks(2, [&](const LocalRank& local) {
    Mesh mesh({.data = 2}, local.rank);
    local.connect(mesh);
    const at::Tensor x = at::ones({1}, local.device);
    // Loading a kernel may wait for the device.
    mesh.world().ToHost(mesh.world().AllReduce(x).Wait());
    while (local.rank == 1 && returned.item<int>() == 0) std::this_thread::yield();
    mesh.world().AllReduce(x).Wait();
    returned.fill_(1);
    EXPECT_EQ(mesh.world().ToHost(x).item<float>(), 4);
    mesh.world().Sum<int64_t>({0});
  });
}

}  // namespace
}  // namespace muster
