#include "worker/agent/storage/hub_mirror.h"

#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <memory>
#include <optional>

#include "common/base/status.h"
#include "common/formats/hub_names.h"
#include "common/host/installation.h"
#include "common/job/remote_keys.h"
#include "spdlog/spdlog.h"
#include "worker/agent/process/child_process.h"

namespace muster::agent {

namespace {

constexpr int kHelperTickMilliseconds = 50;
// To remove an unfinished download.
constexpr Seconds kHelperExitGrace{2};
constexpr size_t kHelperOutputKept = 16 << 10;

}  // namespace

HubMirror::HubMirror(const NodeEnvironment& node, const JobEnvironment& job, const v1::JobSpec& spec)
    : folder_(job.confinement.hub_dir()), admin_(job.confinement.owner().admin()) {
  Variables variables = job.added;
  if (const std::string token = HubTokenOf(spec); !token.empty()) variables[kHubTokenVariable] = token;
  if (!admin_) std::erase_if(variables, [](const auto& variable) { return variable.first != kHubTokenVariable; });
  variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1";
  // Inserting keeps what is there already.
  const Variables& workers = admin_ ? node.own : node.inherited;
  variables.insert(workers.begin(), workers.end());
  variables_ = AsAssignments(variables);
}

absl::StatusOr<std::string> HubMirror::Fetch(const std::string& url, RemoteInput input, Seconds patience,
                                             std::atomic<int64_t>& ticks, const std::stop_token& stop) const {
  RETURN_IF_ERROR(MakeHubMirror(folder_));
  absl::StatusOr<std::string> path = RunHelper(url, input, ticks, stop);
  if (absl::IsUnavailable(path.status())) spdlog::warn("the Hub is out of reach: {}", path.status().message());
  const Clock::time_point end = After(patience);
  for (Backoff backoff(Seconds(0.5), Seconds(30)); absl::IsUnavailable(path.status()) && Clock::now() < end;) {
    for (const Clock::time_point next = After(backoff.Next()); Clock::now() < next; ++ticks) {
      if (!SleepFor(std::chrono::milliseconds(kHelperTickMilliseconds), stop)) return path;
    }
    path = RunHelper(url, input, ticks, stop);
  }
  return path;
}

absl::StatusOr<std::string> HubMirror::RunHelper(const std::string& url, RemoteInput input, std::atomic<int64_t>& ticks,
                                                 const std::stop_token& stop) const {
  std::vector<std::string> arguments = HubFetchArguments(url, input, folder_);
  arguments.insert(arguments.begin(), SiblingProgram("muster-ingest").string());
  arguments.emplace_back("--own-cache");
  if (!admin_) arguments.emplace_back("--guest");
  ASSIGN_OR_RETURN(const std::unique_ptr<ChildProcess> helper, ChildProcess::Start(arguments, variables_));
  std::string output;
  std::optional<Clock::time_point> kill_at;
  // Each of its requests has a timeout.
  for (; !kill_at || Clock::now() < *kill_at; ++ticks) {
    const std::optional<int> ending = helper->Reap();
    helper->KeepEndOfOutput(kHelperOutputKept, output);
    if (ending && kill_at) break;
    if (ending) return ReadHubFetchAnswer(url, *ending, output);
    if (stop.stop_requested() && !kill_at) {
      kill(helper->pid(), SIGINT);
      kill_at = After(kHelperExitGrace);
    }
    pollfd ended{.fd = helper->pidfd().get(), .events = POLLIN};
    poll(&ended, 1, kHelperTickMilliseconds);
  }
  return absl::CancelledError("the files are no longer wanted");
}

}  // namespace muster::agent
