#include "proto/job/job_file.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/checkpoint_folder.h"
#include "proto/data/resolve_data.h"
#include "proto/field_value.h"
#include "proto/job/check.h"
#include "proto/job/draft.h"
#include "proto/job/keys.h"
#include "proto/model/resolve_model.h"
#include "proto/status.h"
#include "proto/text_file.h"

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
                               v1::LossScaleSpec::descriptor()};
  for (const FieldDescriptor* field : FieldsOf(*message->GetDescriptor())) {
    const auto* type = field->message_type();
    if (type != nullptr && !field->is_repeated() && std::ranges::count(optional, type) == 0) {
      AddSections(PutSection(message, *field));
    }
  }
}

void WriteJobDefaults(v1::JobSpec* spec) {
  AddSections(spec);
  if (spec->train().precision() == v1::PRECISION_FP16) spec->mutable_train()->mutable_loss_scale();
  v1::OptimizerSpec* optimizer = spec->mutable_optimizer();
  const bool lamb = optimizer->type() == v1::OPTIMIZER_TYPE_LAMB;
  if (!optimizer->has_beta2()) optimizer->set_beta2(lamb ? 0.999 : 0.95);
  if (!optimizer->has_eps()) optimizer->set_eps(lamb ? 1e-6 : 1e-8);
  WriteDeclaredDefaults(spec);
}

// A name is free text, and must stay one folder below runs/.
std::string FolderNameFor(std::string name) {
  std::ranges::replace(name, '/', '_');
  return name == "." || name == ".." ? "_" + name : name;
}

void CheckOutputDirCanExist(const fs::path& output_dir, Faults* faults) {
  std::error_code ignored;
  fs::path existing = output_dir;
  while (existing.has_relative_path() && !fs::exists(existing, ignored)) existing = existing.parent_path();
  if (!existing.empty() && !fs::is_directory(existing, ignored)) {
    faults->Add("output_dir", StrCat(existing.string(), " is a file; choose a folder"));
  }
}

void ResolveSource(v1::JobSpec* spec, Faults* faults) {
  if (!faults->Doubts("model.from") && !faults->Doubts("model.preset")) ApplyModelSource(spec, faults);
  if (!faults->Doubts("model.from") && !faults->Doubts("model.preset")) return;
  // The source would have given the sizes, and perhaps the tokenizer.
  faults->Mute("model");
  if (!spec->data().has_tokenizer()) faults->Mute("data.eod_id");
}

// All that follows ResolveSource.
void ResolveRest(v1::JobSpec* spec, Faults* faults) {
  if (faults->Doubts("model.family")) faults->Mute("model");
  const bool tokenizer_unread = faults->Doubts("data.tokenizer");
  const int tokenizer_size = ResolveData(spec->mutable_data(), faults);
  const bool tokenizer_known = tokenizer_size > 0 && !tokenizer_unread;
  if (!tokenizer_known && !spec->model().has_vocab()) faults->Mute("model.vocab");
  CompleteModel(std::max(tokenizer_size, 1), spec->data().seq_len(), spec->mutable_model(), faults);
  if (tokenizer_known && !faults->Doubts("model.vocab")) {
    CheckTokenIds(spec->data(), tokenizer_size, spec->model().vocab(), faults);
  }
  WriteJobDefaults(spec);
  CheckJob(*spec, faults);
}

absl::StatusOr<v1::JobSpec> FinishDraft(JobDraft draft) {
  ResolveSource(&draft.spec, &draft.faults);
  ResolveRest(&draft.spec, &draft.faults);
  CheckOutputDirCanExist(draft.spec.output_dir(), &draft.faults);
  RETURN_IF_ERROR(draft.Report());
  return std::move(draft.spec);
}

// `spec` with `sets` applied, each of which must start with one of `allowed`.
absl::StatusOr<JobDraft> Amend(const v1::JobSpec& spec, const std::vector<std::string>& sets,
                               const std::vector<std::string_view>& allowed) {
  for (const std::string& set : sets) {
    if (std::ranges::any_of(allowed, [&](std::string_view start) { return set.starts_with(start); })) continue;
    return absl::InvalidArgumentError(StrCat("--set ", set, ": this command can set only keys that start with `",
                                             absl::StrJoin(allowed, "`, `"), "`"));
  }
  ASSIGN_OR_RETURN(DocumentNode document, ParseDocument(ToYaml(spec), "the job"));
  return ReadDraft(std::move(document), sets, "/");
}

// How a checkpoint's run read its text, apart from the tokenizer and its end token, which come with the weights.
absl::StatusOr<v1::DataSpec> DataKeysOf(const fs::path& weights) {
  v1::DataSpec data;
  const absl::StatusOr<fs::path> checkpoint = FindCheckpoint(weights);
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

absl::StatusOr<v1::JobSpec> LoadJobFile(const fs::path& file, const std::vector<std::string>& sets) {
  const absl::StatusOr<std::string> text = ReadTextFile(file, kMaxJobFileBytes);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  ASSIGN_OR_RETURN(DocumentNode document, ParseDocument(*text, file.string()));
  const bool blank = document.kind == DocumentNode::Kind::kNull;
  if (blank ? sets.empty() : document.kind != DocumentNode::Kind::kMap) {
    return absl::InvalidArgumentError(StrCat(file.string(), blank ? " is empty" : " is not a job file",
                                             "; a job has the sections model, data and train"));
  }
  // A pipe has no folder of its own.
  std::error_code error;
  const fs::path folder =
      fs::is_regular_file(file, error) ? fs::canonical(fs::absolute(file).parent_path(), error) : ".";
  JobDraft draft = ReadDraft(std::move(document), sets, folder);
  draft.source = file.string();
  if (!draft.spec.has_name()) draft.spec.set_name(file.stem().string());
  if (!draft.spec.has_output_dir()) {
    draft.spec.set_output_dir(AbsolutePath("runs/" + FolderNameFor(draft.spec.name()), folder).string());
  }
  return FinishDraft(std::move(draft));
}

absl::StatusOr<v1::JobSpec> ResolveJob(v1::JobSpec spec) {
  JobDraft draft{.spec = std::move(spec)};
  CheckFieldValues(draft.spec, &draft.faults);
  RETURN_IF_ERROR(draft.Report());
  if (!draft.spec.has_name()) {
    const std::string folder = AbsolutePath(draft.spec.output_dir(), "/").filename().string();
    draft.spec.set_name(folder.empty() ? "job" : folder);
  }
  return FinishDraft(std::move(draft));
}

absl::StatusOr<v1::JobSpec> ResolveForInference(const InferenceOptions& options) {
  v1::JobSpec spec;
  spec.set_name("inference");
  spec.mutable_model()->set_from(AbsolutePath(options.weights, ".").string());
  ASSIGN_OR_RETURN(*spec.mutable_data(), DataKeysOf(spec.model().from()));
  for (const std::string& file : options.eval_files) spec.mutable_data()->add_eval(AbsolutePath(file, ".").string());
  const std::vector<std::string_view> keys_that_matter = {
      "model.",    "data.tokenizer", "data.seq_len",      "data.column",  "data.eod_id", "data.reset_documents",
      "data.chat", "resources.",     "train.micro_batch", "eval.max_rows"};
  ASSIGN_OR_RETURN(JobDraft draft, Amend(spec, options.sets, keys_that_matter));
  for (const char* training_only : {"output_dir", "data.train", "train.steps"}) draft.faults.Mute(training_only);
  ResolveSource(&draft.spec, &draft.faults);
  if (!draft.spec.data().has_seq_len() && draft.spec.model().has_max_positions()) {
    draft.spec.mutable_data()->set_seq_len(std::min(draft.spec.model().max_positions(), kLongestDefaultInferenceRow));
  }
  ResolveRest(&draft.spec, &draft.faults);
  RETURN_IF_ERROR(draft.Report());
  return std::move(draft.spec);
}

absl::StatusOr<v1::ParallelSpec> AmendLayout(const v1::JobSpec& spec, const std::vector<std::string>& sets) {
  ASSIGN_OR_RETURN(JobDraft draft, Amend(spec, sets, {"parallel."}));
  WriteDeclaredDefaults(&draft.spec);
  CheckJob(draft.spec, &draft.faults);
  RETURN_IF_ERROR(draft.Report());
  return draft.spec.parallel();
}

absl::Status CheckOutputDirContinues(const v1::JobSpec& spec) {
  ASSIGN_OR_RETURN(const std::vector<v1::SavePoint> points, ListMarkedCheckpoints(spec.output_dir()));
  for (const v1::SavePoint& point : points | std::views::reverse) {
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(CheckpointPath(spec.output_dir(), point));
    if (manifest.ok()) return CheckContinuation(manifest->spec(), spec);
    // The job passes over a damaged checkpoint too, but not over one from a newer release.
    if (absl::IsFailedPrecondition(manifest.status())) return manifest.status();
  }
  return absl::OkStatus();
}

}  // namespace muster
