// The engine's part of `muster plan --calibrate`. It times a small model of the job's shape, and finds the speeds with
// which the planner's formulas give those times.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "common/formats/lora_targets.h"
#include "common/job/check.h"
#include "common/job/plan/estimate.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/kernels/memory.h"
#include "worker/engine/kernels/random.h"
#include "worker/engine/runtime/job_config.h"
#include "worker/engine/tools/tool.h"
#include "worker/engine/train/live_state.h"
#include "worker/engine/train/local_ranks.h"

namespace muster {
namespace {

constexpr int kRounds = 5;
constexpr int64_t kLargeMessageBytes = 8 << 20, kSmallMessageBytes = 4 << 10;
constexpr int kMessagesARound = 8;

// The medians of these are found.
enum Timing { kFewRows, kMoreRows, kUpdate, kMuonUpdate, kTensorRanks, kLargeMessage, kSmallMessage, kTimings };

// Keeps the shares of the head, of attention and of experts as far as it can.
v1::JobSpec SmallTwin(v1::JobSpec spec, bool gpu) {
  const double most_flops = gpu ? 4e13 : 1e11, most_parameters = gpu ? 1e9 : 1.3e8;
  SettlePrecision(&spec, PrecisionOn(spec, gpu));
  spec.clear_dpo();
  spec.mutable_train()->clear_batch_ramp();
  spec.mutable_train()->set_recompute(v1::RECOMPUTE_NONE);
  v1::ModelSpec& model = *spec.mutable_model();
  model.clear_freeze();
  if (spec.has_lora()) spec.mutable_lora()->set_new_tokens_from(0);
  const auto half = [](int size, int least = 1) { return size % 2 == 0 && size / 2 >= least ? size / 2 : size; };
  for (int round = 0; round < 64; ++round) {
    const ModelDescription description(ToArchitecture(model));
    const int length = spec.data().seq_len(), rows = spec.train().micro_batch();
    const bool too_large = description.CountParameters() > most_parameters;
    if (!too_large && description.FlopsPerToken(length) * length * rows <= most_flops) break;
    if (model.layers() > 2) {
      const int layers = (model.layers() + 1) / 2;
      model.set_vocab(std::max(256, static_cast<int>(int64_t{model.vocab()} * layers / model.layers())));
      if (model.has_moe()) model.mutable_moe()->set_dense_layers(model.moe().dense_layers() * layers / model.layers());
      model.set_layers(layers);
    } else if (!too_large && rows > 1) {
      spec.mutable_train()->set_micro_batch(rows / 2);
    } else if (!too_large && length > (gpu ? 8192 : 512)) {
      spec.mutable_data()->set_seq_len(length / 2);
    } else {
      model.set_hidden(half(model.hidden()));
      model.set_ffn(half(model.ffn()));
      if (model.has_moe()) model.mutable_moe()->set_ffn(half(model.moe().ffn()));
      const int sharing = model.heads() / model.kv_heads();
      model.set_kv_heads((model.kv_heads() + 1) / 2);
      model.set_heads(model.kv_heads() * sharing);
    }
  }
  return spec;
}

SampleSource RandomTokens(const TrainConfig& config) {
  const int64_t length = config.batch.seq_len;
  const auto read = [length, vocab = static_cast<uint64_t>(config.model.vocab)](int64_t number) {
    Row row;
    for (int32_t i = 0; i < length; ++i) {
      row.tokens.push_back(static_cast<int32_t>(RandomBits(number, i) % vocab));
      row.labels.push_back(static_cast<int32_t>(RandomBits(number, i + 1) % vocab));
      row.positions.push_back(i);
    }
    return row;
  };
  return {.measure = [length](int64_t /*row*/) { return RowSize{length, length}; }, .read = read};
}

// Two micro-batches a step.
v1::JobSpec WithRows(v1::JobSpec spec, int rows, v1::OptimizerType optimizer = v1::OPTIMIZER_TYPE_ADAMW) {
  spec.mutable_train()->set_micro_batch(rows);
  spec.mutable_train()->set_global_batch(2 * rows);
  spec.mutable_optimizer()->set_type(optimizer);
  return spec;
}

bool SplitsInTwo(const v1::ModelSpec& model) {
  return model.heads() % 2 == 0 && (model.kv_heads() % 2 == 0 || model.kv_heads() == 1) && model.ffn() % 2 == 0 &&
         model.moe().ffn() % 2 == 0;
}

// The timings take turns, so that all see the machine in the same moods.
void TimeOnRank(const v1::JobSpec& twin, int ranks, const LocalRank& local, const at::Tensor& seconds) {
  KeepFreedMemory();
  at::set_num_threads(twin.resources().threads_per_rank());
  Mesh mesh({.data = ranks}, local.rank);
  local.connect(mesh);
  std::deque<Trainer> trainers;
  std::vector<std::pair<Timing, std::function<void()>>> turns;
  const auto add_trainer = [&](const v1::JobSpec& spec, Timing gradients, Timing update, const Layout& layout = {}) {
    Trainer& trainer = trainers.emplace_back(ToTrainConfig(spec, 1), layout, local.rank % layout.world_size());
    trainer.Allocate(local.device);
    local.connect(trainer.mesh());
    FillInitialState(trainer, nullptr);
    turns.emplace_back(gradients, [&trainer] { trainer.ComputeGradients(RandomTokens(trainer.config())); });
    turns.emplace_back(update, [&trainer] { trainer.Apply(trainer.AllReduceStep({})); });
  };
  const int rows = twin.train().micro_batch();
  add_trainer(WithRows(twin, rows), kFewRows, kUpdate);
  add_trainer(WithRows(twin, 2 * rows, twin.optimizer().type()), kMoreRows, kMuonUpdate);
  if (ranks > 1 && SplitsInTwo(twin.model())) add_trainer(WithRows(twin, rows), kTensorRanks, kTimings, {.tensor = 2});
  for (const auto& [timing, bytes] :
       {std::pair{kLargeMessage, kLargeMessageBytes}, {kSmallMessage, kSmallMessageBytes}}) {
    turns.emplace_back(timing, [&mesh, message = at::zeros({bytes / 4}, local.device)] {
      for (int i = 0; i < kMessagesARound; ++i) mesh.world().AllReduceInOrder(message).Wait();
    });
  }
  for (int round = -1; round < kRounds; ++round) {
    for (const auto& [timing, work] : turns) {
      const auto start = std::chrono::steady_clock::now();
      work();
      mesh.world().Sum(at::zeros({1}, at::TensorOptions(local.device).dtype(at::kLong)));
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      if (local.rank == 0 && round >= 0 && timing != kTimings) seconds[timing][round] = taken.count();
    }
  }
}

double SecondsOf(const v1::JobSpec& spec, int tensor, const Hardware& hardware, double StepCosts::* part) {
  v1::Plan::Layout layout;
  *layout.mutable_parallel() = SingleRankLayout();
  layout.mutable_parallel()->set_tensor(tensor);
  layout.set_micro_batch(spec.train().micro_batch());
  layout.set_recompute(v1::RECOMPUTE_NONE);
  return Estimator(spec, hardware).Estimate(&layout).*part;
}

}  // namespace

v1::Speeds Calibrate(const v1::CalibrateRequest& request) {
  const v1::JobSpec twin = SmallTwin(request.spec(), request.gpu());
  const int ranks = request.pairs() ? 2 : 1;
  const at::Tensor seconds = SharedZeros({kTimings, kRounds}, at::kDouble);
  RunLocalRanks(ranks, {.use_gpus = request.gpu()},
                [&](const LocalRank& local) { TimeOnRank(twin, ranks, local, seconds); });
  const auto timed = [&](Timing timing) { return seconds[timing].median().item<double>(); };

  Hardware hardware{.slots_per_node = 2, .gpu = request.gpu()};
  v1::Speeds& speeds = hardware.speeds.emplace(NominalSpeeds(twin, request.gpu()));
  const int rows = twin.train().micro_batch();
  const v1::JobSpec few = WithRows(twin, rows), muon = WithRows(twin, rows, v1::OPTIMIZER_TYPE_MUON);
  const double tokens = 1.0 * rows * twin.data().seq_len(), growth = timed(kMoreRows) / timed(kFewRows);
  speeds.set_half_speed_tokens(std::clamp(tokens * (2 - growth) / std::max(growth - 1, 0.1), 0.0, tokens));
  speeds.set_flops(speeds.flops() * SecondsOf(few, 1, hardware, &StepCosts::passes) / timed(kFewRows));
  speeds.set_updates(speeds.updates() * SecondsOf(few, 1, hardware, &StepCosts::update) / timed(kUpdate));
  if (!request.gpu()) speeds.set_offloaded_updates(speeds.updates());
  if (twin.optimizer().type() == v1::OPTIMIZER_TYPE_MUON) {
    const double nominal = SecondsOf(muon, 1, hardware, &StepCosts::orthogonalizing);
    speeds.set_orthogonalizing_flops(speeds.orthogonalizing_flops() * nominal /
                                     std::max(timed(kMuonUpdate) - timed(kUpdate), timed(kMuonUpdate) / 10));
  }
  if (ranks == 1) return speeds;
  // Each is two collectives, in each of which a rank sends half.
  speeds.set_latency(timed(kSmallMessage) / kMessagesARound / 2);
  speeds.set_within_node(1.0 * kLargeMessageBytes * kMessagesARound / timed(kLargeMessage));
  speeds.set_between_nodes(std::min(speeds.between_nodes(), speeds.within_node()));
  if (timed(kTensorRanks) == 0) return speeds;
  speeds.set_lockstep(1);
  const double computing = timed(kTensorRanks) - SecondsOf(few, 2, hardware, &StepCosts::traffic);
  speeds.set_lockstep(std::max(1.0, computing / SecondsOf(few, 2, hardware, &StepCosts::passes)));
  return speeds;
}

}  // namespace muster
