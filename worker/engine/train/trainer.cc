#include "worker/engine/train/trainer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "worker/engine/device/host_copy.h"
#include "worker/engine/kernels/random.h"

namespace muster {
namespace {

// The start of StepReduction::sums. The loss's other sums follow, then the tokens of each expert, and then the
// optimiser's terms.
enum ReductionEntry { kBalanceLoss, kGradientSquares, kRows, kTokens, kTargets, kLoss, kReductionEntries };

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

}  // namespace

Trainer::Trainer(const TrainConfig& config, const Layout& layout, int rank)
    : config_(config),
      mesh_(layout, rank),
      model_(config_.model, config_.compute, mesh_),
      logical_(LogicalParameters(config_.model)),
      optimizer_(MakeOptimizer({config_.optimizer, model_.buckets(), logical_, device_})) {
  counters_.loss_scale.value = config_.optimizer.scaling.initial;
}

void Trainer::Allocate(at::Device device, bool trains) {
  device_ = device;
  mesh_.timeline().Follow(device);
  for (Bucket& bucket : model_.frozen_buckets()) bucket.AllocateWeights(device);
  for (Bucket& bucket : model_.buckets()) {
    bucket.AllocateWeights(device);
    if (trains) bucket.AllocateForTraining(optimizer_->StatePrefixes().size());
  }
}

std::vector<LiveSlice> Trainer::State(Part part) const {
  const std::vector<std::string> prefixes = optimizer_->StatePrefixes();
  std::vector<LiveSlice> slices;
  for (const Bucket& bucket : model_.buckets()) {
    AddSlices(bucket, part, "", bucket.master(), slices);
    std::vector<at::Tensor> state = bucket.optimizer_state();
    if (!bucket.master().defined()) state.resize(prefixes.size());
    for (size_t i = 0; i < state.size(); ++i) AddSlices(bucket, part, prefixes[i], state[i], slices);
  }
  return slices;
}

std::vector<at::Tensor> Trainer::MasterWeights() const {
  std::vector<at::Tensor> weights;
  for (const Bucket& bucket : model_.buckets()) weights.push_back(bucket.master());
  return weights;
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
  for (Bucket* bucket : model_.AllBuckets()) bucket->DropPending();
}

void Trainer::ResetTotals(const Loss& loss) {
  const auto fp64 = at::TensorOptions(device_).dtype(at::kDouble);
  totals_ = {at::zeros({loss.sums}, fp64), at::zeros({}, fp64), at::zeros({config_.model.moe.experts}, fp64)};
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

Batch Trainer::Read(const SampleSource& source, int64_t cursor) {
  const auto doing = mesh_.Doing(Activity::kData, "read the batch");
  return ReadBatch(source, cursor, config_.batch, mesh_);
}

void Trainer::ComputeGradients(const SampleSource& source) {
  awaits_reduction_ = false;
  ResetTotals(config_.loss);
  std::optional<Batch> ready = std::exchange(next_batch_, std::nullopt);
  const int64_t cursor = counters_.sample_cursor;
  batch_ = ready && ready->cursor == cursor ? *std::move(ready) : Read(source, cursor);
  const double scale = counters_.loss_scale.value;
  const auto rows = static_cast<double>(batch_.rows);
  const Pass like{.training = true,
                  .loss = &config_.loss,
                  .loss_weight = Ratio(scale, config_.loss.of_rows ? rows : static_cast<double>(batch_.targets)),
                  .balance_weight = Ratio(scale, rows)};
  const Schedule schedule = TrainingSchedule(mesh_.layout(), static_cast<int>(batch_.micro_batches.size()));
  MakeExecutor(PassesOf(batch_, like)).Train(schedule);
}

void Trainer::ReadAhead(const SampleSource& source) {
  try {
    next_batch_ = Read(source, batch_.cursor + batch_.rows);
  } catch (const std::exception&) {
    next_batch_.reset();
  }
}

UpdateInputs Trainer::InputsFor(double gradient_squares) const {
  return {.updates_before = counters_.updates,
          .loss_scale = counters_.loss_scale.value,
          .grad_norm = std::sqrt(gradient_squares) / counters_.loss_scale.value};
}

at::Tensor Trainer::ReductionTerms(std::span<const double> control_flags) {
  const auto measuring = mesh_.Doing(Activity::kUpdate, "norms");
  const double once = mesh_.rank() == 0 ? 1 : 0;
  std::vector<double> from_host;
  for (const int64_t count : {batch_.rows, batch_.tokens, batch_.targets}) {
    from_host.push_back(once * static_cast<double>(count));
  }
  from_host.insert(from_host.end(), control_flags.begin(), control_flags.end());
  const at::Tensor uploaded = ToDevice(at::tensor(from_host), device_);

  at::Tensor squares = optimizer_->GradientSquares().sum(0, /*keepdim=*/true);
  const at::Tensor optimizer_terms = optimizer_->ReductionTerms(InputsFor(0), [&] {
    const at::Tensor all = mesh_.world().AllReduce(squares).Wait();
    squares = mesh_.rank() == 0 ? all : at::zeros_like(all);
    return all[0];
  });
  return at::cat({totals_.balance_loss.view(1), squares, uploaded.slice(0, 0, 3), totals_.loss, totals_.expert_tokens_E,
                  optimizer_terms, uploaded.slice(0, 3)});
}

StepReduction Trainer::AllReduceStep(std::span<const double> control_flags, const at::Tensor& late_flags) {
  at::Tensor terms = ReductionTerms(control_flags);
  const int64_t first_late_flag = terms.numel();
  if (late_flags.defined()) terms = at::cat({terms, ToDevice(late_flags, device_, at::kDouble)});
  // A GPU may not have the gradients yet. But no rank sees the all-reduce's result unless this one's come out right.
  mesh_.Tick();
  awaits_reduction_ = true;
  const auto reducing = mesh_.Doing(Activity::kWaiting, "the step's all-reduce");
  const at::Tensor on_host = mesh_.world().Sum(terms);
  const std::span sums(on_host.const_data_ptr<double>(), on_host.numel());
  const auto first_flag = sums.begin() + first_late_flag - std::ssize(control_flags);
  return {.sums = {sums.begin(), first_flag}, .control_flags = {first_flag, sums.end()}};
}

StepResult Trainer::Apply(const StepReduction& reduction) {
  TORCH_CHECK(awaits_reduction_, "step ", counters_.step + 1, " has no gradients to apply");
  const auto doing = mesh_.Doing(Activity::kUpdate, "update");
  const std::vector<double>& sums = reduction.sums;
  const auto expert_tokens = sums.begin() + kLoss + config_.loss.sums;
  const auto optimizer_terms = expert_tokens + config_.model.moe.experts;
  const double count = sums[config_.loss.of_rows ? kRows : kTargets];
  const UpdateInputs inputs = InputsFor(sums[kGradientSquares]);
  StepResult result{.loss = Ratio(sums[kLoss], count),
                    .loss_details = Means({sums.begin() + kReductionEntries, expert_tokens}, count),
                    .balance_loss = Ratio(sums[kBalanceLoss], sums[kRows]),
                    .loss_scale = inputs.loss_scale,
                    .overflow = !std::isfinite(inputs.grad_norm),
                    .grad_norm = inputs.grad_norm,
                    .lr = config_.optimizer.lr.At(counters_.updates),
                    .tokens = std::llround(sums[kTokens]),
                    .targets = std::llround(sums[kTargets]),
                    .expert_tokens = {expert_tokens, optimizer_terms}};

  const LossScaling& scaling = config_.optimizer.scaling;
  if (result.overflow) {
    ++counters_.skipped_steps;
    if (!scaling.CanLower(counters_.loss_scale)) ++counters_.skipped_in_a_row;
  } else if (result.targets == 0) {
    ++counters_.empty_steps;
  } else {
    optimizer_->Update(inputs, {optimizer_terms, sums.end()});
    ++counters_.updates;
    counters_.skipped_in_a_row = 0;
  }
  ++counters_.step;
  counters_.sample_cursor += std::llround(sums[kRows]);
  counters_.loss_scale = scaling.Next(counters_.loss_scale, counters_.step, result.overflow);
  for (const ReductionEntry entry : {kLoss, kGradientSquares}) {
    counters_.history = static_cast<uint32_t>(RandomBits(std::bit_cast<uint64_t>(sums[entry]), counters_.history));
  }
  awaits_reduction_ = false;
  last_reduction_ = reduction;
  return result;
}

std::string Trainer::FindNonFinite() {
  const at::Tensor sums = mesh_.world().ToHost(optimizer_->GradientSquares());
  const std::span squares(sums.const_data_ptr<double>(), sums.numel());
  const auto first = std::ranges::find_if(squares, [](double sum) { return !std::isfinite(sum); }) - squares.begin();
  const at::Tensor firsts = mesh_.world().AllGather(at::tensor({static_cast<int64_t>(first)})).Wait();
  for (int rank = 0; rank < firsts.numel(); ++rank) {
    const auto number = firsts[rank].item<int64_t>();
    if (number < std::ssize(logical_)) return c10::str("first on rank ", rank, " in ", logical_[number].slice.name);
  }
  return "on no rank now";
}

void Trainer::RunForward(Batch batch, const Loss& loss) {
  const Schedule schedule = ForwardSchedule(mesh_.layout(), static_cast<int>(batch.micro_batches.size()));
  MakeExecutor(PassesOf(batch, {.loss = &loss})).Evaluate(schedule);
}

Evaluation Trainer::Evaluate(const SampleSource& source) {
  ResetTotals(config_.loss);
  int64_t targets = 0;
  for (int64_t cursor = 0; cursor < source.size.value(); cursor += config_.batch.global_batch) {
    Batch batch = Read(source, cursor);
    targets += batch.targets;
    RunForward(std::move(batch), config_.loss);
  }
  const at::Tensor on_host = mesh_.world().Sum(totals_.loss);
  const std::span sums(on_host.const_data_ptr<double>(), on_host.numel());
  const auto count = static_cast<double>(config_.loss.of_rows ? *source.size : targets);
  return {.loss = Ratio(sums[0], count), .loss_details = Means(sums.subspan(1), count), .targets = targets};
}

std::vector<PairScores> Trainer::ScorePairs(const SampleSource& source, int64_t cursor) {
  Batch batch = Read(source, cursor);
  std::vector<PairScores> scores(batch.rows);
  const Loss loss = AnswerScores(batch.rows);
  ResetTotals(loss);
  RunForward(std::move(batch), loss);
  const at::Tensor sums = mesh_.world().Sum(totals_.loss).to(at::kFloat);
  for (size_t row = 0; row < scores.size(); ++row) {
    std::copy_n(sums.const_data_ptr<float>() + 2 * row, 2, scores[row].begin());
  }
  return scores;
}

at::Tensor Trainer::Logits(std::span<const int32_t> tokens, int64_t first_position, KeyValueCache& cache) {
  return MakeExecutor({{Pass{.rows = RowsOfTokens(tokens, first_position, device_), .cache = &cache}}}).Decode();
}

}  // namespace muster
