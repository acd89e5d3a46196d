#include "client/local/hardware.h"

#include <unistd.h>

#include <algorithm>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/local/worker_plan.h"
#include "client/ui/job_view.h"
#include "client/ui/terminal.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/host/cgroups.h"
#include "common/job/check.h"
#include "common/job/rank_place.h"

namespace muster::client {
namespace {

bool CouldHost(const v1::Node& node, const v1::ResourceSpec& wanted) {
  const auto has_label = [&](const auto& label) {
    const auto found = node.labels().find(label.first);
    return found != node.labels().end() && found->second == label.second;
  };
  return node.state() == v1::NODE_STATE_READY && !node.cordoned() && node.slots() > 0 &&
         std::ranges::all_of(wanted.labels(), has_label);
}

}  // namespace

LocalMachine ProbeLocalMachine() {
  LocalMachine machine{.cores = std::max<int>(UsableCores().size(), 1),
                       .memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE)};
  if (int64_t limit = 0; absl::SimpleAtoi(ReadFile("/sys/fs/cgroup/memory.max").value_or(""), &limit)) {
    machine.memory_bytes = std::min(machine.memory_bytes, limit);
  }
  if (const std::optional<double> quota = CpuQuota("/")) {
    machine.cores = static_cast<int>(std::clamp<double>(*quota, 1, machine.cores));
  }
  machine.gpus = FindGpus();
  return machine;
}

Hardware LocalHardware(const v1::JobSpec& spec, int workers, const LocalMachine& machine) {
  const int slots = std::max(WorldSize(spec.parallel()), workers);
  const v1::Device device = spec.resources().device();
  const int gpus = machine.gpus.usable() ? static_cast<int>(machine.gpus.devices.size()) : 0;
  if (device == v1::DEVICE_CUDA || (device == v1::DEVICE_AUTO && gpus >= slots)) {
    const int on_each_gpu = gpus == 0 ? 1 : (slots + gpus - 1) / gpus;
    return {.slots_per_node = std::max(gpus, 1),
            .slot_memory_bytes = machine.gpus.LeastMemoryBytes() / on_each_gpu,
            .gpu = true};
  }
  const int sharing =
      spec.parallel().auto_() ? std::max(machine.cores / spec.resources().threads_per_rank(), 1) : slots;
  return {.slots_per_node = sharing, .slot_memory_bytes = machine.memory_bytes / sharing};
}

int CoresOfSlot(const v1::ParallelSpec& layout, int workers, const LocalMachine& machine) {
  return std::max(machine.cores / std::max(WorldSize(layout), workers), 1);
}

std::optional<Hardware> ClusterHardware(const v1::JobSpec& spec, const v1::ListNodesResponse& list) {
  v1::Device device = spec.resources().device();
  if (device == v1::DEVICE_AUTO) {
    const auto offers_gpus = [&](const v1::Node& node) {
      return node.device() == v1::DEVICE_CUDA && CouldHost(node, spec.resources());
    };
    device = std::ranges::any_of(list.nodes(), offers_gpus) ? v1::DEVICE_CUDA : v1::DEVICE_CPU;
  }
  Hardware hardware{.nodes = 0,
                    .slots_per_node = std::numeric_limits<int>::max(),
                    .slot_memory_bytes = std::numeric_limits<int64_t>::max(),
                    .gpu = device == v1::DEVICE_CUDA};
  for (const v1::Node& node : list.nodes()) {
    if (node.device() != device || !CouldHost(node, spec.resources())) continue;
    ++hardware.nodes;
    hardware.slots_per_node = std::min(hardware.slots_per_node, node.slots());
    hardware.slot_memory_bytes = std::min(hardware.slot_memory_bytes,
                                          hardware.gpu ? node.gpu_memory_bytes() : node.memory_bytes() / node.slots());
  }
  return hardware.nodes > 0 ? std::optional(hardware) : std::nullopt;
}

bool LeavesScheduleOpen(const v1::JobSpec& given) {
  return given.parallel().pipeline() > 1 && !given.parallel().has_schedule();
}

absl::StatusOr<v1::JobSpec> SettleLayout(v1::JobSpec spec, Hardware hardware) {
  if (LeavesScheduleOpen(spec)) spec.mutable_parallel()->set_schedule(ChooseSchedule(spec, hardware));
  if (!spec.parallel().auto_()) return spec;
  if (const auto& pins = spec.resources().pins(); !pins.empty()) {
    std::set<std::string> hosts;
    for (const v1::Pin& pin : pins) hosts.insert(pin.host());
    hardware.nodes = static_cast<int>(hosts.size());
    hardware.slots_per_node = pins.size() / hardware.nodes;
  }
  ASSIGN_OR_RETURN(v1::JobSpec chosen, ChooseLayout(spec, hardware));
  while (chosen.resources().pins_size() > WorldSize(chosen.parallel())) {
    chosen.mutable_resources()->mutable_pins()->RemoveLast();
  }
  RETURN_IF_ERROR(CheckJob(chosen));
  Note(absl::StrCat("parallel: auto takes ", LayoutText(chosen.parallel()), ", with train.micro_batch ",
                    chosen.train().micro_batch(), " and train.recompute ", EnumName(chosen.train().recompute()), "."));
  return chosen;
}

void WarnOfSize(const v1::JobSpec& spec, const Hardware& hardware, std::string_view place) {
  if (const std::optional<std::string> warning = WarnIfTooLarge(spec, hardware)) {
    Note(absl::StrCat("warning: ", place, ", ", *warning), Colour::kYellow);
  }
}

}  // namespace muster::client
