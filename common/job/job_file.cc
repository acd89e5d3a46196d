#include "common/job/job_file.h"

#include <algorithm>
#include <array>
#include <optional>
#include <ranges>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/field_value.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/remote.h"
#include "common/formats/weights_folder.h"
#include "common/job/check.h"
#include "common/job/check_launch.h"
#include "common/job/keys/check_values.h"
#include "common/job/keys/keys.h"
#include "common/job/parsed_job.h"
#include "common/job/remote_keys.h"
#include "common/job/resolve_data.h"
#include "common/job/resolve_launch.h"
#include "common/job/resolve_model.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using absl::StrCat;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr size_t kMaxJobFileBytes = 4 << 20;
constexpr int kLongestDefaultInferenceRow = 1024;

// Adds every section but those whose absence has a meaning.
void AddSections(Message* message) {
  const std::array optional = {v1::RopeScaling::descriptor(), v1::MoeSpec::descriptor(),
                               v1::LatentSpec::descriptor(),  v1::LossScaleSpec::descriptor(),
                               v1::LoraSpec::descriptor(),    v1::DpoSpec::descriptor(),
                               v1::ProfileSpec::descriptor(), google::protobuf::Struct::descriptor()};
  for (const FieldDescriptor* field : FieldsOf(*message->GetDescriptor())) {
    const auto* type = field->message_type();
    if (type != nullptr && !field->is_repeated() && std::ranges::count(optional, type) == 0) {
      AddSections(PutSection(message, *field));
    }
  }
}

// Without that of a key which only a `command` job may have.
void WriteModelDefaults(v1::JobSpec* spec) {
  const bool given = spec->recovery().has_stop_seconds();
  WriteDeclaredDefaults(spec);
  if (!given && spec->has_recovery()) spec->mutable_recovery()->clear_stop_seconds();
}

void WriteJobDefaults(v1::JobSpec* spec) {
  AddSections(spec);
  if (spec->train().precision() == v1::PRECISION_FP16) spec->mutable_train()->mutable_loss_scale();
  v1::OptimizerSpec* optimizer = spec->mutable_optimizer();
  const bool lamb = optimizer->type() == v1::OPTIMIZER_TYPE_LAMB;
  if (!optimizer->has_beta2()) optimizer->set_beta2(lamb ? 0.999 : 0.95);
  if (!optimizer->has_eps()) optimizer->set_eps(lamb ? 1e-6 : 1e-8);
  WriteModelDefaults(spec);
}

// A name is free text, and must stay one folder below runs/.
std::string FolderNameFor(std::string name) {
  std::ranges::replace(name, '/', '_');
  return name == "." || name == ".." ? "_" + name : name;
}

void CheckOutputDirCanExist(const fs::path& output_dir, Diagnostics* diagnostics) {
  std::error_code ignored;
  fs::path existing = output_dir;
  while (existing.has_relative_path() && !fs::exists(existing, ignored)) existing = existing.parent_path();
  if (!existing.empty() && !fs::is_directory(existing, ignored)) {
    diagnostics->Add("output_dir", StrCat(existing.string(), " is a file; choose a folder"));
  }
}

// Puts a local mirror in place of each remote input, so that the checks read files alone.
void MirrorRemoteInputs(ParsedJob* job, MirrorFetcher fetch) {
  RewritePaths(&job->spec, [&](const std::string& key, const std::string& path) {
    const std::optional<RemoteInput> input = RemoteInputOf(key);
    if (!IsRemote(path) || !input || job->diagnostics.Doubts(key)) return path;
    const bool read_to_its_end = key == "resources.hostfile" || key == "arguments_file";
    const absl::StatusOr<std::string> mirror =
        fetch(path, *input, read_to_its_end ? MirrorExtent::kWhole : MirrorExtent::kForCheck, HubTokenOf(job->spec));
    if (mirror.ok()) return *mirror;
    job->diagnostics.Add(key, mirror.status().message());
    job->diagnostics.Mute(key);
    return path;
  });
}

// Puts the URLs back, and makes the checks that touch no file.
absl::StatusOr<v1::JobSpec> ConcludeJob(ParsedJob job) {
  RewritePaths(&job.spec, [](const std::string& /*key*/, const std::string& path) { return WithRemoteNames(path); });
  CheckJob(job.spec, &job.diagnostics);
  RETURN_IF_ERROR(job.Report());
  return std::move(job.spec);
}

// A checkpoint names its tokenizer as its job did, which may be by a URL that needs a mirror of its own.
void InheritRemoteTokenizer(ParsedJob* job, MirrorFetcher fetch) {
  const absl::StatusOr<WeightsFolder> folder = DescribeWeights(job->spec.model().from());
  if (!folder.ok() || !IsRemote(folder->config.data.tokenizer())) return;
  v1::DataSpec* data = job->spec.mutable_data();
  data->set_tokenizer(folder->config.data.tokenizer());
  if (!data->has_eod_id()) data->set_eod_id(folder->config.data.eod_id());
  MirrorRemoteInputs(job, fetch);
}

void ResolveSource(ParsedJob* job, MirrorFetcher fetch) {
  v1::JobSpec* spec = &job->spec;
  Diagnostics* diagnostics = &job->diagnostics;
  if (spec->model().has_from() && !spec->data().has_tokenizer() && !diagnostics->Doubts("model.from")) {
    InheritRemoteTokenizer(job, fetch);
  }
  if (!diagnostics->Doubts("model.from") && !diagnostics->Doubts("model.preset")) ApplyModelSource(spec, diagnostics);
  if (!diagnostics->Doubts("model.from") && !diagnostics->Doubts("model.preset")) return;
  // The source would have given the sizes, and perhaps the tokenizer.
  diagnostics->Mute("model");
  if (!spec->data().has_tokenizer()) diagnostics->Mute("data.eod_id");
}

// All that follows ResolveSource.
void ResolveRest(v1::JobSpec* spec, Diagnostics* diagnostics) {
  if (diagnostics->Doubts("model.family")) diagnostics->Mute("model");
  const bool tokenizer_unread = diagnostics->Doubts("data.tokenizer");
  const int tokenizer_size = ResolveData(spec->mutable_data(), diagnostics);
  const bool tokenizer_known = tokenizer_size > 0 && !tokenizer_unread;
  if (!tokenizer_known && !spec->model().has_vocab()) diagnostics->Mute("model.vocab");
  CompleteModel(std::max(tokenizer_size, 1), spec->data().seq_len(), spec->mutable_model(), diagnostics);
  if (tokenizer_known && !diagnostics->Doubts("model.vocab")) {
    CheckTokenIds(spec->data(), tokenizer_size, spec->model().vocab(), diagnostics);
  }
  WriteJobDefaults(spec);
}

// Pins fork_from to one checkpoint when it names an output_dir.
absl::Status ResolveFork(v1::JobSpec* spec) {
  ASSIGN_OR_RETURN(const fs::path checkpoint, FindCheckpoint(spec->fork_from()));
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(checkpoint));
  spec->set_fork_from(checkpoint.string());
  if (spec->train().has_steps() && spec->train().steps() <= manifest.point().step()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is of step %d, which leaves none of train.steps (%d); raise it", spec->fork_from(),
                        manifest.point().step(), spec->train().steps()));
  }
  return CheckForkedModel(manifest.spec(), *spec);
}

// Oldest first, as paths that this machine can read. Of a remote folder it gives the newest at most, and none if the
// storage is out of this machine's reach: a worker looks again when the job starts.
absl::StatusOr<std::vector<fs::path>> CheckpointsIn(const std::string& output_dir, MirrorFetcher fetch) {
  std::vector<fs::path> checkpoints;
  if (IsRemote(output_dir)) {
    const absl::StatusOr<std::string> newest = fetch(output_dir, RemoteInput::kWeights, MirrorExtent::kForCheck, "");
    if (newest.ok()) checkpoints.emplace_back(*newest);
    return checkpoints;
  }
  ASSIGN_OR_RETURN(const std::vector<v1::SavePoint> points, ListMarkedCheckpoints(output_dir));
  for (const v1::SavePoint& point : points) checkpoints.push_back(CheckpointPath(output_dir, point));
  return checkpoints;
}

bool HoldsCheckpoints(const std::string& output_dir, MirrorFetcher fetch) {
  const auto checkpoints = CheckpointsIn(output_dir, fetch);
  return checkpoints.ok() && !checkpoints->empty();
}

absl::StatusOr<v1::JobSpec> FinishJob(ParsedJob job, MirrorFetcher fetch) {
  v1::JobSpec& spec = job.spec;
  // A fork with checkpoints of its own no longer needs its parent's, which retention may have removed.
  if (spec.has_fork_from() && !RunsCommand(spec) && spec.fork_from() != spec.output_dir() &&
      HoldsCheckpoints(spec.output_dir(), fetch)) {
    job.diagnostics.Mute("fork_from");
  }
  MirrorRemoteInputs(&job, fetch);
  ResolveHostfile(&job);
  if (RunsCommand(spec)) {
    ResolveCommand(&job);
  } else if (job.diagnostics.Doubts("command")) {
    // It was meant to run a command, so it would be told that it lacks a model.
    return job.Report();
  } else {
    ResolveSource(&job, fetch);
    ResolveRest(&spec, &job.diagnostics);
    if (spec.has_fork_from() && !job.diagnostics.Doubts("fork_from") && !job.diagnostics.Doubts("model")) {
      if (const absl::Status forks = ResolveFork(&spec); !forks.ok()) job.diagnostics.Add("fork_from", forks.message());
    }
  }
  if (!IsRemote(spec.output_dir())) CheckOutputDirCanExist(spec.output_dir(), &job.diagnostics);
  return ConcludeJob(std::move(job));
}

// `spec` with `sets` applied, each of which must start with one of `allowed`.
absl::StatusOr<ParsedJob> Amend(const v1::JobSpec& spec, const std::vector<std::string>& sets,
                                const std::vector<std::string_view>& allowed) {
  for (const std::string& set : sets) {
    if (std::ranges::any_of(allowed, [&](std::string_view start) { return set.starts_with(start); })) continue;
    return absl::InvalidArgumentError(StrCat("--set ", set, ": this command can set only keys that start with `",
                                             absl::StrJoin(allowed, "`, `"), "`"));
  }
  ASSIGN_OR_RETURN(DocumentNode document, ParseDocument(ToYaml(spec), "the job"));
  return ParseJob(std::move(document), sets, "/");
}

// How a checkpoint's run read its text, apart from the tokenizer and its end token, which come with the weights.
absl::StatusOr<v1::DataSpec> DataKeysOf(const std::string& weights, MirrorFetcher fetch) {
  v1::DataSpec data;
  if (IsOnHub(weights)) return data;
  ASSIGN_OR_RETURN(const std::string folder,
                   IsRemote(weights) ? fetch(weights, RemoteInput::kWeights, MirrorExtent::kForCheck, "") : weights);
  const absl::StatusOr<fs::path> checkpoint = FindCheckpoint(folder);
  if (!checkpoint.ok()) return data;
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(*checkpoint));
  const v1::DataSpec& trained = manifest.spec().data();
  data.set_seq_len(trained.seq_len());
  data.set_column(trained.column());
  data.set_reset_documents(trained.reset_documents());
  *data.mutable_chat() = trained.chat();
  return data;
}

}  // namespace

absl::StatusOr<v1::JobSpec> LoadJobFile(const fs::path& file, const std::vector<std::string>& sets, MirrorFetcher fetch,
                                        v1::JobSpec* given) {
  const absl::StatusOr<std::string> text = ReadTextFile(file, kMaxJobFileBytes);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  ASSIGN_OR_RETURN(DocumentNode document, ParseDocument(*text, file.string()));
  const bool blank = document.kind == DocumentNode::Kind::kNull;
  if (blank ? sets.empty() : document.kind != DocumentNode::Kind::kMap) {
    return absl::InvalidArgumentError(StrCat(file.string(), blank ? " is empty" : " is not a job file",
                                             "; a job has the sections model, data and train, or a command"));
  }
  // A pipe has no folder of its own.
  std::error_code error;
  const fs::path folder =
      fs::is_regular_file(file, error) ? fs::canonical(fs::absolute(file).parent_path(), error) : ".";
  ParsedJob job = ParseJob(std::move(document), sets, folder);
  job.source = file.string();
  if (!job.spec.has_name()) job.spec.set_name(file.stem().string());
  if (RunsCommand(job.spec) && !job.spec.has_work_dir()) job.spec.set_work_dir(AbsolutePath(".", folder).string());
  if (!job.spec.has_output_dir()) {
    job.spec.set_output_dir(AbsolutePath("runs/" + FolderNameFor(job.spec.name()), folder).string());
  }
  if (given != nullptr) *given = job.spec;
  return FinishJob(std::move(job), fetch);
}

absl::StatusOr<v1::JobSpec> ResolveJob(v1::JobSpec spec, MirrorFetcher fetch) {
  ParsedJob job{.spec = std::move(spec)};
  CheckFieldValues(job.spec, &job.diagnostics);
  RETURN_IF_ERROR(job.Report());
  if (!job.spec.has_name()) {
    const std::string folder = AbsolutePath(job.spec.output_dir(), "/").filename().string();
    job.spec.set_name(folder.empty() ? "job" : folder);
  }
  return FinishJob(std::move(job), fetch);
}

absl::StatusOr<v1::JobSpec> ResolveForInference(const InferenceOptions& options, MirrorFetcher fetch) {
  v1::JobSpec spec;
  spec.set_name("inference");
  spec.mutable_model()->set_from(AbsolutePathOrUrl(options.weights, "."));
  ASSIGN_OR_RETURN(*spec.mutable_data(), DataKeysOf(spec.model().from(), fetch));
  for (const std::string& file : options.eval_files) spec.mutable_data()->add_eval(AbsolutePathOrUrl(file, "."));
  const std::vector<std::string_view> keys_that_matter = {
      "model.",           "data.tokenizer",       "data.seq_len", "data.column",
      "data.eod_id",      "data.reset_documents", "data.chat",    "resources.threads_per_rank",
      "resources.device", "train.micro_batch",    "eval.max_rows"};
  ASSIGN_OR_RETURN(ParsedJob job, Amend(spec, options.sets, keys_that_matter));
  for (const char* training_only : {"output_dir", "data.train", "train.steps"}) job.diagnostics.Mute(training_only);
  MirrorRemoteInputs(&job, fetch);
  ResolveSource(&job, fetch);
  if (!job.spec.data().has_seq_len() && job.spec.model().has_max_positions()) {
    job.spec.mutable_data()->set_seq_len(std::min(job.spec.model().max_positions(), kLongestDefaultInferenceRow));
  }
  const bool limits_threads = job.spec.resources().has_threads_per_rank();
  ResolveRest(&job.spec, &job.diagnostics);
  if (!limits_threads) job.spec.mutable_resources()->clear_threads_per_rank();
  return ConcludeJob(std::move(job));
}

absl::StatusOr<v1::ParallelSpec> AmendLayout(const v1::JobSpec& spec, const std::vector<std::string>& sets) {
  if (RunsCommand(spec)) {
    return absl::InvalidArgumentError("a `command` job cannot be resized; submit it again with other `ranks`");
  }
  ASSIGN_OR_RETURN(ParsedJob job, Amend(spec, sets, {"parallel."}));
  if (job.spec.parallel().auto_()) {
    job.diagnostics.Add("parallel.auto", "chooses only when a job starts; set the layout that `muster plan` gives");
  }
  WriteModelDefaults(&job.spec);
  CheckJob(job.spec, &job.diagnostics);
  RETURN_IF_ERROR(job.Report());
  return job.spec.parallel();
}

absl::StatusOr<v1::JobSpec> ForkJob(v1::JobSpec parent, const std::string& checkpoint, int64_t step, int attempt,
                                    const std::vector<std::string>& sets, MirrorFetcher fetch) {
  const std::string parent_name = parent.name();
  const std::string parent_folder = parent.output_dir();
  parent.set_fork_from(checkpoint);
  parent.clear_name();
  parent.clear_output_dir();
  parent.clear_profile();
  // Every size is written out, and the first weights may be gone by now.
  parent.mutable_model()->clear_from();
  parent.mutable_model()->clear_preset();
  ASSIGN_OR_RETURN(ParsedJob job, Amend(parent, sets, {""}));
  const std::string suffix = StrCat("-fork-", step, attempt > 1 ? StrCat("-", attempt) : "");
  if (!job.spec.has_output_dir()) {
    const std::string beside = parent_folder.substr(0, parent_folder.rfind('/') + 1);
    // The root of a bucket has nothing beside it.
    const std::string stem = beside.ends_with("://") ? parent_folder + "/run" : parent_folder;
    job.spec.set_output_dir(job.spec.has_name() ? stem.substr(0, stem.rfind('/') + 1) + FolderNameFor(job.spec.name())
                                                : stem + suffix);
  }
  if (!job.spec.has_name()) job.spec.set_name(parent_name + suffix);
  if (HoldsCheckpoints(job.spec.output_dir(), fetch)) {
    return absl::AlreadyExistsError(
        StrCat(job.spec.output_dir(), " holds a run already; choose another with --set output_dir=FOLDER"));
  }
  return FinishJob(std::move(job), fetch);
}

absl::StatusOr<v1::JobSpec> FetchRemoteInputs(v1::JobSpec spec, MirrorFetcher fetch) {
  absl::Status status;
  RewritePaths(&spec, [&](const std::string& key, const std::string& path) {
    const std::optional<RemoteInput> input = RemoteInputOf(key);
    if (!IsRemote(path) || !input || key == "fork_from" || !status.ok()) return path;
    const absl::StatusOr<std::string> mirror = fetch(path, *input, MirrorExtent::kWhole, HubTokenOf(spec));
    status = WithContext(mirror.status(), key);
    return mirror.value_or(path);
  });
  RETURN_IF_ERROR(status);
  return spec;
}

absl::Status CheckOutputDirContinues(const v1::JobSpec& spec, MirrorFetcher fetch) {
  ASSIGN_OR_RETURN(const std::vector<fs::path> checkpoints, CheckpointsIn(spec.output_dir(), fetch));
  for (const fs::path& checkpoint : checkpoints | std::views::reverse) {
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(checkpoint);
    if (manifest.ok()) return CheckContinuation(manifest->spec(), spec);
    // The job passes over a damaged checkpoint too, but not over one from a newer release.
    if (absl::IsFailedPrecondition(manifest.status())) return manifest.status();
  }
  return absl::OkStatus();
}

}  // namespace muster
