#include "worker/engine/runtime/rank_state.h"

#include <utility>

#include "common/formats/loss_trend.h"
#include "common/formats/spikes.h"
#include "worker/engine/runtime/job_config.h"

namespace muster {

void RankState::Apply(const StepReduction& reduction) {
  // An error halfway through the update would leave a mixture of two steps.
  const int64_t whole_in = std::exchange(generation, 0);
  const StepResult result = trainer->Apply(reduction);
  checksum.FollowUpdate(*trainer, result);
  generation = whole_in;
  StoreCounters(trainer->counters(), &scalars);
  if (result.targets > 0) {
    FollowLoss(scalars.step(), result.loss, scalars.mutable_loss_trend());
    FollowSpike(scalars.step(), result.loss, spike_steps, scalars.mutable_spike_watch());
  }

  const auto now = std::chrono::steady_clock::now();
  const double seconds = std::chrono::duration<double>(now - std::exchange(step_ended, now)).count();
  v1::StepMetrics& metrics = *scalars.mutable_last_metrics();
  metrics.Clear();
  metrics.set_step(scalars.step());
  if (result.targets > 0) metrics.set_loss(result.loss);
  metrics.set_loss_scale(result.loss_scale);
  metrics.set_overflow(result.overflow);
  metrics.set_grad_norm(result.grad_norm);
  metrics.set_lr(result.lr);
  metrics.set_tokens(result.targets);
  metrics.set_input_tokens(result.tokens);
  metrics.set_step_seconds(seconds);
  metrics.set_tokens_per_second(static_cast<double>(result.tokens) / seconds);
  if (trainer->config().model.moe.balance_loss_weight > 0) metrics.set_balance_loss(result.balance_loss);
  if (trainer->config().z_weight > 0 && result.targets > 0) metrics.set_z_loss(result.z_loss);
  if (!result.loss_details.empty()) {
    metrics.set_reward_margin(result.loss_details[0]);
    metrics.set_reward_accuracy(result.loss_details[1]);
  }
  metrics.mutable_expert_tokens()->Assign(result.expert_tokens.begin(), result.expert_tokens.end());
}

}  // namespace muster
