#include "worker/engine/snapshotter.h"

#include <ATen/ATen.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <ctime>

#include "proto/fault_point.h"
#include "proto/save_point.h"
#include "spdlog/spdlog.h"
#include "worker/engine/errors.h"
#include "worker/weights/open_weights.h"

namespace muster {
namespace {

constexpr size_t kMostUnwritten = 2;
// A mapping keeps its memory alive even after the worker frees the buffer, so only those in rotation are kept.
constexpr size_t kMostMappings = 3;

double ThreadCpuSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

bool PassedMultiple(int64_t period, int64_t since, int64_t step) {
  return period > 0 && step / period > since / period;
}

}  // namespace

Snapshotter::Snapshotter(WorkerLink& link, Generation& generation, int64_t checkpoint_step)
    : link_(link), generation_(generation), checkpoint_step_(checkpoint_step) {}

std::array<double, Snapshotter::kBallots> Snapshotter::Ballots(const v1::EngineDirective& directive,
                                                               double stepping_seconds) {
  if (!held_ && directive.held() == v1::MakeSavePoint(generation_.number(), step_.value())) {
    held_ = true;
    last_cost_seconds_ += directive.held_cost_seconds();
    cost_seconds_ += directive.held_cost_seconds();
  }
  std::erase_if(unwritten_steps_, [&](int64_t step) { return step <= directive.written_step(); });
  const double budget = generation_.spec().recovery().snapshot_budget() * (stepping_seconds - begun_at_seconds_);
  std::array<double, kBallots> ballots{};
  ballots[kLastNotHeld] = held_ || failed_ ? 0 : 1;
  ballots[kLastFailed] = failed_ ? 1 : 0;
  ballots[kOverBudget] = last_cost_seconds_ > budget ? 1 : 0;
  ballots[kWriterBusy] = unwritten_steps_.size() >= kMostUnwritten ? 1 : 0;
  return ballots;
}

Snapshotter::Decision Snapshotter::Decide(int64_t step, std::span<const double> sums) {
  const bool settled = sums[kLastNotHeld] == 0;
  if (step_ && settled && sums[kLastFailed] == 0) {
    secured_ = v1::MakeSavePoint(generation_.number(), *step_);
    link_.Update([&](v1::RankReport& report) { *report.mutable_secured() = secured_; });
  }
  const v1::JobSpec& spec = generation_.spec();
  const int64_t period = spec.recovery().snapshot_every();
  bool due = sums[kOverBudget] == 0;
  if (spec.recovery().has_snapshot_every()) due = step_ ? PassedMultiple(period, *step_, step) : period > 0;
  // A checkpoint that finds the writer busy is taken at the first step that does not.
  const bool checkpoint = PassedMultiple(spec.checkpoint().every(), checkpoint_step_, step) && sums[kWriterBusy] == 0;
  return {.snapshot = checkpoint || (due && settled && step > 0), .checkpoint = checkpoint};
}

void Snapshotter::Begin(const RankState& state, bool checkpoint, double stepping_seconds) {
  step_ = state.scalars.step();
  for_checkpoint_ = checkpoint;
  held_ = failed_ = false;
  begun_at_seconds_ = stepping_seconds;
  if (checkpoint) unwritten_steps_.push_back(checkpoint_step_ = *step_);

  v1::FilledSnapshot filled;
  filled.set_checkpoint(checkpoint);
  v1::Snapshot& snapshot = *filled.mutable_snapshot();
  snapshot.set_job_id(generation_.assignment().generation().job_id());
  *snapshot.mutable_point() = v1::MakeSavePoint(generation_.number(), *step_);
  snapshot.set_rank(generation_.rank());
  snapshot.set_world_size(state.trainer->mesh().layout().world_size());
  *snapshot.mutable_state() = state.scalars;
  std::vector<LiveSlice> slices = state.trainer->State(Trainer::Part::kOwned);
  if (!downloads_ && !slices.empty() && !slices[0].data.is_cpu()) downloads_.emplace(slices[0].data.device());
  // The update may still be in the device's queue.
  if (downloads_) downloads_->FollowCompute();
  copying_ = std::async(std::launch::async, &Snapshotter::Copy, this, std::move(filled), std::move(slices), secured_);
}

void Snapshotter::Finish() {
  if (!copying_.valid()) return;
  try {
    last_cost_seconds_ = copying_.get();
    cost_seconds_ += last_cost_seconds_;
  } catch (const Interrupted&) {
    throw;
  } catch (const std::runtime_error& error) {
    if (for_checkpoint_) throw;
    // Training is worth more than its protection. The snapshot before stays, and the next try comes a second later.
    spdlog::warn("no snapshot of step {}: {}", step_.value(), error.what());
    failed_ = true;
    last_cost_seconds_ = generation_.spec().recovery().snapshot_budget();
  }
}

char* Snapshotter::Map(const v1::Buffer& buffer) {
  const auto known = std::ranges::find(mappings_, buffer.id(), &std::pair<int64_t, Mapping>::first);
  if (known != mappings_.end()) {
    mappings_.splice(mappings_.begin(), mappings_, known);
  } else {
    const Mapping& mapping =
        mappings_.emplace_front(buffer.id(), ValueOrThrow(Mapping::Open(buffer.path(), Mapping::Access::kWrite)))
            .second;
    // One call in place of a fault for each page. An older kernel refuses, which is harmless.
    madvise(mapping.data(), mapping.size(), MADV_POPULATE_WRITE);
    if (mappings_.size() > kMostMappings) mappings_.pop_back();
  }
  return mappings_.front().second.data();
}

double Snapshotter::Copy(v1::FilledSnapshot filled, const std::vector<LiveSlice>& slices,
                         const v1::SavePoint& secured) {
  const double start = ThreadCpuSeconds();
  v1::Snapshot& snapshot = *filled.mutable_snapshot();
  std::vector<at::Tensor> tensors;
  for (const LiveSlice& live : slices) {
    tensors.push_back(live.data);
    *snapshot.add_slices() = ToProto(live.slice);
    snapshot.mutable_slices()->rbegin()->set_byte_offset(snapshot.bytes());
    snapshot.set_bytes(snapshot.bytes() + static_cast<int64_t>(live.data.nbytes()));
  }
  const absl::StatusOr<v1::Buffer> buffer = generation_.BorrowBuffer(snapshot.bytes(), secured);
  if (!buffer.ok()) throw std::runtime_error(std::string(buffer.status().message()));
  filled.set_buffer_id(buffer->id());
  char* next = Map(*buffer);
  const auto append = [&](const at::Tensor& values) {
    generation_.monitor().Tick();
    std::memcpy(next, values.const_data_ptr(), values.nbytes());
    next += values.nbytes();
  };
  if (downloads_) {
    downloads_->Read(tensors, [&](size_t /*index*/, int64_t /*start*/, const at::Tensor& values) { append(values); });
  } else {
    std::ranges::for_each(tensors, append);
  }
  FaultPoint("snapshot_copy");
  link_.SendSnapshot(filled);
  return ThreadCpuSeconds() - start;
}

}  // namespace muster
