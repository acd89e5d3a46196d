#include "worker/engine/data/input_pin.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/remote.h"
#include "common/formats/tokenizer_files.h"
#include "worker/engine/data/block_check.h"
#include "worker/engine/data/digest.h"

namespace muster {
namespace {

// Blocks grow with the corpus, so that a pin stays at a few MiB.
constexpr int64_t kSmallestBlockBytes = 256 << 10;
constexpr int64_t kMaxBlocks = 1 << 18;

std::string PinnedNameOf(const std::string& path, const JobMirrors& mirrors) {
  const std::string name = mirrors.NameOf(path);
  return ValidUtf8Length(name) == name.size() && name.find('\\') == std::string::npos ? name : absl::CEscape(name);
}

std::string PathOfPinned(const std::string& name, const JobMirrors& mirrors) {
  std::string path;
  if (!absl::CUnescape(name, &path)) path = name;
  return mirrors.PathOf(path);
}

std::vector<const v1::PinnedFile*> PinnedFiles(const v1::PinnedData& data) {
  std::vector<const v1::PinnedFile*> files;
  for (const auto& entry : data.entries()) {
    for (const v1::PinnedFile& file : entry.files()) files.push_back(&file);
  }
  return files;
}

std::vector<const v1::PinnedFile*> PinnedTokenFiles(const v1::PinnedData& data) {
  std::vector<const v1::PinnedFile*> files = PinnedFiles(data);
  std::erase_if(files, [](const v1::PinnedFile* file) { return file->block_bytes() <= 0; });
  return files;
}

void ForEachTokenFile(v1::PinnedData& data, absl::FunctionRef<void(v1::PinnedFile&)> use) {
  for (auto& entry : *data.mutable_entries()) {
    for (v1::PinnedFile& file : *entry.mutable_files()) {
      if (!file.stamp().empty()) use(file);
    }
  }
}

std::string HashOfTokenizer(const v1::JobSpec& spec) {
  DataDigest digest;
  for (const auto& path : TokenizerSources(spec.data().tokenizer())) digest.AddField(ReadFile(path).value_or(""));
  return digest.hex();
}

// `pinned` may be null.
absl::StatusOr<std::vector<DataFile>> FilesOfEntry(absl::StatusOr<std::vector<DataFile>> matched,
                                                   const v1::PinnedData::Entry* pinned, const JobMirrors& mirrors,
                                                   std::string& left_out) {
  if (pinned == nullptr) return matched;
  std::vector<DataFile> files;
  absl::flat_hash_set<std::string> paths;
  for (const v1::PinnedFile& file : pinned->files()) {
    const absl::StatusOr<DataFile> there = ClassifyDataFile(PathOfPinned(file.path(), mirrors));
    // It may only have been renamed, which its tokens will show.
    if (!there.ok() && matched.ok()) return matched;
    if (!there.ok())
      return absl::InvalidArgumentError(
          absl::StrCat(there.status().message(), "; the run began with it, so put it back"));
    files.push_back(*there);
    paths.insert(there->path.native());
  }
  if (!matched.ok()) {
    left_out = matched.status().message();
    return files;
  }
  std::erase_if(*matched, [&](const DataFile& file) { return paths.contains(file.path.native()); });
  if (!matched->empty()) left_out = PinnedNameOf(matched->front().path, mirrors);
  if (matched->size() > 1) absl::StrAppend(&left_out, " and ", matched->size() - 1, " more");
  return files;
}

// Fills in what the files of `found` hold.
void DescribeContents(const JobData& data, double time, v1::PinnedData& found) {
  found.set_fingerprint(data.fingerprint());
  std::vector<const Corpus::Content*> contents;
  int64_t token_bytes = 0;
  for (const Corpus& corpus : data.corpora()) {
    for (const Corpus::Content& content : corpus.contents()) {
      contents.push_back(&content);
      if (content.check != nullptr) token_bytes += content.check->opened().bytes;
    }
  }
  auto next = contents.begin();
  for (auto& entry : *found.mutable_entries()) {
    for (v1::PinnedFile& file : *entry.mutable_files()) {
      const Corpus::Content& content = **next++;
      file.set_tokens(absl::StrCat(absl::Hex(content.digest, absl::kZeroPad16)));
      if (content.check == nullptr) continue;
      file.set_stamp(content.check->opened().text);
      file.set_time(time);
      file.set_bytes(content.check->opened().bytes);
      file.set_block_bytes(std::max<int64_t>(kSmallestBlockBytes, std::bit_ceil<uint64_t>(token_bytes / kMaxBlocks)));
    }
  }
}

std::string FirstDifference(const v1::PinnedData& pinned, const v1::PinnedData& found) {
  const std::vector<const v1::PinnedFile*> then = PinnedFiles(pinned);
  const std::vector<const v1::PinnedFile*> now = PinnedFiles(found);
  const auto [was, is] = std::ranges::mismatch(then, now, {}, &v1::PinnedFile::tokens, &v1::PinnedFile::tokens);
  if (was == then.end()) return is == now.end() ? "its files are grouped differently" : (*is)->path() + " is new";
  if (is == now.end()) return (*was)->path() + " is missing";
  if ((*was)->path() == (*is)->path()) return (*is)->path() + " has changed";
  return absl::StrCat((*is)->path(), " stands where ", (*was)->path(), " did");
}

absl::Status CheckSameTokens(const v1::JobSpec& spec, DataUse use, const v1::InputPin& pin,
                             const v1::PinnedData& found) {
  const bool train = use == DataUse::kTrain;
  const v1::PinnedData& pinned = train ? pin.train() : pin.eval();
  if (pinned.fingerprint() == found.fingerprint() &&
      std::ranges::equal(PinnedTokenFiles(pinned), PinnedTokenFiles(found), {}, &v1::PinnedFile::tokens,
                         &v1::PinnedFile::tokens)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat(train ? "data.train" : "data.eval", " does not hold the tokens that the run began with: ",
                   HashOfTokenizer(spec) == pin.tokenizer()
                       ? FirstDifference(pinned, found)
                       : absl::StrCat("the tokenizer ", spec.data().tokenizer(), " or a file beside it has changed"),
                   train ? "; put the files back, or start a new run from this one's weights with model.from" : ""));
}

}  // namespace

absl::StatusOr<OpenedData> OpenAsPinned(const v1::JobSpec& spec, DataUse use, const v1::PinnedData& pinned,
                                        const PrepareOptions& options) {
  // From before any stamp is taken.
  const double time = absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch());
  OpenedData opened;
  const auto list = [&](const std::string& entry) -> absl::StatusOr<std::vector<DataFile>> {
    const int index = opened.found.entries_size();
    v1::PinnedData::Entry& found = *opened.found.add_entries();
    found.set_name(PinnedNameOf(entry, options.mirrors));
    const bool known = index < pinned.entries_size() && pinned.entries(index).name() == found.name();
    ASSIGN_OR_RETURN(std::vector<DataFile> files,
                     FilesOfEntry(MatchDataFiles(entry, spec.data(), use == DataUse::kTrain),
                                  known ? &pinned.entries(index) : nullptr, options.mirrors, opened.left_out));
    for (const DataFile& file : files) found.add_files()->set_path(PinnedNameOf(file.path, options.mirrors));
    return files;
  };
  ASSIGN_OR_RETURN(opened.data, JobData::Open(spec, use, options, list));
  DescribeContents(*opened.data, time, opened.found);
  return opened;
}

bool NamesOtherFiles(const v1::DataSpec& data, const v1::InputPin& pin, const JobMirrors& mirrors) {
  const auto differ = [&](const auto& entries, const v1::PinnedData& pinned) {
    const auto same = [&](const std::string& entry, const v1::PinnedData::Entry& known) {
      return PinnedNameOf(entry, mirrors) == known.name();
    };
    return !entries.empty() && !pinned.entries().empty() && !std::ranges::equal(entries, pinned.entries(), same);
  };
  return differ(data.train(), pin.train()) || differ(data.eval(), pin.eval());
}

bool HaveSameFiles(const v1::PinnedData& one, const v1::PinnedData& other) {
  return std::ranges::equal(PinnedFiles(one), PinnedFiles(other), {}, &v1::PinnedFile::path, &v1::PinnedFile::path);
}

absl::Status HoldToPin(const v1::JobSpec& spec, DataUse use, const v1::InputPin& pin, OpenedData& opened) {
  RETURN_IF_ERROR(CheckSameTokens(spec, use, pin, opened.found));
  const std::vector<const v1::PinnedFile*> pinned = PinnedTokenFiles(use == DataUse::kTrain ? pin.train() : pin.eval());
  auto next = pinned.begin();
  for (const Corpus& corpus : opened.data->corpora()) {
    for (const Corpus::Content& content : corpus.contents()) {
      if (content.check != nullptr) RETURN_IF_ERROR(content.check->Expect(**next++));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::InputPin> MakePin(const v1::JobSpec& spec, const OpenedData& train, const OpenedData& eval,
                                     const v1::InputPin& earlier) {
  v1::InputPin pin;
  pin.set_revision(1);
  pin.set_tokenizer(HashOfTokenizer(spec));
  *pin.mutable_train() = train.found;
  if (eval.data != nullptr) *pin.mutable_eval() = eval.found;
  if (!earlier.has_train()) return pin;

  RETURN_IF_ERROR(CheckSameTokens(spec, DataUse::kTrain, earlier, train.found));
  const std::vector<const v1::PinnedFile*> before = PinnedTokenFiles(earlier.train());
  auto next = before.begin();
  ForEachTokenFile(*pin.mutable_train(), [&](v1::PinnedFile& file) {
    // A file that was moved keeps its old stamp too, so that it is compared with its hashes.
    v1::PinnedFile kept = **next++;
    if (kept.path() != file.path()) kept.set_time(file.time());
    kept.set_path(file.path());
    file = std::move(kept);
  });
  return pin;
}

bool IsHashed(const v1::InputPin& pin) {
  const auto hashed = [](const v1::PinnedFile* file) { return IsHashed(*file); };
  return std::ranges::all_of(PinnedTokenFiles(pin.train()), hashed) &&
         std::ranges::all_of(PinnedTokenFiles(pin.eval()), hashed);
}

void HashBlocks(v1::InputPin& pin, const JobMirrors& mirrors, absl::FunctionRef<bool(int64_t bytes)> go_on) {
  bool wanted = true;
  const auto hash = [&](v1::PinnedFile& file) {
    if (!wanted || IsHashed(file)) return;
    HashBlocks(PathOfPinned(file.path(), mirrors), IsRemote(file.path()), file,
               [&](int64_t bytes) { return wanted = go_on(bytes); });
  };
  ForEachTokenFile(*pin.mutable_train(), hash);
  if (pin.has_eval()) ForEachTokenFile(*pin.mutable_eval(), hash);
}

}  // namespace muster
