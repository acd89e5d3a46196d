#include "coordinator/core/rank_assignment.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "common/job/rank_place.h"

namespace muster::coordinator {
namespace {

// Hands out slots one tensor group at a time.
class RankAssigner {
 public:
  RankAssigner(std::vector<Host> hosts, const v1::ParallelSpec& layout)
      : hosts_(std::move(hosts)), layout_(layout), assignments_(WorldSize(layout)), host_of_(assignments_.size()) {
    for (Host& host : hosts_) by_name_[host.node->name()] = &host;
  }

  // Gives each new group the slots of an old one: that in the same place, else one of the same stage, else any.
  void KeepSurvivors(const GenerationRecord& old) {
    const int tensor = layout_.tensor();
    if (old.layout().tensor() != tensor) return;
    std::map<std::pair<int, int>, int> old_groups;
    for (int rank = 0; rank < old.seats_size(); ++rank) {
      const RankPlace place = PlaceOf(old.layout(), rank);
      if (Keeps(old.seats(rank))) old_groups[{place.stage, place.replica}] = rank - place.tp;
    }
    std::set<int> settled;
    for (int pass = 0; pass < 3; ++pass) {
      for (int first = 0; first < assignments_.size(); first += tensor) {
        if (settled.contains(first)) continue;
        const RankPlace place = PlaceOf(layout_, first);
        const auto match = pass == 0   ? old_groups.find({place.stage, place.replica})
                           : pass == 1 ? old_groups.lower_bound({place.stage, 0})
                                       : old_groups.begin();
        if (match == old_groups.end() || (pass == 1 && match->first.first != place.stage)) continue;
        for (int tp = 0; tp < tensor; ++tp) {
          const RankAssignment& assignment = old.seats(match->second + tp);
          if (!Keeps(assignment)) continue;
          Take(first + tp, *by_name_.at(assignment.node()), assignment.slot());
          assignments_[first + tp].set_kill_pid(assignment.kill_pid());
        }
        settled.insert(first);
        old_groups.erase(match);
      }
    }
  }

  std::vector<RankAssignment> FillTheRest() {
    const int stage_size = WorldSize(layout_) / layout_.pipeline();
    for (int stage_start = 0; stage_start < assignments_.size(); stage_start += stage_size) {
      rankings_.clear();
      for (Host& host : hosts_) host.ranks_of_stage = 0;
      for (int rank = stage_start; rank < stage_start + stage_size; ++rank) {
        if (host_of_[rank] != nullptr) ++host_of_[rank]->ranks_of_stage;
      }
      for (int first = stage_start; first < stage_start + stage_size; first += layout_.tensor()) FillGroup(first);
    }
    return std::move(assignments_);
  }

 private:
  // Lower is better.
  using Merit = std::tuple<bool, bool, size_t, int, int, Host*>;

  static Merit MeritOf(Host& host, size_t wanted) {
    const size_t left_out = wanted - std::min(wanted, host.slots.size());
    return {host.slots.empty(), host.quarantined, left_out, host.ranks_of_stage, host.ranks, &host};
  }

  // For `wanted` ranks of a group whose other ranks are on `mate`, if anywhere.
  Host& BestHost(size_t wanted, Host* mate) {
    const auto [ranking, is_new] = rankings_.try_emplace(wanted);
    if (is_new) {
      for (Host& host : hosts_) ranking->second.insert(MeritOf(host, wanted));
    }
    Host& best = *std::get<Host*>(*ranking->second.begin());
    return mate != nullptr && !mate->slots.empty() && mate->quarantined == best.quarantined ? *mate : best;
  }

  bool Keeps(const RankAssignment& assignment) const {
    const auto host = by_name_.find(assignment.node());
    return host != by_name_.end() && !(assignment.stateless() && host->second->quarantined);
  }

  void Take(int rank, Host& host, int slot) {
    for (auto& [wanted, ranking] : rankings_) ranking.erase(MeritOf(host, wanted));
    std::erase(host.slots, slot);
    ++host.ranks;
    ++host.ranks_of_stage;
    for (auto& [wanted, ranking] : rankings_) ranking.insert(MeritOf(host, wanted));
    host_of_[rank] = &host;
    assignments_[rank].set_node(host.node->name());
    assignments_[rank].set_slot(slot);
  }

  void FillGroup(int first) {
    std::vector<int> open;
    Host* mate = nullptr;
    for (int rank = first + layout_.tensor() - 1; rank >= first; --rank) {
      if (host_of_[rank] == nullptr) {
        open.push_back(rank);
      } else {
        mate = host_of_[rank];
      }
    }
    while (!open.empty()) {
      Host& host = BestHost(open.size(), mate);
      for (; !open.empty() && !host.slots.empty(); open.pop_back()) Take(open.back(), host, host.slots.back());
    }
  }

  std::vector<Host> hosts_;
  std::map<std::string, Host*> by_name_;
  const v1::ParallelSpec& layout_;
  std::vector<RankAssignment> assignments_;
  std::vector<Host*> host_of_;
  // By the number of slots wanted. They are kept in order, so that no group costs a look at every host.
  std::map<size_t, std::set<Merit>> rankings_;
};

// Scripts expect a node's ranks to be consecutive, as under torchrun. Rank 0 stays on its node.
void GroupByNode(std::vector<RankAssignment>& assignments) {
  std::map<std::string, size_t> places;
  for (const RankAssignment& assignment : assignments) places.try_emplace(assignment.node(), places.size());
  std::ranges::sort(assignments, {}, [&](const RankAssignment& assignment) {
    return std::pair(places.at(assignment.node()), assignment.slot());
  });
}

}  // namespace

std::string_view AddressHost(const Node& node) {
  std::string_view host = node.record.info().address();
  host = host.substr(0, host.rfind(':'));
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

std::vector<RankAssignment> AssignFreely(const Job& job, std::vector<Host> hosts, const v1::ParallelSpec& layout) {
  RankAssigner assigner(std::move(hosts), layout);
  assigner.KeepSurvivors(job.generation());
  std::vector<RankAssignment> assignments = assigner.FillTheRest();
  if (job.runs_command()) GroupByNode(assignments);
  return assignments;
}

std::vector<RankAssignment> AssignPinned(const Job& job, std::vector<Host> hosts) {
  // Several workers may share an address. A name comes before an address.
  std::map<std::string_view, std::vector<Host*>> named;
  for (Host& host : hosts) named[host.node->name()].push_back(&host);
  for (Host& host : hosts) named[AddressHost(*host.node)].push_back(&host);

  const auto& pins = job.record.spec().resources().pins();
  const auto& old = job.generation().seats();
  std::vector<RankAssignment> assignments(pins.size());
  const auto take = [&](int rank, const RankAssignment* had) {
    const v1::Pin& pin = pins[rank];
    for (Host* host : named[pin.host()]) {
      if (host->slots.empty() || (had != nullptr && had->node() != host->node->name())) continue;
      const int slot = pin.has_slot() ? pin.slot() : had != nullptr ? had->slot() : host->slots.back();
      if (std::erase(host->slots, slot) == 0) continue;
      assignments[rank].set_node(host->node->name());
      assignments[rank].set_slot(slot);
      if (had != nullptr) assignments[rank].set_kill_pid(had->kill_pid());
      return;
    }
  };
  // Those that have no choice of slot go first, and within each kind the survivors.
  for (const bool fixed : {true, false}) {
    for (int rank = 0; rank < std::min(pins.size(), old.size()); ++rank) {
      if (pins[rank].has_slot() == fixed) take(rank, &old[rank]);
    }
    for (int rank = 0; rank < pins.size(); ++rank) {
      if (pins[rank].has_slot() == fixed && assignments[rank].node().empty()) take(rank, nullptr);
    }
  }
  return assignments;
}

}  // namespace muster::coordinator
