// Times one rank's steps on seeded tokens, with nothing but LibTorch. The defaults are the reference workload.
// It prints a JSON line for each step.

#include <ATen/Parallel.h>
#include <c10/util/Flags.h>
#include <sys/resource.h>

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <map>
#include <random>
#include <stdexcept>
#include <string>

#include "worker/kernels/memory.h"
#include "worker/parallel/transport.h"
#include "worker/train/live_state.h"
#include "worker/train/trainer.h"

C10_DEFINE_string(family, "llama", "llama, gpt2 or hy_v3");
C10_DEFINE_int(layers, 6, "Blocks");
C10_DEFINE_int(hidden, 384, "Width of the residual stream");
C10_DEFINE_int(heads, 6, "Query heads");
C10_DEFINE_int(kv_heads, 0, "Key/value heads. 0: as many as query heads");
C10_DEFINE_int(ffn, 1024, "Width of a dense feed-forward");
C10_DEFINE_int(vocab, 8192, "At least 256");
C10_DEFINE_int(experts, 16, "For hy_v3: routed experts in each block but the first");
C10_DEFINE_int(top_k, 4, "For hy_v3: experts that a token goes to, besides the shared one");
C10_DEFINE_int(expert_ffn, 192, "For hy_v3: width of an expert");
C10_DEFINE_double(dropout, 0, "On the embeddings and the residual branches");
C10_DEFINE_int(seq_len, 256, "Tokens in a row");
C10_DEFINE_int(document_len, 0, "Packs documents of this mean length, and keeps attention inside each. 0: one a row");
C10_DEFINE_int(global_batch, 16, "Rows in a step");
C10_DEFINE_int(micro_batch, 2, "Rows that are computed at once");
C10_DEFINE_string(precision, "fp32", "fp32, bf16 or fp16");
C10_DEFINE_string(device, "cpu", "cpu or cuda");
C10_DEFINE_int(threads, 1, "Compute threads");
C10_DEFINE_int(steps, 4, "The first of them also warms up");

namespace muster {
namespace {

constexpr int kByteTokens = 256;

void Require(bool holds, const std::string& complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

template <typename Value>
Value Choose(const std::string& flag, const std::string& given, const std::map<std::string, Value>& choices) {
  std::string names;
  for (const auto& choice : choices) names += " " + choice.first;
  Require(choices.contains(given), "--" + flag + " is \"" + given + "\"; give one of" + names);
  return choices.at(given);
}

void CheckSizes() {
  for (const int size : {FLAGS_layers, FLAGS_hidden, FLAGS_heads, FLAGS_ffn, FLAGS_top_k, FLAGS_expert_ffn,
                         FLAGS_seq_len, FLAGS_global_batch, FLAGS_micro_batch, FLAGS_threads}) {
    Require(size > 0, "a size is " + std::to_string(size) + "; give 1 or more");
  }
  Require(FLAGS_vocab >= kByteTokens, "--vocab must be at least 256");
  Require(FLAGS_hidden % FLAGS_heads == 0, "--heads must divide --hidden");
  Require(FLAGS_kv_heads <= 0 || FLAGS_heads % FLAGS_kv_heads == 0, "--kv_heads must divide --heads");
  Require(FLAGS_top_k <= FLAGS_experts, "--top_k must be at most --experts");
  Require(FLAGS_dropout >= 0 && FLAGS_dropout < 1, "--dropout must be at least 0 and below 1");
}

Architecture Llama() {
  return {.layers = FLAGS_layers,
          .hidden = FLAGS_hidden,
          .heads = FLAGS_heads,
          .kv_heads = FLAGS_kv_heads > 0 ? FLAGS_kv_heads : FLAGS_heads,
          .head_dim = FLAGS_hidden / FLAGS_heads,
          .ffn = FLAGS_ffn,
          .vocab = FLAGS_vocab,
          .max_positions = FLAGS_seq_len,
          .dropout = FLAGS_dropout};
}

Architecture Gpt2() {
  Architecture model = Llama();
  model.norm = NormKind::kLayer;
  model.activation = ActivationKind::kGelu;
  model.learned_positions = model.tie_embeddings = model.scale_residual_init = true;
  model.qkv_bias = model.attention_out_bias = model.mlp_bias = true;
  return model;
}

Architecture HyV3() {
  Architecture model = Llama();
  model.qk_norm = true;
  model.init_std = 0.006;
  model.moe = {.experts = FLAGS_experts,
               .top_k = FLAGS_top_k,
               .ffn = FLAGS_expert_ffn,
               .shared_experts = 1,
               .dense_layers = 1,
               .sigmoid = true,
               .scale = 2.826,
               .selection_bias = true};
  return model;
}

TrainConfig ConfigFromFlags() {
  CheckSizes();
  const auto type = Choose<at::ScalarType>("precision", FLAGS_precision,
                                           {{"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"fp16", at::kHalf}});
  return {
      .model = Choose<Architecture>("family", FLAGS_family, {{"llama", Llama()}, {"gpt2", Gpt2()}, {"hy_v3", HyV3()}}),
      .compute = {.seed = 1, .type = type},
      // So low a rate that the routing of experts, and with it the work of a step, stays as it starts.
      .optimizer = {.weight_decay = 0.1,
                    .clip_norm = 1,
                    .rate = {.peak = 1e-5, .decay = RateSchedule::Decay::kConstant},
                    .scaling = {.initial = type == at::kHalf ? 1024.0 : 1.0}},
      .batch = {.seq_len = FLAGS_seq_len, .global_batch = FLAGS_global_batch, .micro_batch = FLAGS_micro_batch}};
}

RowSource SeededRows() {
  const auto read = [](int64_t row, int32_t* tokens, int32_t* labels, int32_t* positions) {
    std::mt19937 random(row);
    const auto next_token = [&] { return static_cast<int32_t>(random() % kByteTokens); };
    for (int i = 0; i < FLAGS_seq_len; ++i) {
      const bool starts_document = i == 0 || (FLAGS_document_len > 0 && random() % FLAGS_document_len == 0);
      positions[i] = starts_document ? 0 : positions[i - 1] + 1;
      tokens[i] = i == 0 ? next_token() : labels[i - 1];
      labels[i] = next_token();
    }
  };
  return {.read = read, .count_targets = [](int64_t /*row*/) -> int64_t { return FLAGS_seq_len; }};
}

int64_t CountWeights(const Trainer& trainer) {
  int64_t count = 0;
  for (const Parameter& parameter : trainer.logical_parameters()) count += ElementCount(parameter.slice.shape);
  return count;
}

struct Usage {
  double seconds = 0;
  double cpu_seconds = 0;
  int64_t page_faults = 0;
  // Of the GPU's tensors, or of the whole process with its libraries' pages.
  int64_t peak_bytes = 0;
};

Usage UsageSoFar(at::Device device) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const auto seconds = [](timeval time) {
    return static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec);
  };
  return {.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(),
          .cpu_seconds = seconds(usage.ru_utime) + seconds(usage.ru_stime),
          .page_faults = usage.ru_minflt,
          .peak_bytes = device.is_cpu() ? usage.ru_maxrss * 1024 : MemoryOn(device).peak_bytes};
}

void TimeSteps() {
  const TrainConfig config = ConfigFromFlags();
  const auto device = Choose<at::Device>("device", FLAGS_device, {{"cpu", at::kCPU}, {"cuda", {at::kCUDA, 0}}});
  at::set_num_threads(FLAGS_threads);
  UseDevice(device, /*deterministic=*/false);
  Trainer trainer(config, Layout{}, /*rank=*/0);
  trainer.Allocate(device);
  FillInitialState(trainer, nullptr);
  const RowSource rows = SeededRows();
  const at::Tensor weights = trainer.State(Trainer::Part::kHeld).front().data;

  for (int step = 1; step <= FLAGS_steps; ++step) {
    const Usage before = UsageSoFar(device);
    trainer.ComputeGradients(rows);
    const StepResult result = trainer.Apply(trainer.CastVote({}));
    weights[0].item();  // Waits for a GPU to finish the update.
    const Usage after = UsageSoFar(device);
    Require(!result.overflow, "a gradient was not finite, so step " + std::to_string(step) + " made no update");
    std::printf(R"({"step": %d, "step_seconds": %.6f, "cpu_seconds": %.3f, "loss": %.6f, "page_faults": %)" PRId64
                R"(, "peak_bytes": %)" PRId64 R"(, "parameters": %)" PRId64 "}\n",
                step, after.seconds - before.seconds, after.cpu_seconds - before.cpu_seconds, result.loss,
                after.page_faults - before.page_faults, after.peak_bytes, CountWeights(trainer));
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  muster::KeepFreedMemory();
  try {
    muster::Require(c10::ParseCommandLineFlags(&argc, &argv) && argc == 1, "give flags as --NAME=VALUE; see --help");
    muster::TimeSteps();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "trainer_steps: %s\n", error.what());
    return 1;
  }
  return 0;
}
