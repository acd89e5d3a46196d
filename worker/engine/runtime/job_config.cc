#include "worker/engine/runtime/job_config.h"

#include <string>

#include "common/base/json.h"
#include "common/formats/lora_targets.h"
#include "worker/engine/runtime/errors.h"

namespace muster {
namespace {

LrSchedule ToLrSchedule(const v1::OptimizerSpec& spec, int64_t total_steps) {
  LrSchedule lr{.peak = spec.lr(),
                .floor = spec.min_lr(),
                .warmup_steps = spec.has_warmup_ratio() ? WarmupStepsFromRatio(spec.warmup_ratio(), total_steps)
                                                        : spec.warmup_steps(),
                .decay_steps = spec.has_decay_steps() ? spec.decay_steps() : total_steps,
                .decay = LrSchedule::Decay::kPolynomial,
                .decay_from_start = spec.decay_from() == v1::DECAY_FROM_START,
                .power = spec.power()};
  if (spec.decay() == v1::DECAY_COSINE) lr.decay = LrSchedule::Decay::kCosine;
  if (spec.decay() == v1::DECAY_CONSTANT) lr.decay = LrSchedule::Decay::kConstant;
  if (spec.decay() == v1::DECAY_WSD) lr.decay = LrSchedule::Decay::kWsd;
  lr.cooldown_steps = spec.has_cooldown_steps() ? spec.cooldown_steps() : (lr.decay_steps - 1) / 10 + 1;
  return lr;
}

}  // namespace

at::ScalarType ToType(v1::Precision precision) {
  if (precision == v1::PRECISION_BF16) return at::kBFloat16;
  return precision == v1::PRECISION_FP16 ? at::kHalf : at::kFloat;
}

TrainConfig ToTrainConfig(const v1::JobSpec& spec, int64_t total_steps) {
  const v1::TrainSpec& train = spec.train();
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  TrainConfig config{.model = TunedArchitecture(spec),
                     .compute = {.seed = spec.seed(),
                                 .type = ToType(train.precision()),
                                 .softmax_in_compute_type = train.softmax_precision() != v1::PRECISION_FP32,
                                 .recompute = ToRecomputeMode(train.recompute())},
                     .optimizer = {.type = EnumName(optimizer.type()),
                                   .beta1 = optimizer.beta1(),
                                   .beta2 = optimizer.beta2(),
                                   .eps = optimizer.eps(),
                                   .bias_correction = optimizer.bias_correction(),
                                   .weight_decay = optimizer.weight_decay(),
                                   .clip_norm = optimizer.clip_norm(),
                                   .lr = ToLrSchedule(optimizer, total_steps)},
                     .batch = {spec.data().seq_len(), train.global_batch(), train.micro_batch(), LongestRow(spec),
                               train.batch_ramp().from(), train.batch_ramp().steps()},
                     .z_weight = train.z_loss()};
  if (optimizer.has_momentum()) config.optimizer.momentum = optimizer.momentum();
  if (spec.has_dpo()) config.loss = PreferenceLoss(spec.dpo().beta());
  if (train.has_loss_scale()) {
    const v1::LossScaleSpec& scale = train.loss_scale();
    config.optimizer.scaling = {static_cast<float>(scale.initial()), scale.factor(), scale.window()};
  }
  return config;
}

SampleSource ToSampleSource(const Dataset& dataset) {
  return {.size = dataset.size(),
          .measure = [&dataset](int64_t row) { return dataset.MeasureRow(row); },
          .read =
              [&dataset](int64_t row) {
                try {
                  return dataset.ReadRow(row);
                } catch (const UnverifiedRow&) {
                  throw;
                } catch (const std::exception& error) {
                  throw FatalError(error.what());
                }
              }};
}

Counters ToCounters(const v1::TrainerState& state) {
  return {.step = state.step(),
          .updates = state.updates(),
          .sample_cursor = state.sample_cursor(),
          .loss_scale = {state.loss_scale(), state.scale_changed_step()},
          .skipped_steps = state.skipped_steps(),
          .skipped_in_a_row = state.skipped_in_a_row(),
          .empty_steps = state.empty_steps(),
          .history = state.history()};
}

void StoreCounters(const Counters& counters, v1::TrainerState* state) {
  state->set_step(counters.step);
  state->set_updates(counters.updates);
  state->set_sample_cursor(counters.sample_cursor);
  state->set_loss_scale(counters.loss_scale.value);
  state->set_scale_changed_step(counters.loss_scale.changed_step);
  state->set_skipped_steps(counters.skipped_steps);
  state->set_skipped_in_a_row(counters.skipped_in_a_row);
  state->set_empty_steps(counters.empty_steps);
  state->set_history(counters.history);
}

}  // namespace muster
