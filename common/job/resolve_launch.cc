#include "common/job/resolve_launch.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/formats/hosts.h"
#include "common/formats/ini.h"
#include "common/formats/remote.h"
#include "common/job/check.h"
#include "common/job/check_launch.h"
#include "common/job/command_deadlines.h"
#include "common/job/keys/keys.h"
#include "common/job/rank_place.h"

namespace muster {
namespace {

// 0 where the hostfile decides, or where it is not known.
int RanksToPin(const ParsedJob& job) {
  if (RunsCommand(job.spec)) return job.spec.ranks();
  const v1::ParallelSpec& layout = job.spec.parallel();
  const int64_t ranks = layout.data() * RanksPerDataRank(layout);
  return layout.auto_() || job.diagnostics.Doubts("parallel") || ranks > kMaxWorldSize ? 0 : static_cast<int>(ranks);
}

void RefuseCommandLineInOneString(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  const std::string& line = spec.command(0);
  std::error_code ignored;
  if (spec.command_size() > 1 || line.find_first_of(" \t\n") == std::string::npos ||
      std::filesystem::exists(std::filesystem::path(spec.work_dir()) / line, ignored)) {
    return;
  }
  std::vector<std::string> words = absl::StrSplit(line, absl::ByAnyChar(" \t\n"), absl::SkipEmpty());
  if (line.find_first_of("\"'\\|&;<>$`*") != std::string::npos) words = {"sh", "-c", line};
  const auto* field = v1::JobSpec::descriptor()->FindFieldByNumber(v1::JobSpec::kCommandFieldNumber);
  for (std::string& word : words) word = FormatValue(*field, word);
  diagnostics->Add("command", absl::StrCat("is one string with spaces, and no shell splits it; write [",
                                           absl::StrJoin(words, ", "), "]"));
}

void AppendArgumentsFile(v1::JobSpec* spec, Diagnostics* diagnostics) {
  if (!spec->has_arguments_file()) return;
  const absl::StatusOr<std::vector<std::string>> arguments = ReadIniArguments(spec->arguments_file());
  spec->clear_arguments_file();
  if (!arguments.ok()) return diagnostics->Add("arguments_file", arguments.status().message());
  spec->mutable_command()->Add(arguments->begin(), arguments->end());
}

void CheckCommandPaths(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  std::error_code ignored;
  // With `files`, it matters only where they are copied.
  if (spec.files().empty() && !IsRemote(spec.work_dir()) && !std::filesystem::is_directory(spec.work_dir(), ignored)) {
    diagnostics->Add("work_dir", absl::StrCat(spec.work_dir(), " is not a folder; give one that every node has"));
  }
  if (spec.resources().has_rank_table() && !IsRemote(spec.resources().rank_table())) {
    const absl::StatusOr<HostList> table = ReadHostList(spec.resources().rank_table());
    if (!table.ok()) return diagnostics->Add("resources.rank_table", table.status().message());
    if (table->format == HostList::Format::kRankTable) return;
    diagnostics->Add("resources.rank_table", absl::StrCat(spec.resources().rank_table(),
                                                          " is not an HCCL rank table; give it as resources.hostfile"));
  }
}

}  // namespace

void ResolveHostfile(ParsedJob* job) {
  if (!job->spec.resources().has_hostfile()) return;
  v1::ResourceSpec* resources = job->spec.mutable_resources();
  const std::string file = resources->hostfile();
  resources->clear_hostfile();
  const auto refuse = [&](std::string_view message) { job->diagnostics.Add("resources.hostfile", message); };
  if (!resources->pins().empty()) return refuse("resources.pins is given too; keep one of them");
  const absl::StatusOr<HostList> hosts = ReadHostList(file);
  if (!hosts.ok()) return refuse(hosts.status().message());
  const int ranks = RanksToPin(*job);
  const absl::StatusOr<std::vector<v1::Pin>> pins = ranks == 0 ? hosts->pins : PinRanks(*hosts, ranks);
  if (!pins.ok()) return refuse(absl::StrCat(file, ": ", pins.status().message()));
  resources->mutable_pins()->Add(pins->begin(), pins->end());
  job->aliases["resources.pins"] = "resources.hostfile";
  if (RunsCommand(job->spec) && hosts->format == HostList::Format::kRankTable && !resources->has_rank_table()) {
    resources->set_rank_table(file);
  }
}

void ResolveCommand(ParsedJob* job) {
  v1::JobSpec* spec = &job->spec;
  CheckKeysSuitKind(*spec, &job->diagnostics);
  if (!spec->has_work_dir()) spec->set_work_dir(std::filesystem::current_path().string());
  CheckCommandPaths(*spec, &job->diagnostics);
  RefuseCommandLineInOneString(*spec, &job->diagnostics);
  AppendArgumentsFile(spec, &job->diagnostics);
  if (!spec->has_ranks()) spec->set_ranks(std::max(spec->resources().pins_size(), 1));
  if (!spec->parallel().has_data()) spec->mutable_parallel()->set_data(spec->ranks());
  spec->mutable_resources();
  spec->mutable_checkpoint();
  SettleCommandDeadlines(spec);
  WriteDeclaredDefaults(spec);
  TakeModelKeys(spec);
}

}  // namespace muster
