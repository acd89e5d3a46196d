#include "worker/engine/runtime/job_inputs.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/job/step_samples.h"
#include "spdlog/spdlog.h"
#include "worker/engine/runtime/byte_collectives.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/job_config.h"
#include "worker/engine/runtime/reference_scores.h"

namespace muster {
namespace {

// So that a small corpus is pinned whole from the first step. The rest is hashed beside training.
constexpr int64_t kBytesHashedAtOnce = 64 << 20;
constexpr std::chrono::seconds kLongestPinSavePeriod{120};
constexpr int kLowestPriority = 19;

JobMirrors MirrorsOf(const v1::Assignment& assignment) {
  return {.s3 = assignment.mirror_dir(), .hub = assignment.confinement().hub_dir()};
}

v1::InputPin BroadcastPin(Group& world, const v1::InputPin& pin, int root) {
  const std::string bytes = BroadcastBytes(world, world.index() == root ? pin.SerializeAsString() : "", root);
  // Confirms that no abort spoiled the broadcast.
  world.Sum<int64_t>({0});
  v1::InputPin agreed;
  TORCH_CHECK(agreed.ParseFromString(bytes), "rank ", root, " sent a broken pin");
  return agreed;
}

// It rests for as long as it has worked, which leaves the storage to training at least half of the time.
void HashBesideTraining(WorkerLink& link, v1::PinRequest request, const JobMirrors& mirrors,
                        const std::stop_token& stop) {
  using std::chrono::steady_clock;
  // On Linux this concerns only the calling thread.
  setpriority(PRIO_PROCESS, 0, kLowestPriority);
  v1::InputPin& pin = *request.mutable_pin();
  std::chrono::seconds period{1};
  steady_clock::time_point saved = steady_clock::now();
  steady_clock::time_point rested = saved;
  const auto save = [&] {
    pin.set_revision(pin.revision() + 1);
    link.SendPin(pin);
    const absl::Status status = link.SavePin(request);
    if (!status.ok()) spdlog::warn("the hashes of the token files are not saved yet: {}", status.message());
    period = std::min(2 * period, kLongestPinSavePeriod);
    rested = saved = steady_clock::now();
    return status.ok();
  };
  HashBlocks(pin, mirrors, [&](int64_t /*bytes*/) {
    std::this_thread::sleep_for(steady_clock::now() - rested);
    rested = steady_clock::now();
    if (!stop.stop_requested() && rested - saved > period) save();
    return !stop.stop_requested();
  });
  while (!stop.stop_requested() && !save()) std::this_thread::sleep_for(period);
  if (IsHashed(pin)) spdlog::info("the token files are hashed");
}

// `data` may be null.
void WarnOfCutConversations(WorkerLink& link, const v1::JobSpec& spec, std::string_view key, const JobData* data) {
  if (data == nullptr || !spec.data().chat().truncate()) return;
  int64_t records = 0;
  int64_t cut = 0;
  int64_t emptied = 0;
  for (const Corpus& corpus : data->corpora()) {
    const Corpus::Counts counts = corpus.Count(corpus.records());
    records += corpus.records();
    cut += counts.truncated_records;
    emptied += counts.records_without_targets;
  }
  if (cut == 0) return;
  link.Warn(absl::StrFormat(
      "%d of the %d records in %s are conversations that are cut at data.seq_len = %d, and %d are left with no "
      "target. With data.seq_len unset, none is cut",
      cut, records, key, spec.data().seq_len(), emptied));
}

}  // namespace

JobRows JobInputs::Open(Generation& generation, Group& world) {
  const v1::JobSpec& spec = generation.spec();
  std::string skips;
  for (const v1::SampleRange& range : spec.data().skip())
    absl::StrAppend(&skips, range.first(), "-", range.last(), " ");
  if (std::exchange(skips_, skips) != skips) train_ = {};
  AgreeOnPin(generation, world);
  pin_is_new_ = pin_.job_id() != generation.assignment().generation().job_id();
  if (pin_is_new_) PinAnew(generation, world);
  ThrowIfError(OpenOnce(generation, DataUse::kTrain));
  ThrowIfError(HoldToPin(spec, DataUse::kTrain, pin_, train_));
  if (pin_is_new_ && world.index() == 0) {
    WarnOfCutConversations(link_, spec, "data.train", train_.data.get());
    WarnOfCutConversations(link_, spec, "data.eval", eval_.data.get());
  }
  if (!train_.left_out.empty()) {
    link_.Warn(absl::StrCat("data.train has new files, which this run leaves out: ", train_.left_out));
  }
  samples_ = train_.data->length();
  JobRows rows{.train = ToSampleSource(*train_.data), .length = samples_};
  if (!spec.data().eval().empty() && OpenEval(generation, world)) rows.eval = ToSampleSource(*eval_.data);
  if (spec.data().has_eval_fraction()) {
    held_out_ = train_.data->HeldOut(spec);
    rows.eval = ToSampleSource(*held_out_);
  }
  return rows;
}

void JobInputs::AgreeOnPin(Generation& generation, Group& world) {
  pin_ = generation.assignment().pin();
  const auto revisions = FromBytes<int64_t>(GatherBytes(world, ToBytes(std::vector<int64_t>{pin_.revision()})));
  const auto newest = std::ranges::max_element(revisions);
  if (*newest > 0 && std::ranges::min(revisions) == *newest) return;
  if (*newest == 0 && world.index() == 0) ReadPin(generation);
  pin_ = BroadcastPin(world, pin_, static_cast<int>(newest - revisions.begin()));
}

void JobInputs::ReadPin(Generation& generation) {
  link_.SendPhase(v1::PHASE_PREPARING);
  absl::StatusOr<v1::InputPin> stored = generation.ExchangePin(nullptr);
  if (absl::IsDataLoss(stored.status())) {
    link_.Warn(absl::StrCat("The inputs are pinned anew, since ", stored.status().message()));
    stored = v1::InputPin();
  }
  if (!stored.ok()) throw StorageError(std::string(stored.status().message()));
  pin_ = *std::move(stored);
  // A job that was resumed with other files takes its own pin over.
  if (NamesOtherFiles(generation.spec().data(), pin_, MirrorsOf(generation.assignment()))) pin_.clear_job_id();
  if (pin_.job_id() == generation.assignment().generation().job_id()) return;
  run_is_new_ = generation.FindSources().may_start_fresh();
  if (run_is_new_) pin_.Clear();
  if (!run_is_new_) pin_.set_assets(JobAssets::FindSaved(generation));
  // Each job may evaluate on what it likes.
  pin_.clear_eval();
}

void JobInputs::PinAnew(Generation& generation, Group& world) {
  // Every rank opens the data now, so that all nodes tokenise at once.
  ThrowIfError(OpenOnce(generation, DataUse::kTrain));
  const bool evaluates = !generation.spec().data().eval().empty();
  const absl::Status eval = evaluates ? OpenOnce(generation, DataUse::kEval) : absl::OkStatus();
  if (world.index() == 0) {
    // With no training to lose, it is better that the job be mended.
    if (run_is_new_) ThrowIfError(eval);
    const bool chats = std::ranges::any_of(train_.data->corpora(), &Corpus::has_conversations);
    const std::string assets = assets_.Settle(generation, pin_.assets(), chats);
    const v1::PinnedReference reference = pin_.reference();
    pin_ = ValueOrThrow(MakePin(generation.spec(), train_, eval_, pin_));
    if (!reference.weights().empty()) *pin_.mutable_reference() = reference;
    pin_.set_assets(assets);
    pin_.set_job_id(generation.assignment().generation().job_id());
    int64_t left = kBytesHashedAtOnce;
    HashBlocks(pin_, MirrorsOf(generation.assignment()), [&](int64_t bytes) {
      generation.monitor().Tick();
      return (left -= bytes) >= 0;
    });
  }
  pin_ = BroadcastPin(world, pin_, 0);
  // A file may have come between two ranks' looks.
  if (!HaveSameFiles(train_.found, pin_.train())) train_ = {};
  if (!HaveSameFiles(eval_.found, pin_.eval())) eval_ = {};
}

absl::Status JobInputs::OpenOnce(Generation& generation, DataUse use) {
  OpenedData& kept = use == DataUse::kTrain ? train_ : eval_;
  if (kept.data != nullptr) return absl::OkStatus();
  link_.SendPhase(v1::PHASE_PREPARING);
  const v1::Assignment& assignment = generation.assignment();
  const PrepareOptions options{.cache_dir = assignment.cache_dir(),
                               .mirrors = MirrorsOf(assignment),
                               .cpus = {assignment.node_cpus().begin(), assignment.node_cpus().end()},
                               .on_progress = [&](int64_t /*done*/, int64_t /*total*/) {
                                 generation.monitor().Count();
                                 return !generation.monitor().aborted();
                               }};
  const v1::JobSpec spec = assets_.SpecWith(generation, pin_.assets());
  absl::StatusOr<OpenedData> opened =
      OpenAsPinned(spec, use, use == DataUse::kTrain ? pin_.train() : pin_.eval(), options);
  generation.monitor().Tick();
  if (!opened.ok()) return opened.status();
  kept = *std::move(opened);
  return absl::OkStatus();
}

bool JobInputs::OpenEval(Generation& generation, Group& world) {
  absl::Status status = OpenOnce(generation, DataUse::kEval);
  if (status.ok() && pin_.has_eval()) status = HoldToPin(generation.spec(), DataUse::kEval, pin_, eval_);
  if (!status.ok()) {
    eval_ = {};
    link_.Warn(absl::StrCat("Training goes on without evaluation: ", status.message()));
  }
  const auto own = static_cast<int64_t>(status.ok() ? std::hash<std::string>()(eval_.found.fingerprint()) : 0);
  const auto all = FromBytes<int64_t>(GatherBytes(world, ToBytes(std::vector{own})));
  if (std::ranges::count(all, 0) > 0) return false;
  if (std::ranges::count(all, own) == world.size()) return true;
  link_.Warn("Training goes on without evaluation: data.eval does not hold the same tokens on every node");
  return false;
}

void JobInputs::Confirm(Generation& generation, Trainer& trainer, Restored& restored) {
  if (restored.from == v1::RESTORED_FROM_START) {
    ConfirmFirstState(generation.spec(), trainer, restored.scalars);
    restored.scalars.set_data_fingerprint(train_.found.fingerprint());
  } else if (restored.scalars.data_fingerprint() != train_.found.fingerprint()) {
    throw FatalError(
        fmt::format("data.train does not hold the tokens that steps 1 to {} were trained on; put the "
                    "files back, or start a new run from this one's weights with model.from",
                    restored.scalars.step()));
  }
  if (pin_is_new_) {
    if (generation.rank() == 0) {
      assets_.Save(generation);
      ValueOrThrow(generation.ExchangePin(&pin_));
    }
    // No worker may keep a pin that output_dir lacks.
    trainer.mesh().world().Sum<int64_t>({0});
  }
  if (pin_.revision() > generation.assignment().pin().revision()) link_.SendPin(pin_);
  if (generation.rank() != 0 || IsHashed(pin_)) return;
  hashing_ = {};
  // Nothing waits for it, since it may be stuck in storage.
  std::thread(HashBesideTraining, std::ref(link_), generation.PinRequest(&pin_), MirrorsOf(generation.assignment()),
              hashing_.get_token())
      .detach();
}

bool JobInputs::AddReference(Generation& generation, Trainer& trainer, const v1::TrainerState& state, JobRows& rows,
                             const std::function<void()>& load_first_weights) {
  const v1::JobSpec& spec = generation.spec();
  v1::PinnedReference& pinned = *pin_.mutable_reference();
  const ReferenceScores train(pinned.mutable_train(), *train_.data);
  rows.train.reference = std::bind_front(&ReferenceScores::At, train);
  const int64_t steps =
      std::min(LastStepFrom(state, spec, rows.length) - state.step(), kMaxSamples / spec.train().global_batch());
  const int64_t end = rows.train.size.value_or(state.sample_cursor() + steps * spec.train().global_batch());
  std::vector missing = {std::pair(train, train.Missing(state.sample_cursor(), end))};
  if (rows.eval) {
    const JobData& data = held_out_ ? *held_out_ : *eval_.data;
    if (pinned.eval_fingerprint() != data.fingerprint()) pinned.clear_eval();
    pinned.set_eval_fingerprint(data.fingerprint());
    const ReferenceScores eval(held_out_ ? pinned.mutable_train() : pinned.mutable_eval(), data);
    rows.eval->reference = std::bind_front(&ReferenceScores::At, eval);
    missing.emplace_back(eval, eval.Missing(0, rows.eval->size.value()));
  }
  if (std::ranges::all_of(missing, [](const auto& one) { return one.second.empty(); })) return false;

  load_first_weights();
  const std::string weights = absl::StrFormat("%016x", WeightsDigest(trainer));
  if (!pinned.weights().empty() && pinned.weights() != weights) {
    throw FatalError(
        "model.from: " + spec.model().from() +
        " does not hold the weights that the run began with, which are its reference; put them back and resume");
  }
  pinned.set_weights(weights);
  for (const auto& [scores, cursors] : missing) scores.Score(cursors, trainer);
  pin_.set_revision(pin_.revision() + 1);
  if (generation.rank() == 0) ValueOrThrow(generation.ExchangePin(&pin_));
  trainer.mesh().world().Sum<int64_t>({0});
  link_.SendPin(pin_);
  return true;
}

void JobInputs::ConfirmFirstState(const v1::JobSpec& spec, Trainer& trainer, const v1::TrainerState& scalars) {
  const bool forks = !spec.fork_from().empty();
  if (!forks && spec.model().from().empty()) return;
  const std::string hash = absl::StrFormat("%016x%08x", WeightsDigest(trainer), scalars.history());
  if (pin_is_new_) pin_.set_first_state(hash);
  if (pin_.first_state().empty() || pin_.first_state() == hash) return;
  throw FatalError(absl::StrCat(forks ? "fork_from: " : "model.from: ", forks ? spec.fork_from() : spec.model().from(),
                                " does not hold the weights that the run began with; put them back and resume, or "
                                "submit the job again to start from these"));
}

}  // namespace muster
