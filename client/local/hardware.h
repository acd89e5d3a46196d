// What a job would run on, and fitting the job to it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/host/gpus.h"
#include "common/job/plan/plan.h"
#include "muster/v1/client.pb.h"

namespace muster::client {

struct LocalMachine {
  // Those that this process may use, and that its quota can keep busy.
  int cores = 1;
  int64_t memory_bytes = 0;
  Gpus gpus;
};

LocalMachine ProbeLocalMachine();

// What `muster run` gives the job. Under `device: auto` it takes GPUs only if each rank and spare worker can have one.
Hardware LocalHardware(const v1::JobSpec& spec, int workers, const LocalMachine& machine);

// The cores that `muster run` has for each rank of a settled layout. At least 1.
int CoresOfSlot(const v1::ParallelSpec& layout, int workers, const LocalMachine& machine);

// The nodes that could take the job's ranks, each counted as the smallest of them. Empty if there is none.
std::optional<Hardware> ClusterHardware(const v1::JobSpec& spec, const v1::ListNodesResponse& list);

// Whether the hardware decides the pipeline's schedule, given the job as it was written.
bool LeavesScheduleOpen(const v1::JobSpec& given);

// Carries out parallel.auto, and says what it chose. A pipeline with no schedule gets one.
absl::StatusOr<v1::JobSpec> SettleLayout(v1::JobSpec spec, Hardware hardware);

// Says so if the job will not fit. `place` is such as "on this machine".
void WarnOfSize(const v1::JobSpec& spec, const Hardware& hardware, std::string_view place);

}  // namespace muster::client
