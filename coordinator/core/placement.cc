#include "coordinator/core/placement.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/job/check.h"
#include "common/job/rank_place.h"
#include "coordinator/core/corruption.h"
#include "coordinator/core/kills.h"
#include "coordinator/core/output_folder.h"
#include "coordinator/core/platforms.h"
#include "coordinator/core/rank_assignment.h"

namespace muster::coordinator {
namespace {

bool IsPinned(const Job& job) { return !job.record.spec().resources().pins().empty(); }

// One that the job asks for and the node lacks, as KEY=VALUE, or nothing.
std::string MissingLabel(const Job& job, const Node& node) {
  const auto& labels = node.record.info().labels();
  std::string first;
  for (const auto& [key, value] : job.record.spec().resources().labels()) {
    if (const auto found = labels.find(key); found != labels.end() && found->second == value) continue;
    if (std::string label = absl::StrCat(key, "=", value); first.empty() || label < first) first = std::move(label);
  }
  return first;
}

bool LacksConfinement(const Job& job, const Node& node) {
  return job.runs_command() && !job.record.owned_by_admin() && !node.record.info().unconfined_reason().empty();
}

// The live nodes that the job's labels and pins allow.
std::vector<Node*> AllowedNodes(State& state, const Job& job) {
  std::set<std::string_view> pinned;
  for (const v1::Pin& pin : job.record.spec().resources().pins()) pinned.insert(pin.host());
  std::vector<Node*> allowed;
  for (auto& [name, node] : state.nodes) {
    if (node.lost() || !MissingLabel(job, node).empty() || LacksConfinement(job, node)) continue;
    if (pinned.empty() || pinned.contains(name) || pinned.contains(AddressHost(node))) allowed.push_back(&node);
  }
  return allowed;
}

v1::Device DeviceFor(State& state, const Job& job) {
  if (job.record.device() != v1::DEVICE_UNSPECIFIED) return job.record.device();
  const v1::Device asked = job.record.spec().resources().device();
  if (asked == v1::DEVICE_CPU || asked == v1::DEVICE_CUDA) return asked;
  const bool any_gpu = std::ranges::any_of(
      AllowedNodes(state, job), [](const Node* node) { return node->record.info().device() == v1::DEVICE_CUDA; });
  return any_gpu ? v1::DEVICE_CUDA : v1::DEVICE_CPU;
}

bool HasDevice(const Node& node, v1::Device device) {
  return (node.record.info().device() == v1::DEVICE_CUDA) == (device == v1::DEVICE_CUDA);
}

// Drops hosts until no broken link joins two of them: first the one with the most such links, then the smallest.
void KeepApart(const Job& job, std::vector<Host>& hosts) {
  const auto find = [&](const std::string& name) {
    return std::ranges::find_if(hosts, [&](const Host& host) { return host.node->name() == name; });
  };
  while (true) {
    std::map<std::vector<Host>::iterator, int> links;
    for (const Link& link : job.record.broken_links()) {
      const auto from = find(link.from());
      const auto to = find(link.to());
      if (from == hosts.end() || to == hosts.end()) continue;
      ++links[from];
      ++links[to];
    }
    if (links.empty()) return;
    hosts.erase(std::ranges::min_element(links, {}, [&](const auto& entry) {
                  const Host& host = *entry.first;
                  return std::tuple(-entry.second, host.slots.size(), job.ranks_on.contains(host.node));
                })->first);
  }
}

bool GivesNewSlots(const Host& host, const Job& job, Purpose purpose) {
  const Node& node = *host.node;
  if (!node.reachable() || node.departing() || node.record.cordoned()) return false;
  // A rescue has a layout of its own, which no pin describes, so it stays off devices that were not the job's.
  if (purpose == Purpose::kRescue) return !IsPinned(job) || job.ranks_on.empty();
  return !(host.quarantined && purpose == Purpose::kGrow);
}

std::vector<Node*> NodesWithItsDevice(State& state, const Job& job) {
  const v1::Device device = DeviceFor(state, job);
  std::vector<Node*> nodes = AllowedNodes(state, job);
  std::erase_if(nodes, [&](const Node* node) { return !HasDevice(*node, device); });
  return nodes;
}

std::vector<Host> FindHosts(State& state, const Job& job, Purpose purpose, const JobSet& displaced = {}) {
  const std::vector<Node*> nodes = NodesWithItsDevice(state, job);
  std::vector<Host> hosts;
  for (Node* node : nodes) {
    if (node->departing() && purpose != Purpose::kRescue) continue;
    if (!Blindness(job, *node).empty()) continue;
    // Another node in the place of one of the suspects tells which of them is at fault.
    const bool doubted =
        purpose != Purpose::kGrow && std::ranges::count(job.record.rollbacks().suspects(), node->name()) > 0;
    Host host{.node = node, .quarantined = state.Quarantined(*node) || KeepsKilling(*node, job) || doubted};
    const auto add_slots = [&](const auto& wanted) {
      for (int slot = static_cast<int>(node->owners.size()) - 1; slot >= 0; --slot) {
        if (wanted(slot, node->owners[slot])) host.slots.push_back(slot);
      }
    };
    if (GivesNewSlots(host, job, purpose)) {
      add_slots([&](int slot, Job* owner) {
        const bool free = owner == nullptr || (owner != &job && displaced.contains(owner));
        return free && (purpose == Purpose::kRescue || !node->promised.contains(slot));
      });
    }
    add_slots([&](int, const Job* owner) { return owner == &job; });
    if (!host.slots.empty()) hosts.push_back(std::move(host));
  }
  if (purpose != Purpose::kRescue) KeepOnePlatform(job, nodes, hosts);
  KeepApart(job, hosts);
  return hosts;
}

int Capacity(const std::vector<Host>& hosts) {
  int slots = 0;
  for (const Host& host : hosts) slots += static_cast<int>(host.slots.size());
  return slots;
}

std::optional<v1::ParallelSpec> Shrink(const Job& job, const v1::ParallelSpec& layout, Purpose purpose, int capacity) {
  const int min_data = purpose == Purpose::kRescue ? 1 : LeastData(job.record.spec(), layout);
  if (WorldSize(layout) <= capacity) return layout;
  if (min_data * RanksPerDataRank(layout) > capacity) return std::nullopt;
  v1::JobSpec spec = job.record.spec();
  spec.mutable_resources()->clear_pins();
  for (int data = static_cast<int>(capacity / RanksPerDataRank(layout)); data >= min_data; --data) {
    *spec.mutable_parallel() = Shrunk(layout, data);
    if (CheckJob(spec).ok()) return spec.parallel();
  }
  return std::nullopt;
}

std::optional<v1::ParallelSpec> ChooseLayout(const Job& job, Purpose purpose, int capacity) {
  if (capacity == 0) return std::nullopt;
  const v1::ParallelSpec& current = job.generation().layout();
  // A program takes its snapshots back only on as many ranks.
  if (purpose == Purpose::kRescue && job.runs_command()) return Shrink(job, current, Purpose::kRun, capacity);
  if (purpose == Purpose::kRescue) return Shrink(job, current, purpose, capacity).value_or(SingleRankLayout());
  const v1::ParallelSpec& asked = job.record.spec().parallel();
  if (auto layout = Shrink(job, asked, purpose, capacity)) return layout;
  // A resize that still waits for its slots does not stop the job from recovering in the layout it had.
  if (job.ranks_on.empty() || job.generation().rescue()) return std::nullopt;
  return Shrink(job, current, purpose, capacity);
}

// Why a node gives the job fewer slots than it has, or not that slot, or nothing.
std::string Hindrance(const Node& node, const Job& job, v1::Device device, std::optional<int> only_slot = {}) {
  if (node.lost()) return "is gone";
  if (!HasDevice(node, device)) return "has another kind of device";
  if (const std::string label = MissingLabel(job, node); !label.empty()) return absl::StrCat("lacks the label ", label);
  if (std::string blindness = Blindness(job, node); !blindness.empty()) return blindness;
  if (LacksConfinement(job, node)) return "cannot confine a command: " + node.record.info().unconfined_reason();
  if (only_slot && *only_slot >= node.owners.size()) return absl::StrCat("has no slot ", *only_slot);
  if (node.leaving) return "is leaving";
  if (node.suspect()) return DescribeSuspicion(node);
  if (node.record.drained()) return "is drained";
  if (node.record.cordoned()) return "is cordoned";
  if (!node.reachable() && node.seen) return "is not in touch";
  for (int slot = 0; slot < node.owners.size(); ++slot) {
    const Job* owner = node.owners[slot];
    if (owner == nullptr || owner == &job || only_slot.value_or(slot) != slot) continue;
    return absl::StrCat("runs ", owner->id(), only_slot ? absl::StrCat(" on slot ", slot) : "");
  }
  return node.promised.empty() ? "" : "keeps slots for a job that goes first";
}

// The first few reasons, each once, and a count of the rest.
class Details {
 public:
  void Add(const std::string& detail) {
    if (seen_.insert(detail).second && seen_.size() <= kMax) absl::StrAppend(&text_, "; ", detail);
  }
  std::string Text() const {
    return seen_.size() > kMax ? absl::StrCat(text_, "; and ", seen_.size() - kMax, " more") : text_;
  }

 private:
  static constexpr size_t kMax = 4;
  std::set<std::string> seen_;
  std::string text_;
};

// Returns how many pins can be met.
int ExplainPins(State& state, const Job& job, v1::Device device, Details& details) {
  std::map<std::string_view, const Node*> named;
  for (const auto& [name, node] : state.nodes) {
    const Node*& known = named[AddressHost(node)];
    if (known == nullptr || known->lost()) known = &node;
  }
  for (const auto& [name, node] : state.nodes) named[name] = &node;
  const std::vector<RankAssignment> assignments = AssignPinned(job, FindHosts(state, job, Purpose::kRun));
  int met = 0;
  for (int rank = 0; rank < assignments.size(); ++rank) {
    const v1::Pin& pin = job.record.spec().resources().pins(rank);
    if (!assignments[rank].node().empty()) {
      ++met;
    } else if (const Node* node = named[pin.host()]) {
      const std::string why = Hindrance(*node, job, device, pin.has_slot() ? std::optional(pin.slot()) : std::nullopt);
      details.Add(
          absl::StrCat("node ", node->name(), " ", why.empty() ? "cannot take all ranks that are pinned to it" : why));
    } else {
      details.Add(absl::StrCat("no node has the name or address ", pin.host()));
    }
  }
  return met;
}

}  // namespace

std::optional<v1::ParallelSpec> LayoutThatFits(State& state, const Job& job, Purpose purpose, const JobSet& displaced) {
  if (!IsPinned(job)) return ChooseLayout(job, purpose, Capacity(FindHosts(state, job, purpose, displaced)));
  const std::optional<Placement> placement = Place(state, job, purpose, displaced);
  return placement ? std::optional(placement->layout) : std::nullopt;
}

std::optional<Placement> Place(State& state, const Job& job, Purpose purpose, const JobSet& displaced) {
  std::vector<Host> hosts = FindHosts(state, job, purpose, displaced);
  const std::optional<v1::ParallelSpec> layout = ChooseLayout(job, purpose, Capacity(hosts));
  if (!layout) return std::nullopt;
  std::vector<RankAssignment> assignments = IsPinned(job) && purpose != Purpose::kRescue
                                                ? AssignPinned(job, std::move(hosts))
                                                : AssignFreely(job, std::move(hosts), *layout);
  if (std::ranges::any_of(assignments, [](const RankAssignment& assignment) { return assignment.node().empty(); }))
    return std::nullopt;
  return Placement{.device = DeviceFor(state, job), .layout = *layout, .assignments = std::move(assignments)};
}

bool FitsOnNodesHeardSince(State& state, const Job& job, Uptime time) {
  if (IsPinned(job)) return false;
  std::vector<Host> hosts = FindHosts(state, job, Purpose::kGrow);
  std::erase_if(hosts, [&](const Host& host) { return host.node->last_heard < time; });
  return Capacity(hosts) >= job.world_size();
}

std::string ExplainShortage(State& state, const Job& job) {
  const v1::ParallelSpec& asked = job.record.spec().parallel();
  const v1::Device device = DeviceFor(state, job);
  const int64_t needed = LeastData(job.record.spec(), asked) * RanksPerDataRank(asked);
  const std::vector<Host> hosts = FindHosts(state, job, Purpose::kRun);
  const std::string platforms = ExplainPlatforms(job, NodesWithItsDevice(state, job), hosts);
  Details details;
  for (const Link& link : job.record.broken_links()) {
    details.Add(absl::StrCat("node ", link.from(), " cannot reach node ", link.to()));
  }
  if (asked.has_min_data() && LeastData(job.record.spec(), asked) > asked.min_data()) {
    details.Add("with parallel.expert it could not keep its bits on fewer");
  }
  if (IsPinned(job)) {
    const int met = ExplainPins(state, job, device, details);
    return absl::StrCat("needs ", Count(needed, "pinned slot"), " and can have ", met, details.Text(), platforms);
  }
  for (const auto& [name, node] : state.nodes) {
    if (const std::string why = Hindrance(node, job, device); !why.empty())
      details.Add(absl::StrCat("node ", name, " ", why));
  }
  return absl::StrCat("needs ", needed < WorldSize(asked) ? "at least " : "",
                      Count(needed, device == v1::DEVICE_CUDA ? "GPU slot" : "CPU slot"), " and can have ",
                      Capacity(hosts), details.Text(), platforms);
}

std::string DemandOf(const Job& job) {
  const v1::JobSpec& spec = job.record.spec();
  const v1::ResourceSpec& resources = spec.resources();
  if (!resources.pins().empty()) return "";
  std::string demand = absl::StrCat(spec.priority(), " ", resources.device());
  const auto add = [&](const std::string& part) { absl::StrAppend(&demand, " ", part.size(), ":", part); };
  add(spec.parallel().SerializeAsString());
  add(PlatformDemand(job));
  add(job.runs_command() && !job.record.owned_by_admin() ? "confined" : "");
  // These decide which lower data degrees will do.
  if (spec.parallel().has_min_data())
    add(absl::StrCat(spec.train().SerializeAsString(), spec.model().SerializeAsString()));
  for (const auto& [key, value] :
       std::map<std::string, std::string>(resources.labels().begin(), resources.labels().end())) {
    add(key);
    add(value);
  }
  return demand;
}

bool SameLayout(const v1::ParallelSpec& a, const v1::ParallelSpec& b) {
  return a.SerializeAsString() == b.SerializeAsString();
}

}  // namespace muster::coordinator
