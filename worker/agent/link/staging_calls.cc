#include "worker/agent/link/staging_calls.h"

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "worker/agent/process/confinement.h"
#include "worker/agent/storage/assets_folder.h"
#include "worker/agent/storage/claims.h"
#include "worker/agent/storage/mirror_inputs.h"
#include "worker/agent/storage/object_files.h"
#include "worker/agent/storage/staging.h"

namespace muster::agent {

namespace {

constexpr std::chrono::milliseconds kStorageCallPeriod{50};

struct StorageWork {
  storage::MirrorProgress progress;
  // The local path that it made.
  std::promise<absl::StatusOr<std::string>> outcome;
};

void StageUntilStopped(StorageWork& work, const std::filesystem::path& cache_dir,
                       const v1::StageCheckpointRequest& request, const std::stop_token& stop) {
  storage::ObjectStore& store = storage::S3();
  std::unique_ptr<storage::MirrorLease> lease;
  std::string folder;
  const absl::Status status = WaitingForRoom(work.progress.ticks, stop, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(lease, storage::MirrorLease::Take(cache_dir, store.endpoint(), request.path()));
    storage::Mirror mirror(store, lease->folder(), work.progress, {.patience = kStoragePatience, .stop = stop});
    ASSIGN_OR_RETURN(
        folder, storage::MirrorCheckpoint(mirror, request.path(), {request.files().begin(), request.files().end()}));
    return absl::OkStatus();
  });
  if (!status.ok()) return work.outcome.set_value(status);
  work.outcome.set_value(folder);
  while (SleepFor(std::chrono::hours(1), stop)) continue;
}

absl::StatusOr<std::string> WriteProfile(storage::FileSystem& local, const v1::ProfilePiece& trace) {
  const std::filesystem::path output_dir = trace.output_dir();
  RETURN_IF_ERROR(storage::CheckOutputDirName(output_dir));
  ASSIGN_OR_RETURN(const auto rights, OwnerRights::Take(trace.owner(), trace.output_dir()));
  const std::filesystem::path file =
      output_dir / "profiles" /
      absl::StrCat("steps-", trace.profile().first_step(), "-", trace.profile().last_step(), ".json");
  storage::FileSystem& files = storage::FilesAt(output_dir, local);
  RETURN_IF_ERROR(files.MakeFolder(file.parent_path()));
  RETURN_IF_ERROR(storage::PublishBytes(files, file, trace.data()));
  return file.string();
}

absl::StatusOr<v1::InputPin> ReadPinFile(storage::FileSystem& files, const std::filesystem::path& file) {
  // Listing makes a network file system notice a file that another node has made.
  files.List(file.parent_path()).IgnoreError();
  const absl::StatusOr<std::string> text = files.Read(file);
  v1::InputPin pin;
  if (absl::IsNotFound(text.status())) return pin;
  RETURN_IF_ERROR(text.status());
  if (const absl::Status parsed = FromJson(*text, &pin); !parsed.ok()) {
    return absl::DataLossError(absl::StrCat(file.string(), " is damaged: ", parsed.message()));
  }
  return pin;
}

absl::StatusOr<v1::InputPin> ExchangePinFile(storage::FileSystem& local, const v1::PinRequest& request) {
  RETURN_IF_ERROR(storage::CheckOutputDirName(request.output_dir()));
  const std::filesystem::path file = std::filesystem::path(request.output_dir()) / "inputs.json";
  storage::FileSystem& files = storage::FilesAt(file, local);
  ASSIGN_OR_RETURN(const auto rights, OwnerRights::Take(request.owner(), request.output_dir()));
  // The folder may be away, and a job that was cut off may still be hashing when another has taken it over.
  RETURN_IF_ERROR(storage::CheckHolder(files, request.output_dir(), request.job_id()).status());
  if (!request.has_pin()) return ReadPinFile(files, file);
  RETURN_IF_ERROR(storage::PublishBytes(files, file, ToJson(request.pin(), JsonStyle::kIndented) + "\n"));
  return request.pin();
}

absl::StatusOr<v1::RunAssets> ExchangeAssetsFolder(storage::FileSystem& local, const v1::AssetsRequest& request) {
  const std::string& output_dir = request.output_dir();
  RETURN_IF_ERROR(storage::CheckOutputDirName(output_dir));
  storage::FileSystem& files = storage::FilesAt(output_dir, local);
  ASSIGN_OR_RETURN(const auto rights, OwnerRights::Take(request.owner(), output_dir));
  const Assets given(request.assets().files().begin(), request.assets().files().end());
  // A fork reads those of its parent.
  if (!given.empty() || !IsRemote(output_dir)) {
    RETURN_IF_ERROR(storage::CheckHolder(files, output_dir, request.job_id()).status());
  }
  v1::RunAssets answer;
  if (!given.empty()) {
    RETURN_IF_ERROR(storage::WriteAssetsFolder(files, output_dir, given));
    return answer;
  }
  ASSIGN_OR_RETURN(const Assets stored, storage::ReadAssetsFolder(files, output_dir));
  answer.mutable_files()->insert(stored.begin(), stored.end());
  return answer;
}

// Repeats `attempt` on a thread of its own while the storage is unavailable.
template <typename Answer>
absl::StatusOr<Answer> WaitOutStorage(TaskGroup& tasks, const grpc::ServerContext& context,
                                      std::function<absl::StatusOr<Answer>()> attempt) {
  const auto promise = std::make_shared<std::promise<absl::StatusOr<Answer>>>();
  auto outcome = promise->get_future();
  const Task task = tasks.Start([promise, attempt = std::move(attempt)](const std::stop_token& stop) {
    absl::StatusOr<Answer> answer = attempt();
    for (Backoff backoff(Seconds(0.2), Seconds(5));
         absl::IsUnavailable(answer.status()) && SleepFor(backoff.Next(), stop);) {
      answer = attempt();
    }
    promise->set_value(std::move(answer));
  });
  while (outcome.wait_for(kStorageCallPeriod) != std::future_status::ready) {
    if (context.IsCancelled()) return absl::CancelledError();
  }
  return outcome.get();
}

}  // namespace

absl::Status ServeStageCheckpoint(TaskGroup& tasks, const std::filesystem::path& cache_dir,
                                  const grpc::ServerContext& context, const v1::StageCheckpointRequest& request,
                                  grpc::ServerWriter<v1::StagingProgress>& stream) {
  RETURN_IF_ERROR(NormalRemote(request.path()).status());
  const auto work = std::make_shared<StorageWork>();
  auto outcome = work->outcome.get_future();
  const Task task =
      tasks.Start([=](const std::stop_token& stop) { StageUntilStopped(*work, cache_dir, request, stop); });
  v1::StagingProgress progress;
  // Also while it waits for the storage, whose own deadlines end that wait, so that the rank is not called hung.
  while (outcome.wait_for(kStorageCallPeriod) != std::future_status::ready) {
    progress.set_bytes(work->progress.bytes);
    if (context.IsCancelled() || !stream.Write(progress)) return absl::CancelledError();
  }
  ASSIGN_OR_RETURN(*progress.mutable_folder(), outcome.get());
  progress.set_bytes(work->progress.bytes);
  stream.Write(progress);
  while (!context.IsCancelled()) SleepFor(kStorageCallPeriod, {});
  return absl::CancelledError();
}

absl::StatusOr<v1::Profile> ServeSaveProfile(TaskGroup& tasks, storage::FileSystem& files,
                                             const grpc::ServerContext& context,
                                             grpc::ServerReader<v1::ProfilePiece>& stream) {
  v1::ProfilePiece trace;
  if (!stream.Read(&trace)) return absl::InvalidArgumentError("a profile has at least one piece");
  for (v1::ProfilePiece piece; stream.Read(&piece);) trace.mutable_data()->append(piece.data());
  if (context.IsCancelled()) return absl::CancelledError();

  v1::Profile profile = trace.profile();
  const auto work = std::make_shared<StorageWork>();
  auto outcome = work->outcome.get_future();
  const Task task = tasks.Start([work, &files, trace = std::move(trace)](const std::stop_token&) {
    work->outcome.set_value(WriteProfile(files, trace));
  });
  while (outcome.wait_for(kStorageCallPeriod) != std::future_status::ready) {
    if (context.IsCancelled()) return absl::CancelledError();
  }
  const absl::StatusOr<std::string> path = outcome.get();
  profile.set_path(path.value_or(""));
  profile.set_error(path.status().message());
  return profile;
}

absl::StatusOr<v1::InputPin> ServeExchangePin(TaskGroup& tasks, storage::FileSystem& files,
                                              const grpc::ServerContext& context, const v1::PinRequest& request) {
  return WaitOutStorage<v1::InputPin>(tasks, context, [&files, request] { return ExchangePinFile(files, request); });
}

absl::StatusOr<v1::RunAssets> ServeExchangeAssets(TaskGroup& tasks, storage::FileSystem& files,
                                                  const grpc::ServerContext& context,
                                                  const v1::AssetsRequest& request) {
  return WaitOutStorage<v1::RunAssets>(tasks, context,
                                       [&files, request] { return ExchangeAssetsFolder(files, request); });
}

}  // namespace muster::agent
