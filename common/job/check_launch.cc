#include "common/job/check_launch.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/field_value.h"
#include "common/base/text_file.h"
#include "common/formats/remote.h"
#include "common/job/keys/keys.h"
#include "common/job/rank_place.h"
#include "common/job/remote_keys.h"

namespace muster {
namespace {

// The ones that people carry over from other launchers. The worker refuses the rest of its own when it starts a rank.
constexpr std::array<std::string_view, 9> kVariablesOfRank = {
    "RANK",        "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR",
    "MASTER_PORT", "RANK_ID",    "RANK_SIZE",  "DEVICE_ID"};

void TakeFields(google::protobuf::Message* message, std::string_view section,
                const std::function<bool(std::string_view)>& unwanted, std::vector<std::string>* taken) {
  for (const google::protobuf::FieldDescriptor* field : FieldsOf(*message->GetDescriptor())) {
    if (CountValues(*message, *field) == 0 || !unwanted(field->name())) continue;
    taken->push_back(SubKey(section, field->name()));
    message->GetReflection()->ClearField(message, field);
  }
}

void CheckVariableName(const std::string& key, std::string_view name, Diagnostics* diagnostics) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (!name.empty() && !absl::ascii_isdigit(name[0]) && std::ranges::all_of(name, allowed)) return;
  diagnostics->Add(
      key, absl::StrCat(Quoted(name), " is not a variable's name; use letters, digits and _, with no digit first"));
}

void CheckVariablesAndLabels(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  for (const auto& [name, text] : std::map(spec.env().begin(), spec.env().end())) {
    CheckVariableName(SubKey("env", name), name, diagnostics);
    if (RunsCommand(spec) && std::ranges::count(kVariablesOfRank, name) > 0) {
      diagnostics->Add(SubKey("env", name), "is set for each rank by its worker; remove it");
    }
  }
  for (int i = 0; i < spec.pass_env_size(); ++i)
    CheckVariableName(ItemKey("pass_env", i), spec.pass_env(i), diagnostics);
  if (spec.resources().labels().contains(""))
    diagnostics->Add("resources.labels", "has a label without a name; name it");
}

void CheckCommandKeys(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  if (spec.command(0).empty()) diagnostics->Add("command[0]", "is empty; name the program");
  for (const auto& [key, path] :
       {std::pair("work_dir", spec.work_dir()), std::pair("resources.rank_table", spec.resources().rank_table())}) {
    if (IsRemote(path))
      diagnostics->Add(key, absl::StrCat("a program cannot open ", path, "; give a path that every node has"));
  }
  if (diagnostics->Doubts("ranks") || diagnostics->Doubts("parallel.data") || spec.parallel().data() == spec.ranks())
    return;
  diagnostics->Add("parallel.data",
                   absl::StrFormat("is %d and `ranks` is %d; the size of a `command` job is `ranks`, which "
                                   "`muster check` copies here, and it cannot be resized",
                                   spec.parallel().data(), spec.ranks()));
}

void CheckPins(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  const auto& pins = spec.resources().pins();
  if (pins.empty() || diagnostics->Doubts("resources.pins")) return;
  std::map<std::pair<std::string, int>, int> ranks_by_place;
  for (int rank = 0; rank < pins.size(); ++rank) {
    const v1::Pin& pin = pins[rank];
    const std::string key = ItemKey("resources.pins", rank);
    if (pin.host().empty()) diagnostics->Add(key, "names no host; write it as {host: gpu-07, slot: 0}");
    if (!pin.has_slot()) continue;
    if (const auto [first, is_new] = ranks_by_place.emplace(std::pair(pin.host(), pin.slot()), rank); !is_new) {
      diagnostics->Add(key, absl::StrFormat("slot %d of %s is taken by rank %d; give each rank its own", pin.slot(),
                                            pin.host(), first->second));
    }
  }
  const v1::ParallelSpec& layout = spec.parallel();
  if (layout.has_min_data()) {
    diagnostics->Add("parallel.min_data",
                     "a job that is pinned by resources.pins cannot shrink; remove one of the two");
  }
  if (layout.auto_() || diagnostics->Doubts("parallel") || diagnostics->Doubts("ranks")) return;
  if (const int64_t ranks = layout.data() * RanksPerDataRank(layout); ranks != pins.size()) {
    diagnostics->Add("resources.pins",
                     absl::StrFormat("has %d places and the job has %d ranks; give one for each", pins.size(), ranks));
  }
}

}  // namespace

std::vector<std::string> TakeModelKeys(v1::JobSpec* spec) {
  constexpr auto kSections = std::to_array<std::string_view>(
      {"seed", "model", "data", "train", "optimizer", "eval", "fork_from", "profile", "lora", "dpo"});
  std::vector<std::string> taken;
  TakeFields(spec, "", [&](std::string_view name) { return std::ranges::count(kSections, name) > 0; }, &taken);
  TakeFields(
      spec->mutable_checkpoint(), "checkpoint", [](std::string_view name) { return name == "keep_best"; }, &taken);
  TakeFields(spec->mutable_parallel(), "parallel", [](std::string_view name) { return name != "data"; }, &taken);
  TakeFields(
      spec->mutable_recovery(), "recovery",
      [](std::string_view name) {
        return name == "drift_check_every" || name == "replay_every" || name.find("spike") != name.npos;
      },
      &taken);
  TakeFields(
      spec->mutable_resources(), "resources", [](std::string_view name) { return name == "mixed_hardware"; }, &taken);
  return taken;
}

void CheckKeysSuitKind(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  if (RunsCommand(spec)) {
    v1::JobSpec copy = spec;
    for (const std::string& key : TakeModelKeys(&copy)) {
      diagnostics->Add(key, "does nothing in a job that runs a `command`; remove it");
    }
    return;
  }
  for (const auto& [key, given] :
       {std::pair("ranks", spec.has_ranks()), std::pair("arguments_file", spec.has_arguments_file()),
        std::pair("work_dir", spec.has_work_dir()), std::pair("files", !spec.files().empty()),
        std::pair("resources.rank_table", spec.resources().has_rank_table()),
        std::pair("recovery.stop_seconds", spec.recovery().has_stop_seconds()),
        std::pair("recovery.hang_seconds", spec.recovery().has_hang_seconds())}) {
    if (given) diagnostics->Add(key, "is only for a job that runs a `command`; remove it");
  }
}

void CheckLaunch(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  CheckKeysSuitKind(spec, diagnostics);
  CheckVariablesAndLabels(spec, diagnostics);
  if (RunsCommand(spec)) CheckCommandKeys(spec, diagnostics);
  CheckPins(spec, diagnostics);
  // Loading a job reads these two and unsets them.
  const std::string_view unread = "has not been read; submit the job as `muster check --json` resolves it";
  if (spec.resources().has_hostfile()) diagnostics->Add("resources.hostfile", unread);
  if (RunsCommand(spec) && spec.has_arguments_file()) diagnostics->Add("arguments_file", unread);
  CheckHubNamesPinned(spec, diagnostics);
}

}  // namespace muster
