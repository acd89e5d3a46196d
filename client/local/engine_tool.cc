#include "client/local/engine_tool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "client/local/child.h"
#include "client/local/data_check.h"
#include "client/local/hardware.h"
#include "client/local/mirrors.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/host/installation.h"
#include "common/job/check.h"
#include "common/job/check_launch.h"
#include "common/job/job_file.h"

namespace muster::client {

absl::StatusOr<v1::JobSpec> LoadJobForTool(const JobFileArguments& job) {
  v1::JobSpec given;
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadJobFile(job.file, job.sets, FetchMirror, &given));
  if (LeavesScheduleOpen(given)) spec.mutable_parallel()->clear_schedule();
  if (RunsCommand(spec)) {
    return absl::InvalidArgumentError(absl::StrCat(job.file, " runs a `command`; give a job with a model and data"));
  }
  ASSIGN_OR_RETURN(spec, CheckFirstRows(std::move(spec)));
  const LocalMachine machine = ProbeLocalMachine();
  ASSIGN_OR_RETURN(spec, SettleLayout(spec, LocalHardware(spec, 1, machine)));
  // A tool's ranks share the GPUs if there are too few.
  if (spec.resources().device() == v1::DEVICE_AUTO) {
    spec.mutable_resources()->set_device(machine.gpus.usable() ? v1::DEVICE_CUDA : v1::DEVICE_CPU);
  }
  SettlePrecision(&spec, PrecisionOn(spec, spec.resources().device() == v1::DEVICE_CUDA));
  return spec;
}

absl::StatusOr<v1::ToolResponse> RunEngineTool(const v1::ToolRequest& request, absl::Time deadline, int output) {
  RETURN_IF_ERROR(CheckEngineUsable());
  ASSIGN_OR_RETURN(const Fd request_file, MakeMemoryFile(request.SerializeAsString()));
  ASSIGN_OR_RETURN(const Fd response_file, MakeMemoryFile());

  // Libraries print on its standard output, which must not mix with our result.
  ASSIGN_OR_RETURN(
      const pid_t pid,
      StartChild({.program = "muster-engine",
                  .arguments = {"tool"},
                  .descriptors = {STDIN_FILENO, output, output, request_file.get(), response_file.get()}}));
  const absl::StatusOr<int> ended = AwaitChild(pid, deadline);
  RETURN_IF_ERROR(WithContext(ended.status(), "muster-engine"));
  const int ending = *ended;

  v1::ToolResponse response;
  lseek(response_file.get(), 0, SEEK_SET);
  const bool whole = response.ParseFromFileDescriptor(response_file.get());
  if (whole && response.code() != 0)
    return absl::Status(static_cast<absl::StatusCode>(response.code()), WithRemoteNames(response.error()));
  if (whole && response.kind_case() != v1::ToolResponse::KIND_NOT_SET) return response;
  const bool killed = WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL;
  return absl::InternalError(absl::StrCat("muster-engine ", DescribeExit(ending), " before it gave a result",
                                          killed ? "; the machine may be out of memory" : ""));
}

}  // namespace muster::client
