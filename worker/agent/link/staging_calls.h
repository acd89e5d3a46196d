// EngineService's calls that use storage. Each leaves that to a thread of its own and returns as soon as it is
// cancelled, since the worker cannot exit while a call is being served.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "muster/v1/worker.grpc.pb.h"
#include "worker/agent/host/threads.h"
#include "worker/agent/storage/file_system.h"

namespace muster::agent {

absl::Status ServeStageCheckpoint(TaskGroup& tasks, const std::filesystem::path& cache_dir,
                                  const grpc::ServerContext& context, const v1::StageCheckpointRequest& request,
                                  grpc::ServerWriter<v1::StagingProgress>& stream);

absl::StatusOr<v1::Profile> ServeSaveProfile(TaskGroup& tasks, storage::FileSystem& files,
                                             const grpc::ServerContext& context,
                                             grpc::ServerReader<v1::ProfilePiece>& stream);

absl::StatusOr<v1::InputPin> ServeExchangePin(TaskGroup& tasks, storage::FileSystem& files,
                                              const grpc::ServerContext& context, const v1::PinRequest& request);

absl::StatusOr<v1::RunAssets> ServeExchangeAssets(TaskGroup& tasks, storage::FileSystem& files,
                                                  const grpc::ServerContext& context, const v1::AssetsRequest& request);

}  // namespace muster::agent
