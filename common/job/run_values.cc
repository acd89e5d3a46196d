#include "common/job/run_values.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/field_value.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/lora_targets.h"
#include "common/job/continuation.h"
#include "common/job/keys/keys.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// A new value of the first key takes the place of the second's, or leaves it without meaning.
constexpr auto kDisplacedKeys = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"train.steps", "train.epochs"},
    {"train.steps", "train.tokens"},
    {"train.epochs", "train.steps"},
    {"train.epochs", "train.tokens"},
    {"train.tokens", "train.steps"},
    {"train.tokens", "train.epochs"},
    {"optimizer.decay", "optimizer.cooldown_steps"},
    {"optimizer.type", "optimizer.momentum"},
    {"optimizer.warmup_steps", "optimizer.warmup_ratio"},
    {"optimizer.warmup_ratio", "optimizer.warmup_steps"},
    {"data.eval", "data.eval_fraction"},
    {"data.eval_fraction", "data.eval"},
    {"data.chat.template", "data.chat.jinja"},
    {"optimizer.decay", "optimizer.power"},
    {"train.precision", "train.softmax_precision"},
    {"train.precision", "train.loss_scale"},
    {"model.preset", "model"},
});

bool IsAtOrBelow(std::string_view key, std::string_view section) {
  return key.starts_with(section) && (key.size() == section.size() || key[section.size()] == '.');
}

bool IsSectionOfKeys(const FieldDescriptor& field) {
  return field.message_type() != nullptr && !field.is_repeated() &&
         field.message_type() != google::protobuf::Struct::descriptor();
}

// Of a list, the first.
std::optional<FieldValue> ValueOfKey(const Message& message, std::string_view key) {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(key, absl::MaxSplits('.', 1));
  const FieldDescriptor& field = *message.GetDescriptor()->FindFieldByName(parts.first);
  if (!parts.second.empty()) return ValueOfKey(GetSection(message, field), parts.second);
  return CountValues(message, field) > 0 ? std::optional(GetValue(message, field)) : std::nullopt;
}

enum class KeySource { kJob, kRun, kNeither };

// Asks about each key, and about each section that one of the two lacks. It leaves `run` of no use.
void MergeKeys(Message* run, Message* job, const std::string& section,
               const std::function<KeySource(const std::string& key)>& source_of) {
  for (const FieldDescriptor* field : FieldsOf(*job->GetDescriptor())) {
    const std::string key = SubKey(section, field->name());
    if (IsSectionOfKeys(*field) && CountValues(*run, *field) > 0 && CountValues(*job, *field) > 0) {
      MergeKeys(PutSection(run, *field), PutSection(job, *field), key, source_of);
      continue;
    }
    const KeySource source = source_of(key);
    if (source == KeySource::kRun) job->GetReflection()->SwapFields(run, job, {field});
    if (source == KeySource::kNeither) job->GetReflection()->ClearField(job, field);
  }
}

// "hf://OWNER/NAME@COMMIT/FILE" gives "hf://OWNER/NAME/FILE", and a checkpoint gives its output_dir.
std::string AsItWasTyped(std::string path) {
  if (const size_t at = path.find('@'); path.starts_with("hf://") && at != std::string::npos) {
    return path.erase(at, std::min(path.find('/', at), path.size()) - at);
  }
  return path.substr(
      0, ParseCheckpointName(fs::path(path).filename().native()) ? path.rfind("/checkpoints/") : std::string::npos);
}

// A name that stands for the newest of something goes on meaning what it meant when the run began.
void KeepPinnedPaths(v1::JobSpec run, v1::JobSpec* spec) {
  std::map<std::pair<std::string, std::string>, std::string> pinned;
  RewritePaths(
      &run, [&](const std::string& key, const std::string& path) { return pinned[{key, AsItWasTyped(path)}] = path; });
  RewritePaths(spec, [&](const std::string& key, const std::string& path) {
    const auto found = pinned.find({key, path});
    return found == pinned.end() ? path : found->second;
  });
}

// Looks for the run's files that are gone: in the job's model.from, and beside its output_dir.
void FollowMovedFiles(const v1::JobSpec& job, v1::JobSpec* run) {
  const v1::JobSpec earlier = *run;
  const std::string& weights = earlier.model().from();
  RewritePaths(run, [&](const std::string& /*key*/, const std::string& path) {
    if (!path.starts_with('/') || PathExists(path)) return path;
    if (job.model().has_from() && !weights.empty() && path.starts_with(weights + "/")) {
      return job.model().from() + path.substr(weights.size());
    }
    std::string moved = MovedWithRun(path, earlier, job);
    return PathExists(moved) ? moved : path;
  });
}

// `written` says whether the job's file has a key.
void KeepValues(v1::JobSpec run, const std::vector<std::string>& sets,
                const std::function<bool(const std::string& key)>& written, ParsedJob* job) {
  std::vector<std::string> set_keys;
  for (const std::string_view set : sets) {
    const std::string_view key = absl::StripAsciiWhitespace(set.substr(0, set.find('=')));
    set_keys.push_back(absl::StrJoin(absl::StrSplit(key, absl::ByAnyChar(".[]"), absl::SkipEmpty()), "."));
  }
  const auto gives = [&](const std::string& key) {
    return written(key) || std::ranges::any_of(set_keys, [&](const std::string& set) {
             return IsAtOrBelow(key, set) || IsAtOrBelow(set, key);
           });
  };
  run = WithStoredMeanings(std::move(run));
  KeepPinnedPaths(run, &job->spec);
  FollowMovedFiles(job->spec, &run);
  // `auto` is fixed at the run's first start.
  v1::TrainSpec& train = *job->spec.mutable_train();
  if (train.has_precision() && train.precision() == v1::PRECISION_AUTO) train.set_precision(run.train().precision());
  std::vector<std::string_view> displaced;
  for (const auto& [key, other] : kDisplacedKeys) {
    const std::optional<FieldValue> value = ValueOfKey(job->spec, key);
    if (value && value != ValueOfKey(run, key)) displaced.push_back(other);
  }
  // So that the section is dropped whole.
  if (std::ranges::count(displaced, "train.loss_scale") > 0) run.mutable_train()->clear_loss_scale();
  // A length that is asked for is a length to cut at.
  if (gives("data.seq_len") && job->spec.data().has_seq_len()) run.mutable_data()->mutable_chat()->set_truncate(true);
  if (run.model().has_from() && job->spec.model().from() == run.model().from()) job->kept.emplace("model.from");

  MergeKeys(&run, &job->spec, "", [&](const std::string& key) {
    if (gives(key)) return KeySource::kJob;
    if (std::ranges::any_of(displaced, [&](std::string_view one) { return IsAtOrBelow(key, one); })) {
      return KeySource::kNeither;
    }
    job->kept.insert(key);
    return KeySource::kRun;
  });
}

// The sizes of a folder's tensor files, and some blocks of each. Training changes nearly all of those.
absl::StatusOr<std::set<std::string>> SampleOfWeights(const fs::path& path) {
  constexpr int64_t kBlocks = 64;
  constexpr int64_t kBlockBytes = 256;
  std::set<std::string> samples;
  std::error_code error;
  for (fs::directory_iterator entry(FindCheckpoint(path).value_or(path), error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    if (entry->path().extension() != ".safetensors") continue;
    const auto bytes = static_cast<int64_t>(fs::file_size(entry->path(), error));
    if (error) break;
    ASSIGN_OR_RETURN(const Fd file, OpenFile(entry->path(), O_RDONLY));
    std::string sample = absl::StrCat(bytes);
    std::string block(std::min(kBlockBytes, bytes), '\0');
    for (int64_t i = 1; i <= kBlocks; ++i) {
      RETURN_IF_ERROR(ReadAt(file, (bytes - std::ssize(block)) / kBlocks * i, block, entry->path()));
      sample += block;
    }
    samples.insert(Checksum(sample));
  }
  if (error || samples.empty()) return absl::NotFoundError("it holds no weights");
  return samples;
}

}  // namespace

void KeepValuesOfRun(v1::JobSpec run, const std::vector<std::string>& sets, ParsedJob* job) {
  const bool has_layout = job->lines.contains("parallel");
  // Its default depends on the hardware, so it would otherwise change with that.
  const bool keeps_schedule = !job->spec.parallel().auto_() &&
                              job->spec.parallel().pipeline() == run.parallel().pipeline() &&
                              run.parallel().schedule() != v1::SCHEDULE_INTERLEAVED;
  const auto written = [&](const std::string& key) {
    constexpr std::array<std::string_view, 9> kOfTheJob = {
        "name",           "output_dir",         "env", "pass_env", "priority", "profile", "resources.labels",
        "resources.pins", "resources.interface"};
    return job->lines.contains(key) ||
           (has_layout && IsAtOrBelow(key, "parallel") && !(key == "parallel.schedule" && keeps_schedule)) ||
           std::ranges::any_of(kOfTheJob, [&](std::string_view own) { return IsAtOrBelow(key, own); });
  };
  KeepValues(std::move(run), sets, written, job);
}

void KeepValuesOfJob(const v1::JobSpec& stored, const std::vector<std::string>& sets, ParsedJob* job) {
  const auto written = [](const std::string& key) {
    return key == "name" || key == "output_dir" || key == "fork_from";
  };
  KeepValues(stored, sets, written, job);
}

void CheckFirstWeights(const v1::JobSpec& run, ParsedJob* job) {
  const std::string& was = run.model().from();
  const std::string& is = job->spec.model().from();
  if (is.empty() || is == was || run.has_fork_from()) return;
  if (!was.empty()) {
    // The base's checksum decides, since it may be the folder in `was` that has changed.
    // It says nothing of an adapter that lies over the base.
    if (FreezesWeights(run) && !run.model().has_base()) return;
    const auto then = SampleOfWeights(was);
    const auto now = SampleOfWeights(is);
    if (!then.ok() || !now.ok() || *then == *now) return;
  }
  job->diagnostics.Add(
      "model.from", absl::StrCat("the run in ", job->spec.output_dir(), " began with ",
                                 was.empty() ? "random weights" : "the weights of " + was, ", and ", is,
                                 " holds others; remove the key to continue that run, or choose another output_dir"));
}

bool NeedsFirstWeights(const v1::JobSpec& spec) { return FreezesWeights(spec) || spec.has_dpo(); }

void RestoreKeptValues(v1::JobSpec before, bool with_data, ParsedJob* job) {
  MergeKeys(&before, &job->spec, "", [&](const std::string& key) {
    const bool lasting = IsAtOrBelow(key, "model") || (with_data && IsAtOrBelow(key, "data"));
    return lasting && job->kept.contains(key) ? KeySource::kRun : KeySource::kJob;
  });
}

}  // namespace muster
