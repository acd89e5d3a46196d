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
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/chat_format.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/data_files.h"
#include "common/formats/remote.h"
#include "common/formats/run_assets.h"
#include "common/formats/tokenizer_files.h"
#include "common/formats/weights_folder.h"
#include "common/job/check.h"
#include "common/job/check_launch.h"
#include "common/job/continuation.h"
#include "common/job/keys/check_values.h"
#include "common/job/keys/keys.h"
#include "common/job/parsed_job.h"
#include "common/job/remote_keys.h"
#include "common/job/resolve_assets.h"
#include "common/job/resolve_data.h"
#include "common/job/resolve_launch.h"
#include "common/job/resolve_model.h"
#include "common/job/resolve_tuning.h"
#include "common/job/run_values.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using absl::StrCat;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr size_t kMaxJobFileBytes = 4 << 20;
constexpr int kLongestDefaultInferenceRow = 1024;
constexpr std::string_view kAutoOnlyAtStart = "chooses only when a job starts; set the layout that `muster plan` gives";

// Adds every section but those whose absence has a meaning.
void AddSections(Message* message) {
  const std::array optional = {
      v1::RopeScaling::descriptor(),   v1::MoeSpec::descriptor(),       v1::LatentSpec::descriptor(),
      v1::LossScaleSpec::descriptor(), v1::LoraSpec::descriptor(),      v1::DpoSpec::descriptor(),
      v1::ProfileSpec::descriptor(),   v1::BatchRampSpec::descriptor(), google::protobuf::Struct::descriptor()};
  for (const FieldDescriptor* field : FieldsOf(*message->GetDescriptor())) {
    const auto* type = field->message_type();
    if (type != nullptr && !field->is_repeated() && std::ranges::count(optional, type) == 0) {
      AddSections(PutSection(message, *field));
    }
  }
}

// Without that of a key which only a `command` job may have, or those of another type of RoPE scaling.
void WriteModelDefaults(v1::JobSpec* spec) {
  const bool given = spec->recovery().has_stop_seconds();
  const v1::RopeScaling scaling = spec->model().rope_scaling();
  const bool first_release = KeepsFirstRelease(spec->data());
  WriteDeclaredDefaults(spec);
  if (spec->model().has_rope_scaling()) *spec->mutable_model()->mutable_rope_scaling() = scaling;
  if (first_release) spec->mutable_data()->mutable_chat()->clear_train_on();
  if (!given && spec->has_recovery()) spec->mutable_recovery()->clear_stop_seconds();
}

// A pretrained model is damaged by the rate that suits a new one.
double DefaultLr(const v1::JobSpec& spec) {
  if (spec.has_dpo()) return 1e-6;
  if (spec.has_lora()) return 2e-4;
  return spec.model().has_from() ? 2e-5 : 1e-3;
}

void WriteJobDefaults(v1::JobSpec* spec) {
  AddSections(spec);
  if (spec->train().precision() == v1::PRECISION_FP16) spec->mutable_train()->mutable_loss_scale();
  v1::OptimizerSpec* optimizer = spec->mutable_optimizer();
  const bool lamb = optimizer->type() == v1::OPTIMIZER_TYPE_LAMB;
  if (!optimizer->has_beta2()) optimizer->set_beta2(lamb ? 0.999 : 0.95);
  if (!optimizer->has_eps()) optimizer->set_eps(lamb ? 1e-6 : 1e-8);
  if (optimizer->type() == v1::OPTIMIZER_TYPE_MUON && !optimizer->has_momentum()) optimizer->set_momentum(0.95);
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
  const absl::StatusOr<WeightsFolder> folder = DescribeWeights(job->spec.model().from(), job->spec.model().base());
  if (!folder.ok() || !IsRemote(folder->config.data.tokenizer())) return;
  v1::DataSpec* data = job->spec.mutable_data();
  data->set_tokenizer(folder->config.data.tokenizer());
  if (!data->has_eod_id()) data->set_eod_id(folder->config.data.eod_id());
  MirrorRemoteInputs(job, fetch);
}

void ResolveSource(ParsedJob* job, MirrorFetcher fetch) {
  v1::JobSpec* spec = &job->spec;
  Diagnostics* diagnostics = &job->diagnostics;
  // Before a preset gives data.seq_len.
  if (!spec->data().chat().has_truncate()) {
    spec->mutable_data()->mutable_chat()->set_truncate(spec->data().has_seq_len());
  }
  // As in TRL. The reference is scored without dropout, which would otherwise pass for a reward.
  if (spec->has_dpo()) {
    spec->mutable_model()->set_dropout(spec->model().dropout());
    spec->mutable_model()->set_attention_dropout(spec->model().attention_dropout());
  }
  if (!diagnostics->Doubts("model.from")) {
    FindBase(spec->mutable_model(), diagnostics);
    if (IsRemote(spec->model().base())) MirrorRemoteInputs(job, fetch);
    if (diagnostics->Doubts("model.base")) diagnostics->Mute("model.from");
  }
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
  // `bytes` may only stand beside token files, so it grows no table.
  const bool keeps_table = spec->model().has_from() && spec->data().tokenizer() == kBytesTokenizer;
  CompleteModel(keeps_table ? 1 : std::max(tokenizer_size, 1), spec->data().seq_len(), spec->mutable_model(),
                diagnostics);
  if (tokenizer_known && !diagnostics->Doubts("model.vocab")) {
    CheckTokenIds(spec->data(), tokenizer_size, spec->model().vocab(), diagnostics);
  }
  ResolveLora(keeps_table ? 0 : tokenizer_size, spec, diagnostics);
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

// Returns the keys to put back once the job is resolved.
v1::DataSpec UseAssetsOfAnyRun(ParsedJob* job, MirrorFetcher fetch) {
  if (RunsCommand(job->spec) || job->diagnostics.Doubts("output_dir")) return {};
  const std::vector<fs::path> own = CheckpointsIn(job->spec.output_dir(), fetch).value_or(std::vector<fs::path>());
  if (!own.empty()) return StandInRunAssets(own.back(), /*continues=*/true, job, fetch);
  if (!job->spec.has_fork_from()) return {};
  const std::string& parent = job->spec.fork_from();
  StandInRunAssets(
      IsRemote(parent) ? fetch(parent, RemoteInput::kWeights, MirrorExtent::kForCheck, "").value_or("") : parent,
      /*continues=*/false, job, fetch);
  return {};
}

bool HoldsCheckpoints(const std::string& output_dir, MirrorFetcher fetch) {
  const auto checkpoints = CheckpointsIn(output_dir, fetch);
  return checkpoints.ok() && !checkpoints->empty();
}

// A mirrored manifest names the mirror of its tokenizer.
void PutUrlsBack(v1::JobSpec* spec) {
  RewritePaths(spec, [](const std::string& /*key*/, const std::string& path) { return WithRemoteNames(path); });
}

// The newest that can be read, with the URLs of its job.
absl::StatusOr<std::optional<v1::Manifest>> ManifestOfRun(const std::string& output_dir, MirrorFetcher fetch) {
  ASSIGN_OR_RETURN(const std::vector<fs::path> checkpoints, CheckpointsIn(output_dir, fetch));
  for (const fs::path& checkpoint : checkpoints | std::views::reverse) {
    absl::StatusOr<v1::Manifest> manifest = ReadManifest(checkpoint);
    // The job passes over a damaged checkpoint too, but not over one from a newer release.
    if (absl::IsFailedPrecondition(manifest.status())) return manifest.status();
    if (!manifest.ok()) continue;
    PutUrlsBack(manifest->mutable_spec());
    return *std::move(manifest);
  }
  return std::nullopt;
}

void ForgetFirstWeights(v1::ModelSpec* model) {
  model->clear_from();
  model->clear_base();
}

// What a fork of `checkpoint` takes from its parent.
v1::JobSpec AsParentOfFork(v1::JobSpec parent, const std::string& checkpoint) {
  parent.set_fork_from(checkpoint);
  parent.clear_name();
  parent.clear_output_dir();
  parent.clear_profile();
  // Every size is written out, and the first weights may be gone by now.
  if (!NeedsFirstWeights(parent)) ForgetFirstWeights(parent.mutable_model());
  parent.mutable_model()->clear_preset();
  return parent;
}

// What keeps a run from being read is reported later, by ResolveFork and CheckOutputDirContinues.
void KeepValuesOfAnyRun(const std::vector<std::string>& sets, ParsedJob* job, MirrorFetcher fetch) {
  const v1::JobSpec& spec = job->spec;
  if (RunsCommand(spec) || job->diagnostics.Doubts("command") || job->diagnostics.Doubts("output_dir")) return;
  if (const auto run = ManifestOfRun(spec.output_dir(), fetch).value_or(std::nullopt)) {
    if (RunsCommand(run->spec())) return;
    AddSections(&job->spec);
    KeepValuesOfRun(run->spec(), sets, job);
    return CheckFirstWeights(run->spec(), job);
  }
  if (!spec.has_fork_from()) return;
  const absl::StatusOr<std::string> place =
      IsRemote(spec.fork_from()) ? fetch(spec.fork_from(), RemoteInput::kWeights, MirrorExtent::kForCheck, "")
                                 : spec.fork_from();
  const absl::StatusOr<fs::path> checkpoint = place.ok() ? FindCheckpoint(*place) : place.status();
  absl::StatusOr<v1::Manifest> parent = checkpoint.ok() ? ReadManifest(*checkpoint) : checkpoint.status();
  if (!parent.ok()) return;
  PutUrlsBack(parent->mutable_spec());
  AddSections(&job->spec);
  KeepValuesOfRun(AsParentOfFork(parent->spec(), spec.fork_from()), sets, job);
}

absl::StatusOr<v1::JobSpec> FinishJob(ParsedJob job, MirrorFetcher fetch) {
  v1::JobSpec& spec = job.spec;
  if (!RunsCommand(spec) && !spec.optimizer().has_lr()) spec.mutable_optimizer()->set_lr(DefaultLr(spec));
  const v1::JobSpec unresolved = spec;
  // The run has all that it needs of them, and they may be gone by now.
  if (job.kept.contains("model.from") && !NeedsFirstWeights(spec)) ForgetFirstWeights(spec.mutable_model());
  // Of an adapter that it went on from, it needs only the base.
  const bool needs_only_base = job.kept.contains("model.from") && spec.model().has_base() && !spec.has_dpo() &&
                               !IsRemote(spec.model().from()) && !PathExists(spec.model().from());
  if (needs_only_base) {
    spec.mutable_model()->set_from(unresolved.model().base());
    spec.mutable_model()->clear_base();
  }
  // A fork with checkpoints of its own no longer needs its parent's, which retention may have removed.
  if (spec.has_fork_from() && !RunsCommand(spec) && spec.fork_from() != spec.output_dir() &&
      HoldsCheckpoints(spec.output_dir(), fetch)) {
    job.diagnostics.Mute("fork_from");
  }
  const v1::DataSpec assets_as_named = UseAssetsOfAnyRun(&job, fetch);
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
    if (needs_only_base) spec.mutable_model()->set_base(spec.model().from());
    // A new fork may turn to other data.
    RestoreKeptValues(unresolved, /*with_data=*/!spec.has_fork_from() || job.diagnostics.Doubts("fork_from"), &job);
    if (spec.has_fork_from() && !job.diagnostics.Doubts("fork_from") && !job.diagnostics.Doubts("model")) {
      if (const absl::Status forks = ResolveFork(&spec); !forks.ok()) job.diagnostics.Add("fork_from", forks.message());
    }
  }
  if (assets_as_named.ByteSizeLong() > 0) spec.mutable_data()->MergeFrom(assets_as_named);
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

// How a checkpoint's run read its text, apart from what InheritTokenizer takes with the weights.
v1::DataSpec DataKeysOf(const WeightsFolder& run, bool scores) {
  const v1::DataSpec& trained = run.manifest->spec().data();
  v1::DataSpec data;
  data.set_seq_len(trained.seq_len());
  data.set_column(trained.column());
  data.set_reset_documents(trained.reset_documents());
  if (scores && !trained.has_bos_id()) data.set_bos_id(-1);
  v1::ChatSpec* chat = data.mutable_chat();
  // Without assets it does not say whether it used its format.
  if (run.assets.empty()) {
    *chat = trained.chat();
    chat->set_add_markers(trained.chat().add_markers());
  }
  if (trained.chat().has_train_on()) chat->set_train_on(trained.chat().train_on());
  chat->set_truncate(trained.chat().truncate());
  if (trained.chat().has_date()) chat->set_date(trained.chat().date());
  return data;
}

// False if the run evaluated on nothing.
bool TakeEvaluationOf(const WeightsFolder& folder, v1::JobSpec* spec) {
  v1::JobSpec run = folder.manifest->spec();
  v1::JobSpec here;
  here.set_output_dir(RunOfCheckpoint(folder.path));
  RewritePaths(&run, [&](const std::string& key, const std::string& path) {
    if (!key.starts_with("data.train") && !key.starts_with("data.eval")) return path;
    const std::string moved = MovedWithRun(path, folder.manifest->spec(), here);
    return moved != path && !MatchDataFiles(path).ok() && MatchDataFiles(moved).ok() ? moved : path;
  });
  v1::DataSpec* data = spec->mutable_data();
  *data->mutable_eval() = run.data().eval();
  spec->mutable_eval()->set_max_rows(run.eval().max_rows());
  if (!run.data().has_eval_fraction()) return !data->eval().empty();
  *data->mutable_train() = run.data().train();
  *data->mutable_weights() = run.data().weights();
  data->set_eval_fraction(run.data().eval_fraction());
  spec->set_seed(run.seed());
  return true;
}

void CheckHasChatFormat(const v1::JobSpec& spec, Diagnostics* diagnostics) {
  if (diagnostics->Doubts("model") || diagnostics->Doubts("data.tokenizer") || NamesChatFormat(spec.data().chat()))
    return;
  const fs::path tokenizer = FindTokenizerFile(spec.data().tokenizer()).value_or(spec.data().tokenizer());
  if (HasChatTemplate(tokenizer)) return;
  diagnostics->Add("--chat",
                   "this model has no chat format; leave the flag out, or name a format, as with "
                   "--set data.chat.template=chatml");
}

}  // namespace

absl::StatusOr<JobText> ReadJobText(const fs::path& file) {
  const bool piped = file == "-";
  absl::StatusOr<std::string> text = ReadTextFile(piped ? "/dev/stdin" : file, kMaxJobFileBytes);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  // A pipe has no folder of its own.
  std::error_code error;
  return JobText{.text = *std::move(text),
                 .source = piped ? "standard input" : file.string(),
                 .default_name = piped ? "job" : file.stem().string(),
                 .folder = !piped && fs::is_regular_file(file, error)
                               ? fs::canonical(fs::absolute(file).parent_path(), error)
                               : "."};
}

absl::StatusOr<v1::JobSpec> LoadJobFile(const fs::path& file, const std::vector<std::string>& sets, MirrorFetcher fetch,
                                        v1::JobSpec* given) {
  ASSIGN_OR_RETURN(const JobText text, ReadJobText(file));
  return LoadJobText(text, sets, fetch, given);
}

absl::StatusOr<v1::JobSpec> LoadJobText(const JobText& file, const std::vector<std::string>& sets, MirrorFetcher fetch,
                                        v1::JobSpec* given, const std::string& variant) {
  ASSIGN_OR_RETURN(DocumentNode document, ParseDocument(file.text, file.source));
  const bool blank = document.kind == DocumentNode::Kind::kNull;
  if (blank ? sets.empty() : document.kind != DocumentNode::Kind::kMap) {
    return absl::InvalidArgumentError(StrCat(file.source, blank ? " is empty" : " is not a job file",
                                             "; a job has the sections model, data and train, or a command"));
  }
  const fs::path& folder = file.folder;
  ParsedJob job = ParseJob(std::move(document), sets, folder);
  job.source = file.source;
  if (!job.spec.has_name()) job.spec.set_name(file.default_name);
  if (!variant.empty()) {
    job.spec.set_name(StrCat(job.spec.name(), "-", variant));
    if (job.spec.has_output_dir()) job.spec.set_output_dir(StrCat(job.spec.output_dir(), "/", FolderNameFor(variant)));
  }
  if (RunsCommand(job.spec) && !job.spec.has_work_dir()) job.spec.set_work_dir(AbsolutePath(".", folder).string());
  if (!job.spec.has_output_dir()) {
    job.spec.set_output_dir(AbsolutePath("runs/" + FolderNameFor(job.spec.name()), folder).string());
  }
  KeepValuesOfAnyRun(sets, &job, fetch);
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
  if (!options.base.empty()) spec.mutable_model()->set_base(AbsolutePathOrUrl(options.base, "."));
  const std::string weights = spec.model().from();
  ASSIGN_OR_RETURN(const std::string local,
                   IsRemote(weights) ? fetch(weights, RemoteInput::kWeights, MirrorExtent::kForCheck, "") : weights);
  // ResolveSource reports one that cannot be read.
  const absl::StatusOr<WeightsFolder> folder = DescribeWeights(local);
  const bool is_run = folder.ok() && folder->manifest;
  const bool scores = options.use == InferenceOptions::Use::kScore;
  if (is_run) *spec.mutable_data() = DataKeysOf(*folder, scores);
  if (scores && is_run && options.eval_files.empty() && folder->manifest->spec().has_dpo()) {
    return absl::InvalidArgumentError(StrCat(options.weights,
                                             " is a run of DPO, whose evaluations are in its metrics; "
                                             "name text or conversations to score with --data"));
  }
  if (scores && (folder.ok() || RecordedBase(local).ok()) && options.eval_files.empty() &&
      !(is_run && TakeEvaluationOf(*folder, &spec))) {
    return absl::InvalidArgumentError(StrCat(
        options.weights, " is not a run with data.eval or data.eval_fraction; name the text to score with --data"));
  }
  for (const std::string& file : options.eval_files) spec.mutable_data()->add_eval(AbsolutePathOrUrl(file, "."));
  const std::vector<std::string_view> keys_that_matter = {
      "model.",      "data.tokenizer",       "data.seq_len",      "data.column",
      "data.eod_id", "data.reset_documents", "data.chat",         "resources.threads_per_rank",
      "data.bos_id", "resources.device",     "train.micro_batch", "eval.max_rows"};
  ASSIGN_OR_RETURN(ParsedJob job, Amend(spec, options.sets, keys_that_matter));
  for (const char* training_only : {"output_dir", "data.train", "train.steps"}) job.diagnostics.Mute(training_only);
  // Other weights, such as those that the run began with, get the text as the run read it.
  if (is_run && job.spec.model().from() != weights && !IsRemote(folder->config.data.tokenizer())) {
    InheritTokenizer(*folder, job.spec.mutable_data(), &job.diagnostics);
  }
  MirrorRemoteInputs(&job, fetch);
  ResolveSource(&job, fetch);
  if (options.use == InferenceOptions::Use::kChat) CheckHasChatFormat(job.spec, &job.diagnostics);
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
  if (job.spec.parallel().auto_()) job.diagnostics.Add("parallel.auto", kAutoOnlyAtStart);
  WriteModelDefaults(&job.spec);
  CheckJob(job.spec, &job.diagnostics);
  RETURN_IF_ERROR(job.Report());
  return job.spec.parallel();
}

absl::StatusOr<v1::JobSpec> AmendJob(const v1::JobSpec& spec, const std::vector<std::string>& sets,
                                     MirrorFetcher fetch) {
  v1::JobSpec stored = spec;
  // It follows from `ranks`.
  if (RunsCommand(spec)) stored.clear_parallel();
  ASSIGN_OR_RETURN(ParsedJob job, Amend(stored, sets, {""}));
  if (job.spec.output_dir() != spec.output_dir()) {
    job.diagnostics.Add("output_dir", "a job keeps its folder; go on in another with `muster fork`");
    return job.Report();
  }
  if (job.spec.parallel().auto_()) job.diagnostics.Add("parallel.auto", kAutoOnlyAtStart);
  if (!std::ranges::equal(job.spec.files(), spec.files())) {
    job.diagnostics.Add("files", "a job keeps the copy that it was submitted with; submit it again to run other files");
  }
  if (!RunsCommand(spec)) {
    KeepValuesOfJob(spec, sets, &job);
    if (HoldsCheckpoints(spec.output_dir(), fetch)) CheckFirstWeights(spec, &job);
  }
  return FinishJob(std::move(job), fetch);
}

absl::StatusOr<v1::JobSpec> ForkJob(v1::JobSpec parent, const std::string& checkpoint, int64_t step, int attempt,
                                    const std::vector<std::string>& sets, MirrorFetcher fetch) {
  const std::string parent_name = parent.name();
  const std::string parent_folder = parent.output_dir();
  parent = AsParentOfFork(std::move(parent), checkpoint);
  ASSIGN_OR_RETURN(ParsedJob job, Amend(parent, sets, {""}));
  KeepValuesOfJob(parent, sets, &job);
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

absl::StatusOr<v1::JobSpec> FetchRemoteInputs(v1::JobSpec spec, MirrorFetcher fetch, MirrorExtent extent) {
  absl::Status status;
  RewritePaths(&spec, [&](const std::string& key, const std::string& path) {
    const std::optional<RemoteInput> input = RemoteInputOf(key);
    if (!IsRemote(path) || !input || key == "fork_from" || !status.ok()) return path;
    const absl::StatusOr<std::string> mirror = fetch(path, *input, extent, HubTokenOf(spec));
    status = WithContext(mirror.status(), key);
    return mirror.value_or(path);
  });
  RETURN_IF_ERROR(status);
  return spec;
}

absl::StatusOr<bool> CheckOutputDirContinues(const v1::JobSpec& spec, MirrorFetcher fetch) {
  ASSIGN_OR_RETURN(const std::optional<v1::Manifest> run, ManifestOfRun(spec.output_dir(), fetch));
  if (!run) return false;
  RETURN_IF_ERROR(CheckContinuation(*run, spec));
  return LeavesNoStep(*run, spec);
}

}  // namespace muster
