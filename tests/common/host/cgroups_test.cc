#include "common/host/cgroups.h"

#include "gmock/gmock.h"
#include "tests/support/scratch.h"

namespace muster {
namespace {

TEST(CpuQuotaTest, InVersion2TheTightestGroupCounts) {
  const ScratchDir root;
  root.Write("proc/self/cgroup", "0::/pod/run\n");
  root.Write("proc/self/mountinfo", "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  root.Write("sys/fs/cgroup/pod/run/cpu.max", "max 100000\n");
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);
  root.Write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  root.Write("sys/fs/cgroup/pod/cpu.max", "125000 50000\n");
  EXPECT_EQ(CpuQuota(root.path()), 2.5);
}

TEST(CpuQuotaTest, Version1HasTwoFiles) {
  const ScratchDir root;
  root.Write("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:cpuset:/\n0::/\n");
  root.Write("proc/self/mountinfo", "41 36 0:37 /docker/abc /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(CpuQuota(root.path()), 3.0);
}

}  // namespace
}  // namespace muster
