#include "client/local/mirrors.h"

#include <unistd.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/local/child.h"
#include "common/base/status.h"
#include "common/formats/hub_names.h"
#include "common/job/job_file.h"
#include "common/rpc/channel.h"

namespace muster::client {

namespace {

absl::StatusOr<std::string> FetchFromHub(const std::string& url, RemoteInput input, MirrorExtent extent,
                                         std::string_view token) {
  const bool for_check = extent == MirrorExtent::kForCheck;
  const std::filesystem::path mirror = HubMirrorFolder(DefaultDataCacheDir(), for_check ? kCheckMirror : kWholeMirror);
  RETURN_IF_ERROR(MakeHubMirror(mirror));
  ASSIGN_OR_RETURN(const Fd output, MakeMemoryFile());
  // Its progress bars go to the terminal.
  ChildOptions helper{.program = "muster-ingest",
                      .arguments = HubFetchArguments(url, input, mirror),
                      .descriptors = {STDIN_FILENO, output.get(), STDERR_FILENO}};
  if (for_check) helper.arguments.emplace_back("--for-check");
  if (!token.empty()) helper.environment = {absl::StrCat(kHubTokenVariable, "=", token)};
  ASSIGN_OR_RETURN(const pid_t pid, StartChild(helper));
  ASSIGN_OR_RETURN(const int ending, AwaitChild(pid, absl::InfiniteFuture()));
  ASSIGN_OR_RETURN(const std::string text, ReadFile(absl::StrCat("/proc/self/fd/", output.get())));
  return ReadHubFetchAnswer(url, ending, text);
}

absl::StatusOr<std::string> FetchFromS3(const std::string& url, RemoteInput input, MirrorExtent extent) {
  ASSIGN_OR_RETURN(const Fd output, MakeMemoryFile());
  ASSIGN_OR_RETURN(const Fd errors, MakeMemoryFile());
  ChildOptions worker{.program = "muster-worker",
                      .arguments = {"fetch", "--as", NameOfInput(input), url},
                      .descriptors = {STDIN_FILENO, output.get(), errors.get()}};
  if (extent == MirrorExtent::kForCheck) worker.arguments.emplace_back("--for-check");
  ASSIGN_OR_RETURN(const pid_t pid, StartChild(worker));
  ASSIGN_OR_RETURN(const int ending, AwaitChild(pid, absl::InfiniteFuture()));

  ASSIGN_OR_RETURN(const std::string text,
                   ReadFile(absl::StrCat("/proc/self/fd/", (ending == 0 ? output : errors).get())));
  std::string line(absl::StripSuffix(text, "\n"));
  if (ending == 0) return line;
  if (line.empty()) line = absl::StrCat("muster-worker ", DescribeExit(ending), " while it fetched ", url);
  const bool bad_input = WIFEXITED(ending) && WEXITSTATUS(ending) == 2;
  return bad_input ? absl::InvalidArgumentError(line) : absl::UnavailableError(line);
}

}  // namespace

absl::StatusOr<std::string> FetchMirror(std::string_view url, RemoteInput input, MirrorExtent extent,
                                        std::string_view hub_token) {
  ASSIGN_OR_RETURN(const std::string normal, NormalRemote(url));
  return IsOnHub(normal) ? FetchFromHub(normal, input, extent, hub_token) : FetchFromS3(normal, input, extent);
}

absl::Status DownloadFromHub(v1::JobSpec spec) {
  const MirrorFetcher only_hub = [](std::string_view url, RemoteInput input, MirrorExtent extent,
                                    std::string_view token) -> absl::StatusOr<std::string> {
    return IsOnHub(url) ? FetchMirror(url, input, extent, token) : std::string(url);
  };
  return FetchRemoteInputs(std::move(spec), only_hub).status();
}

v1::JobSpec WithMirroredCheckpoints(v1::JobSpec spec) {
  const auto mirror = [](const std::string& url) {
    return FetchMirror(url, RemoteInput::kWeights, MirrorExtent::kForCheck).value_or(url);
  };
  if (IsRemote(spec.output_dir())) spec.set_output_dir(mirror(spec.output_dir()));
  if (IsRemote(spec.fork_from())) spec.set_fork_from(mirror(spec.fork_from()));
  return spec;
}

}  // namespace muster::client
