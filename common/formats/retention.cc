#include "common/formats/retention.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/spikes.h"

namespace muster {
namespace {

bool Names(const google::protobuf::RepeatedPtrField<v1::SavePoint>& points, const v1::Checkpoint& checkpoint) {
  return std::ranges::count(points, PointOf(checkpoint)) > 0;
}

void MarkMilestones(std::vector<StoredCheckpoint>& history, int64_t keep_every) {
  int64_t step_before = 0;
  for (StoredCheckpoint& checkpoint : history) {
    const int64_t step = checkpoint.description.step();
    for (const int64_t period : {keep_every, checkpoint.keep_every}) {
      if (period > 0 && step / period > step_before / period) checkpoint.description.set_milestone(true);
    }
    step_before = step;
  }
}

// A divergence shows only after some steps, and the checkpoint from just before it may be gone by then. So this also
// returns the last one that did not show it yet, or null.
const StoredCheckpoint* MarkLastGood(std::vector<StoredCheckpoint>& history) {
  const v1::LossTrend& trend = history.back().trend;
  if (!trend.diverged()) return nullptr;
  const auto newest_first = std::views::reverse(history);
  const auto good = std::ranges::find_if(
      newest_first, [&](const StoredCheckpoint& one) { return one.description.step() <= trend.good_step(); });
  const auto unaware = std::ranges::find_if(
      newest_first, [](const StoredCheckpoint& one) { return one.trend.steps() > 0 && !one.trend.diverged(); });
  if (const auto named = good != newest_first.end() ? good : unaware; named != newest_first.end()) {
    named->description.set_last_good(true);
  }
  const bool good_is_recent = good != newest_first.end() && !good->description.milestone();
  return good_is_recent || unaware == newest_first.end() ? nullptr : &*unaware;
}

// Null if there is none.
StoredCheckpoint* NewestUpTo(std::vector<StoredCheckpoint>& history, int64_t step) {
  const auto after =
      std::ranges::upper_bound(history, step, {}, [](const auto& one) { return one.description.step(); });
  return after == history.begin() ? nullptr : &*std::prev(after);
}

// Losses on other data say nothing of each other, so only those on the data of the newest evaluation count.
void MarkBest(std::vector<StoredCheckpoint>& history, int count) {
  std::vector<StoredCheckpoint*> ranked;
  for (StoredCheckpoint& one : history) {
    if (one.description.has_eval_loss() && std::isfinite(one.description.eval_loss())) ranked.push_back(&one);
  }
  if (ranked.empty()) return;
  const std::string newest = ranked.back()->eval_data;
  std::erase_if(ranked, [&](const StoredCheckpoint* one) { return one->eval_data != newest; });
  std::ranges::stable_sort(ranked, {}, [](const StoredCheckpoint* one) { return one->description.eval_loss(); });
  for (StoredCheckpoint* one : ranked | std::views::take(std::max(count, 0))) one->description.set_best(true);
}

}  // namespace

void StoredCheckpoint::TakeFrom(const v1::Manifest& manifest) {
  const v1::JobSpec& spec = manifest.spec();
  keep_every = spec.checkpoint().keep_every();
  trend = manifest.state().loss_trend();
  const v1::TrainerState& state = manifest.state();
  verified_step = state.has_verified_step() ? state.verified_step() : state.step();
  if (spec.recovery().on_spike() == v1::SPIKE_ACTION_ROLLBACK && state.step() != state.total_steps()) {
    const v1::Spike& spike = state.spike_watch().latest();
    const bool open = spike.outcome() == v1::SPIKE_OUTCOME_ONGOING || spike.last_step() == state.step();
    step_before_spike = StepBeforeSpike(open ? spike.first_step() : state.step() + 1);
  }
  const v1::StepMetrics& row = manifest.state().last_metrics();
  if (row.has_eval_loss()) description.set_eval_loss(row.eval_loss());
  // Without their folders, since the files may move.
  eval_data = absl::StrCat(spec.eval().max_rows());
  for (const std::string& entry : spec.data().eval())
    absl::StrAppend(&eval_data, "/", entry.substr(entry.rfind('/') + 1));
}

bool IsRolledBack(const google::protobuf::RepeatedPtrField<v1::SavePoint>& rollbacks, const v1::SavePoint& point) {
  return std::ranges::any_of(rollbacks, [&](const v1::SavePoint& rollback) {
    return point.generation() <= rollback.generation() && point.step() > rollback.step();
  });
}

RetentionPlan PlanRetention(const std::map<v1::SavePoint, StoredCheckpoint>& stored, const v1::KeepCheckpoints& task) {
  std::vector<StoredCheckpoint> history;
  RetentionPlan plan;
  for (const auto& [point, checkpoint] : std::views::reverse(stored)) {
    if (IsRolledBack(task.rollbacks(), point)) continue;
    if (!checkpoint.damaged && !Names(task.damaged(), checkpoint.description)) {
      if (history.empty() || point.step() < history.back().description.step()) history.push_back(checkpoint);
      if (point.step() > history.front().description.step()) plan.ahead.push_back(point);
    } else if (history.empty()) {
      // Until a sound one follows it, so that a restore says why it went further back.
      plan.listed.push_back(checkpoint.description);
    }
  }
  if (!history.empty()) {
    const int64_t newest = history.front().description.generation();
    plan.prunes =
        plan.listed.empty() && (newest == task.generation() || (newest < task.generation() && task.restored()));
    std::ranges::reverse(history);
    MarkMilestones(history, task.policy().keep_every());
    MarkBest(history, task.policy().keep_best());
    const StoredCheckpoint* nearly_good = MarkLastGood(history);
    const StoredCheckpoint* before_spike = NewestUpTo(history, history.back().step_before_spike);
    if (auto* verified = NewestUpTo(history, history.back().verified_step)) verified->description.set_verified(true);
    int newer = 0;
    for (const StoredCheckpoint& checkpoint : std::views::reverse(history)) {
      const v1::Checkpoint& one = checkpoint.description;
      if (newer++ < task.policy().keep() || !plan.prunes || one.milestone() || one.last_good() || one.best() ||
          one.verified() || &checkpoint == nearly_good || &checkpoint == before_spike || Names(task.in_use(), one)) {
        plan.listed.push_back(one);
      }
    }
  }
  std::ranges::reverse(plan.listed);
  return plan;
}

absl::StatusOr<std::string> FindBestCheckpoint(const std::filesystem::path& output_dir) {
  ASSIGN_OR_RETURN(const std::vector<v1::SavePoint> points, ListMarkedCheckpoints(output_dir));
  std::map<v1::SavePoint, StoredCheckpoint> stored;
  for (const v1::SavePoint& point : points) {
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(CheckpointPath(output_dir, point));
    if (absl::IsDataLoss(manifest.status()) || absl::IsNotFound(manifest.status())) continue;
    RETURN_IF_ERROR(manifest.status());
    stored[point].description.set_generation(point.generation());
    stored[point].description.set_step(point.step());
    stored[point].TakeFrom(*manifest);
  }
  v1::KeepCheckpoints task;
  task.mutable_policy()->set_keep_best(1);
  const RetentionPlan plan = PlanRetention(stored, task);
  const auto best = std::ranges::find(plan.listed, true, &v1::Checkpoint::best);
  if (best != plan.listed.end()) return CheckpointPath(output_dir, PointOf(*best)).string();
  return absl::NotFoundError(absl::StrCat(output_dir.string(), " is not an output_dir with an evaluated checkpoint"));
}

}  // namespace muster
