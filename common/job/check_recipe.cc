#include "common/job/check_recipe.h"

#include "absl/strings/str_format.h"
#include "common/base/json.h"

namespace muster {
namespace {

void CheckBatchRamp(const v1::TrainSpec& train, Diagnostics* diagnostics) {
  const v1::BatchRampSpec& ramp = train.batch_ramp();
  if (!ramp.has_from() || !ramp.has_steps()) {
    diagnostics->Add("train.batch_ramp", "needs both keys, as in {from: 32, steps: 1000}");
  } else if (ramp.from() > train.global_batch()) {
    diagnostics->Add("train.batch_ramp.from",
                     absl::StrFormat("%d is more than train.global_batch (%d), which the batch grows to; lower it",
                                     ramp.from(), train.global_batch()));
  }
}

void CheckCooldown(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  const int64_t last = optimizer.has_decay_steps() ? optimizer.decay_steps() : spec.train().steps();
  if (optimizer.decay() != v1::DECAY_WSD) {
    diagnostics->Add(
        "optimizer.cooldown_steps",
        absl::StrFormat("means nothing to a %s decay; remove it, or use decay: wsd", EnumName(optimizer.decay())));
  } else if (last > 0 && optimizer.cooldown_steps() > last - optimizer.warmup_steps()) {
    diagnostics->Add("optimizer.cooldown_steps",
                     absl::StrFormat("%d and a warm-up of %d steps do not fit in the run's %d; lower one of them",
                                     optimizer.cooldown_steps(), optimizer.warmup_steps(), last));
  }
}

void CheckBiasUpdate(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  if (!spec.model().moe().selection_bias()) {
    diagnostics->Add("model.moe.bias_update_rate",
                     "needs a bias to move; set model.moe.selection_bias to true, or remove it");
  } else if (spec.has_lora()) {
    diagnostics->Add("model.moe.bias_update_rate",
                     "would move a bias that an adapter cannot hold; set it to 0 under lora");
  }
}

}  // namespace

void CheckRecipe(const v1::JobSpec& spec, const Diagnostics& before, Diagnostics* diagnostics) {
  const v1::TrainSpec& train = spec.train();
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  if (train.has_batch_ramp() && !before.Doubts("train.batch_ramp") && !before.Doubts("train.global_batch")) {
    CheckBatchRamp(train, diagnostics);
  }
  if (optimizer.has_cooldown_steps() && !before.Doubts("optimizer")) CheckCooldown(spec, diagnostics);
  if (optimizer.has_momentum() && !before.Doubts("optimizer.type") && optimizer.type() != v1::OPTIMIZER_TYPE_MUON) {
    diagnostics->Add("optimizer.momentum", absl::StrFormat("is Muon's, and %s has beta1; remove it, or use type: muon",
                                                           EnumName(optimizer.type())));
  }
  if (train.z_loss() > 0 && spec.has_dpo()) diagnostics->Add("train.z_loss", "is no part of DPO's loss; set it to 0");
  if (spec.model().moe().bias_update_rate() > 0 && !before.Doubts("model")) CheckBiasUpdate(spec, diagnostics);
}

}  // namespace muster
