// jobs, nodes, drain, cordon, uncordon and backup.
#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/ui/job_view.h"
#include "client/ui/terminal.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/host/secrets.h"
#include "common/job/parsed_job.h"

namespace muster::client {
namespace {

using absl::StrCat;

struct ClusterArguments {
  std::string node;
  std::optional<int64_t> least_ready;
  bool undo = false;
  bool no_wait = false;
  std::optional<double> timeout;
  std::string to;
};

absl::Status ShowJobs(Connection& coordinator, bool json) {
  constexpr int kJobsInAPage = 1000;
  v1::ListJobsRequest request;
  request.set_limit(kJobsInAPage);
  v1::ListJobsResponse list;
  do {
    ASSIGN_OR_RETURN(const auto page, coordinator.Call(&Stub::ListJobs, request));
    list.MergeFrom(page);
    request.set_after(page.next());
  } while (!request.after().empty());
  Table table = {{"ID", "NAME", "OWNER", "PRIORITY", "STATE", "STEP", "LOSS", "EVAL LOSS", "SUBMITTED", "REASON"}};
  for (const v1::Job& job : list.jobs()) {
    table.push_back({job.id(), job.name(), job.owner(), StrCat(job.priority()), EnumName(job.state()), StepsOf(job),
                     LossText(HasLoss(job), job.loss()), LossText(job.has_eval_loss(), job.eval_loss()),
                     FormatTime(job.submit_time()), job.reason()});
  }
  json ? PrintJsonArray(list.jobs()) : PrintTable(table);
  return absl::OkStatus();
}

std::string NodeStateText(const v1::Node& node) {
  return StrCat(EnumName(node.state()), node.cordoned() ? ", cordoned" : "");
}

void PrintNodeBriefly(const v1::Node& node, bool json) {
  json ? PrintJson(node)
       : Print(Harmless(StrCat("Node ", node.name(), " is ", NodeStateText(node), node.reason().empty() ? "" : ": ",
                               node.reason())));
}

absl::Status AwaitNodes(Connection& coordinator, int64_t count, std::optional<double> timeout) {
  const std::string what = StrCat(count, count == 1 ? " ready node" : " ready nodes");
  return coordinator.PollUntil(what, timeout, [&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const auto list, coordinator.Call(&Stub::ListNodes, v1::ListNodesRequest()));
    return std::ranges::count(list.nodes(), v1::NODE_STATE_READY, &v1::Node::state) >= count;
  });
}

absl::Status ShowNodes(const ClusterArguments& arguments, Connection& coordinator, bool json) {
  if (arguments.timeout && !arguments.least_ready) return absl::InvalidArgumentError("--timeout needs --wait N");
  if (arguments.least_ready) RETURN_IF_ERROR(AwaitNodes(coordinator, *arguments.least_ready, arguments.timeout));
  ASSIGN_OR_RETURN(const auto list, coordinator.Call(&Stub::ListNodes, v1::ListNodesRequest()));
  Table table = {{"NAME", "STATE", "DEVICE", "HARDWARE", "BUILD", "FREE SLOTS", "MEMORY", "SNAPSHOTS", "ADDRESS",
                  "LABELS", "JOBS", "REASON"}};
  for (const v1::Node& node : list.nodes()) {
    const std::map labels(node.labels().begin(), node.labels().end());
    table.push_back({node.name(), NodeStateText(node), EnumName(node.device()), node.platform().hardware(),
                     node.platform().build(), StrCat(node.free_slots(), "/", node.slots()),
                     FormatBytes(node.memory_bytes()), FormatBytes(node.snapshot_bytes()), node.address(),
                     labels.empty() ? "-" : absl::StrJoin(labels, ",", absl::PairFormatter("=")),
                     node.jobs().empty() ? "-" : absl::StrJoin(node.jobs(), ","), node.reason()});
  }
  json ? PrintJsonArray(list.nodes()) : PrintTable(table);
  if (!json && list.nodes().empty()) Note("No node has joined; start muster-worker on each machine.");
  return absl::OkStatus();
}

absl::Status DrainNode(const ClusterArguments& arguments, Connection& coordinator, bool json) {
  v1::DrainNodeRequest request;
  request.set_node(arguments.node);
  request.set_undo(arguments.undo);
  ASSIGN_OR_RETURN(v1::Node node, coordinator.Call(&Stub::DrainNode, request));
  if (!arguments.no_wait && node.state() == v1::NODE_STATE_DRAINING) {
    Note(StrCat("Moving the ranks of ", node.name(), " away."));
    RETURN_IF_ERROR(coordinator.PollUntil("the node to drain", arguments.timeout, [&]() -> absl::StatusOr<bool> {
      ASSIGN_OR_RETURN(const auto list, coordinator.Call(&Stub::ListNodes, v1::ListNodesRequest()));
      const auto found = std::ranges::find(list.nodes(), node.name(), &v1::Node::name);
      if (found == list.nodes().end()) return absl::NotFoundError(StrCat("node ", node.name(), " is gone"));
      node = *found;
      return node.state() != v1::NODE_STATE_DRAINING;
    }));
  }
  PrintNodeBriefly(node, json);
  if (!arguments.undo && node.state() == v1::NODE_STATE_READY) return absl::AbortedError("someone undid the drain");
  return absl::OkStatus();
}

template <bool kCordoned>
absl::Status SetCordon(const ClusterArguments& arguments, Connection& coordinator, bool json) {
  v1::CordonNodeRequest request;
  request.set_node(arguments.node);
  request.set_undo(!kCordoned);
  ASSIGN_OR_RETURN(const v1::Node node, coordinator.Call(&Stub::CordonNode, request));
  PrintNodeBriefly(node, json);
  return absl::OkStatus();
}

// Gives its size. After any failure, `to` is as it was.
absl::StatusOr<int64_t> DownloadBackup(Connection& coordinator, const std::filesystem::path& to) {
  int64_t bytes = 0;
  const auto download = [&](AppendBytes append) {
    return coordinator.FetchBackup([&](std::string_view piece) {
      bytes += std::ssize(piece);
      return append(piece);
    });
  };
  RETURN_IF_ERROR(ReplaceFileInPieces(to, download, 0600));
  // It holds each job's `env`.
  NoteSecret(to);
  return bytes;
}

absl::Status BackUp(const ClusterArguments& arguments, Connection& coordinator, bool json) {
  if (IsRemote(arguments.to)) return absl::InvalidArgumentError("--to: give a local file, and copy that to the bucket");
  const std::filesystem::path to = AbsolutePath(arguments.to, ".");
  std::error_code ignored;
  if (std::filesystem::exists(to, ignored) && !std::filesystem::is_regular_file(to, ignored)) {
    return absl::InvalidArgumentError(StrCat("--to: ", to.string(), " is not a file; give the name of the copy"));
  }
  if (std::filesystem::exists(to.string() + "-wal", ignored)) {
    return absl::InvalidArgumentError(StrCat("--to: ", to.string(), " is a database in use; choose another file"));
  }
  RETURN_IF_ERROR(MakeFolders(to.parent_path()));
  ASSIGN_OR_RETURN(const int64_t bytes, DownloadBackup(coordinator, to));
  json ? PrintJson(absl::StrFormat(R"({"path": %s, "bytes": %d})", JsonString(to.string()), bytes))
       : Print(StrCat("Wrote ", FormatBytes(bytes), " to ", to.string()));
  return absl::OkStatus();
}

}  // namespace

void AddClusterCommands(CLI::App& app) {
  const auto args = std::make_shared<ClusterArguments>();
  AddConnectedCommand(app, "jobs", "Lists the jobs, oldest first", {"muster jobs"}, ShowJobs);

  CLI::App* nodes =
      AddConnectedCommand(app, "nodes", "Lists the nodes and their slots",
                          {"muster nodes", "muster nodes --wait 16 --timeout 300"}, WithArguments(args, ShowNodes));
  nodes->add_option("--wait", args->least_ready, "First waits until this many are ready")
      ->transform(WholeNumber(1, 1 << 20));
  AddTimeoutFlag(nodes, args->timeout);

  CLI::App* drain =
      AddConnectedCommand(app, "drain", "Moves a node's ranks away, and places no more on it",
                          {"muster drain gpu-07", "muster drain gpu-07 --undo"}, WithArguments(args, DrainNode));
  drain->add_flag("--undo", args->undo, "Returns a drained or quarantined node to service");
  AddNoWaitFlag(drain, args->no_wait);
  AddTimeoutFlag(drain, args->timeout);
  CLI::App* cordon = AddConnectedCommand(app, "cordon", "Places no more ranks on a node, and leaves those that it has",
                                         {"muster cordon gpu-07"}, WithArguments(args, SetCordon<true>));
  CLI::App* uncordon = AddConnectedCommand(app, "uncordon", "Lets a cordoned node take ranks again",
                                           {"muster uncordon gpu-07"}, WithArguments(args, SetCordon<false>));
  for (CLI::App* command : {drain, cordon, uncordon}) {
    command->add_option("NODE", args->node, "As `muster nodes` names it")->required();
  }

  CLI::App* backup = AddConnectedCommand(app, "backup", "Copies the coordinator's database while it runs",
                                         {"muster backup --to muster-backup.db"}, WithArguments(args, BackUp));
  backup->add_option("--to", args->to, "Replaced only once the copy is whole")->type_name("FILE")->required();
}

}  // namespace muster::client
