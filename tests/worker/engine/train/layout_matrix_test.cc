// A seeded set of layouts that holds every pair of options which can occur together, each against one process.

#include <array>
#include <numeric>
#include <set>
#include <tuple>

#include "tests/worker/engine/train/tuning.h"
#include "worker/engine/device/accelerator.h"

namespace muster {
namespace {

enum Option {
  kData,
  kTensor,
  kPipeline,
  kContext,
  kExpert,
  kZero,
  kSmallZeroGroup,
  kOffload,
  kSequence,
  kReplicatedEmbedding,
  kSchedule,
  kStagesByHand,
  kPieces,
  kRecompute,
  kPrecision,
  kLowSoftmax,
  kOptimizer,
  kDecay,
  kModel,
  kDocuments,
  kOptions
};

// For each option, which of its values.
using Choice = std::array<int, kOptions>;
constexpr Choice kValueCounts = {4, 3, 3, 2, 2, 4, 2, 2, 2, 2, 4, 2, 2, 3, 3, 2, 4, 4, 5, 2};
enum Model { kGrouped, kOneKvHeadTied, kPanGu, kSigmoidExperts, kSoftmaxExperts };

Layout LayoutOf(const Choice& choice) {
  Layout layout{.data = choice[kData] + 1,
                .tensor = 1 << choice[kTensor],
                .pipeline = choice[kPipeline] + 1,
                .expert = choice[kExpert] + 1,
                .zero = choice[kZero],
                .zero_group = 2 * choice[kSmallZeroGroup],
                .offload = choice[kOffload] != 0,
                .sequence = choice[kSequence] != 0,
                .replicate_embedding = choice[kReplicatedEmbedding] != 0,
                .schedule = static_cast<ScheduleKind>(choice[kSchedule]),
                .micro_batch_pieces = choice[kPieces] + 1,
                .context = choice[kContext] + 1};
  if (layout.schedule == ScheduleKind::kInterleaved) layout.virtual_stages = 2;
  if (choice[kStagesByHand] != 0) {
    // The last stage has the head alone.
    layout.stage_layers.assign(layout.stages(), 1);
    layout.stage_layers.back() = 0;
    layout.stage_layers.front() += 7 - (layout.stages() - 1);
  }
  return layout;
}

// An option counts only where it does something.
bool IsValid(const Choice& choice) {
  const Layout layout = LayoutOf(choice);
  const auto needs = [&](Option option, bool condition) { return choice[option] == 0 || condition; };
  return layout.world_size() <= 8 && needs(kZero, layout.replicas().count > 1) &&
         needs(kSmallZeroGroup, layout.zero > 0 && layout.data == 4) &&
         needs(kExpert, layout.replicas().count % 2 == 0 && choice[kModel] >= kSigmoidExperts) &&
         needs(kSequence, layout.tensor > 1) && needs(kReplicatedEmbedding, layout.tensor > 1) &&
         needs(kStagesByHand, layout.pipeline > 1) && needs(kLowSoftmax, choice[kPrecision] != 0) &&
         (layout.pipeline > 1 || layout.virtual_stages == 1);
}

Architecture ModelOf(const Choice& choice) {
  Architecture model = SmallJob().model;
  model.layers = 7;
  if (choice[kModel] == kOneKvHeadTied) {
    model.kv_heads = 1;
    model.qk_norm = model.tie_embeddings = model.qkv_bias = true;
  } else if (choice[kModel] == kPanGu) {
    model.kv_heads = model.heads;
    model.norm = NormKind::kLayer;
    model.activation = ActivationKind::kFastGelu;
    model.attention_dropout = 0.1;
    model.learned_positions = model.top_query = model.tie_embeddings = true;
    model.qkv_bias = model.attention_out_bias = model.mlp_bias = true;
    model.final_norm_before_top_query = choice[kDocuments] != 0;
  } else if (choice[kModel] == kSigmoidExperts) {
    model.moe = SmallExperts();
    model.moe.sigmoid = model.moe.selection_bias = true;
    model.moe.shared_experts = model.moe.dense_layers = 1;
  } else if (choice[kModel] == kSoftmaxExperts) {
    model.moe = SmallExperts();
    model.moe.capacity_factor = 1.1;
    model.moe.balance_loss_weight = 0.05;
  }
  // Rounding to 16 bits can tip a close choice of expert, which no tolerance covers. There every token takes them all.
  if (choice[kPrecision] != 0) model.moe.top_k = model.moe.experts;
  return model;
}

Experiment ExperimentOf(const Choice& choice) {
  TrainConfig config = SmallJob();
  config.model = ModelOf(choice);
  config.compute.recompute = static_cast<RecomputeMode>(choice[kRecompute]);
  config.compute.type = std::array{at::kFloat, at::kBFloat16, at::kHalf}[choice[kPrecision]];
  config.compute.softmax_in_compute_type = choice[kLowSoftmax] != 0;
  if (config.compute.type == at::kHalf) config.optimizer.scaling = {.initial = 1024, .factor = 2, .window = 2};
  config.optimizer.bias_correction = choice[kOptimizer] != 1;
  config.optimizer.type = std::array{"adamw", "adamw", "lamb", "muon"}[choice[kOptimizer]];
  config.optimizer.lr.decay = static_cast<LrSchedule::Decay>(choice[kDecay]);
  // The other keys of a recipe come with its decay.
  if (config.optimizer.lr.decay == LrSchedule::Decay::kWsd) {
    config.optimizer.lr.cooldown_steps = 9;
    config.z_weight = 0.01;
    config.model.moe.bias_update_rate = config.model.moe.selection_bias ? 0.01 : 0;
  }
  return {.config = config, .rows = RandomRows(config, choice[kDocuments] != 0)};
}

using Pair = std::tuple<int, int, int, int>;

std::vector<Pair> PairsOf(const Choice& choice) {
  std::vector<Pair> pairs;
  for (int a = 0; a < kOptions; ++a) {
    for (int b = 0; b < a; ++b) pairs.emplace_back(a, choice[a], b, choice[b]);
  }
  return pairs;
}

const std::vector<Choice>& Candidates() {
  static const std::vector<Choice> candidates = [] {
    std::vector<Choice> valid;
    for (uint64_t draw = 0; valid.size() < 6000; ++draw) {
      Choice choice;
      for (int option = 0; option < kOptions; ++option) {
        choice[option] = static_cast<int>(RandomBits(Mix(draw), option) % kValueCounts[option]);
      }
      if (IsValid(choice)) valid.push_back(choice);
    }
    return valid;
  }();
  return candidates;
}

size_t IndexOf(const Pair& pair) {
  const auto [a, value_a, b, value_b] = pair;
  return ((a * 5 + value_a) * kOptions + b) * 5 + value_b;
}

// Takes the candidate with the most new pairs, until there are none and the matrix has at least 40 layouts.
const std::vector<Choice>& Matrix() {
  static const std::vector<Choice> matrix = [] {
    std::vector<std::vector<size_t>> fresh;
    for (const Choice& choice : Candidates()) {
      fresh.emplace_back();
      for (const Pair& pair : PairsOf(choice)) fresh.back().push_back(IndexOf(pair));
    }
    std::vector<Choice> chosen;
    std::vector<char> covered(25 * kOptions * kOptions);
    while (true) {
      const auto best = std::ranges::max_element(fresh, {}, &std::vector<size_t>::size);
      if (best->empty()) break;
      chosen.push_back(Candidates()[best - fresh.begin()]);
      for (const size_t pair : *best) covered[pair] = 1;
      for (auto& pairs : fresh) std::erase_if(pairs, [&](size_t pair) { return covered[pair] != 0; });
    }
    // Tensor ranks add the most rounding in 16 bits, so those layouts run in fp32 too, where no fault can hide in it.
    for (Choice twin : std::vector(chosen)) {
      if (twin[kPrecision] == 0 || twin[kTensor] == 0) continue;
      twin[kPrecision] = twin[kLowSoftmax] = 0;
      chosen.push_back(twin);
    }
    for (auto next = Candidates().begin(); chosen.size() < 48; ++next) {
      if ((*next)[kPrecision] == 0 && LayoutOf(*next).world_size() > 2) chosen.push_back(*next);
    }
    return chosen;
  }();
  return matrix;
}

std::string Describe(const Choice& choice) { return "the layout with the options " + c10::Join(",", choice); }

// Whether any values of the options that constrain each other make the pair valid.
bool CanOccur(const Pair& pair) {
  const auto [a, value_a, b, value_b] = pair;
  for (int code = 0; code < 4 * 3 * 3 * 2 * 2; ++code) {
    Choice choice{code % 4, code / 4 % 3, code / 12 % 3, code / 36 % 2};
    choice[kZero] = code / 72;
    choice[kModel] = kSigmoidExperts;
    choice[kPrecision] = 1;
    choice[a] = value_a;
    choice[b] = value_b;
    if (IsValid(choice)) return true;
  }
  return false;
}

TEST(LayoutMatrixTest, HoldsEveryPairOfOptionsThatCanOccur) {
  std::set<Pair> covered;
  for (const Choice& choice : Matrix()) {
    for (const Pair& pair : PairsOf(choice)) covered.insert(pair);
  }
  for (int a = 0; a < kOptions; ++a) {
    for (int b = 0; b < a; ++b) {
      for (int code = 0; code < kValueCounts[a] * kValueCounts[b]; ++code) {
        const Pair pair{a, code % kValueCounts[a], b, code / kValueCounts[a]};
        EXPECT_EQ(covered.contains(pair), CanOccur(pair)) << testing::PrintToString(pair);
      }
    }
  }
  EXPECT_GE(Matrix().size(), 40);
  RecordProperty("layouts", static_cast<int>(Matrix().size()));
}

TEST(LayoutMatrixTest, EveryLayoutMatchesOneProcess) {
  for (const Choice& choice : Matrix()) {
    SCOPED_TRACE(Describe(choice));
    Experiment experiment = ExperimentOf(choice);
    // A GPU rounds in more places, and differently in each layout. After two updates the 16-bit norm of these tiny
    // models is up to 2% from the fp32 one, even in one process, so there only the first step can be compared.
    if (CountGpus() > 0 && experiment.config.compute.type != at::kFloat) experiment.steps = 1;
    const Trace trace = RunExperiment(experiment, LayoutOf(choice));
    // The reference also takes the whole batch at once, and recomputes nothing.
    experiment.config.compute.recompute = RecomputeMode::kNone;
    experiment.config.batch.micro_batch = experiment.config.batch.global_batch;
    ASSERT_GT(trace.steps.back().grad_norm, experiment.config.optimizer.clip_norm);
    EXPECT_TRUE(Matches(trace, experiment));
  }
}

// A quarter of the layouts, or with MUSTER_WHOLE_MATRIX all of them.
TEST(LayoutMatrixTest, LoraFrozenWeightsAndDpoMatchOneProcess) {
  const size_t stride = std::getenv("MUSTER_WHOLE_MATRIX") != nullptr ? 1 : 4;
  for (size_t i = 0; i < Matrix().size(); i += stride) {
    SCOPED_TRACE(Describe(Matrix()[i]));
    Experiment experiment = ExperimentOf(Matrix()[i]);
    experiment.steps = experiment.config.compute.type == at::kFloat ? 2 : 1;
    if (i % 3 != 0) UseLora(experiment);
    if (i % 3 != 1) experiment.config.model.tuning.freeze = {"embedding.*", "positions.*", "layers.[0-3].*", "*.up.*"};
    if (i % 5 < 2) UseDpo(experiment);
    // Jobs are refused these.
    if (i % 3 != 0) experiment.config.model.moe.bias_update_rate = 0;
    if (i % 5 < 2) experiment.config.z_weight = 0;
    const Trace trace = RunExperiment(experiment, LayoutOf(Matrix()[i]));
    experiment.config.compute.recompute = RecomputeMode::kNone;
    experiment.config.batch.micro_batch = experiment.config.batch.global_batch;
    EXPECT_TRUE(Matches(trace, experiment));
  }
}

TEST(LayoutMatrixTest, KeepingGatheredWeightsSparesGathersAndChangesNoBit) {
  struct Outcome {
    uint64_t digest;
    int64_t operations;
  };
  const at::Tensor memory = SharedZeros({3 * sizeof(Outcome)}, at::kByte);
  const std::span outcomes(static_cast<Outcome*>(memory.data_ptr()), 3);
  for (int i = 0; i < 3; ++i) {
    const Layout layout{.data = 2, .zero = 3, .keep_gathered = std::array{0, 5000, 1 << 20}[i]};
    WithTrainers(SmallJob(), layout, [&](Trainer& trainer) {
      trainer.mesh().timeline().StartRecording();
      for (int step = 0; step < 2; ++step) TakeStep(trainer, RandomRows(SmallJob()));
      const auto spans = trainer.mesh().timeline().StopRecording();
      outcomes[i] = {WeightsDigest(trainer),
                     std::ranges::count(spans, Activity::kCommunication, &Timeline::Span::activity)};
    });
    EXPECT_EQ(outcomes[i].digest, outcomes[0].digest);
    EXPECT_TRUE(i == 0 || outcomes[i].operations < outcomes[i - 1].operations);
  }
}

TEST(LayoutMatrixTest, TheComparisonNoticesASmallFault) {
  for (const auto& [type, eps] : {std::pair{at::kFloat, 1.5e-5}, {at::kHalf, 5e-4}, {at::kBFloat16, 4e-3}}) {
    Experiment right{.config = SmallJob(), .rows = RandomRows(SmallJob())};
    right.config.compute.type = type;
    Experiment wrong = right;
    wrong.config.model.norm_eps = eps;
    EXPECT_FALSE(Matches(RunExperiment(wrong, Layout()), right)) << type;
  }
}

TEST(LayoutMatrixTest, AFaultInBothRunsDoesNotWidenTheTolerance) {
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    Experiment right{.config = SmallJob(), .rows = RandomRows(SmallJob()), .steps = 1};
    right.config.compute.type = type;
    Experiment wrong = right;
    wrong.config.model.norm_eps = 0.05;
    const Trace spoiled = RunExperiment(wrong, Layout());
    EXPECT_FALSE(Compare(spoiled, spoiled, right).matches) << type;
  }
}

// Without tensor ranks, and with the same micro-batches, a router sees the very bits that it sees in one process. So
// no choice tips, and the two runs can be compared directly, with no allowance for the distance from fp32.
TEST(LayoutMatrixTest, SparseRoutingInBf16MatchesOneProcess) {
  TrainConfig config = SmallJob();
  config.model.moe = SmallExperts();
  config.model.moe.balance_loss_weight = 0.05;
  config.compute.type = at::kBFloat16;
  ASSERT_LT(config.model.moe.top_k, config.model.moe.experts);
  const Experiment experiment{.config = config, .rows = RandomRows(config), .steps = 1};
  const Trace reference = RunExperiment(experiment, Layout());
  Experiment direct = experiment;
  direct.config.compute.type = at::kFloat;
  for (const Layout& layout : {Layout{.data = 2, .expert = 2}, Layout{.data = 4, .expert = 4, .zero = 2},
                               Layout{.data = 2, .pipeline = 2, .expert = 2, .zero = 3}}) {
    for (const Comparison::Gradient& gradient :
         Compare(RunExperiment(experiment, layout), reference, direct).gradients) {
      EXPECT_LE(gradient.difference, StepTolerance(at::kBFloat16) * gradient.norm) << gradient.name;
    }
  }
}

// State passes through whole tensors here. The cluster tests do the same through checkpoints on disk.
TEST(LayoutMatrixTest, StateFromOneLayoutContinuesUnderAnother) {
  for (size_t i = 0; i + 1 < Matrix().size(); i += 5) {
    const Choice& choice = Matrix()[i];
    SCOPED_TRACE(Describe(choice));
    const Experiment experiment = ExperimentOf(choice);
    Layout next = LayoutOf(Matrix()[i + 1]);
    if (experiment.config.model.moe.experts == 0) next.expert = 1;

    std::map<std::string, at::Tensor> saved;
    for (const LiveSlice& live : Trainer(experiment.config, Layout(), 0).State(Trainer::Part::kHeld)) {
      saved[live.slice.name] = SharedZeros(live.slice.shape, at::kFloat);
    }
    struct Notes {
      Counters counters;
      uint64_t digest;
      std::array<double, 2> losses;
    };
    const at::Tensor memory = SharedZeros({sizeof(Notes)}, at::kByte);
    Notes& notes = *static_cast<Notes*>(memory.data_ptr());
    WithTrainers(experiment.config, LayoutOf(choice), [&](Trainer& trainer) {
      for (int step = 0; step < 3; ++step) TakeStep(trainer, experiment.rows);
      // Muon's matrices have no second moment.
      for (const auto& [name, tensor] : WholeState(trainer)) {
        if (saved.contains(name)) saved[name].copy_(tensor);
      }
      notes.counters = trainer.counters();
      notes.digest = WeightsDigest(trainer);
      for (double& loss : notes.losses) loss = TakeStep(trainer, experiment.rows).loss;
    });
    WithTrainers(experiment.config, next, [&](Trainer& trainer) {
      SetState(trainer, saved);
      trainer.counters() = notes.counters;
      EXPECT_EQ(WeightsDigest(trainer), notes.digest);
      const double tolerance = StepTolerance(experiment.config.compute.type);
      for (const double loss : notes.losses)
        EXPECT_NEAR(TakeStep(trainer, experiment.rows).loss, loss, tolerance * loss);
    });
  }
}

}  // namespace
}  // namespace muster
