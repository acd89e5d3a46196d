#include "coordinator/core/output_folder.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/job/check.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/generations.h"
#include "coordinator/core/placement.h"
#include "coordinator/core/platforms.h"

namespace muster::coordinator {
namespace {

constexpr int kNodesThatLookFirst = 2;
constexpr size_t kMaxBlindWarnings = 3;
// A disk that is only busy may stand still this long.
constexpr double kMinShardSilenceSeconds = 2;
constexpr double kSilencesToStall = 3;

std::string CannotUse(const std::string& error) { return absl::StrCat("cannot use output_dir: ", error); }

std::string DescribeTrouble(const Node& node, const std::string& error) {
  return absl::StrCat("Node ", node.name(), " ", CannotUse(error));
}

bool ExpectsRun(const Job& job) { return !job.record.folder_id().empty() || job.record.has_committed(); }

double StorageSilence(const Job& job) { return std::max(job.timeout(), kMinShardSilenceSeconds); }

// A rank whose shard is neither written nor failing, with that shard's step. A rank writes its shards in order.
std::optional<std::pair<int, int64_t>> RankInMidWrite(const Job& job) {
  for (const auto& [step, pending] : job.attempt.pending) {
    if (!pending.errors.empty()) break;
    if (pending.written.size() == pending.progress.size()) continue;
    for (const auto& [rank, progress] : pending.progress) {
      if (!pending.written.contains(rank)) return std::pair(rank, step);
    }
  }
  return std::nullopt;
}

void NoteTrouble(State& state, Job& job, Node& node, const std::string& error) {
  FolderAccess& access = job.output.access[&node];
  if (std::exchange(access.error, error).empty()) {
    access.error_time = state.now;
    state.Tell(job, v1::SEVERITY_WARNING, DescribeTrouble(node, error));
    state.to_advance.insert(&job);
  }
  if (!job.generation_open() || !AwaitsFolderCheck(job, node)) return;
  // It has started no engine, so this costs neither state nor an attempt.
  if (job.generation().rescue()) job.record.clear_rescue_tried();
  EndGeneration(state, job);
  state.Vacate(job, node);
}

// The job has no claim, and its next survey is to find or make one.
void SurveyAgain(State& state, Job& job) {
  job.record.clear_holds_folder();
  job.output.surveyed = false;
  job.attempt.listing.clear();
  state.Save(job);
}

void LoseFolder(State& state, Job& job, const std::string& why) {
  state.Tell(job, v1::SEVERITY_WARNING, absl::StrCat("It no longer holds its folder: ", why));
  EndGeneration(state, job);
  job.fencing.confirmed = false;
  SurveyAgain(state, job);
}

void NoteCheck(State& state, Job& job, Node& node, const NodeTaskResult& result) {
  FolderAccess& access = job.output.access[&node];
  if (result.done() && result.error().empty()) {
    if (!access.error.empty()) {
      state.Tell(job, v1::SEVERITY_INFO, absl::StrCat("Node ", node.name(), " sees output_dir now"));
      state.schedule_stale = true;
    }
    access = {.verified = true, .seen_by = node.record.info().incarnation()};
    return;
  }
  if (result.error().empty()) return;
  if (result.fault() == v1::FOLDER_FAULT_MISSING) access.seen_by = 0;
  // While the storage fails the whole job, an earlier look must do, or no recovery could use a node that it had left.
  if (job.output.outage && access.seen_by == node.record.info().incarnation() &&
      !std::exchange(access.verified, true)) {
    state.Redirect(node);
    state.schedule_stale = true;
  }
  NoteTrouble(state, job, node, result.error());
}

}  // namespace

const FolderAccess& AccessOf(const Job& job, const Node& node) {
  static const FolderAccess kUnknown;
  const auto found = job.output.access.find(&node);
  return found == job.output.access.end() ? kUnknown : found->second;
}

std::string Blindness(const Job& job, const Node& node) {
  const FolderAccess& access = AccessOf(job, node);
  return access.verified || access.error.empty() ? "" : CannotUse(access.error);
}

bool AwaitsFolderCheck(const Job& job, const Node& node) {
  return !job.runs_command() && job.ranks_on.contains(&node) && !AccessOf(job, node).verified;
}

NodeSet NodesToCheck(const Job& job) {
  NodeSet nodes;
  if (!job.record.holds_folder() || job.record.closing()) return nodes;
  for (const auto& [node, access] : job.output.access) {
    if (!access.error.empty() && node->reachable() && (!node->leaving || job.ranks_on.contains(node))) {
      nodes.insert(node);
    }
  }
  if (!job.generation_open() || job.generation().reached_running()) return nodes;
  for (const auto& [node, ranks] : job.ranks_on) {
    if (!AccessOf(job, *node).verified) nodes.insert(node);
  }
  return nodes;
}

bool IsLookingForRun(const State& state, const Job& job) {
  if (!job.needs_survey() || ExpectsRun(job) || job.output.may_create) return false;
  const auto looked = std::ranges::count_if(job.output.access, [](const auto& entry) { return entry.second.looked; });
  int others = 0;
  for (auto node = state.nodes.begin(); node != state.nodes.end() && others < 2; ++node) {
    others += node->second.reachable() && !node->second.leaving && !AccessOf(job, node->second).looked ? 1 : 0;
  }
  return looked < kNodesThatLookFirst && others > 1;
}

v1::Survey DescribeSurvey(const State& state, const Job& job) {
  v1::Survey survey;
  *survey.mutable_spec() = job.record.spec();
  survey.set_may_create(job.output.may_create || (!ExpectsRun(job) && !IsLookingForRun(state, job)));
  for (const Job* other : state.index.WritingTo(job.status().output_dir())) {
    if (other->record.has_committed() && !job.record.has_committed()) survey.set_earlier_owner(other->status().owner());
  }
  return survey;
}

void FinishSurvey(State& state, Job& job, const NodeTaskResult& result) {
  job.output.surveyed = true;
  if (!result.error().empty()) {
    // The folder is not this job's to write to.
    SetGoal(state, job, v1::JOB_STATE_FAILED, result.error());
    EndJob(state, job);
    return;
  }
  // A program is under way by the time that it asks for its state, in a generation that the folder may have had.
  const bool first_claim = job.runs_command() && job.record.folder_id().empty();
  if (first_claim && result.highest_generation() >= job.generation().number() && job.generation_open()) {
    state.Tell(job, v1::SEVERITY_INFO, "Its folder holds an earlier run, which it starts again to go on from");
    EndGeneration(state, job);
  }
  if (result.precision() != v1::PRECISION_UNSPECIFIED) SettlePrecision(job.record.mutable_spec(), result.precision());
  job.record.set_folder_id(result.folder_id());
  job.record.set_holds_folder(true);
  job.output.may_create = false;
  job.output.waiting_for.clear();
  // Those that found nothing are checked like any other, once they get a rank.
  std::erase_if(job.output.access, [&](const auto& entry) { return !job.ranks_on.contains(entry.first); });
  job.attempt.listing.clear();
  state.Save(job);
  NoteSurveyedPlatform(state, job, result);
  AdoptCheckpoints(state, job, result);
  // A frozen worker of an earlier job may yet write into a folder of a generation that has none so far.
  const int64_t highest =
      std::max(result.highest_generation(), state.index.HighestGenerationIn(job.status().output_dir()));
  if (first_claim && highest > job.generation().number()) EndGeneration(state, job);
  if (highest > job.generation().number()) YieldTo(state, job, highest);
}

bool NoteFolderResult(State& state, Job& job, Node& node, const NodeTask& task, const NodeTaskResult& result) {
  const bool silent = result.fault() == v1::FOLDER_FAULT_SILENT;
  if (result.fault() == v1::FOLDER_FAULT_TAKEN) {
    if (job.record.holds_folder()) LoseFolder(state, job, result.error());
    return true;
  }
  if (task.has_check_folder()) {
    NoteCheck(state, job, node, result);
    return true;
  }
  if (!task.has_keep_checkpoints()) {
    job.output.silent_since = silent ? job.output.silent_since.value_or(state.now) : std::optional<Uptime>();
  }
  const bool failed = !result.done() && !result.error().empty();
  if (task.has_hold_folder()) job.output.outage = failed && result.fault() != v1::FOLDER_FAULT_MISSING;
  if (task.has_survey()) {
    if (std::exchange(job.output.waiting_for, result.waiting_for()) != result.waiting_for()) {
      state.to_advance.insert(&job);
    }
    if (failed && !task.survey().may_create() && !ExpectsRun(job)) {
      job.output.access[&node].looked = true;
      state.to_advance.insert(&job);
      return true;
    }
    if (silent && AccessOf(job, node).error.empty()) ++job.output.silent_surveys;
  }
  // Other errors, such as a full disk, would be the same on any node.
  if (failed && (task.has_survey() || result.fault() == v1::FOLDER_FAULT_MISSING)) {
    NoteTrouble(state, job, node, result.error());
  }
  return false;
}

void DoubtNode(State& state, Job& job, const Node& node, const std::string& error) {
  job.output.access[state.FindNode(node.name())] = {.error = error, .error_time = state.now};
}

bool TryAnotherFolder(State& state, Job& job) {
  if (job.output.moved || job.record.has_committed() || !job.record.restores().empty()) return false;
  const auto blind = std::ranges::find_if(job.output.access, [&](const auto& entry) {
    return entry.first->reachable() && !Blindness(job, *entry.first).empty();
  });
  if (blind == job.output.access.end() || LayoutThatFits(state, job, Purpose::kRun)) return false;
  job.tasks.node = blind->first;
  job.output = {.may_create = true, .moved = true};
  job.record.clear_folder_id();
  job.fencing.confirmed = false;
  state.AssignRanks(job, {});
  ResetAttempt(state, job);
  SurveyAgain(state, job);
  return true;
}

void RemakeMissingFolder(State& state, Job& job) {
  if (!job.record.state_in_memory() || job.ranks_on.empty() ||
      std::ranges::any_of(job.ranks_on, [&](const auto& entry) { return AccessOf(job, *entry.first).error.empty(); })) {
    return;
  }
  state.Tell(job, v1::SEVERITY_INFO, absl::StrCat("Asked to make ", job.status().output_dir(), " again"));
  job.output.may_create = true;
  SurveyAgain(state, job);
}

bool StorageIsStalled(const State& state, const Job& job) {
  const Uptime since = state.now - kSilencesToStall * StorageSilence(job);
  return job.output.last_progress < since &&
         (job.output.silent_since.value_or(state.now) < since || RankInMidWrite(job));
}

std::vector<std::string> FolderWarnings(const State& state, const Job& job) {
  std::vector<std::string> warnings;
  for (const auto& [node, access] : job.output.access) {
    if (access.error.empty() || node->lost() || warnings.size() == kMaxBlindWarnings) continue;
    warnings.push_back(DescribeTrouble(*node, access.error));
  }
  const double silence = state.now - job.output.last_progress;
  if (const auto writer = silence > StorageSilence(job) / 2 ? RankInMidWrite(job) : std::nullopt) {
    warnings.push_back(
        absl::StrFormat("The storage under %s is slow or hangs: for %.0f s it has taken nothing of the checkpoint of "
                        "step %d from node %s",
                        job.status().output_dir(), silence, writer->second, job.assignment(writer->first).node()));
  }
  return warnings;
}

}  // namespace muster::coordinator
