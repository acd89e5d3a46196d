#include "common/formats/data_files.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <span>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/files.h"
#include "common/base/off_limits.h"
#include "common/base/status.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

bool PathIsFolder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

class FileFinder {
 public:
  FileFinder() = default;
  FileFinder(std::function<bool(const fs::path&)> passes_over, size_t enough)
      : passes_over_(std::move(passes_over)), enough_(enough) {}

  // Adds what `parts` match below `base`.
  absl::Status Match(const fs::path& base, std::span<const fs::path> parts) {
    if (parts.empty()) return AddAllOf(base);
    if (!PathIsFolder(base.empty() ? "." : base)) return absl::OkStatus();
    const fs::path& part = parts.front();
    const auto rest = parts.subspan(1);
    // A name that exists means itself, even with brackets in it.
    if (part.native().find_first_of("*?[") == std::string::npos || PathExists(base / part)) {
      return Match(base / part, rest);
    }
    if (part == "**") {
      // Each one more would multiply the walks of the same folders.
      if (!rest.empty() && rest.front() == "**") return Match(base, rest);
      RETURN_IF_ERROR(Match(base, rest));
      return ForEachChild(base, [&](const fs::path& child) { return Match(child, parts); });
    }
    return ForEachChild(base, [&](const fs::path& child) {
      return fnmatch(part.c_str(), child.filename().c_str(), 0) == 0 ? Match(child, rest) : absl::OkStatus();
    });
  }

  const std::vector<fs::path>& found() const { return found_; }

 private:
  absl::Status AddAllOf(const fs::path& path) {
    if (PathIsFolder(path)) return ForEachChild(path, [&](const fs::path& child) { return AddAllOf(child); });
    std::error_code ignored;
    // A broken link is kept so that it is reported: it usually stands for a shard that was never downloaded.
    if (PathExists(path) || fs::is_symlink(path, ignored)) {
      found_.push_back(path);
    } else {
      for (const char* ending : {".bin", ".idx"}) {
        if (PathExists(path.native() + ending)) found_.emplace_back(path.native() + ending);
      }
    }
    return absl::OkStatus();
  }

  template <typename Visit>
  absl::Status ForEachChild(const fs::path& folder, const Visit& visit) {
    std::error_code error;
    const fs::path name_given = folder.empty() ? "." : folder;
    // It is listed by the name given, since an account may reach a folder by that and not by its real path.
    const fs::path real = RealPath(name_given);
    // A link back to a folder above adds nothing new.
    if (std::ranges::find(open_folders_, real) != open_folders_.end()) return absl::OkStatus();
    open_folders_.push_back(real);
    for (fs::directory_iterator it(name_given, error), end; !error && it != end && found_.size() <= enough_;
         it.increment(error)) {
      const fs::path name = it->path().filename();
      if (!name.native().starts_with('.') && !(passes_over_ && passes_over_(folder / name)))
        RETURN_IF_ERROR(visit(folder / name));
    }
    open_folders_.pop_back();
    if (error) return absl::InvalidArgumentError(absl::StrCat("cannot list ", folder.string(), ": ", error.message()));
    return absl::OkStatus();
  }

  std::function<bool(const fs::path&)> passes_over_;
  size_t enough_ = SIZE_MAX;
  std::vector<fs::path> found_;
  std::vector<fs::path> open_folders_;
};

absl::Status CheckReadableData(const fs::path& path) {
  if (access(path.c_str(), R_OK) != 0) return absl::InvalidArgumentError(FileError("cannot read", path).message());
  std::error_code ignored;
  if (fs::is_regular_file(path, ignored)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(path.string(), " is not a regular file; save its content to one"));
}

std::string EndingOf(const fs::path& path) { return absl::AsciiStrToLower(path.extension().native()); }

// What people, `datasets` and Spark put beside data.
bool DescribesData(const fs::path& path) {
  constexpr std::array<std::string_view, 7> kNames = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json",
                                                      "state.json",        "_success",           "_metadata",
                                                      "_common_metadata"};
  constexpr std::array<std::string_view, 6> kTitles = {"readme", "license", "licence", "copying", "notice", "citation"};
  constexpr std::array<std::string_view, 7> kEndings = {"", ".md", ".txt", ".rst", ".cff", ".html", ".pdf"};
  const std::string name = absl::AsciiStrToLower(path.filename().native());
  const std::string title = name.substr(0, name.find_first_of(name.starts_with("readme") ? "._-" : "."));
  // `map` and `filter` leave a copy of the rows in a folder that `load_from_disk` has opened.
  return std::ranges::count(kNames, name) > 0 ||
         (name.starts_with("cache-") && name.ends_with(".arrow") && PathExists(path.parent_path() / "state.json")) ||
         (std::ranges::count(kTitles, title) > 0 && std::ranges::count(kEndings, EndingOf(path)) > 0);
}

void LeaveOutEvalFiles(const v1::DataSpec& data, DataListing& listing) {
  std::set<fs::path> held_out;
  for (const std::string& entry : data.eval()) {
    // A fault in data.eval is told where that is opened.
    for (const DataFile& file : MatchDataFiles(entry).value_or(std::vector<DataFile>())) {
      held_out.insert(RealPath(file.path));
    }
  }
  if (held_out.empty()) return;
  const auto left = std::ranges::stable_partition(
      listing.files, [&](const DataFile& file) { return !held_out.contains(RealPath(file.path)); });
  if (left.size() == listing.files.size()) return;
  for (const DataFile& file : left) listing.left_out.push_back({file.path, "which is in data.eval"});
  listing.files.erase(left.begin(), left.end());
}

}  // namespace

absl::StatusOr<DataFile> ClassifyDataFile(const fs::path& path) {
  using enum DataFile::Kind;
  constexpr std::array kCompressed = {".gz", ".gzip", ".zst", ".zstd"};
  constexpr std::array kPacked = {".bz2", ".xz", ".lz4", ".zip", ".tar", ".tgz", ".7z"};
  constexpr std::array kForeign = {".mindrecord", ".tfrecord", ".npy",  ".npz",  ".pt",
                                   ".pkl",        ".pdf",      ".docx", ".xlsx", ".safetensors"};
  static const std::map<std::string, DataFile::Kind> kRows = {
      {".jsonl", kJsonl}, {".ndjson", kJsonl},    {".json", kJsonl},  {".csv", kCsv},
      {".tsv", kCsv},     {".parquet", kParquet}, {".arrow", kArrow}, {".feather", kArrow}};
  RETURN_IF_ERROR(CheckReadableData(path));
  const bool compressed = std::ranges::count(kCompressed, EndingOf(path)) > 0;
  const std::string ending = EndingOf(compressed ? path.stem() : path);
  if (std::ranges::count(kPacked, ending) > 0 || (compressed && (ending == ".bin" || ending == ".idx"))) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " is compressed or an archive; unpack it first"));
  }
  if (std::ranges::count(kForeign, ending) > 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), " is a ", ending, " file; convert it to JSONL, or use a glob that leaves it out"));
  }
  if (const auto rows = kRows.find(ending); rows != kRows.end()) return DataFile{path, rows->second, compressed};
  if (ending != ".bin" && ending != ".idx") return DataFile{path, kText, compressed};
  const fs::path bin = fs::path(path).replace_extension(".bin");
  for (const fs::path& half : {bin, IndexOf(bin)}) {
    RETURN_IF_ERROR(WithContext(CheckReadableData(half), "Megatron data needs both its .bin and its .idx"));
  }
  return DataFile{bin, DataFile::Kind::kMegatron};
}

absl::StatusOr<DataListing> ListDataEntry(const std::string& entry, const v1::DataSpec& data, bool train) {
  const fs::path pattern = entry;
  const std::vector<fs::path> parts(pattern.begin(), pattern.end());
  FileFinder finder;
  RETURN_IF_ERROR(finder.Match({}, parts));
  DataListing listing;
  std::vector<DataFile>& files = listing.files;
  const bool selects = !IsOfFirstRelease(data);
  for (const fs::path& path : finder.found()) {
    if (selects && path.filename() != pattern.filename() && DescribesData(path)) {
      listing.left_out.push_back({path, "which describes the data"});
      continue;
    }
    ASSIGN_OR_RETURN(files.emplace_back(), ClassifyDataFile(path));
  }
  if (files.empty()) {
    const char* fault = " does not exist";
    if (access(entry.c_str(), F_OK) != 0 && errno == EACCES) fault = " is in a folder that this account cannot enter";
    if (entry.find_first_of("*?[") != std::string::npos) fault = " matches no file";
    if (PathIsFolder(pattern)) fault = " holds no files";
    if (!listing.left_out.empty()) fault = " gives only files such as a README, which count only if they are named";
    return absl::InvalidArgumentError(absl::StrCat(entry, fault, "; name data files, a folder of them, or a glob"));
  }
  std::ranges::sort(files, {}, [](const DataFile& file) -> std::string_view { return file.path.native(); });
  files.erase(std::unique(files.begin(), files.end()), files.end());
  if (selects && train && files.size() > 1) LeaveOutEvalFiles(data, listing);
  const auto lists_splits = [](const DataListing::LeftOut& left) {
    return left.path.filename() == "dataset_dict.json";
  };
  if (std::ranges::any_of(listing.left_out, lists_splits) &&
      files.front().path.parent_path() != files.back().path.parent_path()) {
    return absl::InvalidArgumentError(absl::StrCat(entry, " holds several splits; name the folder of one, such as ",
                                                   files.back().path.parent_path().string()));
  }
  std::ranges::sort(listing.left_out, {}, &DataListing::LeftOut::path);
  return listing;
}

absl::StatusOr<std::vector<DataFile>> MatchDataFiles(const std::string& entry, const v1::DataSpec& data, bool train) {
  ASSIGN_OR_RETURN(DataListing listing, ListDataEntry(entry, data, train));
  return std::move(listing.files);
}

fs::path IndexOf(fs::path bin) { return bin.replace_extension(".idx"); }

absl::StatusOr<std::vector<fs::path>> FindFiles(const fs::path& base, const fs::path& pattern,
                                                const std::function<bool(const fs::path&)>& passes_over,
                                                size_t enough) {
  FileFinder finder(passes_over, enough);
  RETURN_IF_ERROR(finder.Match(base, std::vector<fs::path>(pattern.begin(), pattern.end())));
  return finder.found();
}

}  // namespace muster
