// plan.
#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/local/engine_tool.h"
#include "client/local/hardware.h"
#include "client/local/mirrors.h"
#include "client/ui/terminal.h"
#include "common/base/status.h"
#include "common/job/job_file.h"
#include "common/job/keys/keys.h"
#include "common/job/plan/estimate.h"
#include "common/job/plan/plan.h"

namespace muster::client {
namespace {

// More would not fit on a screen, and look the same.
constexpr int kMaxDrawnMicroBatches = 32;

struct PlanArguments {
  JobFileArguments job;
  std::optional<int64_t> nodes;
  std::optional<int64_t> slots;
  std::optional<int64_t> memory_bytes;
  int64_t top = 10;
  bool draw = false;
  bool calibrate = false;
};

// The flags' hardware, with the cluster's for whatever they leave open.
absl::StatusOr<Hardware> HardwareToPlanFor(const PlanArguments& arguments, const v1::JobSpec& spec,
                                           const CommonArguments& common) {
  Hardware hardware{.gpu = spec.resources().device() != v1::DEVICE_CPU};
  if (!arguments.slots || !arguments.memory_bytes) {
    constexpr std::string_view kFix = "give --slots and --memory, since the cluster cannot be planned for: ";
    ASSIGN_OR_RETURN(Connection coordinator, Connection::Open(common));
    const auto nodes = coordinator.Call(&Stub::ListNodes, v1::ListNodesRequest());
    if (!nodes.ok()) return absl::InvalidArgumentError(absl::StrCat(kFix, nodes.status().message()));
    const std::optional<Hardware> cluster = ClusterHardware(spec, *nodes);
    if (!cluster) return absl::InvalidArgumentError(absl::StrCat(kFix, "no ready node suits the job"));
    hardware = *cluster;
  }
  hardware.nodes = static_cast<int>(arguments.nodes.value_or(hardware.nodes));
  hardware.slots_per_node = static_cast<int>(arguments.slots.value_or(hardware.slots_per_node));
  hardware.slot_memory_bytes = arguments.memory_bytes.value_or(hardware.slot_memory_bytes);
  return hardware;
}

// "{data: 2, zero: 1}": the keys that differ from their defaults. A plan gives no list.
std::string LayoutAsYaml(const v1::ParallelSpec& layout) {
  std::vector<std::string> keys;
  for (const auto* field : FieldsOf(*v1::ParallelSpec::descriptor())) {
    if (field->is_repeated() || GetValue(layout, *field) == GetValue(v1::ParallelSpec(), *field)) continue;
    keys.push_back(absl::StrCat(field->name(), ": ", FormatValue(*field, GetValue(layout, *field))));
  }
  return absl::StrCat("{", absl::StrJoin(keys, ", "), "}");
}

std::vector<std::string> PlanRow(const std::string& label, const v1::Plan::Layout& layout) {
  const v1::ParallelSpec& parallel = layout.parallel();
  const v1::Plan::Memory& memory = layout.memory_bytes();
  return {label,
          absl::StrCat(parallel.data(), "x", parallel.tensor(), "x", parallel.pipeline(),
                       parallel.context() > 1 ? absl::StrCat(" context ", parallel.context()) : "",
                       parallel.expert() > 1 ? absl::StrCat(" expert ", parallel.expert()) : ""),
          absl::StrCat(parallel.zero(), parallel.offload() ? " offload" : ""),
          parallel.pipeline() > 1 ? EnumName(parallel.schedule()) : "-",
          absl::StrCat(layout.micro_batch()),
          EnumName(layout.recompute()),
          FormatBytes(memory.weights()),
          FormatBytes(memory.gradients()),
          FormatBytes(memory.optimizer()),
          FormatBytes(memory.activations()),
          FormatBytes(memory.total()),
          FormatBytes(memory.snapshots()),
          absl::StrFormat("%.1f%%", 100 * layout.bubble()),
          FormatBytes(layout.traffic_bytes()),
          layout.fits() ? absl::StrFormat("%.2f", layout.relative_step_time()) : "does not fit",
          absl::StrFormat("%.3g s", layout.step_seconds())};
}

void PrintPlan(const v1::Plan& plan, const Hardware& hardware) {
  Print(absl::StrFormat("For %d x %d %s slots of %s each.", hardware.nodes, hardware.slots_per_node,
                        hardware.gpu ? "GPU" : "CPU", FormatBytes(hardware.slot_memory_bytes)));
  Print(absl::StrCat(FormatCount(plan.parameters()), " parameters. A checkpoint takes ",
                     FormatBytes(plan.checkpoint_bytes()),
                     ". Sizes below are for one rank, and traffic for one step.\n"));
  Table table = {{"", "DATAxTENSORxPIPELINE", "ZERO", "SCHEDULE", "MICRO", "RECOMPUTE", "WEIGHTS", "GRADIENTS",
                  "OPTIMIZER", "ACTIVATIONS", "TOTAL", "SNAPSHOTS", "BUBBLE", "TRAFFIC", "STEP TIME", "ESTIMATE"}};
  for (const v1::Plan::Layout& layout : plan.layouts()) table.push_back(PlanRow(absl::StrCat(table.size()), layout));
  table.push_back(PlanRow("given", plan.given()));
  PrintTable(table);
  Print(plan.calibrated() ? "\nThe estimates rest on this machine's speeds. That between nodes is nominal."
                          : "\nThe estimates rest on nominal speeds. --calibrate measures this machine's.");
  if (plan.layouts().empty()) return;
  const v1::Plan::Layout& best = plan.layouts(0);
  Print(absl::StrCat("\nTo take the first:\n  --set ", ShellQuoted("parallel=" + LayoutAsYaml(best.parallel())),
                     " --set train.micro_batch=", best.micro_batch(),
                     " --set train.recompute=", EnumName(best.recompute())));
}

void PrintDrawing(const v1::DrawScheduleResult& drawing) {
  Print(absl::StrFormat("\nThe job's schedule. F is a forward, B a backward, W its weight gradients; %.1f%% is idle.",
                        100 * drawing.bubble()));
  for (int rank = 0; rank < drawing.lines_size(); ++rank)
    Print(absl::StrFormat("stage %-3d %s", rank, drawing.lines(rank)));
}

absl::StatusOr<v1::Speeds> MeasureSpeeds(const v1::JobSpec& spec, const Hardware& hardware) {
  const LocalMachine machine = ProbeLocalMachine();
  if (hardware.gpu && !machine.gpus.usable()) {
    return absl::InvalidArgumentError(absl::StrCat("--calibrate: the plan is for GPUs, but ", machine.gpus.trouble,
                                                   "; run it on a node, or add --set resources.device=cpu"));
  }
  const int64_t room =
      hardware.gpu ? std::ssize(machine.gpus.devices) : machine.cores / spec.resources().threads_per_rank();
  v1::ToolRequest request;
  *request.mutable_calibrate()->mutable_spec() = spec;
  request.mutable_calibrate()->set_gpu(hardware.gpu);
  request.mutable_calibrate()->set_pairs(room > 1 && hardware.nodes * hardware.slots_per_node > 1);
  Note("Timing a small model of this shape.");
  ASSIGN_OR_RETURN(const v1::ToolResponse response, RunEngineTool(request));
  return response.calibrate();
}

absl::Status PlanJob(const PlanArguments& arguments, const CommonArguments& common) {
  v1::JobSpec given;
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobFile(arguments.job.file, arguments.job.sets, FetchMirror, &given));
  if (!spec.command().empty()) return absl::InvalidArgumentError("a `command` job has no model to plan for");
  ASSIGN_OR_RETURN(Hardware hardware, HardwareToPlanFor(arguments, spec, common));
  if (arguments.calibrate) {
    ASSIGN_OR_RETURN(hardware.speeds, MeasureSpeeds(spec, hardware));
  }
  if (LeavesScheduleOpen(given)) spec.mutable_parallel()->set_schedule(ChooseSchedule(spec, hardware));
  if (spec.parallel().auto_()) spec = ChooseLayout(spec, hardware).value_or(spec);
  v1::Plan plan = MakePlan(spec, hardware);
  while (plan.layouts_size() > arguments.top) plan.mutable_layouts()->RemoveLast();
  if (arguments.draw) {
    v1::ToolRequest request;
    *request.mutable_draw_schedule()->mutable_parallel() = spec.parallel();
    request.mutable_draw_schedule()->set_micro_batches(
        std::min(CountMicroBatches(spec, plan.given()), kMaxDrawnMicroBatches));
    ASSIGN_OR_RETURN(const v1::ToolResponse response, RunEngineTool(request));
    *plan.mutable_schedule() = response.draw_schedule();
  }
  if (common.json) {
    PrintJson(plan);
  } else {
    PrintPlan(plan, hardware);
    if (arguments.draw) PrintDrawing(plan.schedule());
  }
  if (!plan.layouts().empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("no layout fits; add nodes, or lower data.seq_len or the model's size");
}

}  // namespace

void AddPlanCommand(CLI::App& app) {
  const auto args = std::make_shared<PlanArguments>();
  CLI::App* plan = AddCommand(app, "plan", "Lists the layouts that fit the cluster or other hardware, best first",
                              {"muster plan job.yaml", "muster plan job.yaml --nodes 4 --slots 8 --memory 80GiB",
                               "muster plan job.yaml --slots 4 --memory 4GiB --set resources.device=cpu --draw"},
                              WithArguments(args, PlanJob));
  AddJobFileArguments(plan, args->job);
  plan->add_option("--nodes", args->nodes, "How many nodes. Default: the cluster's, or 1 with --slots and --memory")
      ->transform(WholeNumber(1, 65536));
  plan->add_option("--slots", args->slots, "On each node: GPUs, unless resources.device is cpu. Default: the cluster's")
      ->transform(WholeNumber(1, 4096));
  plan->add_option("--memory", args->memory_bytes, "Of each slot. Default: the cluster's")
      ->type_name("SIZE")
      ->transform(SizeInBytes());
  plan->add_option("--top", args->top, "How many layouts to list. Default: 10")->transform(WholeNumber(1, 100000));
  plan->add_flag("--calibrate", args->calibrate, "Measures this machine's speeds first, which takes up to a minute");
  plan->add_flag("--draw", args->draw, "Draws the pipeline schedule of the job's own layout");
  AddCoordinatorFlags(plan);
}

}  // namespace muster::client
