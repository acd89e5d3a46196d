#include "coordinator/core/platforms.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/check.h"
#include "common/job/platform.h"
#include "common/job/rank_place.h"
#include "coordinator/core/checkpoints.h"
#include "coordinator/core/generations.h"

namespace muster::coordinator {
namespace {

// The build and the hardware.
using PlatformKey = std::pair<std::string, std::string>;

PlatformKey KeyOfPlatform(const v1::Platform& platform) { return {platform.build(), platform.hardware()}; }

bool KeepsOnePlatform(const Job& job) { return !job.runs_command() && !job.record.spec().resources().mixed_hardware(); }

// The nodes' platforms as one job sees them, worked out once for each kind of node.
class NodePlatforms {
 public:
  explicit NodePlatforms(const Job& job) : spec_(job.record.spec()) {}

  const PlatformKey& Of(const Node& node) {
    const v1::Platform& own = node.record.info().platform();
    const auto [entry, is_new] = known_.try_emplace({own.build(), own.hardware()});
    if (is_new) entry->second = KeyOfPlatform(PlatformFor(spec_, own));
    return entry->second;
  }

 private:
  const v1::JobSpec& spec_;
  std::map<std::pair<std::string_view, std::string_view>, PlatformKey> known_;
};

// Other jobs' ranks do not count against it: a run waits for its turn rather than change its bits.
bool EarlierPlatformCouldFit(const Job& job, const std::vector<Node*>& allowed, NodePlatforms& platforms) {
  const PlatformKey earlier = KeyOfPlatform(job.record.platform());
  const v1::JobSpec& spec = job.record.spec();
  size_t slots = 0;
  for (const Node* node : allowed) {
    if (platforms.Of(*node) != earlier) {
      if (!spec.resources().pins().empty()) return false;
    } else if (!node->departing() && !node->record.cordoned()) {
      slots += node->owners.size();
    }
  }
  const v1::ParallelSpec& layout = spec.parallel();
  return slots >= LeastData(spec, layout) * RanksPerDataRank(layout);
}

// Nothing if there is no host to choose from.
std::optional<PlatformKey> ChoosePlatform(const Job& job, const std::vector<Node*>& allowed,
                                          const std::vector<Host>& hosts, NodePlatforms& platforms) {
  if (job.record.platform_pinned() || (job.record.has_platform() && EarlierPlatformCouldFit(job, allowed, platforms))) {
    return KeyOfPlatform(job.record.platform());
  }
  struct Offer {
    size_t slots = 0;
    size_t sound_slots = 0;
    bool has_ranks = false;
  };
  std::map<PlatformKey, Offer> offers;
  for (const Host& host : hosts) {
    Offer& offer = offers[platforms.Of(*host.node)];
    offer.slots += host.slots.size();
    offer.sound_slots += host.quarantined ? 0 : host.slots.size();
    offer.has_ranks |= job.ranks_on.contains(host.node);
  }
  if (offers.empty()) return std::nullopt;
  const size_t world = WorldSize(job.record.spec().parallel());
  return std::ranges::max_element(offers, {},
                                  [&](const auto& entry) {
                                    return std::tuple(std::min(world, entry.second.slots), entry.second.has_ranks,
                                                      entry.second.sound_slots);
                                  })
      ->first;
}

// Such as `the hardware "B" in place of "A"`.
std::string DescribePlatformChange(const PlatformKey& from, const PlatformKey& to) {
  std::vector<std::string> parts;
  const auto add = [&](std::string_view what, const std::string& before, const std::string& after) {
    if (before != after) parts.push_back(absl::StrCat("the ", what, " \"", after, "\" in place of \"", before, "\""));
  };
  add("build", from.first, to.first);
  add("hardware", from.second, to.second);
  return absl::StrJoin(parts, " and ");
}

}  // namespace

void KeepOnePlatform(const Job& job, const std::vector<Node*>& allowed, std::vector<Host>& hosts) {
  if (!KeepsOnePlatform(job)) return;
  NodePlatforms platforms(job);
  const std::optional<PlatformKey> chosen = ChoosePlatform(job, allowed, hosts, platforms);
  std::erase_if(hosts, [&](const Host& host) { return platforms.Of(*host.node) != chosen; });
}

std::string ExplainPlatforms(const Job& job, const std::vector<Node*>& allowed, const std::vector<Host>& hosts) {
  if (!KeepsOnePlatform(job)) return "";
  NodePlatforms platforms(job);
  const std::optional<PlatformKey> chosen = ChoosePlatform(job, allowed, hosts, platforms);
  const auto differs = [&](const Node* node) { return platforms.Of(*node) != chosen; };
  const auto first = std::ranges::find_if(allowed, differs);
  if (!chosen || first == allowed.end()) return "";
  const int64_t others = std::ranges::count_if(allowed, differs) - 1;
  return absl::StrCat(
      "; node ", (*first)->name(), " has ", DescribePlatformChange(*chosen, platforms.Of(**first)),
      ", which would change the run's bits", others > 0 ? absl::StrCat(", as would ", Count(others, "more node")) : "",
      ". Add a node like the run's, or ",
      job.record.platform_pinned()
          ? absl::StrCat("move the run with `muster pause ", job.id(), "` and `muster resume ", job.id(), "`, or ")
          : "",
      "cancel it and submit it with resources.mixed_hardware: true");
}

std::string PlatformDemand(const Job& job) {
  if (!KeepsOnePlatform(job)) return "any";
  return absl::StrCat(job.record.platform_pinned() ? "only " : "best ", job.record.platform().SerializeAsString(),
                      absl::StrJoin(InstructionLimits(job.record.spec()), " ", absl::PairFormatter("=")));
}

void PinPlatform(State& state, Job& job) {
  if (!KeepsOnePlatform(job) || job.record.platform_pinned() || job.ranks_on.empty()) return;
  const v1::Platform platform = PlatformFor(job.record.spec(), job.ranks_on.begin()->first->record.info().platform());
  const std::string change = DescribePlatformChange(KeyOfPlatform(job.record.platform()), KeyOfPlatform(platform));
  if (const int64_t step = LastCheckpointStep(job); job.record.has_platform() && step > 0 && !change.empty()) {
    job.record.set_platform_warning(
        absl::StrCat("After step ", step, " the run has ", change, ", so its bits will differ from an unmoved run's"));
    state.Tell(job, v1::SEVERITY_WARNING, job.record.platform_warning());
  }
  *job.record.mutable_platform() = platform;
  job.record.set_platform_pinned(true);
  job.queue.demand.reset();
}

void NoteSurveyedPlatform(State& state, Job& job, const NodeTaskResult& survey) {
  if (job.record.platform_pinned() || survey.platform().build().empty()) return;
  // The job knows better where its own steps were taken, since a rescue may have saved them elsewhere.
  if (job.record.has_platform() && survey.highest_generation() <= job.generation().number()) return;
  *job.record.mutable_platform() = survey.platform();
  job.queue.demand.reset();
  state.Save(job);
}

void NoteNodePlatform(State& state, Node& node, const v1::Platform& platform) {
  const v1::Platform& known = node.record.info().platform();
  if (platform.build() == known.build() && platform.hardware() == known.hardware()) return;
  state.decision.notes.push_back(absl::StrCat("node ", node.name(), " now has ",
                                              DescribePlatformChange(KeyOfPlatform(known), KeyOfPlatform(platform))));
  *node.record.mutable_info()->mutable_platform() = platform;
  state.Save(node);
  state.ClusterChanged();
  // A generation that runs keeps the engines that it has. One that is still starting may get new ones.
  for (Job* job : node.owners) {
    if (job != nullptr && !job->runs_command() && !job->generation().reached_running()) {
      job->record.clear_rescue_tried();
      EndGeneration(state, *job);
    }
  }
}

}  // namespace muster::coordinator
