#include "worker/engine/runtime/replicas.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>

#include "common/base/fault_point.h"
#include "worker/engine/kernels/random.h"
#include "worker/engine/weights/open_weights.h"

namespace muster {
namespace {

int64_t HashOfSlices(const std::vector<LiveSlice>& slices) {
  uint64_t hash = 0;
  for (const LiveSlice& live : slices) {
    const Slice& slice = live.slice;
    hash = RandomKey(hash, slice.name + ToBytes(slice.box_start) + ToBytes(slice.box_size));
    hash = RandomBits(RandomBits(hash, slice.flat_start), slice.flat_size);
  }
  return static_cast<int64_t>(hash);
}

// More would only share the receiver's own link.
constexpr size_t kMostDonors = 4;

// A range of one of a donor's slices.
struct Request {
  int64_t slice = 0;
  int64_t start = 0;
  int64_t size = 0;
};

}  // namespace

std::vector<Holding> GatherHoldings(Group& world, const RankState& state, const std::vector<LiveSlice>& needs) {
  Holding own;
  if (state.generation > 0) {
    own = {.generation = state.generation,
           .step = state.scalars.step(),
           .history = state.scalars.history(),
           .awaits_reduction = state.trainer->awaits_reduction() ? 1 : 0,
           .has_last_reduction = state.trainer->last_reduction() ? 1 : 0,
           .held_slices = HashOfSlices(state.trainer->State(Trainer::Part::kHeld))};
  }
  own.needed_slices = HashOfSlices(needs);
  return FromBytes<Holding>(GatherBytes(world, ToBytes(std::vector{own})));
}

bool FinishInterruptedStep(Group& world, const std::vector<Holding>& holdings, RankState& state) {
  const auto witness = std::ranges::max_element(holdings, {}, [](const Holding& holding) {
    return std::tuple(holding.has_last_reduction, holding.generation, holding.step);
  });
  const auto missed = [&](const Holding& holding) {
    return holding.awaits_reduction != 0 && holding.generation == witness->generation &&
           holding.step + 1 == witness->step;
  };
  if (witness->has_last_reduction == 0 || std::ranges::none_of(holdings, missed)) return false;
  const int root = static_cast<int>(witness - holdings.begin());
  const std::string sums =
      BroadcastBytes(world, world.index() == root ? ToBytes(state.trainer->last_reduction()->sums) : "", root);
  // Confirms that no abort spoiled the broadcast.
  world.Sum<int64_t>({0});
  if (missed(holdings[world.index()])) state.Apply({.sums = FromBytes<double>(sums)});
  return true;
}

ReplicaTransfer::ReplicaTransfer(Group& world, const std::vector<Holding>& holdings, int64_t step, int64_t history,
                                 const RankState& state)
    : world_(world) {
  if (holdings[world.index()].IsAt(step, history)) held_ = state.trainer->State(Trainer::Part::kHeld);
  // Ranks that hold the same slices take turns to serve those in need, a few at a time.
  std::vector<int> twins;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (holdings[rank].IsAt(step, history) && holdings[rank].held_slices == holdings[world.index()].held_slices) {
      twins.push_back(rank);
    }
  }
  const size_t donors = std::min(twins.size(), kMostDonors);
  v1::Snapshot description;
  std::vector<std::string> outgoing(world.size());
  for (int rank = 0; rank < world.size() && !held_.empty(); ++rank) {
    const Holding& other = holdings[rank];
    const bool lacks = !other.IsAt(step, history) || other.held_slices != other.needed_slices;
    const size_t turn = (std::ranges::find(twins, world.index()) - twins.begin() + rank) % twins.size();
    if (!lacks || rank == world.index() || turn >= donors) continue;
    // The slices that fall to the other donors are offered as empty.
    description.Clear();
    for (size_t index = 0; index < held_.size(); ++index) {
      const Slice& slice = held_[index].slice;
      *description.add_slices() = ToProto(index % donors == turn ? slice : SubSlice(slice, 0, 0));
    }
    outgoing[rank] = description.SerializeAsString();
  }
  const std::vector<std::string> incoming = ExchangeBytes(world, outgoing);
  for (int rank = 0; rank < world.size(); ++rank) {
    if (incoming[rank].empty()) continue;
    TORCH_CHECK(description.ParseFromString(incoming[rank]), "rank ", rank, " sent a broken list of slices");
    for (const v1::Slice& slice : description.slices()) offers_[rank].push_back(FromProto(slice));
  }
}

void ReplicaTransfer::Plan(FillPlan& plan) {
  for (const auto& [donor, slices] : offers_) pieces_[donor] = plan.Take(slices);
}

void ReplicaTransfer::Receive(int donor, const std::vector<LiveSlice>& needs, std::vector<Pending>& transfers) {
  for (const Piece& piece : pieces_[donor]) {
    const at::Tensor& data = needs[piece.need].data;
    if (piece.runs.size() == 1) {
      transfers.push_back(world_.Receive(data.narrow(0, piece.runs[0].to, piece.size), donor));
      continue;
    }
    const at::Tensor range = world_.Receive(data.new_empty({piece.size}), donor).Wait();
    for (const auto& [from, to, size] : piece.runs) data.narrow(0, to, size).copy_(range.narrow(0, from, size));
  }
}

void ReplicaTransfer::Run(const std::vector<LiveSlice>& needs, const std::function<void(bool)>& meanwhile) {
  std::vector<std::string> outgoing(world_.size());
  for (const auto& [donor, pieces] : pieces_) {
    std::vector<Request> requests;
    for (const Piece& piece : pieces) requests.push_back({static_cast<int64_t>(piece.held), piece.start, piece.size});
    outgoing[donor] = ToBytes(requests);
  }
  const std::vector<std::string> incoming = ExchangeBytes(world_, outgoing);

  // By donor and then by receiver: one order for all ranks, which NCCL needs.
  std::vector<Pending> transfers;
  for (int donor = 0; donor < world_.size(); ++donor) {
    if (pieces_.contains(donor)) Receive(donor, needs, transfers);
    if (donor != world_.index()) continue;
    for (int receiver = 0; receiver < world_.size(); ++receiver) {
      for (const auto& [slice, start, size] : FromBytes<Request>(incoming[receiver])) {
        transfers.push_back(world_.Send(held_.at(slice).data.narrow(0, start, size), receiver));
      }
    }
  }
  FaultPoint("restore");
  meanwhile(std::ranges::any_of(incoming, [](const std::string& requests) { return !requests.empty(); }));
  for (Pending& transfer : transfers) transfer.Wait();
}

}  // namespace muster
