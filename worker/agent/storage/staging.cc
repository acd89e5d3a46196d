#include "worker/agent/storage/staging.h"

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/locks.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "spdlog/spdlog.h"
#include "worker/agent/snapshot/cpu_meter.h"
#include "worker/agent/storage/mirror_inputs.h"

namespace muster::agent {

namespace {

constexpr Seconds kRoomPatience{60};
constexpr Seconds kRoomTickPeriod{0.1};

struct StagedInput {
  std::string_view key;
  RemoteInput kind;
  std::string* path;
};

std::vector<StagedInput> RemoteInputsOf(v1::JobSpec& spec) {
  std::vector<StagedInput> inputs;
  if (IsRemote(spec.model().from())) {
    inputs.push_back({"model.from", RemoteInput::kWeights, spec.mutable_model()->mutable_from()});
  }
  if (!spec.has_data()) return inputs;
  v1::DataSpec& data = *spec.mutable_data();
  if (data.has_tokenizer()) inputs.push_back({"data.tokenizer", RemoteInput::kTokenizer, data.mutable_tokenizer()});
  if (data.chat().has_jinja()) {
    inputs.push_back({"data.chat.jinja", RemoteInput::kData, data.mutable_chat()->mutable_jinja()});
  }
  for (std::string& entry : *data.mutable_train()) inputs.push_back({"data.train", RemoteInput::kData, &entry});
  for (std::string& entry : *data.mutable_eval()) inputs.push_back({"data.eval", RemoteInput::kData, &entry});
  std::erase_if(inputs, [](const StagedInput& input) { return !IsRemote(*input.path); });
  return inputs;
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
  absl::Status Run(v1::JobSpec spec, const std::filesystem::path& cache_dir, const std::stop_token& stop) {
    storage::ObjectStore& store = storage::S3();
    mirror_dir = storage::MirrorFolder(cache_dir, storage::kWholeMirror, store.endpoint());
    storage::Mirror mirror(store, mirror_dir, progress, {.patience = kStoragePatience, .stop = stop});
    for (const StagedInput& input : RemoteInputsOf(spec)) {
      absl::StatusOr<std::string> path = storage::MirrorInput(mirror, *input.path, input.kind, false);
      if (!path.ok() && input.key == "data.eval") {
        // The ranks say what they cannot read, and train without it.
        spdlog::warn("data.eval of {}: {}", spec.name(), path.status().message());
        path = mirror.PathOf(*input.path);
      }
      if (absl::IsNotFound(path.status())) {
        // A run that has state of its own no longer needs the weights. One that does need them says so itself.
        // It also has its own copy of the tokenizer and the template.
        if (input.key != "data.train") continue;
        return WithContext(absl::InvalidArgumentError(path.status().message()), input.key);
      }
      RETURN_IF_ERROR(WithContext(path.status(), input.key));
      local_paths[{input.kind, *input.path}] = *path;
    }
    spdlog::info("the inputs of {} are in the cache, after fetching {} bytes", spec.name(), progress.bytes.load());
    return absl::OkStatus();
  }

  storage::MirrorProgress progress;
  // Only the staging thread uses these two until there is an outcome.
  std::string mirror_dir;
  std::map<std::pair<RemoteInput, std::string>, std::string> local_paths;
  absl::Mutex mutex;
  std::optional<absl::Status> outcome ABSL_GUARDED_BY(mutex);
};

Staging::Staging(TaskGroup& tasks, const v1::JobSpec& spec, const std::filesystem::path& cache_dir,
                 std::function<void()> on_done)
    : state_(std::make_shared<State>()) {
  if (v1::JobSpec copy = spec; RemoteInputsOf(copy).empty()) {
    const absl::MutexLock lock(state_->mutex);
    state_->outcome = absl::OkStatus();
    return;
  }
  task_.emplace(tasks.Start([state = state_, spec, cache_dir, done = std::move(on_done)](const std::stop_token& stop) {
    const Unmetered not_part_of_any_transfer;
    const absl::Status status =
        WaitingForRoom(state->progress.ticks, stop, [&] { return state->Run(spec, cache_dir, stop); });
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

int64_t Staging::progress() const { return state_->progress.ticks; }

void Staging::Localize(v1::Assignment& assignment) const {
  if (outcome() != absl::OkStatus()) return;
  assignment.set_mirror_dir(state_->mirror_dir);
  for (const StagedInput& input : RemoteInputsOf(*assignment.mutable_spec())) {
    const auto found = state_->local_paths.find({input.kind, *input.path});
    if (found != state_->local_paths.end()) *input.path = found->second;
  }
}

}  // namespace muster::agent
