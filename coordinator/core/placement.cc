#include "coordinator/core/placement.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/job/check.h"
#include "proto/layout.h"

namespace muster::coordinator {
namespace {

// A node that may take ranks of the job.
struct Host {
  Node* node = nullptr;
  bool quarantined = false;
  // The job's own slots come last, and slots are taken from the back.
  std::vector<int> slots;
  int ranks = 0;
  int ranks_of_stage = 0;
};

v1::Device DeviceFor(const State& state, const Job& job) {
  if (job.record.device() != v1::DEVICE_UNSPECIFIED) return job.record.device();
  const v1::Device asked = job.record.spec().resources().device();
  if (asked == v1::DEVICE_CPU || asked == v1::DEVICE_CUDA) return asked;
  const bool any_gpu = std::ranges::any_of(state.nodes, [](const auto& entry) {
    return !entry.second.lost() && entry.second.record.info().device() == v1::DEVICE_CUDA;
  });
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

std::vector<Host> FindHosts(State& state, const Job& job, Purpose purpose) {
  const v1::Device device = DeviceFor(state, job);
  std::vector<Host> hosts;
  for (auto& [name, node] : state.nodes) {
    if (node.lost() || !HasDevice(node, device) || (node.departing() && purpose != Purpose::kRescue)) continue;
    Host host{.node = &node, .quarantined = state.Quarantined(node)};
    const bool takes_more = node.reachable() && !node.departing() && !(host.quarantined && purpose == Purpose::kGrow);
    const auto add_slots_of = [&](const Job* owner) {
      for (int slot = static_cast<int>(node.owners.size()) - 1; slot >= 0; --slot) {
        if (node.owners[slot] == owner) host.slots.push_back(slot);
      }
    };
    if (takes_more) add_slots_of(nullptr);
    add_slots_of(&job);
    if (!host.slots.empty()) hosts.push_back(std::move(host));
  }
  KeepApart(job, hosts);
  return hosts;
}

int Capacity(const std::vector<Host>& hosts) {
  int slots = 0;
  for (const Host& host : hosts) slots += static_cast<int>(host.slots.size());
  return slots;
}

std::optional<v1::ParallelSpec> Shrink(const Job& job, const v1::ParallelSpec& layout, int min_data, int capacity) {
  if (WorldSize(layout) <= capacity) return layout;
  v1::JobSpec spec = job.record.spec();
  for (int data = capacity / (layout.tensor() * layout.pipeline()); data >= min_data; --data) {
    *spec.mutable_parallel() = WithDataDegree(layout, data);
    if (CheckJob(spec).ok()) return spec.parallel();
  }
  return std::nullopt;
}

int LeastData(const v1::ParallelSpec& layout) { return layout.has_min_data() ? layout.min_data() : layout.data(); }

std::optional<v1::ParallelSpec> ChooseLayout(const Job& job, Purpose purpose, int capacity) {
  if (capacity == 0) return std::nullopt;
  const v1::ParallelSpec& current = job.generation().layout();
  if (purpose == Purpose::kRescue) return Shrink(job, current, 1, capacity).value_or(SingleRankLayout());
  const v1::ParallelSpec& asked = job.record.spec().parallel();
  if (auto layout = Shrink(job, asked, LeastData(asked), capacity)) return layout;
  // A resize that still waits for its slots does not stop the job from recovering in the layout it had.
  if (job.ranks_on.empty() || job.generation().rescue()) return std::nullopt;
  return Shrink(job, current, LeastData(current), capacity);
}

// Hands out slots one tensor group at a time.
class Seating {
 public:
  Seating(std::vector<Host> hosts, const v1::ParallelSpec& layout)
      : hosts_(std::move(hosts)), layout_(layout), seats_(WorldSize(layout)), host_of_(seats_.size()) {
    for (Host& host : hosts_) by_name_[host.node->name()] = &host;
  }

  // Gives each new group the slots of an old one: that in the same place, else one of the same stage, else any.
  void KeepSurvivors(const GenerationRecord& old) {
    const int tensor = layout_.tensor();
    if (old.layout().tensor() != tensor) return;
    std::map<std::pair<int, int>, int> old_groups;
    for (int rank = 0; rank < old.seats_size(); ++rank) {
      const RankPlace place = PlaceOf(old.layout(), rank);
      if (Keeps(old.seats(rank))) old_groups[{place.stage, place.dp}] = rank - place.tp;
    }
    std::set<int> settled;
    for (int pass = 0; pass < 3; ++pass) {
      for (int first = 0; first < seats_.size(); first += tensor) {
        if (settled.contains(first)) continue;
        const RankPlace place = PlaceOf(layout_, first);
        const auto match = pass == 0   ? old_groups.find({place.stage, place.dp})
                           : pass == 1 ? old_groups.lower_bound({place.stage, 0})
                                       : old_groups.begin();
        if (match == old_groups.end() || (pass == 1 && match->first.first != place.stage)) continue;
        for (int tp = 0; tp < tensor; ++tp) {
          const Seat& seat = old.seats(match->second + tp);
          if (!Keeps(seat)) continue;
          Take(first + tp, *by_name_.at(seat.node()), seat.slot());
          seats_[first + tp].set_kill_pid(seat.kill_pid());
        }
        settled.insert(first);
        old_groups.erase(match);
      }
    }
  }

  std::vector<Seat> FillTheRest() {
    const int stage_size = layout_.data() * layout_.tensor();
    for (int stage_start = 0; stage_start < seats_.size(); stage_start += stage_size) {
      for (Host& host : hosts_) host.ranks_of_stage = 0;
      for (int rank = stage_start; rank < stage_start + stage_size; ++rank) {
        if (host_of_[rank] != nullptr) ++host_of_[rank]->ranks_of_stage;
      }
      for (int first = stage_start; first < stage_start + stage_size; first += layout_.tensor()) FillGroup(first);
    }
    return std::move(seats_);
  }

 private:
  bool Keeps(const Seat& seat) const {
    const auto host = by_name_.find(seat.node());
    return host != by_name_.end() && !(seat.stateless() && host->second->quarantined);
  }

  void Take(int rank, Host& host, int slot) {
    std::erase(host.slots, slot);
    ++host.ranks;
    ++host.ranks_of_stage;
    host_of_[rank] = &host;
    seats_[rank].set_node(host.node->name());
    seats_[rank].set_slot(slot);
  }

  void FillGroup(int first) {
    std::vector<int> open;
    const Host* mate = nullptr;
    for (int rank = first + layout_.tensor() - 1; rank >= first; --rank) {
      if (host_of_[rank] == nullptr) {
        open.push_back(rank);
      } else {
        mate = host_of_[rank];
      }
    }
    while (!open.empty()) {
      Host& host = *std::ranges::min_element(hosts_, {}, [&](const Host& candidate) {
        const size_t left_out = open.size() - std::min(open.size(), candidate.slots.size());
        return std::tuple(candidate.slots.empty(), candidate.quarantined, &candidate != mate, left_out,
                          candidate.ranks_of_stage, candidate.ranks);
      });
      for (; !open.empty() && !host.slots.empty(); open.pop_back()) Take(open.back(), host, host.slots.back());
    }
  }

  std::vector<Host> hosts_;
  std::map<std::string, Host*> by_name_;
  const v1::ParallelSpec& layout_;
  std::vector<Seat> seats_;
  std::vector<Host*> host_of_;
};

// Why a node gives the job fewer slots than it has, or nothing.
std::string Hindrance(const Node& node, const Job& job, v1::Device device) {
  if (node.lost()) return "is gone";
  if (!HasDevice(node, device)) return "has another kind of device";
  if (node.leaving) return "is leaving";
  if (node.record.drained()) return "is drained";
  if (!node.reachable() && node.seen) return "is not in touch";
  for (const Job* owner : node.owners) {
    if (owner != nullptr && owner != &job) return absl::StrCat("runs ", owner->id());
  }
  return "";
}

}  // namespace

std::optional<v1::ParallelSpec> LayoutThatFits(State& state, const Job& job, Purpose purpose) {
  return ChooseLayout(job, purpose, Capacity(FindHosts(state, job, purpose)));
}

std::optional<Placement> Place(State& state, const Job& job, Purpose purpose) {
  std::vector<Host> hosts = FindHosts(state, job, purpose);
  const std::optional<v1::ParallelSpec> layout = ChooseLayout(job, purpose, Capacity(hosts));
  if (!layout) return std::nullopt;
  Seating seating(std::move(hosts), *layout);
  seating.KeepSurvivors(job.generation());
  return Placement{.device = DeviceFor(state, job), .layout = *layout, .seats = seating.FillTheRest()};
}

std::string ExplainShortage(State& state, const Job& job) {
  constexpr int kMostDetails = 4;
  const v1::ParallelSpec& asked = job.record.spec().parallel();
  const v1::Device device = DeviceFor(state, job);
  const int needed = LeastData(asked) * asked.tensor() * asked.pipeline();
  std::string text = absl::StrCat("needs ", needed < WorldSize(asked) ? "at least " : "",
                                  Count(needed, device == v1::DEVICE_CUDA ? "GPU slot" : "CPU slot"), " and can have ",
                                  Capacity(FindHosts(state, job, Purpose::kRun)));
  int details = 0;
  for (const Link& link : job.record.broken_links()) {
    if (++details <= kMostDetails) absl::StrAppend(&text, "; node ", link.from(), " cannot reach node ", link.to());
  }
  for (const auto& [name, node] : state.nodes) {
    const std::string hindrance = Hindrance(node, job, device);
    if (!hindrance.empty() && ++details <= kMostDetails) absl::StrAppend(&text, "; node ", name, " ", hindrance);
  }
  if (details > kMostDetails) absl::StrAppend(&text, "; and ", details - kMostDetails, " more");
  return text;
}

bool SameLayout(const v1::ParallelSpec& a, const v1::ParallelSpec& b) {
  return a.SerializeAsString() == b.SerializeAsString();
}

}  // namespace muster::coordinator
