#include "common/formats/remote.h"

#include <sys/stat.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/files.h"
#include "common/base/outside_files.h"
#include "common/base/status.h"
#include "common/formats/hub_names.h"
#include "common/rpc/channel.h"

namespace muster {

absl::StatusOr<std::string> NormalRemote(std::string_view url) {
  std::string_view normal = url;
  while (normal.ends_with('/')) normal.remove_suffix(1);
  if (IsRemote(normal)) {
    const std::vector<std::string_view> parts = absl::StrSplit(normal.substr(normal.find('/') + 2), '/');
    if (std::ranges::all_of(parts, IsPlainFileName) && (!IsOnHub(url) || HubName::Parse(normal))) {
      return std::string(normal);
    }
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "\"", absl::Utf8SafeCHexEscape(url), "\" must be like ",
      IsOnHub(url) ? "hf://OWNER/NAME[@REVISION] or hf://datasets/OWNER/NAME[@REVISION]/FILE" : "s3://BUCKET/KEY",
      ", with no part that is empty, . or .."));
}

const char* NameOfInput(RemoteInput input) {
  return input == RemoteInput::kData ? "data" : input == RemoteInput::kTokenizer ? "tokenizer" : "weights";
}

absl::StatusOr<std::string> FetchNothing(std::string_view url, RemoteInput /*input*/, MirrorExtent /*extent*/,
                                         std::string_view /*hub_token*/) {
  return absl::UnavailableError(absl::StrCat(url, " is out of this program's reach; give a local copy"));
}

namespace {

std::string WithScheme(std::string_view text, const std::filesystem::path& folder_of_mirrors, std::string_view scheme) {
  const std::string mirrors = (folder_of_mirrors / "").string();
  std::string named;
  for (size_t start = text.find(mirrors); start != std::string_view::npos; start = text.find(mirrors)) {
    const size_t bucket = text.find('/', start + mirrors.size());
    if (bucket == std::string_view::npos) break;
    absl::StrAppend(&named, text.substr(0, start), scheme);
    text.remove_prefix(bucket + 1);
  }
  return named.append(text);
}

}  // namespace

std::string WithRemoteNames(std::string_view text) {
  const std::filesystem::path cache = DefaultDataCacheDir();
  return WithScheme(WithScheme(text, MirrorsFolder(cache), kS3Scheme), HubMirrorFolder(cache, "").parent_path(),
                    kHubScheme);
}

std::filesystem::path MirrorsFolder(const std::filesystem::path& cache_dir) {
  return std::filesystem::absolute(cache_dir).lexically_normal() / "s3";
}

std::filesystem::path HubMirrorFolder(const std::filesystem::path& cache_dir, std::string_view use) {
  return std::filesystem::absolute(cache_dir).lexically_normal() / "hf" / use;
}

absl::Status MakeHubMirror(const std::filesystem::path& folder) {
  RETURN_IF_ERROR(MakeFolders(folder.parent_path(), S_IRWXU));
  RETURN_IF_ERROR(MakeFolders(folder));
  return chmod(folder.c_str(), 0755) == 0 ? absl::OkStatus() : FileError("cannot write", folder);
}

std::string JobMirrors::NameOf(const std::string& path) const {
  for (const auto& [scheme, folder] : {std::pair(kS3Scheme, &s3), std::pair(kHubScheme, &hub)}) {
    if (!folder->empty() && path.starts_with(*folder + "/"))
      return absl::StrCat(scheme, path.substr(folder->size() + 1));
  }
  return path;
}

std::string JobMirrors::PathOf(const std::string& name) const {
  return IsRemote(name) ? absl::StrCat(IsOnHub(name) ? hub : s3, name.substr(name.find('/') + 1)) : name;
}

}  // namespace muster
