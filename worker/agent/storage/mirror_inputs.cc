#include "worker/agent/storage/mirror_inputs.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/peft_adapter.h"
#include "common/formats/run_assets.h"
#include "common/formats/save_point.h"

namespace muster::storage {

namespace fs = std::filesystem;

namespace {

constexpr int64_t kLargestDataFileCheckedWhole = 1 << 20;

using UrlFilter = std::function<bool(const std::string& url)>;

std::string LastPartOf(const std::string& url) { return url.substr(url.rfind('/') + 1); }
std::string FolderOfUrl(const std::string& url) { return url.substr(0, url.rfind('/')); }

absl::Status NothingAt(const std::string& url) { return absl::NotFoundError("there is nothing at " + url); }

bool ListsFile(const Listing& listing, std::string_view name) {
  return std::ranges::any_of(listing.objects, [&](const Object& object) { return LastPartOf(object.url) == name; });
}

// As MatchDataFiles walks a disk: the pattern may end at a folder, and only a name that is spelled out may be hidden.
bool MatchesParts(std::span<const std::string> pattern, std::span<const std::string> key) {
  if (key.empty()) return pattern.empty();
  if (!pattern.empty() && pattern[0] == key[0]) return MatchesParts(pattern.subspan(1), key.subspan(1));
  const bool spans_folders = !pattern.empty() && pattern[0] == "**";
  if (spans_folders && MatchesParts(pattern.subspan(1), key)) return true;
  if (key[0].starts_with('.')) return false;
  if (pattern.empty() || spans_folders) return MatchesParts(pattern, key.subspan(1));
  return fnmatch(pattern[0].c_str(), key[0].c_str(), 0) == 0 && MatchesParts(pattern.subspan(1), key.subspan(1));
}

std::string WithoutMegatronEnding(const std::string& url) {
  return url.ends_with(".bin") || url.ends_with(".idx") ? url.substr(0, url.rfind('.')) : url;
}

bool DescribesTokenizer(std::string_view name) {
  return IsAssetName(name) || name == "spiece.model" || name == "sentencepiece.model";
}

class InputMirror {
 public:
  InputMirror(Mirror& mirror, bool for_check) : mirror_(mirror), for_check_(for_check) {}

  absl::StatusOr<std::string> Data(const std::string& url) {
    const std::vector<std::string> pattern = absl::StrSplit(url, '/');
    const auto matches = [&](const std::string& candidate) {
      return MatchesParts(pattern, std::vector<std::string>(absl::StrSplit(candidate, '/')));
    };
    const UrlFilter wanted = [&](const std::string& candidate) {
      const std::string stem = WithoutMegatronEnding(candidate);
      return matches(candidate) ||
             (stem != candidate && (stem == url || matches(stem + ".bin") || matches(stem + ".idx")));
    };
    const size_t key = url.find('/', kS3Scheme.size());
    const std::string prefix =
        key == std::string::npos ? url + "/" : WithoutMegatronEnding(url).substr(0, url.find_first_of("*?[", key));
    ASSIGN_OR_RETURN(const Listing listing, mirror_.List(prefix, ObjectStore::Depth::kAllBelow));
    if (std::ranges::none_of(listing.objects, wanted, &Object::url)) return NothingAt(url);
    RETURN_IF_ERROR(Update(FolderOfUrl(prefix), listing, wanted, [&](const Object& object) {
      return !for_check_ || object.bytes <= kLargestDataFileCheckedWhole;
    }));
    return mirror_.PathOf(url);
  }

  absl::StatusOr<std::string> Tokenizer(const std::string& url) {
    std::string folder = url;
    ASSIGN_OR_RETURN(Listing listing, ListFolder(folder));
    if (listing.objects.empty()) {
      folder = FolderOfUrl(url);
      if (!IsRemote(folder)) return NothingAt(url);
      ASSIGN_OR_RETURN(listing, ListFolder(folder));
      if (!ListsFile(listing, LastPartOf(url))) return NothingAt(url);
    }
    const UrlFilter wanted = [&](const std::string& file) {
      return file == url || (FolderOfUrl(file) == folder && DescribesTokenizer(LastPartOf(file)));
    };
    RETURN_IF_ERROR(Update(folder, listing, wanted, [](const Object&) { return true; }));
    RETURN_IF_ERROR(NamedTemplates(folder, listing));
    return mirror_.PathOf(url);
  }

  absl::StatusOr<std::string> Weights(const std::string& url) {
    ASSIGN_OR_RETURN(const Listing listing, ListFolder(url));
    if (ListsFile(listing, kMarkerFile)) return WeightsFolder(url, listing);
    ASSIGN_OR_RETURN(const Listing checkpoints, ListFolder(CheckpointPath(url, {}).parent_path().string()));
    std::map<v1::SavePoint, std::string, std::greater<>> newest_first;
    for (const std::string& folder : checkpoints.folders) {
      if (const auto point = ParseCheckpointName(LastPartOf(folder))) newest_first[*point] = folder;
    }
    for (const auto& [point, folder] : newest_first) {
      ASSIGN_OR_RETURN(const Listing files, ListFolder(folder));
      if (ListsFile(files, kMarkerFile)) return WeightsFolder(folder, files);
    }
    if (ListsFile(listing, "config.json") || ListsFile(listing, kAdapterConfigFile)) return WeightsFolder(url, listing);
    return absl::NotFoundError(absl::StrCat(
        url, " is not a committed checkpoint, an output_dir that holds one, or a folder with a config.json"));
  }

 private:
  absl::StatusOr<Listing> ListFolder(const std::string& url) {
    return mirror_.List(url + "/", ObjectStore::Depth::kOneLevel);
  }

  // Makes the wanted copies below `folder` those of the listing.
  absl::Status Update(const std::string& folder, const Listing& listing, const UrlFilter& wanted,
                      const Mirror::Wholeness& whole) {
    std::vector<Object> objects;
    std::set<std::string> urls;
    for (const Object& object : listing.objects) {
      if (wanted(object.url) && urls.insert(object.url).second) objects.push_back(object);
    }
    RETURN_IF_ERROR(mirror_.Prune(folder, [&](const std::string& url) { return !urls.contains(url) && wanted(url); }));
    return mirror_.Fetch(objects, whole);
  }

  absl::Status NamedTemplates(const std::string& folder, const Listing& of_folder) {
    const std::string url = absl::StrCat(folder, "/", kNamedTemplatesFolder);
    ASSIGN_OR_RETURN(const Listing listing,
                     std::ranges::count(of_folder.folders, url) > 0 ? ListFolder(url) : Listing());
    const UrlFilter wanted = [&](const std::string& file) {
      return file.starts_with(url) && IsAssetName(file.substr(folder.size() + 1));
    };
    return Update(url, listing, wanted, [](const Object&) { return true; });
  }

  // Returns whether the checkpoint's run has a copy.
  absl::StatusOr<bool> AssetsOfRun(const std::string& checkpoint) {
    const std::string run = RunOfCheckpoint(checkpoint);
    if (!IsRemote(run)) return false;
    const std::string url = absl::StrCat(run, "/", kAssetsFolder);
    ASSIGN_OR_RETURN(const Listing listing, ListFolder(url));
    const UrlFilter wanted = [&](const std::string& file) {
      return FolderOfUrl(file) == url && IsAssetName(LastPartOf(file));
    };
    RETURN_IF_ERROR(Update(url, listing, wanted, [](const Object&) { return true; }));
    RETURN_IF_ERROR(NamedTemplates(url, listing));
    return ListsFile(listing, "config.json");
  }

  absl::StatusOr<std::string> WeightsFolder(const std::string& url, const Listing& listing) {
    const UrlFilter wanted = [&](const std::string& file) {
      const std::string name = LastPartOf(file);
      return FolderOfUrl(file) == url &&
             (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json") || name == kMarkerFile ||
              name == kAdapterConfigFile || name == kMergedConfigFile || DescribesTokenizer(name));
    };
    RETURN_IF_ERROR(Update(url, listing, wanted,
                           [&](const Object& object) { return !for_check_ || !object.url.ends_with(".safetensors"); }));
    RETURN_IF_ERROR(NamedTemplates(url, listing));
    for (const Object& object : listing.objects) {
      if (LastPartOf(object.url) == kManifestFile) RETURN_IF_ERROR(ManifestWithTokenizer(object));
    }
    return mirror_.PathOf(url);
  }

  absl::Status ManifestWithTokenizer(const Object& object) {
    ASSIGN_OR_RETURN(std::string text, mirror_.Read(object));
    ASSIGN_OR_RETURN(const bool has_assets, AssetsOfRun(FolderOfUrl(object.url)));
    // Whoever reads the copy says what is wrong with a manifest, or that its tokenizer is gone.
    absl::StatusOr<v1::Manifest> manifest = ParseManifest(text);
    if (manifest.ok() && !has_assets && manifest->spec().data().tokenizer().starts_with(kS3Scheme)) {
      const absl::StatusOr<std::string> tokenizer = Tokenizer(manifest->spec().data().tokenizer());
      if (tokenizer.ok()) {
        manifest->mutable_spec()->mutable_data()->set_tokenizer(*tokenizer);
        text = FormatManifest(*manifest);
      } else if (absl::IsUnavailable(tokenizer.status()) || absl::IsCancelled(tokenizer.status()) ||
                 absl::IsResourceExhausted(tokenizer.status())) {
        return tokenizer.status();
      }
    }
    ASSIGN_OR_RETURN(const fs::path file, mirror_.PathOf(object.url));
    return ReplaceFile(file, text);
  }

  Mirror& mirror_;
  const bool for_check_;
};

}  // namespace

absl::StatusOr<std::string> MirrorInput(Mirror& mirror, std::string_view url, RemoteInput input, bool for_check) {
  ASSIGN_OR_RETURN(const std::string normal, NormalRemote(url));
  InputMirror inputs(mirror, for_check);
  if (input == RemoteInput::kData) return inputs.Data(normal);
  return input == RemoteInput::kTokenizer ? inputs.Tokenizer(normal) : inputs.Weights(normal);
}

absl::StatusOr<std::string> MirrorCheckpoint(Mirror& mirror, std::string_view url,
                                             const std::vector<std::string>& files) {
  ASSIGN_OR_RETURN(const std::string normal, NormalRemote(url));
  ASSIGN_OR_RETURN(Listing listing, mirror.List(normal + "/", ObjectStore::Depth::kOneLevel));
  std::set<std::string> whole(files.begin(), files.end());
  whole.emplace(kManifestFile);
  whole.emplace(kMarkerFile);
  const auto is_whole = [&](const Object& object) { return whole.contains(LastPartOf(object.url)); };
  std::erase_if(listing.objects,
                [&](const Object& object) { return !is_whole(object) && !object.url.ends_with(".safetensors"); });
  std::set<std::string> absent = whole;
  for (const Object& object : listing.objects) absent.erase(LastPartOf(object.url));
  // Otherwise a reader would take the zeros after its header for the shard.
  RETURN_IF_ERROR(mirror.Prune(normal, [&](const std::string& copy) { return absent.contains(LastPartOf(copy)); }));
  RETURN_IF_ERROR(mirror.Fetch(listing.objects, is_whole));
  return mirror.PathOf(normal);
}

}  // namespace muster::storage
