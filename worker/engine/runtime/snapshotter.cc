#include "worker/engine/runtime/snapshotter.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <ctime>

#include "common/base/fault_point.h"
#include "common/formats/save_point.h"
#include "spdlog/spdlog.h"
#include "worker/engine/data/digest.h"
#include "worker/engine/device/accelerator.h"
#include "worker/engine/runtime/integrity.h"
#include "worker/engine/weights/open_weights.h"

namespace muster {
namespace {

constexpr size_t kMaxUnwritten = 2;
// Small enough to be hashed from the cache that copying it has filled.
constexpr size_t kHashedCopyBytes = 128 << 10;
// A rank that waits for memory shows progress, so that it is not blamed for a hang. Not for ever, though.
constexpr std::chrono::milliseconds kMemoryWaitPeriod{50};
constexpr std::chrono::minutes kMemoryPatience{30};

double ThreadCpuSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

int64_t OwnedBytes(const Trainer& trainer) {
  int64_t bytes = 0;
  for (const LiveSlice& live : trainer.State(Trainer::Part::kOwned)) bytes += static_cast<int64_t>(live.data.nbytes());
  return bytes;
}

bool PassedMultiple(int64_t period, int64_t since, int64_t step) {
  return period > 0 && step / period > since / period;
}

}  // namespace

Snapshotter::Snapshotter(WorkerLink& link, Generation& generation, const RankState& state, SnapshotMemory& memory,
                         int64_t checkpoint_step)
    : link_(link),
      generation_(generation),
      state_(state),
      checkpoint_step_(checkpoint_step),
      next_buffer_(generation, memory, OwnedBytes(*state.trainer)) {}

std::array<double, Snapshotter::kControlFlags> Snapshotter::ControlFlags(const v1::EngineDirective& directive,
                                                                         double stepping_seconds) {
  if (!held_ && directive.held() == v1::MakeSavePoint(generation_.number(), step_.value())) {
    held_ = true;
    last_cost_seconds_ += directive.held_cost_seconds();
    cost_seconds_ += directive.held_cost_seconds();
  }
  const double budget = generation_.spec().recovery().snapshot_budget() * (stepping_seconds - begun_at_seconds_);
  std::array<double, kControlFlags> control_flags{};
  control_flags[kLastNotHeld] = held_ || failed_ ? 0 : 1;
  control_flags[kLastFailed] = failed_ ? 1 : 0;
  control_flags[kOverBudget] = last_cost_seconds_ > std::max(budget - charged_seconds_, budget / 2) ? 1 : 0;
  control_flags[kNoMemoryYet] = next_buffer_.prepared() ? 0 : 1;
  control_flags[kWriterBusy] = WriterIsBusy(directive) ? 1 : 0;
  return control_flags;
}

bool Snapshotter::WriterIsBusy(const v1::EngineDirective& directive) {
  std::erase_if(unwritten_steps_, [&](int64_t step) { return step <= directive.written_step(); });
  return unwritten_steps_.size() >= kMaxUnwritten;
}

Snapshotter::Decision Snapshotter::Decide(int64_t step, std::span<const double> sums) {
  const bool settled = sums[kLastNotHeld] == 0;
  if (step_ && settled && sums[kLastFailed] == 0) {
    secured_ = v1::MakeSavePoint(generation_.number(), *step_);
    link_.Update([&](v1::RankReport& report) { *report.mutable_secured() = secured_; });
  }
  const v1::JobSpec& spec = generation_.spec();
  const int64_t period = spec.recovery().snapshot_every();
  // By now the snapshot before the last is freed, so the next can have its memory.
  const bool more_to_come = !spec.recovery().has_snapshot_every() || period > 0 || spec.checkpoint().every() > 0;
  if (settled && more_to_come) next_buffer_.Prepare(secured_);
  // Only a snapshot that the job asks for at this very step makes training wait for memory.
  bool due = sums[kOverBudget] == 0 && sums[kNoMemoryYet] == 0;
  if (spec.recovery().has_snapshot_every()) due = step_ ? PassedMultiple(period, *step_, step) : period > 0;
  // A checkpoint that finds the writer busy is taken at the first step that does not.
  const bool checkpoint = PassedMultiple(spec.checkpoint().every(), checkpoint_step_, step) && sums[kWriterBusy] == 0;
  return {.snapshot = checkpoint || (due && settled && step > 0), .checkpoint = checkpoint};
}

void Snapshotter::Charge(double seconds) {
  charged_seconds_ += seconds;
  cost_seconds_ += seconds;
}

void Snapshotter::Begin(bool checkpoint, double stepping_seconds) {
  next_buffer_.Prepare(secured_);
  step_ = state_.scalars.step();
  for_checkpoint_ = checkpoint;
  held_ = failed_ = false;
  begun_at_seconds_ = stepping_seconds;
  charged_seconds_ = 0;
  if (checkpoint) unwritten_steps_.push_back(checkpoint_step_ = *step_);

  v1::FilledSnapshot filled;
  filled.set_checkpoint(checkpoint);
  v1::Snapshot& snapshot = *filled.mutable_snapshot();
  snapshot.set_job_id(generation_.assignment().generation().job_id());
  *snapshot.mutable_point() = v1::MakeSavePoint(generation_.number(), *step_);
  snapshot.set_rank(generation_.rank());
  snapshot.set_world_size(state_.trainer->mesh().layout().world_size());
  *snapshot.mutable_state() = state_.scalars;
  std::vector<LiveSlice> slices = state_.trainer->State(Trainer::Part::kOwned);
  const c10::Device device = state_.trainer->state_device();
  if (!downloads_ && !device.is_cpu()) downloads_.emplace(device);
  // The update may still be in the device's queue.
  if (downloads_) downloads_->FollowCompute();
  copying_ = std::async(std::launch::async, &Snapshotter::Copy, this, std::move(filled), std::move(slices));
}

void Snapshotter::Finish() {
  if (!copying_.valid()) return;
  const auto patient_until = std::chrono::steady_clock::now() + kMemoryPatience;
  while (copying_.wait_for(kMemoryWaitPeriod) != std::future_status::ready) {
    if (next_buffer_.awaited() && std::chrono::steady_clock::now() < patient_until) generation_.monitor().Count();
  }
  try {
    last_cost_seconds_ = copying_.get();
    cost_seconds_ += last_cost_seconds_;
  } catch (const Interrupted&) {
    throw;
  } catch (const Setback&) {
    throw;
  } catch (const std::runtime_error& error) {
    if (for_checkpoint_) throw;
    // Training is worth more than its protection. The snapshot before stays, and the next try comes a second later.
    spdlog::warn("no snapshot of step {}: {}", step_.value(), error.what());
    failed_ = true;
    last_cost_seconds_ = generation_.spec().recovery().snapshot_budget();
  }
}

void Snapshotter::RefuseIfCorrupt() {
  UseDeviceOnThisThread(state_.trainer->state_device());
  const at::Tensor differs = state_.checksum.StateDiffers(*state_.trainer, /*alone=*/true);
  const auto judge = [&](size_t /*index*/, int64_t /*start*/, const at::Tensor& value) {
    if (*value.const_data_ptr<float>() == 0) return;
    const int rank = generation_.rank();
    const std::string message =
        fmt::format("the state of rank {} changed in memory after step {}", rank, step_.value());
    throw SetbackFor({.message = message, .suspects = {rank}, .confined = true}, {});
  };
  if (!downloads_) return judge(0, 0, differs);
  downloads_->FollowCompute();
  downloads_->Read({differs}, judge);
}

double Snapshotter::Copy(v1::FilledSnapshot filled, const std::vector<LiveSlice>& slices) {
  const auto [buffer_id, memory] = next_buffer_.Take();
  const double start = ThreadCpuSeconds();
  v1::Snapshot& snapshot = *filled.mutable_snapshot();
  std::vector<at::Tensor> tensors;
  for (const LiveSlice& live : slices) {
    tensors.push_back(live.data);
    *snapshot.add_slices() = ToProto(live.slice);
    snapshot.mutable_slices()->rbegin()->set_byte_offset(snapshot.bytes());
    snapshot.set_bytes(snapshot.bytes() + static_cast<int64_t>(live.data.nbytes()));
  }
  filled.set_buffer_id(buffer_id);
  char* next = memory;
  std::vector<DataDigest> checksums(tensors.size());
  const auto append = [&](size_t index, int64_t /*start*/, const at::Tensor& values) {
    generation_.monitor().Tick();
    const std::string_view bytes(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
    for (size_t start = 0; start < bytes.size(); start += kHashedCopyBytes) {
      const std::string_view piece = bytes.substr(start, kHashedCopyBytes);
      next += piece.copy(next, piece.size());
      checksums[index].AddBytes(piece);
    }
  };
  if (downloads_) {
    downloads_->Read(tensors, append);
  } else {
    for (size_t index = 0; index < tensors.size(); ++index) append(index, 0, tensors[index]);
  }
  for (int index = 0; index < snapshot.slices_size(); ++index) {
    snapshot.mutable_slices(index)->set_checksum(checksums[index].hex());
  }
  RefuseIfCorrupt();
  FaultPoint("snapshot_copy");
  link_.SendSnapshot(filled);
  return ThreadCpuSeconds() - start;
}

}  // namespace muster
