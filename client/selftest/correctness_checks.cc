#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/selftest/trial.h"
#include "client/ui/terminal.h"

namespace muster::client {
namespace {

using Sets = std::vector<std::string>;

Sets Sparse(Sets more = {}) {
  more.insert(more.end(), {"model.family=hy_v3", "model.head_dim=24", "model.moe={experts: 8, top_k: 2, ffn: 48}"});
  return more;
}

absl::Status CheckKernels(v1::Precision precision, Trial& trial) {
  v1::ToolRequest request;
  request.mutable_check_kernels()->set_device(trial.device());
  request.mutable_check_kernels()->set_precision(precision);
  ASSIGN_OR_RETURN(const v1::ToolResponse response, trial.RunTool(request));
  const v1::CheckKernelsResult& result = response.check_kernels();
  if (!result.failures().empty()) return absl::AbortedError(absl::StrJoin(result.failures(), "\n"));
  trial.lines.push_back(absl::StrCat(FormatCount(result.comparisons()), " results match the plain kernels'"));
  return absl::OkStatus();
}

// The loss of a model that knows only how often each byte occurs.
double UnigramLoss(std::string_view text) {
  std::array<double, 256> counts{};
  for (const char byte : text) ++counts[static_cast<unsigned char>(byte)];
  double loss = 0;
  for (const double count : counts) loss -= count == 0 ? 0 : count / text.size() * std::log(count / text.size());
  return loss;
}

absl::Status CheckTraining(const Sets& sets, Trial& trial) {
  constexpr int kLastSteps = 10;
  ASSIGN_OR_RETURN(TrialRun run, TrialRun::Undisturbed(trial, sets));
  ASSIGN_OR_RETURN(const v1::ListMetricsResponse list, run.Metrics());
  ASSIGN_OR_RETURN(const std::string text, ReadFile(trial.text));
  const auto& steps = list.metrics();
  if (steps.size() != run.job().total_steps())
    return absl::AbortedError(absl::StrCat("only ", steps.size(), " steps came"));
  double last = 0;
  for (auto step = steps.end() - kLastSteps; step != steps.end(); ++step) last += step->loss() / kLastSteps;
  trial.lines.push_back(absl::StrFormat("the loss went from %.2f to %.2f in %d steps; byte counts alone give %.2f",
                                        steps[0].loss(), last, steps.size(), UnigramLoss(text)));
  return last < UnigramLoss(text) ? absl::OkStatus() : absl::AbortedError("the model did not learn");
}

// In fp32, where no fault can hide in the rounding.
absl::Status CheckLayout(Sets sets, Trial& trial) {
  sets.insert(sets.end(), {"train.precision=fp32", "train.global_batch=14", "optimizer.warmup_steps=0"});
  v1::ToolRequest request;
  ASSIGN_OR_RETURN(*request.mutable_verify()->mutable_spec(), trial.Job("layout", sets));
  request.mutable_verify()->set_steps(3);
  ASSIGN_OR_RETURN(const v1::ToolResponse response, trial.RunTool(request));
  const v1::VerifyResult& result = response.verify();
  const auto share = [](const v1::VerifyResult::Gradient& one) { return one.difference() / one.allowed(); };
  const v1::VerifyResult::Gradient worst = std::ranges::max(result.gradients(), {}, share);
  trial.lines.push_back(absl::StrFormat(
      "%d ranks over %s against one: losses differ by %.1e, and the worst gradient by %.2f of what is allowed",
      result.ranks(), trial.gpus.empty() ? "Gloo" : "NCCL", result.largest_loss_difference(), share(worst)));
  if (result.matches()) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat("the layout does not match; the worst gradient is that of ", worst.name()));
}

}  // namespace

std::vector<SelftestCheck> CorrectnessChecks() {
  using std::bind_front;
  constexpr absl::Duration kLimit = absl::Seconds(45);
  const auto layout = [&](const std::string& name, const Sets& sets, bool quick = false) {
    return SelftestCheck{"layout." + name, kLimit, quick, bind_front(CheckLayout, sets)};
  };
  return {
      {"kernels.fp32", kLimit, true, bind_front(CheckKernels, v1::PRECISION_FP32)},
      {"kernels.bf16", kLimit, true, bind_front(CheckKernels, v1::PRECISION_BF16)},
      {"kernels.fp16", kLimit, true, bind_front(CheckKernels, v1::PRECISION_FP16)},
      {"train.dense", kLimit, true, bind_front(CheckTraining, Sets())},
      {"train.muon", kLimit, false, bind_front(CheckTraining, Sets{"optimizer.type=muon"})},
      {"train.sparse", kLimit, false, bind_front(CheckTraining, Sparse({"data.reset_documents=true"}))},
      layout("data", {"parallel.data=2"}, /*quick=*/true),
      layout("tensor", {"parallel={tensor: 2, sequence: true}"}),
      layout("pipeline", {"parallel.pipeline=2", "model.tie_embeddings=true"}),
      layout("zero1", {"parallel={data: 2, zero: 1, offload: true}"}),
      layout("zero3", {"parallel={data: 2, zero: 3}"}),
      layout("context", {"parallel.context=2", "data.reset_documents=true"}),
      layout("muon", {"parallel={data: 2, zero: 1}", "optimizer.type=muon"}),
      layout("expert", Sparse({"parallel={data: 2, expert: 2}"})),
  };
}

}  // namespace muster::client
