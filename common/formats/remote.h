// Paths in object storage (s3://) and on the Hugging Face Hub (hf://), and local mirrors of them.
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

inline constexpr std::string_view kS3Scheme = "s3://";
inline constexpr std::string_view kHubScheme = "hf://";
inline constexpr const char* kHubTokenVariable = "HF_TOKEN";

inline bool IsOnHub(std::string_view path) { return path.starts_with(kHubScheme); }
inline bool IsRemote(std::string_view path) { return path.starts_with(kS3Scheme) || IsOnHub(path); }

// The URL without slashes at its end. INVALID_ARGUMENT: it has no bucket or repository, or an empty, "." or ".." part.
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

// "data", "tokenizer" or "weights".
const char* NameOfInput(RemoteInput input);

enum class MirrorExtent {
  // Every file has its size, but tensors and large data files have only their start, and zeros after it.
  kForCheck,
  kWhole,
};

// Returns the local path, or glob, that stands for `url`, and fetches only what has changed since the last time. The
// path of an hf:// name has its commit. `hub_token` is the job's own, and if it is empty the account's serves.
// INVALID_ARGUMENT: there is nothing at the URL, or it is malformed. UNAVAILABLE: the storage failed or refused.
using MirrorFetcher = absl::StatusOr<std::string> (*)(std::string_view url, RemoteInput input, MirrorExtent extent,
                                                      std::string_view hub_token);

// The MirrorFetcher of a caller that has only local files. It always fails.
absl::StatusOr<std::string> FetchNothing(std::string_view url, RemoteInput input, MirrorExtent extent,
                                         std::string_view hub_token);

// `text`, a path or a message, with the URL in place of each path that is a mirror or lies below one.
std::string WithRemoteNames(std::string_view text);

// A mirror is a folder of this one, and holds s3://BUCKET/KEY as MIRROR/BUCKET/KEY.
std::filesystem::path MirrorsFolder(const std::filesystem::path& cache_dir);

// The mirror of the Hub for one `use`, such as one owner's jobs. It holds hf://REST as MIRROR/REST.
std::filesystem::path HubMirrorFolder(const std::filesystem::path& cache_dir, std::string_view use);
// Any account can read within it, but only this one can enter the folder above, since a repository may be private.
absl::Status MakeHubMirror(const std::filesystem::path& folder);

inline constexpr std::string_view kWholeMirror = "whole";
inline constexpr std::string_view kCheckMirror = "check";

// The mirrors that a job's inputs are in. Each folder is empty if there is none.
struct JobMirrors {
  // What every node calls a local file: its URL if it is in a mirror, or else its path.
  std::string NameOf(const std::string& path) const;
  std::string PathOf(const std::string& name) const;
  bool Holds(const std::string& path) const { return IsRemote(NameOf(path)); }

  std::string s3;
  std::string hub;
};

}  // namespace muster
