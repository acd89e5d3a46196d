#include "worker/engine/train/pipeline_executor.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>

#include "worker/engine/parallel/tensor_axis.h"

namespace muster {
namespace {

// Gathers a unit's weights, and starts on those of the unit that comes after it.
void Acquire(const Unit& unit, const Unit* next) {
  for (Bucket* bucket : unit.buckets) bucket->PrefetchWeights();
  if (next != nullptr) {
    for (Bucket* bucket : next->buckets) bucket->PrefetchWeights();
  }
  for (Bucket* bucket : unit.buckets) bucket->AcquireWeights();
}

void Release(const Unit& unit) {
  for (Bucket* bucket : unit.buckets) bucket->ReleaseWeights();
}

void OpenGradients(const Unit& unit) {
  for (Bucket* bucket : unit.trainable_buckets) bucket->OpenGradient();
}

// Both ends of a transfer leave it out.
bool IsBelowWhatTrains(const Action& action, int first_backward_stage) {
  if (action.op == Op::kForward || action.op == Op::kSendActivation || action.op == Op::kReceiveActivation)
    return false;
  return (action.op == Op::kSendGradient ? PeerStage(action) : action.stage) < first_backward_stage;
}

std::vector<at::Tensor> WaitAll(std::vector<Pending>& pending) {
  std::vector<at::Tensor> values;
  for (Pending& one : pending) values.push_back(one.Wait());
  return values;
}

// Each data replica has a group of its own for this sum, and all must get the same bits.
at::Tensor SumInRankOrder(Group& group, std::vector<at::Tensor> parts) {
  int64_t size = 0;
  for (const at::Tensor& part : parts) size += part.numel();
  parts.push_back(parts.front().new_zeros({group.size() - size % group.size()}));
  return group.AllReduceInOrder(at::cat(parts)).Wait();
}

// One sum for each group that shares parameters, however many there are.
void SumOverTensorCopies(std::deque<Bucket>& buckets) {
  // By size, which is the same order on every rank.
  std::map<int, std::pair<Group*, std::vector<at::Tensor>>> shared;
  for (const Bucket& bucket : buckets) {
    for (const Segment& segment : bucket.Held()) {
      Group* copies = segment.parameter->copies;
      if (copies == nullptr || copies->size() == 1) continue;
      shared[copies->size()].first = copies;
      shared[copies->size()].second.push_back(segment.In(bucket.shard_grad()));
    }
  }
  for (auto& [group, parts] : std::views::values(shared)) {
    const at::Tensor sums = SumInRankOrder(*group, parts);
    int64_t offset = 0;
    for (const at::Tensor& part : parts) {
      part.copy_(sums.narrow(0, offset, part.numel()));
      offset += part.numel();
    }
  }
}

}  // namespace

PipelineExecutor::PipelineExecutor(Transformer& model, Mesh& mesh, std::vector<std::vector<Pass>> passes,
                                   RecomputeMode recompute, int64_t hidden, at::TensorOptions stream)
    : model_(model), mesh_(mesh), passes_(std::move(passes)), recompute_(recompute), hidden_(hidden), stream_(stream) {}

void PipelineExecutor::Train(const Schedule& schedule, int64_t logical_micro_batches, int rotation) {
  training_ = true;
  deferring_ = schedule.defers_weight_gradients;
  std::map<const Bucket*, int> users;
  for (const Unit& unit : model_.stages() | std::views::values | std::views::join) {
    for (const Bucket* bucket : unit.trainable_buckets) ++users[bucket];
  }
  for (Bucket& bucket : model_.buckets()) bucket.BeginStep({users[&bucket], logical_micro_batches, rotation});
  Run(schedule);
  SumGradients();
}

void PipelineExecutor::Evaluate(const Schedule& schedule) { Run(schedule); }

at::Tensor PipelineExecutor::Decode() { return Forward({Op::kForward, 0, 0}, Pieces(1)).front(); }

void PipelineExecutor::Run(const Schedule& schedule) {
  Group& pipeline = mesh_.pipeline();
  const Layout& layout = mesh_.layout();
  const int64_t pieces = layout.micro_batch_pieces;
  const TensorAxis axis(mesh_.tensor(), layout.sequence);
  Pending last_send;
  for (const Action& action : schedule.ranks[mesh_.stage()]) {
    if (IsBelowWhatTrains(action, model_.first_backward_stage())) continue;
    Visit& visit = VisitOf(action);
    std::vector<int64_t> tokens;
    for (const Pass& pass : passes_[action.micro_batch]) tokens.push_back(axis.StreamTokens(pass.rows.tokens()));
    switch (action.op) {
      case Op::kReceiveActivation:
      case Op::kReceiveGradient:
        visit.arriving = pipeline.Receive(at::empty({c10::sum_integers(tokens), hidden_}, stream_),
                                          PeerStage(action) % layout.pipeline);
        break;
      case Op::kSendActivation:
      case Op::kSendGradient:
        std::exchange(last_send, pipeline.Send(std::exchange(visit.leaving, {}), PeerStage(action) % layout.pipeline))
            .Wait();
        break;
      case Op::kForward:
      case Op::kBackward: {
        const at::Tensor arrived = std::exchange(visit.arriving, {}).Wait();
        Pieces in = arrived.defined() ? arrived.split_with_sizes(tokens) : Pieces(pieces);
        const Pieces out = action.op == Op::kForward ? Forward(action, in) : Backward(action, std::move(in));
        const bool goes_on = action.op == Op::kForward || action.stage > model_.first_backward_stage();
        if (goes_on && out.front().defined()) visit.leaving = pieces == 1 ? out.front() : at::cat(out);
        break;
      }
      case Op::kWeightGradients:
        AddDeferredGradients(action);
        break;
    }
  }
  last_send.Wait();
}

// A piece's traffic is waited for only when its next layer starts, so it overlaps the other pieces' compute.
PipelineExecutor::Streams PipelineExecutor::ForwardUnit(Unit& unit, Streams x, std::span<const Pass> passes,
                                                        RecomputeMode recompute, Backwards* backwards) {
  std::vector<Pending> values;
  for (Stream& piece : x) values.emplace_back(std::move(piece.value));
  for (size_t i = 0; i < unit.layers.size(); ++i) {
    const bool keeps = backwards != nullptr && i >= unit.first_backward;
    if (keeps) backwards->emplace_back();
    for (size_t piece = 0; piece < x.size(); ++piece) {
      mesh_.Tick();
      Layer::Result result = unit.layers[i]->forward({values[piece].Wait(), x[piece].addend}, passes[piece],
                                                     keeps ? recompute : RecomputeMode::kFull);
      values[piece] = std::move(result.output);
      x[piece].addend = std::move(result.addend);
      if (keeps) backwards->back().push_back(std::move(result.backward));
    }
  }
  for (size_t piece = 0; piece < x.size(); ++piece) x[piece].value = values[piece].Wait();
  return x;
}

PipelineExecutor::Pieces PipelineExecutor::BackwardUnit(Backwards backwards, Pieces dy, WeightGradients& gradients) {
  std::vector<Pending> stream(dy.begin(), dy.end());
  for (auto& layer : std::views::reverse(backwards)) {
    for (size_t piece = 0; piece < stream.size(); ++piece) {
      mesh_.Tick();
      stream[piece] = std::exchange(layer[piece], nullptr)(stream[piece].Wait(), gradients);
    }
  }
  return WaitAll(stream);
}

PipelineExecutor::Pieces PipelineExecutor::Forward(const Action& action, const Pieces& in) {
  const auto doing = mesh_.Doing(Activity::kForward, ToString(action));
  std::vector<Unit>& units = model_.stages().at(action.stage);
  Streams x;
  for (const at::Tensor& piece : in) x.push_back({piece});
  for (size_t i = 0; i < units.size(); ++i) {
    Acquire(units[i], i + 1 < units.size() ? &units[i + 1] : nullptr);
    Backwards* backwards = nullptr;
    if (training_) {
      UnitTrace& trace = VisitOf(action).units.emplace_back(UnitTrace{.gradients = WeightGradients(deferring_)});
      if (units[i].is_block && units[i].has_backward() && recompute_ == RecomputeMode::kFull) {
        for (Stream& piece : x) piece = {piece.Sum()};
        trace.input = x;
      } else {
        backwards = &trace.backwards;
      }
    }
    x = ForwardUnit(units[i], std::move(x), passes_[action.micro_batch], recompute_, backwards);
    // The head's weights are next used by its own backward.
    const bool is_head = action.stage == mesh_.layout().stages() - 1 && i + 1 == units.size();
    if (!training_ || !is_head) Release(units[i]);
  }
  Pieces out;
  for (const Stream& piece : x) out.push_back(piece.Sum());
  return out;
}

PipelineExecutor::Pieces PipelineExecutor::Backward(const Action& action, Pieces dy) {
  const auto doing = mesh_.Doing(Activity::kBackward, ToString(action));
  std::vector<Unit>& units = model_.stages().at(action.stage);
  for (size_t i = units.size(); i-- > 0;) {
    if (!units[i].has_backward()) break;
    UnitTrace& trace = VisitOf(action).units[i];
    // The embedding's backward reads no weight.
    const auto reads_weights = [&](size_t unit) {
      return (action.stage > 0 || unit > 0) && units[unit].has_backward();
    };
    if (reads_weights(i)) Acquire(units[i], i > 0 && reads_weights(i - 1) ? &units[i - 1] : nullptr);
    if (trace.backwards.empty()) {
      ForwardUnit(units[i], std::move(trace.input), passes_[action.micro_batch], RecomputeMode::kNone,
                  &trace.backwards);
    }
    if (!deferring_) OpenGradients(units[i]);
    dy = BackwardUnit(std::move(trace.backwards), std::move(dy), trace.gradients);
    Release(units[i]);
    if (!deferring_) CloseGradients(units[i]);
  }
  return dy;
}

void PipelineExecutor::AddDeferredGradients(const Action& action) {
  const auto doing = mesh_.Doing(Activity::kBackward, ToString(action));
  std::vector<Unit>& units = model_.stages().at(action.stage);
  for (size_t i = units.size(); i-- > 0;) {
    mesh_.Tick();
    OpenGradients(units[i]);
    VisitOf(action).units[i].gradients.RunDeferred();
    CloseGradients(units[i]);
  }
}

// A reduction runs under the next unit's backward. It holds memory, so it gets no longer than that.
void PipelineExecutor::CloseGradients(const Unit& unit) {
  for (Bucket* bucket : std::exchange(reducing_, {})) bucket->FinishReduction();
  for (Bucket* bucket : unit.trainable_buckets) {
    if (bucket->CloseGradient()) reducing_.push_back(bucket);
  }
}

void PipelineExecutor::SumGradients() {
  const auto doing = mesh_.Doing(Activity::kCommunication, "sum gradients");
  std::deque<Bucket>& buckets = model_.buckets();
  const Audit::Pause pause(mesh_.audit());
  for (Bucket& bucket : buckets) bucket.FinishReduction();
  // Each holds memory until it is waited for.
  Pending last;
  for (Bucket& bucket : buckets) std::exchange(last, bucket.SumOverReplicas()).Wait();
  last.Wait();
  SumOverTensorCopies(buckets);
  for (Bucket& bucket : buckets) bucket.SumOverTiedStages().Wait();
}

}  // namespace muster
