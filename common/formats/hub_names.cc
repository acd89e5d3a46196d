#include "common/formats/hub_names.h"

#include <algorithm>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/files.h"
#include "common/host/process.h"

namespace muster {
namespace {

constexpr std::string_view kHubDatasets = "datasets/";
constexpr size_t kCommitDigits = 40;

bool IsHubWord(std::string_view word) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("-_.", c); };
  return !word.empty() && word[0] != '.' && word[0] != '-' && std::ranges::all_of(word, allowed);
}

}  // namespace

std::optional<HubName> HubName::Parse(std::string_view url) {
  if (!absl::ConsumePrefix(&url, kHubScheme)) return std::nullopt;
  const bool dataset = absl::ConsumePrefix(&url, kHubDatasets);
  const std::vector<std::string> parts = absl::StrSplit(url, '/');
  if (parts.size() < 2) return std::nullopt;
  const std::pair<std::string, std::string> named = absl::StrSplit(parts[1], absl::MaxSplits('@', 1));
  if (!IsHubWord(parts[0]) || !IsHubWord(named.first) || parts[1].ends_with('@')) return std::nullopt;
  HubName name{.repository = absl::StrCat(dataset ? kHubDatasets : "", parts[0], "/", named.first),
               .revision = named.second};
  std::span<const std::string> rest = std::span(parts).subspan(2);
  // The Hub's own branches. Any other slash in a revision is written %2F.
  if (name.revision == "refs" && rest.size() >= 2 && (rest[0] == "pr" || rest[0] == "convert")) {
    absl::StrAppend(&name.revision, "/", rest[0], "/", rest[1]);
    rest = rest.subspan(2);
  }
  name.path = absl::StrJoin(rest, "/");
  return name;
}

std::string HubName::url() const {
  return absl::StrCat(kHubScheme, repository, revision.empty() ? "" : "@", revision, path.empty() ? "" : "/", path);
}

bool HubName::pinned() const {
  return revision.size() == kCommitDigits && revision.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::string SuggestHubName(std::string_view typed, const std::filesystem::path& folder, RemoteInput input) {
  const bool address = absl::ConsumePrefix(&typed, "https://huggingface.co/");
  std::optional<HubName> name = HubName::Parse(absl::StrCat(kHubScheme, typed));
  if (!name) return "";
  const bool data = input == RemoteInput::kData;
  const bool names_file = !name->path.empty() || (data && absl::StrContains(name->repository, '.'));
  const std::string_view repository = absl::StripPrefix(name->repository, kHubDatasets);
  if (!address && (names_file || PathExists(folder / typed.substr(0, typed.find('/'))))) return "";
  name->repository = absl::StrCat(data ? kHubDatasets : "", repository);
  name->path = data ? "FILE" : "";
  return absl::StrCat(". If it is on the Hugging Face Hub, write ", name->url());
}

std::vector<std::string> HubFetchArguments(std::string_view url, RemoteInput input,
                                           const std::filesystem::path& mirror) {
  return {"fetch", NameOfInput(input), std::string(url), mirror.string()};
}

absl::StatusOr<std::string> ReadHubFetchAnswer(std::string_view url, int wait_status, std::string_view output) {
  output = absl::StripSuffix(output, "\n");
  const std::string_view line = output.substr(output.rfind('\n') + 1);
  if (wait_status == 0) return std::string(line);
  switch (WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0) {
    case 2:
      return absl::InvalidArgumentError(line);
    case 3:
      return absl::ResourceExhaustedError(line);
    case 4:
      return absl::UnavailableError(line);
    default:
      return absl::InternalError(absl::StrCat("muster-ingest ", DescribeExit(wait_status), " while it fetched ", url,
                                              line.empty() ? "" : ": ", line));
  }
}

}  // namespace muster
