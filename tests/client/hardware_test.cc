#include "client/local/hardware.h"

#include <cstdint>
#include <string>
#include <vector>

#include "common/job/rank_place.h"
#include "gmock/gmock.h"
#include "tests/support/small_job.h"

namespace muster::client {
namespace {

using ::testing::FieldsAre;
using ::testing::Optional;

TEST(HardwareTest, RunTakesGpusOnlyWhereEverySlotGetsOne) {
  const SmallJobFolder folder;
  const LocalMachine machine{
      .cores = 8, .memory_bytes = 2400, .gpus = {.devices = {{.memory_bytes = 100}, {.memory_bytes = 120}}}};
  const auto given = [&](const std::vector<std::string>& sets, int workers = 1) {
    return LocalHardware(Must(folder.Load(sets)), workers, machine);
  };
  EXPECT_THAT(given({"parallel.data=2"}), FieldsAre(1, 2, 100, true, testing::_));
  EXPECT_THAT(given({"parallel.data=3"}), FieldsAre(1, 3, 800, false, testing::_));
  EXPECT_THAT(given({}, 3), FieldsAre(1, 3, 800, false, testing::_));
  EXPECT_THAT(given({"resources.device=cpu"}), FieldsAre(1, 1, 2400, false, testing::_));
  EXPECT_THAT(given({"resources.device=cuda", "parallel.data=3"}), FieldsAre(1, 2, 50, true, testing::_));
  EXPECT_THAT(given({"parallel=auto", "resources={device: cpu, threads_per_rank: 2}"}),
              FieldsAre(1, 4, 600, false, testing::_));
}

TEST(HardwareTest, RanksAndSpareWorkersShareTheCores) {
  v1::ParallelSpec layout;
  EXPECT_EQ(CoresOfSlot(layout, 1, {.cores = 8}), 8);
  layout.set_data(3);
  EXPECT_EQ(CoresOfSlot(layout, 1, {.cores = 8}), 2);
  EXPECT_EQ(CoresOfSlot(layout, 5, {.cores = 8}), 1);
  EXPECT_EQ(CoresOfSlot(layout, 1, {.cores = 2}), 1);
}

TEST(HardwareTest, AClusterCountsOnlyTheNodesThatCouldTakeTheJob) {
  v1::ListNodesResponse list;
  const auto add = [&](v1::Device device, int slots, int64_t gpu_memory) {
    v1::Node* node = list.add_nodes();
    node->set_state(v1::NODE_STATE_READY);
    node->set_device(device);
    node->set_slots(slots);
    node->set_memory_bytes(1000);
    node->set_gpu_memory_bytes(gpu_memory);
    return node;
  };
  v1::JobSpec spec;
  EXPECT_FALSE(ClusterHardware(spec, list));
  add(v1::DEVICE_CPU, 4, 0);
  add(v1::DEVICE_CUDA, 1, 10)->set_cordoned(true);
  add(v1::DEVICE_CUDA, 1, 10)->set_state(v1::NODE_STATE_LOST);
  EXPECT_THAT(ClusterHardware(spec, list), Optional(FieldsAre(1, 4, 250, false, testing::_)));
  add(v1::DEVICE_CUDA, 8, 40);
  (*add(v1::DEVICE_CUDA, 4, 80)->mutable_labels())["gpu"] = "large";
  EXPECT_THAT(ClusterHardware(spec, list), Optional(FieldsAre(2, 4, 40, true, testing::_)));
  (*spec.mutable_resources()->mutable_labels())["gpu"] = "large";
  EXPECT_THAT(ClusterHardware(spec, list), Optional(FieldsAre(1, 4, 80, true, testing::_)));
}

TEST(HardwareTest, AnAutomaticLayoutStaysWithinThePins) {
  const SmallJobFolder folder;
  const v1::JobSpec spec = Must(folder.Load({"parallel=auto", "resources.pins=[{host: a}, {host: a}, {host: b}]"}));
  const v1::JobSpec chosen = Must(SettleLayout(spec, {.nodes = 9, .slots_per_node = 8, .slot_memory_bytes = 1 << 30}));
  EXPECT_FALSE(chosen.parallel().auto_());
  EXPECT_EQ(chosen.resources().pins_size(), WorldSize(chosen.parallel()));
}

}  // namespace
}  // namespace muster::client
