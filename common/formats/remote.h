// Paths in object storage, and local mirrors of them.
//
// Keep a URL in a string, or join to it with `/` alone: fs::absolute, lexically_normal and canonical all mangle
// "s3://", and fs::exists calls it missing. So test IsRemote before making a path absolute (data.tokenizer too), before
// looking into an output_dir (the survey checks a remote one), and before keeping local state in one.
//
// To resolve a job: put a mirror's path in place of each remote input, resolve as usual, and pass every path of the
// result, and every fault's message, through WithRemoteNames.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace muster {

inline constexpr std::string_view kRemoteScheme = "s3://";

inline bool IsRemote(std::string_view path) { return path.starts_with(kRemoteScheme); }

// The URL without slashes at its end. INVALID_ARGUMENT: it has no bucket, or an empty, "." or ".." part.
absl::StatusOr<std::string> NormalRemote(std::string_view url);

// What a URL stands for, which decides the objects that belong to it.
enum class RemoteInput {
  // An entry of data.train or data.eval: a file, a Megatron prefix, a folder or a glob.
  kData,
  // A tokenizer's file, with those beside it that describe it, or its folder.
  kTokenizer,
  // model.from or fork_from: a Hugging Face folder, a checkpoint, or an output_dir, which gives its newest checkpoint.
  // A checkpoint's run-assets come too. Without those its remote tokenizer does, which the mirrored manifest then
  // names.
  kWeights,
};

enum class MirrorExtent {
  // Every file has its size, but tensors and large data files have only their start, and zeros after it.
  kForCheck,
  kWhole,
};

// Returns the local path, or glob, that stands for `url`, and fetches only what has changed since the last time.
// INVALID_ARGUMENT: there is nothing at the URL, or it is malformed. UNAVAILABLE: the storage failed or refused.
using MirrorFetcher = absl::StatusOr<std::string> (*)(std::string_view url, RemoteInput input, MirrorExtent extent);

// The MirrorFetcher of a caller that has only local files. It always fails.
absl::StatusOr<std::string> FetchNothing(std::string_view url, RemoteInput input, MirrorExtent extent);

// `text`, a path or a message, with the URL in place of each path that is a mirror or lies below one.
std::string WithRemoteNames(std::string_view text);

// A mirror is a folder of this one, and holds s3://BUCKET/KEY as MIRROR/BUCKET/KEY.
std::filesystem::path MirrorsFolder(const std::filesystem::path& cache_dir);

}  // namespace muster
