#include "worker/engine/train/trainer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "worker/engine/device/host_copy.h"
#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/random.h"
#include "worker/engine/optim/expert_bias.h"

namespace muster {
namespace {

// StepReduction::sums starts with counts, then the tokens of each expert, and then Totals::choices_LE.
enum CountEntry { kRows, kTokens, kTargets, kCountEntries };
// These follow, then the loss's other sums, and then the optimiser's terms.
enum BinnedEntry { kBalanceLoss, kZLoss, kGradientSquares, kLoss };

// Each of `terms` has a term for each of `sums` sums.
at::Tensor BinsOf(const std::vector<at::Tensor>& terms, int64_t sums, c10::Device device) {
  const auto fp64 = at::TensorOptions(device).dtype(at::kDouble);
  if (terms.empty()) return at::zeros({sums, kSumBins}, fp64);
  const at::Tensor all = at::stack(terms).flatten();
  return SumIntoBins(all, at::arange(all.numel(), fp64.dtype(at::kLong)).remainder_(sums), sums);
}

std::vector<double> ValuesOf(const at::Tensor& on_host) {
  return {on_host.const_data_ptr<double>(), on_host.const_data_ptr<double>() + on_host.numel()};
}

std::vector<double> SumBinsOverRanks(Group& world, const at::Tensor& bins) {
  return ValuesOf(SumOfBins(world.Sum(bins.flatten()).view_as(bins)));
}

std::vector<Segment> SegmentsOf(const Bucket& bucket, Trainer::Part part) {
  return part == Trainer::Part::kHeld ? bucket.Held() : bucket.Owned();
}

void AddSlices(const Bucket& bucket, Trainer::Part part, std::string_view prefix, const at::Tensor& shard,
               std::vector<LiveSlice>& slices) {
  for (const Segment& segment : SegmentsOf(bucket, part)) {
    slices.push_back({segment.slice, shard.defined() ? segment.In(shard) : at::Tensor(), bucket.CountCopies(segment),
                      bucket.HoldsFirstCopy(segment)});
    slices.back().slice.name.insert(0, prefix);
  }
}

double Ratio(double sum, double count) { return count > 0 ? sum / count : 0; }

std::vector<double> Means(std::span<const double> sums, double count) {
  std::vector<double> means;
  for (const double sum : sums) means.push_back(Ratio(sum, count));
  return means;
}

// With the settings that follow from others.
TrainConfig Completed(TrainConfig config) {
  config.compute.matrices_apart = config.optimizer.type == "muon";
  config.optimizer.narrow_muon = config.compute.type != at::kFloat;
  return config;
}

}  // namespace

Trainer::Trainer(const TrainConfig& config, const Layout& layout, int rank)
    : config_(Completed(config)),
      mesh_(layout, rank),
      model_(config_.model, config_.compute, mesh_),
      logical_(LogicalParameters(config_.model)),
      optimizer_(MakeOptimizer({config_.optimizer, model_.buckets(), logical_, device_, mesh_,
                                [this] { return StageParameters(config_.model, mesh_.layout(), mesh_.stage()); }})) {
  counters_.loss_scale.value = config_.optimizer.scaling.initial;
}

void Trainer::Allocate(at::Device device, bool trains) {
  device_ = device;
  mesh_.timeline().Follow(device);
  for (Bucket& bucket : model_.frozen_buckets()) bucket.AllocateWeights(device);
  for (Bucket& bucket : model_.buckets()) {
    bucket.AllocateWeights(device);
    if (trains) bucket.AllocateForTraining(optimizer_->CountStates(bucket));
  }
}

std::vector<LiveSlice> Trainer::State(Part part) const {
  const std::vector<std::string> prefixes = optimizer_->StatePrefixes();
  std::vector<LiveSlice> slices;
  for (const Bucket& bucket : model_.buckets()) {
    AddSlices(bucket, part, "", bucket.master(), slices);
    std::vector<at::Tensor> state = bucket.optimizer_state();
    if (!bucket.master().defined()) state.resize(optimizer_->CountStates(bucket));
    for (size_t i = 0; i < state.size(); ++i) AddSlices(bucket, part, prefixes[i], state[i], slices);
  }
  return slices;
}

at::Tensor Trainer::BitsOfFrozenWeights() {
  at::Tensor sum = at::zeros({}, at::TensorOptions(device_).dtype(at::kLong));
  for (const Bucket& bucket : model_.frozen_buckets()) sum.add_(bucket.BitsOfShard());
  return sum;
}

std::vector<LiveSlice> Trainer::FrozenWeights() {
  std::vector<LiveSlice> slices;
  for (const Bucket& bucket : model_.frozen_buckets())
    AddSlices(bucket, Part::kHeld, "", bucket.compute_copy(), slices);
  return slices;
}

std::vector<LiveSlice> Trainer::Gradients(Part part) const {
  std::vector<LiveSlice> slices;
  for (const Bucket& bucket : model_.buckets()) AddSlices(bucket, part, "", bucket.shard_grad(), slices);
  return slices;
}

void Trainer::StateChanged() {
  awaits_reduction_ = false;
  last_reduction_.reset();
  for (Bucket& bucket : model_.buckets()) bucket.PublishWeights();
  for (Bucket& bucket : model_.frozen_buckets()) bucket.DropPending();
}

void Trainer::DropPending() {
  next_batch_.reset();
  mesh_.audit().Stop();
  for (Bucket* bucket : model_.AllBuckets()) bucket->DropPending();
}

void Trainer::ResetTotals() {
  const MoeConfig& moe = config_.model.moe;
  const auto fp64 = at::TensorOptions(device_).dtype(at::kDouble);
  totals_ = {.expert_tokens_E = at::zeros({moe.experts}, fp64),
             .choices_LE = at::zeros({moe.bias_update_rate > 0 ? config_.model.layers : 0, moe.experts}, fp64)};
}

int64_t Trainer::CountCounts() const {
  const MoeConfig& moe = config_.model.moe;
  return kCountEntries + moe.experts * (1 + (moe.bias_update_rate > 0 ? config_.model.layers : 0));
}

std::vector<std::vector<Pass>> Trainer::PassesOf(Batch& batch, const Pass& like) {
  batch.MoveTo(device_);
  std::vector<std::vector<Pass>> passes;
  for (std::vector<TokenBatch>& pieces : std::exchange(batch.micro_batches, {})) {
    passes.emplace_back();
    for (TokenBatch& rows : pieces) {
      Pass& pass = passes.back().emplace_back(like);
      pass.rows = std::move(rows);
      pass.totals = &totals_;
    }
  }
  return passes;
}

PipelineExecutor Trainer::MakeExecutor(std::vector<std::vector<Pass>> passes) {
  return {model_,
          mesh_,
          std::move(passes),
          config_.compute.recompute,
          config_.model.hidden,
          at::TensorOptions(device_).dtype(config_.compute.type)};
}

Batch Trainer::Read(const SampleSource& source, int64_t cursor, int64_t rows, int rotation) {
  const auto doing = mesh_.Doing(Activity::kData, "read the batch");
  BatchShape shape = config_.batch;
  shape.global_batch = rows;
  return ReadBatch(source, cursor, shape, mesh_, rotation, config_.model.WidestWindow());
}

void Trainer::ComputeGradients(const SampleSource& source, int rotation) {
  awaits_reduction_ = false;
  ResetTotals();
  std::optional<Batch> ready = std::exchange(next_batch_, std::nullopt);
  const int64_t cursor = counters_.sample_cursor;
  batch_ = ready && ready->cursor == cursor && rotation == 0
               ? *std::move(ready)
               : Read(source, cursor, RowsAfter(counters_.step), rotation);
  const double scale = counters_.loss_scale.value;
  const auto rows = static_cast<double>(batch_.rows);
  const Pass like{.training = true,
                  .loss = &config_.loss,
                  .loss_weight = Ratio(scale, config_.loss.of_rows ? rows : static_cast<double>(batch_.targets)),
                  .balance_weight = Ratio(scale, rows),
                  .z_weight = config_.z_weight};
  const Schedule schedule = TrainingSchedule(mesh_.layout(), static_cast<int>(batch_.micro_batches.size()));
  MakeExecutor(PassesOf(batch_, like)).Train(schedule, batch_.logical_micro_batches, rotation);
}

void Trainer::ReadAhead(const SampleSource& source) {
  try {
    next_batch_ = Read(source, batch_.cursor + batch_.rows, RowsAfter(counters_.step + 1));
  } catch (const std::exception&) {
    next_batch_.reset();
  }
}

UpdateInputs Trainer::InputsFor(double gradient_squares) const {
  return {.updates_before = counters_.updates,
          .loss_scale = counters_.loss_scale.value,
          .grad_norm = std::sqrt(gradient_squares) / counters_.loss_scale.value};
}

at::Tensor Trainer::BinnedTerms() {
  const auto measuring = mesh_.Doing(Activity::kUpdate, "norms");
  at::Tensor squares = optimizer_->GradientSquares(/*by_parameter=*/false);
  const at::Tensor optimizer_terms = optimizer_->ReductionTerms(InputsFor(0), [&] {
    const at::Tensor all = mesh_.world().AllReduce(squares).Wait();
    squares = mesh_.rank() == 0 ? all : at::zeros_like(all);
    return SumOfBins(all[0]);
  });
  return at::cat({BinsOf(totals_.balance_terms, 1, device_), BinsOf(totals_.z_terms, 1, device_), squares,
                  BinsOf(totals_.loss_terms, config_.loss.sums, device_), optimizer_terms});
}

StepReduction Trainer::AllReduceStep(std::span<const double> control_flags, const at::Tensor& late_flags) {
  const at::Tensor bins = BinnedTerms();
  std::vector<double> from_host;
  for (const int64_t count : {batch_.rows, batch_.tokens, batch_.targets}) {
    from_host.push_back(mesh_.rank() == 0 ? static_cast<double>(count) : 0);
  }
  from_host.insert(from_host.end(), control_flags.begin(), control_flags.end());
  const at::Tensor uploaded = ToDevice(at::tensor(from_host), device_);
  std::vector terms = {uploaded.slice(0, 0, kCountEntries), totals_.expert_tokens_E, totals_.choices_LE.flatten(),
                       bins.flatten(), uploaded.slice(0, kCountEntries)};
  if (late_flags.defined()) terms.push_back(ToDevice(late_flags, device_, at::kDouble));
  // A GPU may not have the gradients yet. But no rank sees the all-reduce's result unless this one's come out right.
  mesh_.Tick();
  awaits_reduction_ = true;
  const auto reducing = mesh_.Doing(Activity::kWaiting, "the step's all-reduce");
  const int64_t counts = CountCounts();
  const std::vector<at::Tensor> sums = mesh_.world().Sum(at::cat(terms)).tensor_split({counts, counts + bins.numel()});
  return {.sums = ValuesOf(at::cat({sums[0], SumOfBins(sums[1].view_as(bins))})), .control_flags = ValuesOf(sums[2])};
}

StepResult Trainer::Apply(const StepReduction& reduction) {
  TORCH_CHECK(awaits_reduction_, "step ", counters_.step + 1, " has no gradients to apply");
  const auto doing = mesh_.Doing(Activity::kUpdate, "update");
  const std::span counts = std::span(reduction.sums).first(CountCounts());
  const std::span choices = counts.subspan(kCountEntries + config_.model.moe.experts);
  const std::span sums = std::span(reduction.sums).subspan(counts.size());
  const double count = counts[config_.loss.of_rows ? kRows : kTargets];
  const UpdateInputs inputs = InputsFor(sums[kGradientSquares]);
  StepResult result{.loss = Ratio(sums[kLoss], count),
                    .loss_details = Means(sums.subspan(kLoss + 1, config_.loss.sums - 1), count),
                    .balance_loss = Ratio(sums[kBalanceLoss], counts[kRows]),
                    .z_loss = Ratio(sums[kZLoss], counts[kTargets]),
                    .loss_scale = inputs.loss_scale,
                    .overflow = !std::isfinite(inputs.grad_norm),
                    .grad_norm = inputs.grad_norm,
                    .lr = config_.optimizer.lr.At(counters_.updates),
                    .tokens = std::llround(counts[kTokens]),
                    .targets = std::llround(counts[kTargets]),
                    .expert_tokens = {counts.begin() + kCountEntries, counts.end() - std::ssize(choices)}};

  const LossScaling& scaling = config_.optimizer.scaling;
  if (result.overflow) {
    ++counters_.skipped_steps;
    if (!scaling.CanLower(counters_.loss_scale)) ++counters_.skipped_in_a_row;
  } else if (result.targets == 0) {
    ++counters_.empty_steps;
  } else {
    result.state_bits = optimizer_->Update(inputs, sums.subspan(kLoss + config_.loss.sums));
    if (!choices.empty()) MoveSelectionBiases(model_.buckets(), config_.model.moe, choices, result.state_bits);
    ++counters_.updates;
    counters_.skipped_in_a_row = 0;
  }
  ++counters_.step;
  counters_.sample_cursor += std::llround(counts[kRows]);
  counters_.loss_scale = scaling.Next(counters_.loss_scale, counters_.step, result.overflow);
  for (const BinnedEntry entry : {kLoss, kGradientSquares}) {
    counters_.history = static_cast<uint32_t>(RandomBits(std::bit_cast<uint64_t>(sums[entry]), counters_.history));
  }
  awaits_reduction_ = false;
  last_reduction_ = reduction;
  return result;
}

std::string Trainer::FindNonFinite() {
  const at::Tensor sums = mesh_.world().ToHost(SumOfBins(optimizer_->GradientSquares(/*by_parameter=*/true)));
  const std::span squares(sums.const_data_ptr<double>(), sums.numel());
  const auto first = std::ranges::find_if(squares, [](double sum) { return !std::isfinite(sum); }) - squares.begin();
  const at::Tensor firsts = mesh_.world().AllGather(at::tensor({static_cast<int64_t>(first)})).Wait();
  for (int rank = 0; rank < firsts.numel(); ++rank) {
    const auto number = firsts[rank].item<int64_t>();
    if (number < std::ssize(logical_)) return c10::str("first on rank ", rank, " in ", logical_[number].slice.name);
  }
  return "on no rank now";
}

at::Tensor Trainer::RunForward(Batch batch, const Loss& loss) {
  ResetTotals();
  const Schedule schedule = ForwardSchedule(mesh_.layout(), static_cast<int>(batch.micro_batches.size()));
  MakeExecutor(PassesOf(batch, {.loss = &loss})).Evaluate(schedule);
  return BinsOf(totals_.loss_terms, loss.sums, device_);
}

Evaluation Trainer::Evaluate(const SampleSource& source) {
  const at::Tensor bins = BinsOf({}, config_.loss.sums, device_);
  int64_t targets = 0;
  for (int64_t cursor = 0; cursor < source.size.value(); cursor += config_.batch.global_batch) {
    Batch batch = Read(source, cursor, config_.batch.global_batch);
    targets += batch.targets;
    bins.add_(RunForward(std::move(batch), config_.loss));
  }
  const std::vector<double> sums = SumBinsOverRanks(mesh_.world(), bins);
  const auto count = static_cast<double>(config_.loss.of_rows ? *source.size : targets);
  return {.loss = Ratio(sums[0], count), .loss_details = Means(std::span(sums).subspan(1), count), .targets = targets};
}

std::vector<PairScores> Trainer::ScorePairs(const SampleSource& source, int64_t cursor) {
  Batch batch = Read(source, cursor, config_.batch.global_batch);
  std::vector<PairScores> scores(batch.rows);
  const Loss loss = AnswerScores(batch.rows);
  const std::vector<double> sums = SumBinsOverRanks(mesh_.world(), RunForward(std::move(batch), loss));
  for (size_t row = 0; row < scores.size(); ++row) {
    scores[row] = {static_cast<float>(sums[2 * row]), static_cast<float>(sums[2 * row + 1])};
  }
  return scores;
}

at::Tensor Trainer::Logits(std::span<const int32_t> tokens, int64_t first_position, KeyValueCache& cache) {
  return MakeExecutor({{Pass{.rows = RowsOfTokens(tokens, first_position, device_), .cache = &cache}}}).Decode();
}

}  // namespace muster
