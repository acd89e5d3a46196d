#include "worker/agent/process/environment.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/job/user_variables.h"
#include "common/rpc/channel.h"
#include "worker/agent/link/addresses.h"
#include "worker/agent/process/confinement.h"
#include "worker/agent/process/supervisor.h"

namespace muster::agent {

namespace {

// Whole words of a name, so that TOKENIZERS_PARALLELISM and NCCL_IB_PKEY pass.
constexpr auto kCredentialWords = std::to_array<std::string_view>(
    {"TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS", "KEY", "APIKEY",
     "AUTH", "JWT", "PGPASSWORD", "KRB5CCNAME", "KUBECONFIG", "NETRC"});

bool NamesCredential(const std::string& name) {
  const std::string upper = absl::AsciiStrToUpper(name);
  if (IsWorkerCredential(name)) return true;
  const std::vector<std::string_view> words = absl::StrSplit(upper, '_');
  return std::ranges::find_first_of(words, kCredentialWords) != words.end();
}

// Such as https://name:password@proxy.
bool HasUrlWithPassword(std::string_view value) {
  for (size_t scheme_end = 0; (scheme_end = value.find("://")) != std::string_view::npos;) {
    value.remove_prefix(scheme_end + 3);
    const std::string_view authority = value.substr(0, value.find_first_of("/ "));
    const size_t at = authority.rfind('@');
    if (at != std::string_view::npos && authority.find(':') < at) return true;
  }
  return false;
}

}  // namespace

Variables OwnVariables() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    variables.insert(std::pair<std::string, std::string>(absl::StrSplit(*entry, absl::MaxSplits('=', 1))));
  }
  return variables;
}

Variables WithoutCredentials(Variables variables, std::string_view token) {
  std::erase_if(variables, [&](const auto& variable) {
    const auto& [name, value] = variable;
    return NamesCredential(name) || HasUrlWithPassword(value) || (!token.empty() && absl::StrContains(value, token));
  });
  return variables;
}

std::vector<std::filesystem::path> HubLoginFiles(const Variables& variables) {
  const auto path_in = [&](const char* name, const std::filesystem::path& otherwise) {
    return variables.contains(name) ? std::filesystem::path(variables.at(name)) : otherwise;
  };
  const auto home = path_in("HF_HOME", path_in("XDG_CACHE_HOME", HomeFolder() / ".cache") / "huggingface");
  const auto token = path_in("HF_TOKEN_PATH", home / "token");
  std::vector files = {token, token.parent_path() / "stored_tokens"};
  std::error_code ignored;
  std::erase_if(files, [&](const auto& file) { return !std::filesystem::is_regular_file(file, ignored); });
  return files;
}

absl::StatusOr<JobEnvironment> MakeJobEnvironment(const NodeEnvironment& node, const v1::JobDirective& directive) {
  const v1::JobSpec& spec = directive.spec();
  const bool admin = directive.owner().admin();
  JobEnvironment job{.host = node.host, .confinement = ConfinementOf(directive.owner())};
  if (!admin) RETURN_IF_ERROR(CheckUserVariables(spec));
  if (const std::string& reason = job.confinement.unconfined_reason(); !reason.empty() && !spec.command().empty()) {
    return absl::FailedPreconditionError(absl::StrCat("this node cannot confine a command: ", reason));
  }
  if (!directive.owner().account().empty() && geteuid() != 0) {
    job.remarks.push_back(
        absl::StrCat("this worker is not root's, so the job does not run as ", directive.owner().account()));
  }
  const std::string& asked = spec.resources().interface();
  if (!asked.empty()) {
    const absl::StatusOr<std::string> address = AddressOfInterface(asked, node.host);
    RETURN_IF_ERROR(WithContext(address.status(), "resources.interface"));
    job.host = *address;
  }
  for (const char* name : {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}) {
    if (!asked.empty()) job.added[name] = asked;
    if (asked.empty() && !node.interface.empty() && !node.inherited.contains(name)) job.added[name] = node.interface;
  }
  for (const std::string& name : spec.pass_env()) {
    if (node.own.contains(name)) {
      job.added[name] = node.own.at(name);
      if (admin || node.token.empty() || !absl::StrContains(job.added[name], node.token)) continue;
      return absl::InvalidArgumentError(absl::StrCat("pass_env: ", name, " holds the worker's token; remove it"));
    } else {
      job.remarks.push_back(absl::StrCat("pass_env names ", name, ", which this worker does not have"));
    }
  }
  for (const auto& [name, value] : spec.env()) {
    if (admin || !spec.command().empty() || IsEngineSetting(name)) {
      job.added[name] = value;
    } else if (name != kHubTokenVariable) {
      job.remarks.push_back(absl::StrCat("env.", name, " is no setting of the engine's libraries, and is left out"));
    }
  }
  return job;
}

absl::StatusOr<Variables> ProgramVariables(const NodeEnvironment& node, const JobEnvironment& job,
                                           const v1::JobDirective& directive, const SlotPlan& plan, int slot,
                                           const Meeting& meeting) {
  const v1::JobSpec& spec = directive.spec();
  std::vector<v1::RankAssignment> local(directive.ranks().begin(), directive.ranks().end());
  std::ranges::sort(local, {}, &v1::RankAssignment::rank);
  const int local_rank = std::ranges::find(local, slot, &v1::RankAssignment::slot) - local.begin();
  Variables rank;
  const auto set = [&](std::initializer_list<const char*> names, const auto& value) {
    for (const char* name : names) rank[name] = absl::StrCat(value);
  };
  set({"RANK", "ROLE_RANK", "RANK_ID"}, local[local_rank].rank());
  set({"WORLD_SIZE", "ROLE_WORLD_SIZE", "RANK_SIZE"}, spec.parallel().data());
  set({"LOCAL_RANK"}, local_rank);
  set({"LOCAL_WORLD_SIZE"}, local.size());
  set({"GROUP_RANK"}, meeting.node_rank);
  set({"GROUP_WORLD_SIZE"}, meeting.nodes);
  set({"MASTER_ADDR"}, meeting.master_host);
  set({"MASTER_PORT"}, meeting.master_port);
  set({"TORCHELASTIC_RESTART_COUNT"}, directive.restart_count());
  set({"TORCHELASTIC_MAX_RESTARTS"}, spec.recovery().max_program_errors());
  // Rank 0 serves the store, even if this worker was itself started by torchrun.
  set({"TORCHELASTIC_USE_AGENT_STORE"}, "False");
  set({"MUSTER_JOB_ID", "TORCHELASTIC_RUN_ID"}, directive.generation().job_id());
  set({"MUSTER_OUTPUT_DIR"}, spec.output_dir());
  set({"MUSTER_REPORT_FD"}, supervisor::kReportFd);
  set({"MUSTER_STATE_FD"}, supervisor::kStateFd);
  if (!spec.resources().rank_table().empty()) set({"RANK_TABLE_FILE"}, spec.resources().rank_table());
  if (plan.device == v1::DEVICE_CUDA) {
    // The job sees only its own GPUs, so that LOCAL_RANK both counts from 0 and names the slot's device.
    std::vector<std::string> gpus;
    for (const v1::RankAssignment& other : local) gpus.push_back(plan.slots.at(other.slot()).gpu_name);
    set({"CUDA_VISIBLE_DEVICES"}, absl::StrJoin(gpus, ","));
  }
  set({"DEVICE_ID"}, plan.device == v1::DEVICE_CUDA ? local_rank : slot);
  for (const auto& [name, value] : rank) {
    if (!spec.env().contains(name)) continue;
    return absl::InvalidArgumentError(absl::StrCat("env.", name, ": Muster sets this for each rank; remove it"));
  }

  Variables defaults = {{"OMP_NUM_THREADS", absl::StrCat(spec.resources().threads_per_rank())},
                        {"PYTHONUNBUFFERED", "1"},
                        {"ROLE_NAME", "default"}};
  if (!node.inherited.contains("TORCH_NCCL_ASYNC_ERROR_HANDLING")) defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1";
  if (!spec.work_dir().empty()) defaults["PWD"] = spec.work_dir();
  // The worker's login is hidden from the job, and huggingface_hub fails on a token file that it cannot read.
  if (!directive.owner().admin() && directive.owner().account().empty() && !HubLoginFiles(node.own).empty()) {
    defaults["HF_TOKEN_PATH"] = "/dev/null";
  }
  Variables inherited = node.inherited;
  // The wheel's entry point sets these for the worker alone.
  std::erase_if(inherited, [](const auto& variable) { return variable.first.starts_with("MUSTER_ENGINE_"); });
  if (!directive.owner().account().empty() && geteuid() == 0) {
    // These describe root. The supervisor adds the account's.
    std::erase_if(inherited, [](const auto& variable) {
      const std::string& name = variable.first;
      return name == "HOME" || name == "USER" || name == "LOGNAME" || name.starts_with("XDG_");
    });
  }
  // Inserting keeps what is there already.
  for (const Variables& weaker : {job.added, defaults, inherited}) rank.insert(weaker.begin(), weaker.end());
  return rank;
}

}  // namespace muster::agent
