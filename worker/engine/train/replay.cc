#include "worker/engine/train/replay.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace muster {
namespace {

// Outweighs all cases in which three logs differ, as they do where one of them was handed a wrong sum.
constexpr int64_t kOutvoted = int64_t{1} << 32;

// What some rank logged as it did this rank's work.
struct Witness {
  int rank = 0;
  std::vector<int64_t> log;
};

class Replay {
 public:
  Replay(Trainer& trainer, const SampleSource& source) : trainer_(trainer), source_(source), mesh_(trainer.mesh()) {}

  at::Tensor Compute(int rotation) {
    mesh_.audit().Start();
    trainer_.ComputeGradients(source_, rotation);
    return mesh_.world().ToHost(mesh_.audit().Stop());
  }

  // Sends a log to the rank whose work it is of, and gets that of this rank's.
  Witness HandIn(const at::Tensor& log, int rotation, int64_t own_size) {
    std::vector<int64_t> sent(mesh_.world().size()), received(sent.size());
    sent[RankAfter(rotation)] = log.numel();
    received[RankAfter(-rotation)] = own_size;
    const at::Tensor own = mesh_.world().AllToAll(log, sent, received).Wait();
    return {RankAfter(-rotation), {own.const_data_ptr<int64_t>(), own.const_data_ptr<int64_t>() + own.numel()}};
  }

 private:
  int RankAfter(int rotation) const {
    const Layout& layout = mesh_.layout();
    const int dp = (mesh_.dp() + rotation + layout.data) % layout.data;
    return mesh_.rank() + (dp - mesh_.dp()) * layout.StrideOf(Axis::kData);
  }

  Trainer& trainer_;
  const SampleSource& source_;
  Mesh& mesh_;
};

// Whether two logs first differ in what the rank gave, and not in what it had got.
bool GaveOtherBits(const Witness& one, const Witness& other) {
  const auto first = std::ranges::mismatch(one.log, other.log).in1;
  return first != one.log.end() && (*first & 1) == static_cast<int>(Audit::Way::kGave);
}

// For each rank, the evidence against it.
std::vector<int64_t> Accuse(const Witness& replay, const Witness& own, const Witness& third, int ranks) {
  std::vector<int64_t> evidence(ranks);
  const auto accuse = [&](const Witness& one, const Witness& other, int64_t weight) {
    if (GaveOtherBits(one, other)) evidence[one.rank] += weight;
  };
  if (third.log == own.log) {
    accuse(replay, own, kOutvoted);
  } else if (replay.log == own.log) {
    accuse(third, own, kOutvoted);
  } else if (third.log == replay.log || third.rank == own.rank) {
    accuse(own, third, kOutvoted);
  } else {
    accuse(own, replay, 1);
    accuse(replay, own, 1);
  }
  return evidence;
}

}  // namespace

std::optional<Corruption> ComputeGradientsTwice(Trainer& trainer, const SampleSource& source, bool swaps) {
  const Layout& layout = trainer.mesh().layout();
  Group& world = trainer.mesh().world();
  // The ranks that share out the experts swap as one. Those half-way round are the likeliest to be on another node.
  const int together = std::lcm(layout.expert, layout.context) / layout.context;
  const int places = swaps ? layout.data / together : 1;
  const int first_rotation = places / 2 * together, second_rotation = (places / 2 + 1) % places * together;
  Replay replay(trainer, source);
  const at::Tensor of_another = replay.Compute(first_rotation);
  const at::Tensor log = replay.Compute(0);
  const Witness own{world.index(), {log.const_data_ptr<int64_t>(), log.const_data_ptr<int64_t>() + log.numel()}};
  const Witness again = replay.HandIn(of_another, first_rotation, log.numel());
  if (world.Sum<int64_t>({again.log == own.log ? 0 : 1})[0] == 0) return std::nullopt;

  const Witness third = replay.HandIn(replay.Compute(second_rotation), second_rotation, log.numel());
  std::vector<int64_t> evidence = world.Sum(Accuse(again, own, third, world.size()));
  if (std::ranges::max(evidence) >= kOutvoted) {
    for (int64_t& against : evidence) against /= kOutvoted;
  }
  return Corruption{
      .message = c10::str("step ", trainer.counters().step + 1, " gave other bits when it was computed again"),
      .suspects = RanksAboveZero(evidence)};
}

}  // namespace muster
