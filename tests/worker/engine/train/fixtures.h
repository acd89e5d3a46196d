// Small models and rows with uneven sizes, and a way to use assertions inside forked ranks.
#pragma once

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <functional>
#include <map>
#include <numeric>
#include <ranges>
#include <string>
#include <vector>

#include "worker/engine/kernels/random.h"
#include "worker/engine/train/comparison.h"
#include "worker/engine/train/live_state.h"

namespace muster {

// Dropout is on, clipping is active, the rate decays, and the weights are large enough to make attention uneven.
inline TrainConfig SmallJob() {
  return {.model = {.layers = 3,
                    .hidden = 20,
                    .heads = 4,
                    .kv_heads = 2,
                    .head_dim = 6,
                    .ffn = 28,
                    .vocab = 53,
                    .max_positions = 13,
                    .dropout = 0.1,
                    .init_std = 0.15},
          .compute = {.seed = 11},
          .optimizer = {.weight_decay = 0.1, .clip_norm = 0.5, .lr = {.peak = 1e-3, .floor = 1e-4, .decay_steps = 10}},
          .batch = {.seq_len = 12, .global_batch = 11, .micro_batch = 2}};
}

inline MoeConfig SmallExperts() { return {.experts = 4, .top_k = 2, .ffn = 12}; }

// Rows as `make` gives them.
inline SampleSource RowsMadeBy(const std::function<Row(int64_t)>& make, std::optional<int64_t> size = {}) {
  const auto measure = [make](int64_t number) {
    const Row row = make(number);
    return RowSize{std::ssize(row.tokens), std::ranges::count_if(row.labels, [](int32_t id) { return id >= 0; })};
  };
  return {.size = size, .measure = measure, .read = make};
}

// Rows with different numbers of targets. With `documents` they differ in length, and some hold several.
inline SampleSource RandomRows(const TrainConfig& config, bool documents = false) {
  return RowsMadeBy(
      [=, longest = static_cast<uint64_t>(config.batch.seq_len), vocab = config.model.vocab](int64_t number) {
        const uint64_t targets = 1 + RandomBits(1, number) % longest;
        Row row;
        for (uint64_t i = 0; i < (documents ? std::min(longest, targets + number % 3) : longest); ++i) {
          const uint64_t key = RandomBits(number, i);
          row.tokens.push_back(static_cast<int32_t>(RandomBits(key, 2) % vocab));
          row.labels.push_back(i < targets ? static_cast<int32_t>(RandomBits(key, 3) % vocab) : -1);
          row.positions.push_back(i == 0 || (documents && RandomBits(key, 4) % 5 == 0) ? 0 : row.positions.back() + 1);
        }
        return row;
      });
}

// The given rows, as labels. Every input token is 0.
inline SampleSource RowsOfLabels(const std::vector<std::vector<int32_t>>& rows) {
  const auto make = [rows](int64_t number) {
    Row row{std::vector(rows[number].size(), 0), rows[number], std::vector(rows[number].size(), 0)};
    std::iota(row.positions.begin(), row.positions.end(), 0);
    return row;
  };
  return RowsMadeBy(make, std::ssize(rows));
}

// A failed assertion in any rank fails the test.
inline void OnRanks(int world_size, const std::function<void(const LocalRank&)>& body) {
  RunLocalRanks(world_size, {.timeout = std::chrono::seconds(200)}, [&](const LocalRank& local) {
    body(local);
    if (testing::Test::HasFailure()) throw std::runtime_error("an assertion failed");
  });
}

// Each rank gets a connected trainer with the seeded initial state.
inline void WithTrainers(const TrainConfig& config, const Layout& layout, const std::function<void(Trainer&)>& body) {
  OnRanks(layout.world_size(), [&](const LocalRank& local) {
    Trainer trainer(config, layout, local.rank);
    trainer.Allocate(local.device);
    local.connect(trainer.mesh());
    FillInitialState(trainer, nullptr);
    body(trainer);
    // No rank leaves while another still reads from it.
    trainer.mesh().world().Sum<int64_t>({0});
  });
}

inline StepResult TakeStep(Trainer& trainer, const SampleSource& rows) {
  trainer.ComputeGradients(rows);
  return trainer.Apply(trainer.AllReduceStep({}));
}

// The logical tensors, whole and in host memory, on every rank. `owned` is from Part::kOwned.
inline std::map<std::string, at::Tensor> Assemble(Trainer& trainer, const std::vector<LiveSlice>& owned,
                                                  bool with_moments) {
  std::map<std::string, at::Tensor> tensors;
  std::vector<LiveSlice> whole;
  std::vector<std::string> prefixes = with_moments ? trainer.optimizer().StatePrefixes() : std::vector<std::string>();
  prefixes.emplace_back();
  for (const Parameter& parameter : trainer.logical_parameters()) {
    for (const std::string& prefix : prefixes) {
      const std::string name = prefix + parameter.slice.name;
      tensors[name] = at::zeros(parameter.slice.shape);
      whole.push_back({WholeTensor(name, parameter.slice.shape), tensors[name].view(-1)});
    }
  }
  CopyPieces(FillPlan(SlicesOf(whole)).Take(SlicesOf(owned)), owned, whole, trainer.mesh());
  for (const auto& [name, tensor] : tensors) trainer.mesh().world().AllReduce(tensor).Wait();
  return tensors;
}

inline std::map<std::string, at::Tensor> WholeState(Trainer& trainer) {
  return Assemble(trainer, trainer.State(Trainer::Part::kOwned), /*with_moments=*/true);
}

inline std::map<std::string, at::Tensor> WholeGradients(Trainer& trainer) {
  return Assemble(trainer, trainer.Gradients(Trainer::Part::kOwned), /*with_moments=*/false);
}

// Sets whatever part of each of `whole` the slices hold.
inline void Overwrite(Trainer& trainer, const std::vector<LiveSlice>& slices,
                      const std::map<std::string, at::Tensor>& whole) {
  std::vector<LiveSlice> given;
  for (const auto& [name, tensor] : whole) given.push_back({WholeTensor(name, tensor.sizes().vec()), tensor.flatten()});
  CopyPieces(FillPlan(SlicesOf(slices)).Take(SlicesOf(given)), given, slices, trainer.mesh());
}

inline void SetState(Trainer& trainer, const std::map<std::string, at::Tensor>& whole) {
  Overwrite(trainer, trainer.State(Trainer::Part::kHeld), whole);
  trainer.StateChanged();
}

// Of `values` from `factor` times `reference`. Plain loops, because ATen's threads would not survive the next fork.
inline double LargestDifference(const at::Tensor& values, const at::Tensor& reference, double factor) {
  double largest = 0;
  for (int64_t i = 0; i < values.numel(); ++i) {
    const double difference = values.const_data_ptr<float>()[i] - factor * reference.const_data_ptr<float>()[i];
    largest = std::max(largest, std::isnan(difference) ? 1 : std::abs(difference));
  }
  return largest;
}

// Against `experiment` in one process.
inline testing::AssertionResult Matches(const Trace& trace, const Experiment& experiment) {
  const Comparison comparison = Compare(trace, RunExperiment(experiment, Layout()), experiment);
  const auto worst =
      std::ranges::max(comparison.gradients, {}, [](const auto& one) { return one.difference / one.allowed; });
  return testing::AssertionResult(comparison.matches)
         << "loss differs by " << comparison.largest_loss_difference << ", the norm by "
         << comparison.largest_norm_difference << ", and " << worst.name << " by " << worst.difference / worst.allowed
         << " of what is allowed";
}

}  // namespace muster
