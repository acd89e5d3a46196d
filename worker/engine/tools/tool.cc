#include "worker/engine/tools/tool.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "common/job/check.h"
#include "common/model/schedule_simulator.h"
#include "common/rpc/channel.h"
#include "worker/engine/data/check_data.h"
#include "worker/engine/data/data_tools.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/first_state.h"
#include "worker/engine/runtime/job_config.h"
#include "worker/engine/runtime/reference_scores.h"
#include "worker/engine/train/comparison.h"
#include "worker/engine/weights/export.h"

namespace muster {
namespace {

constexpr int kRequestFd = 3;
constexpr int kResponseFd = 4;

v1::DrawScheduleResult DrawSchedule(const v1::DrawScheduleRequest& request) {
  const Simulation simulation =
      Simulate(TrainingSchedule(ToLayout(request.parallel()), request.micro_batches()), Blocking::kGloo);
  v1::DrawScheduleResult result;
  for (const std::string& line : Draw(simulation)) result.add_lines(line);
  result.set_bubble(simulation.bubble);
  return result;
}

v1::ToolResponse Dispatch(const v1::ToolRequest& request) {
  v1::ToolResponse response;
  switch (request.kind_case()) {
    case v1::ToolRequest::kVerify:
      *response.mutable_verify() = Verify(request.verify());
      break;
    case v1::ToolRequest::kExportModel:
      *response.mutable_export_model() = ValueOrThrow(Export(request.export_model(), SeededWeightsOf));
      break;
    case v1::ToolRequest::kEval:
      *response.mutable_eval() = Evaluate(request.eval());
      break;
    case v1::ToolRequest::kGenerate:
      *response.mutable_generate() = Generate(request.generate());
      break;
    case v1::ToolRequest::kPrepareData:
      *response.mutable_prepare_data() = ValueOrThrow(PrepareData(request.prepare_data()));
      break;
    case v1::ToolRequest::kCheckData:
      *response.mutable_check_data() = ValueOrThrow(CheckData(request.check_data()));
      break;
    case v1::ToolRequest::kShowData:
      *response.mutable_show_data() = ValueOrThrow(ShowData(request.show_data()));
      break;
    case v1::ToolRequest::kDrawSchedule:
      *response.mutable_draw_schedule() = DrawSchedule(request.draw_schedule());
      break;
    case v1::ToolRequest::kCheckKernels:
      *response.mutable_check_kernels() = CheckKernels(request.check_kernels());
      break;
    case v1::ToolRequest::kTimeSteps:
      *response.mutable_time_steps() = TimeSteps(request.time_steps());
      break;
    case v1::ToolRequest::kCalibrate:
      *response.mutable_calibrate() = Calibrate(request.calibrate());
      break;
    case v1::ToolRequest::KIND_NOT_SET:
      throw FatalError("this muster-engine does not know the request; build it from the same release as muster");
  }
  return response;
}

v1::ToolResponse Refusal(absl::StatusCode code, const std::string& message) {
  v1::ToolResponse response;
  response.set_code(static_cast<int>(code));
  response.set_error(message);
  return response;
}

v1::ToolResponse Answer(const v1::ToolRequest& request) {
  try {
    return Dispatch(request);
  } catch (const FatalError& error) {
    return Refusal(absl::StatusCode::kInvalidArgument, error.what());
  } catch (const c10::Error& error) {
    return Refusal(absl::StatusCode::kInternal, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return Refusal(absl::StatusCode::kUnknown, error.what());
  }
}

v1::VerifyResult Summarize(const Trace& trace, const Trace& reference, const Experiment& experiment) {
  const Comparison comparison = Compare(trace, reference, experiment);
  v1::VerifyResult result;
  result.set_matches(comparison.matches);
  result.set_largest_loss_difference(comparison.largest_loss_difference);
  result.set_largest_norm_difference(comparison.largest_norm_difference);
  result.set_allowed_step_difference(StepTolerance(experiment.config.compute.type));
  for (size_t i = 0; i < trace.steps.size(); ++i) {
    v1::VerifyResult::Step* step = result.add_steps();
    step->set_step(static_cast<int64_t>(i) + 1);
    step->set_loss(trace.steps[i].loss);
    step->set_reference_loss(reference.steps[i].loss);
    step->set_grad_norm(trace.steps[i].grad_norm);
    step->set_reference_grad_norm(reference.steps[i].grad_norm);
  }
  for (const Comparison::Gradient& measured : comparison.gradients) {
    v1::VerifyResult::Gradient* gradient = result.add_gradients();
    gradient->set_name(measured.name);
    gradient->set_norm(measured.norm);
    gradient->set_difference(measured.difference);
    gradient->set_largest_element_difference(measured.largest_element_difference);
    gradient->set_allowed(measured.allowed);
  }
  return result;
}

}  // namespace

PrepareOptions LocalCache() {
  return {.cache_dir = DefaultDataCacheDir(), .on_progress = [](int64_t, int64_t) { return true; }};
}

at::Device LocalDevice(v1::Device asked) {
  return asked == v1::DEVICE_CUDA || (asked != v1::DEVICE_CPU && CountGpus() > 0) ? Gpu(0) : at::kCPU;
}

int ServeAsTool() {
  v1::ToolRequest request;
  if (!request.ParseFromFileDescriptor(kRequestFd)) {
    std::fputs("muster-engine tool is for the muster command to run\n", stderr);
    return 2;
  }
  return Answer(request).SerializeToFileDescriptor(kResponseFd) ? 0 : 1;
}

v1::VerifyResult Verify(const v1::VerifyRequest& request) {
  const v1::JobSpec& spec = request.spec();
  const std::unique_ptr<JobData> data = ValueOrThrow(JobData::Open(spec, DataUse::kTrain, LocalCache()));
  const int64_t total_steps = TotalSteps(spec, *data);
  Experiment experiment{
      .config = ToTrainConfig(spec, total_steps),
      .rows = ToSampleSource(*data),
      .steps = static_cast<int>(std::min<int64_t>(request.steps(), total_steps)),
      .ranks = {.use_gpus = spec.resources().device() != v1::DEVICE_CPU, .timeout = std::chrono::hours(1)}};
  std::string table;
  std::optional<ReferenceScores> reference;
  if (spec.has_dpo())
    experiment.rows.reference = std::bind_front(&ReferenceScores::At, reference.emplace(&table, *data));
  // Each rank is a process with a table of its own.
  experiment.start = [&](Trainer& trainer) {
    const int64_t first = FillFirstState(spec, trainer).sample_cursor();
    if (!reference) return;
    const int64_t end = first + int64_t{experiment.steps} * spec.train().global_batch();
    FillFirstWeights(spec, trainer);
    reference->Score(reference->Missing(first, std::min(end, data->size().value_or(end))), trainer);
    FillFirstState(spec, trainer);
  };
  const Layout layout = ToLayout(spec.parallel());
  std::fprintf(stderr, "Training %d steps on %d ranks, then in one process\n", experiment.steps, layout.world_size());
  const Trace trace = RunExperiment(experiment, layout);
  experiment.config.compute.recompute = RecomputeMode::kNone;
  v1::VerifyResult result = Summarize(trace, RunExperiment(experiment, Layout()), experiment);
  result.set_ranks(layout.world_size());
  return result;
}

std::unique_ptr<Trainer> LoadForInference(v1::JobSpec spec) {
  const at::Device device = LocalDevice(spec.resources().device());
  SettlePrecision(&spec, PrecisionOn(spec, !device.is_cpu()));
  UseDevice(device, spec.train().deterministic());
  if (spec.resources().has_threads_per_rank()) at::set_num_threads(spec.resources().threads_per_rank());
  // cuDNN would build and keep a graph for each length of the text so far.
  at::globalContext().setSDPUseCuDNN(false);
  auto trainer = std::make_unique<Trainer>(ToTrainConfig(spec, /*total_steps=*/1), Layout(), 0);
  trainer->Allocate(device, /*trains=*/false);
  FillFirstState(spec, *trainer);
  return trainer;
}

v1::EvalResult Evaluate(const v1::EvalRequest& request) {
  const std::unique_ptr<Dataset> data = ValueOrThrow(OpenEvalData(request.spec(), LocalCache()));
  if (!request.data_fingerprint().empty() && request.data_fingerprint() != data->fingerprint()) {
    throw FatalError(
        "data.train does not give the tokens that the run split, so its held-out rows cannot be told; put the files "
        "and the keys of `data` back, or name others to score with --data");
  }
  const int64_t rows = data->size().value();
  SampleSource source = ToSampleSource(*data);
  const bool show_progress = isatty(STDERR_FILENO) != 0;
  if (show_progress) {
    source.measure = [&](int64_t row) {
      std::fprintf(stderr, "\rScoring row %ld of %ld", row + 1, rows);
      return data->MeasureRow(row);
    };
  }
  const Evaluation evaluation = LoadForInference(request.spec())->Evaluate(source);
  if (show_progress) std::fputs("\n", stderr);
  v1::EvalResult result;
  result.set_loss(evaluation.loss);
  result.set_perplexity(evaluation.perplexity());
  result.set_tokens(evaluation.targets);
  result.set_rows(rows);
  return result;
}

}  // namespace muster
