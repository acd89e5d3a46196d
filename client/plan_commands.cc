// plan.
#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/command.h"
#include "client/engine_tool.h"
#include "client/terminal.h"
#include "proto/job/job_file.h"
#include "proto/plan/estimate.h"
#include "proto/plan/plan.h"
#include "proto/status.h"

namespace muster::client {
namespace {

// More would not fit on a screen, and look the same.
constexpr int kMostDrawnMicroBatches = 32;

struct PlanArguments {
  JobFileArguments job;
  std::optional<int64_t> nodes;
  std::optional<int64_t> slots;
  std::string memory;
  std::optional<int64_t> top;
  bool draw = false;
};

// Devices are sold in binary units under either spelling, so 80GB and 80GiB are the same here.
absl::StatusOr<int64_t> ParseMemorySize(const std::string& text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::string unit = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text.substr(digits)));
  const size_t power = unit.empty() ? std::string::npos : std::string_view("mgt").find(unit[0]);
  double number = 0;
  if (power == std::string::npos || !(unit.size() == 1 || unit.substr(1) == "b" || unit.substr(1) == "ib") ||
      !absl::SimpleAtod(text.substr(0, digits), &number) || number <= 0 || number > 1e6) {
    return absl::InvalidArgumentError(absl::StrCat("--memory is \"", text, "\"; give a size such as 80GiB or 512MiB"));
  }
  return std::llround(std::ldexp(number, 20 + 10 * static_cast<int>(power)));
}

std::vector<std::string> PlanRow(const std::string& label, const v1::Plan::Layout& layout) {
  const v1::ParallelSpec& parallel = layout.parallel();
  const v1::Plan::Memory& memory = layout.memory_bytes();
  return {label,
          absl::StrCat(parallel.data(), "x", parallel.tensor(), "x", parallel.pipeline(),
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
          layout.fits() ? absl::StrFormat("%.2f", layout.relative_step_time()) : "does not fit"};
}

void PrintPlan(const v1::Plan& plan) {
  Print(absl::StrCat(FormatCount(plan.parameters()), " parameters. A checkpoint takes ",
                     FormatBytes(plan.checkpoint_bytes()),
                     ". Sizes below are for one rank, and traffic for one step.\n"));
  Table table = {{"", "DATAxTENSORxPIPELINE", "ZERO", "SCHEDULE", "MICRO", "RECOMPUTE", "WEIGHTS", "GRADIENTS",
                  "OPTIMIZER", "ACTIVATIONS", "TOTAL", "SNAPSHOTS", "BUBBLE", "TRAFFIC", "STEP TIME"}};
  for (const v1::Plan::Layout& layout : plan.layouts()) table.push_back(PlanRow(absl::StrCat(table.size()), layout));
  table.push_back(PlanRow("given", plan.given()));
  PrintTable(table);
  if (plan.layouts().empty()) return;
  const v1::Plan::Layout& best = plan.layouts(0);
  Print(absl::StrCat("\nTo take the first:\n  parallel: ", ToJson(best.parallel()), "\n  train.micro_batch: ",
                     best.micro_batch(), "\n  train.recompute: ", EnumName(best.recompute())));
}

void PrintDrawing(const v1::DrawScheduleResult& drawing) {
  Print(absl::StrFormat("\nThe job's schedule. F is a forward, B a backward, W its weight gradients; %.1f%% is idle.",
                        100 * drawing.idle_share()));
  for (int rank = 0; rank < drawing.lines_size(); ++rank)
    Print(absl::StrFormat("stage %-3d %s", rank, drawing.lines(rank)));
}

absl::Status PlanJob(const PlanArguments& arguments, const CommonArguments& common) {
  ASSIGN_OR_RETURN(const int64_t memory, ParseMemorySize(arguments.memory));
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobFile(arguments.job.file, arguments.job.sets));
  if (!spec.command().empty()) return absl::InvalidArgumentError("a `command` job has no model to plan for");
  const Hardware hardware{.nodes = static_cast<int>(arguments.nodes.value_or(1)),
                          .slots_per_node = static_cast<int>(*arguments.slots),
                          .slot_memory_bytes = memory,
                          .gpu = spec.resources().device() != v1::DEVICE_CPU};
  if (spec.parallel().auto_()) spec = ChooseLayout(spec, hardware).value_or(spec);
  v1::Plan plan = MakePlan(spec, hardware);
  while (plan.layouts_size() > arguments.top.value_or(10)) plan.mutable_layouts()->RemoveLast();
  if (arguments.draw) {
    v1::ToolRequest request;
    *request.mutable_draw_schedule()->mutable_parallel() = spec.parallel();
    request.mutable_draw_schedule()->set_micro_batches(
        std::min(CountMicroBatches(spec, plan.given()), kMostDrawnMicroBatches));
    ASSIGN_OR_RETURN(const v1::ToolResponse response, RunEngineTool(request));
    *plan.mutable_schedule() = response.draw_schedule();
  }
  if (common.json) {
    PrintJson(plan);
  } else {
    PrintPlan(plan);
    if (arguments.draw) PrintDrawing(plan.schedule());
  }
  if (!plan.layouts().empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("no layout fits; add nodes, or lower data.seq_len or the model's size");
}

}  // namespace

std::vector<Command> PlanCommands() {
  const auto arguments = std::make_shared<PlanArguments>();
  return {{.name = "plan",
           .summary = "Lists the layouts that fit some hardware, best first",
           .examples = {"muster plan job.yaml --nodes 4 --slots 8 --memory 80GiB",
                        "muster plan job.yaml --slots 4 --memory 4GiB --set resources.device=cpu --draw"},
           .flags = arguments->job.Flags(
               {IntegerFlag("--nodes", "Nodes. Default: 1", 1, 65536, &arguments->nodes),
                Required(IntegerFlag("--slots", "Slots on each node: GPUs, unless resources.device is cpu", 1, 4096,
                                     &arguments->slots)),
                Required(TextFlag("--memory", "SIZE", "Memory of each slot", &arguments->memory)),
                IntegerFlag("--top", "How many layouts to list. Default: 10", 1, 100000, &arguments->top),
                Switch("--draw", "Draws the pipeline schedule of the job's own layout", &arguments->draw)}),
           .run = WithArguments(arguments, PlanJob)}};
}

}  // namespace muster::client
