#include "worker/agent/storage/staging.h"

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/locks.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/job/keys/keys.h"
#include "common/job/remote_keys.h"
#include "common/job/run_values.h"
#include "spdlog/spdlog.h"
#include "worker/agent/snapshot/cpu_meter.h"
#include "worker/agent/storage/mirror_inputs.h"

namespace muster::agent {

namespace {

constexpr Seconds kRoomPatience{60};
constexpr Seconds kRoomTickPeriod{0.1};

struct StagedInput {
  std::string key;
  RemoteInput kind;
  std::string url;
};

std::vector<StagedInput> RemoteInputsOf(v1::JobSpec spec) {
  std::vector<StagedInput> inputs;
  RewritePaths(&spec, [&](const std::string& key, const std::string& path) {
    if (const auto kind = RemoteInputOf(key); kind && RanksRead(key) && IsRemote(path))
      inputs.push_back({key, *kind, path});
    return path;
  });
  return inputs;
}

// A run that has state needs neither its first weights, unless the state leaves some out, nor the tokenizer's source,
// and does not wait for what it evaluates on.
bool CanGoWithout(const v1::JobDirective& job, const StagedInput& input) {
  return job.keep_snapshots_from().step() > 0 &&
         (input.kind == RemoteInput::kTokenizer || input.key.starts_with("data.eval") ||
          (input.kind == RemoteInput::kWeights && !NeedsFirstWeights(job.spec())));
}

}  // namespace

absl::Status WaitingForRoom(std::atomic<int64_t>& ticks, const std::stop_token& stop,
                            const std::function<absl::Status()>& work) {
  absl::Status status = work();
  if (absl::IsResourceExhausted(status)) spdlog::warn("waiting for room: {}", status.message());
  const Clock::time_point end = After(kRoomPatience);
  for (Backoff backoff(Seconds(0.2), Seconds(5)); absl::IsResourceExhausted(status) && Clock::now() < end;) {
    for (const Clock::time_point next = After(backoff.Next()); Clock::now() < next; ++ticks) {
      if (!SleepFor(kRoomTickPeriod, stop)) return status;
    }
    status = work();
  }
  return status;
}

struct Staging::State {
  absl::Status Run(const v1::JobDirective& job, const std::filesystem::path& cache_dir, const HubMirror& hub,
                   const std::stop_token& stop) {
    const std::string& name = job.spec().name();
    for (const StagedInput& input : RemoteInputsOf(job.spec())) {
      const bool on_hub = IsOnHub(input.url);
      const bool dispensable = on_hub && CanGoWithout(job, input);
      const Seconds patience = dispensable ? Seconds::zero() : kStoragePatience;
      absl::StatusOr<std::string> path =
          on_hub ? hub.Fetch(input.url, input.kind, patience, progress.ticks, stop) : FromS3(input, cache_dir, stop);
      if (!path.ok() && (on_hub ? dispensable : input.key.starts_with("data.eval"))) {
        // The ranks say what they cannot read, and train without it.
        spdlog::warn("{} of {}: {}", input.key, name, path.status().message());
        if (on_hub) {
          incomplete = true;
          continue;
        }
        path = JobMirrors{.s3 = mirror_dir}.PathOf(input.url);
      }
      if (absl::IsNotFound(path.status())) {
        // A run that has state of its own no longer needs the weights. One that does need them says so itself.
        // It also has its own copy of the tokenizer and the template.
        if (!input.key.starts_with("data.train")) continue;
        return WithContext(absl::InvalidArgumentError(path.status().message()), input.key);
      }
      RETURN_IF_ERROR(WithContext(path.status(), input.key));
      local_paths[input.key] = *path;
    }
    spdlog::info("the inputs of {} are in the cache, after fetching {} bytes from S3", name, progress.bytes.load());
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> FromS3(const StagedInput& input, const std::filesystem::path& cache_dir,
                                     const std::stop_token& stop) {
    storage::ObjectStore& store = storage::S3();
    mirror_dir = storage::MirrorFolder(cache_dir, kWholeMirror, store.endpoint());
    storage::Mirror mirror(store, mirror_dir, progress, {.patience = kStoragePatience, .stop = stop});
    return storage::MirrorInput(mirror, input.url, input.kind, false);
  }

  storage::MirrorProgress progress;
  std::atomic<bool> incomplete = false;
  // Only the staging thread uses these two until there is an outcome.
  std::string mirror_dir;
  // By key.
  std::map<std::string, std::string> local_paths;
  absl::Mutex mutex;
  std::optional<absl::Status> outcome ABSL_GUARDED_BY(mutex);
};

Staging::Staging(TaskGroup& tasks, const v1::JobDirective& job, const std::filesystem::path& cache_dir, HubMirror hub,
                 std::function<void()> on_done)
    : state_(std::make_shared<State>()) {
  if (RemoteInputsOf(job.spec()).empty()) {
    const absl::MutexLock lock(state_->mutex);
    state_->outcome = absl::OkStatus();
    return;
  }
  task_.emplace(tasks.Start(
      [state = state_, job, cache_dir, hub = std::move(hub), done = std::move(on_done)](const std::stop_token& stop) {
        const Unmetered not_part_of_any_transfer;
        const absl::Status status =
            WaitingForRoom(state->progress.ticks, stop, [&] { return state->Run(job, cache_dir, hub, stop); });
        {
          const absl::MutexLock lock(state->mutex);
          state->outcome = status;
        }
        if (!stop.stop_requested()) done();
      }));
}

std::optional<absl::Status> Staging::outcome() const {
  const absl::MutexLock lock(state_->mutex);
  return state_->outcome;
}

bool Staging::incomplete() const { return state_->incomplete; }

int64_t Staging::progress() const { return state_->progress.ticks; }

void Staging::Localize(v1::Assignment& assignment) const {
  if (outcome() != absl::OkStatus()) return;
  assignment.set_mirror_dir(state_->mirror_dir);
  RewritePaths(assignment.mutable_spec(), [&](const std::string& key, const std::string& path) {
    const auto found = state_->local_paths.find(key);
    return found == state_->local_paths.end() ? path : found->second;
  });
}

}  // namespace muster::agent
