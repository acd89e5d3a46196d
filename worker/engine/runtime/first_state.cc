#include "worker/engine/runtime/first_state.h"

#include "absl/strings/str_cat.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/lora_targets.h"
#include "common/formats/remote.h"
#include "common/job/run_values.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/job_config.h"
#include "worker/engine/train/live_state.h"
#include "worker/engine/weights/open_weights.h"

namespace muster {
namespace {

std::string BaseKeyOf(const v1::JobSpec& spec) {
  const v1::ModelSpec& model = spec.model();
  return model.has_base() ? "model.base: " + WithRemoteNames(model.base())
                          : "model.from: " + WithRemoteNames(model.from());
}

// Null if the job starts from its seed.
std::unique_ptr<Source> OpenFirstWeights(const v1::JobSpec& spec) {
  if (spec.model().from().empty()) return nullptr;
  absl::StatusOr<std::unique_ptr<Source>> source =
      OpenWeights(spec.model(), spec.has_lora() ? Adapters::kApart : Adapters::kMerged, SeededWeightsOf);
  if (absl::IsNotFound(source.status()) && NeedsFirstWeights(spec)) {
    throw FatalError(absl::StrCat("model.from: ", source.status().message(),
                                  ". The run needs those weights for as long as it lasts; "
                                  "put them back, or resume it with --set model.from=FOLDER"));
  }
  return ValueOrThrow(std::move(source));
}

}  // namespace

std::unique_ptr<Source> SeededWeightsOf(const v1::JobSpec& spec) {
  return SeededSource(ToArchitecture(spec.model()), spec.seed());
}

void FillFirstWeights(const v1::JobSpec& spec, Trainer& trainer) {
  FillInitialState(trainer, OpenFirstWeights(spec).get());
}

std::string LoadBase(const v1::JobSpec& spec, Trainer& trainer) {
  if (!FreezesWeights(spec)) return "";
  if (!trainer.frozen_digest()) {
    // An adapter that the run went on from may be gone by now.
    v1::JobSpec base = spec;
    if (spec.model().has_base()) base.mutable_model()->set_from(spec.model().base());
    FillFrozenWeights(trainer, OpenFirstWeights(base).get());
  }
  if (const std::optional<uint64_t> checksum = FrozenChecksum(trainer)) return FormatChecksum(*checksum);
  throw FatalError(BaseKeyOf(spec) + " does not hold the same weights for every rank; put the run's back and resume");
}

void ConfirmBase(const v1::JobSpec& spec, const std::string& checksum, v1::TrainerState* state) {
  if (state->base_checksum().empty()) state->set_base_checksum(checksum);
  if (state->base_checksum() == checksum) return;
  throw FatalError(BaseKeyOf(spec) +
                   " does not hold the frozen weights that the run was trained on; put them back, or "
                   "name their place with `muster resume --set`");
}

v1::TrainerState FillFirstState(const v1::JobSpec& spec, Trainer& trainer) {
  v1::TrainerState scalars;
  if (spec.fork_from().empty()) {
    FillFirstWeights(spec, trainer);
    StoreCounters(trainer.counters(), &scalars);
    return scalars;
  }
  if (!trainer.frozen_digest() && FreezesWeights(spec)) FillFrozenWeights(trainer, OpenFirstWeights(spec).get());
  const OpenedCheckpoint parent = ValueOrThrow(OpenCheckpoint(spec.fork_from()));
  const std::vector<LiveSlice> needs = trainer.State(Trainer::Part::kHeld);
  FillPlan plan(SlicesOf(needs));
  CopyPieces(plan.Take(parent.source->slices()), *parent.source, needs, trainer.mesh());
  if (!plan.complete()) throw FatalError("fork_from: " + spec.fork_from() + " lacks " + plan.FirstMissing());
  scalars = parent.manifest.state();
  // A fork is often the way out of a run of non-finite steps.
  scalars.clear_skipped_in_a_row();
  // Its data may be other data, with another loss.
  scalars.clear_loss_trend();
  scalars.clear_spike_watch();
  scalars.mutable_last_metrics()->clear_eval_loss();
  scalars.mutable_last_metrics()->clear_eval_perplexity();
  trainer.counters() = ToCounters(scalars);
  trainer.StateChanged();
  return scalars;
}

}  // namespace muster
