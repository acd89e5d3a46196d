#include "common/job/remote_keys.h"

#include "absl/strings/str_cat.h"
#include "common/base/text_file.h"
#include "common/formats/hub_names.h"
#include "common/job/keys/keys.h"

namespace muster {

std::optional<RemoteInput> RemoteInputOf(std::string_view key) {
  if (key == "output_dir" || key == "work_dir" || key == "resources.rank_table") return std::nullopt;
  if (key.starts_with("model.") || key == "fork_from") return RemoteInput::kWeights;
  return key == "data.tokenizer" ? RemoteInput::kTokenizer : RemoteInput::kData;
}

std::optional<std::string> UrlFault(std::string_view key, std::string_view url) {
  if (!IsRemote(url)) {
    return absl::StrCat(Quoted(url), " is a URL of another kind than s3:// or hf://; give one of those, or a path ",
                        "that every node can reach");
  }
  if (IsOnHub(url) && !RanksRead(key)) {
    return absl::StrCat(Quoted(url), " is on the Hugging Face Hub, from which Muster only reads models and data; ",
                        key == "output_dir"  ? "give a folder or an s3:// URL, and upload an export"
                        : key == "fork_from" ? "give it as model.from"
                                             : "give a path");
  }
  const absl::Status normal = NormalRemote(url).status();
  return normal.ok() ? std::nullopt : std::optional<std::string>(normal.message());
}

void CheckHubNamesPinned(v1::JobSpec spec, Diagnostics* diagnostics) {
  RewritePaths(&spec, [&](const std::string& key, const std::string& path) {
    if (const auto name = HubName::Parse(path); name && !name->pinned() && !diagnostics->Doubts(key)) {
      diagnostics->Add(key,
                       absl::StrCat(path, " names no commit; submit the job as `muster check --json` resolves it"));
    }
    return path;
  });
}

std::string HubTokenOf(const v1::JobSpec& spec) {
  const auto found = spec.env().find(kHubTokenVariable);
  return found == spec.env().end() ? "" : found->second;
}

}  // namespace muster
