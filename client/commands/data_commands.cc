// data prepare and data show.
#include <algorithm>
#include <cstdint>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/local/engine_tool.h"
#include "client/local/mirrors.h"
#include "client/ui/terminal.h"
#include "common/base/status.h"
#include "common/formats/remote.h"
#include "common/job/check_launch.h"
#include "common/job/job_file.h"
#include "common/rpc/channel.h"

namespace muster::client {
namespace {

struct DataArguments {
  JobFileArguments job;
  int64_t step = 0;
};

absl::StatusOr<v1::JobSpec> LoadOrFetchJob(const JobFileArguments& job, const CommonArguments& common) {
  const bool named_as_file = job.file.ends_with(".yaml") || job.file.ends_with(".yml") || job.file.ends_with(".json");
  if (named_as_file || !MayNameJob(job.file)) return LoadJobForTool(job);
  ASSIGN_OR_RETURN(v1::JobSpec spec, FetchSpecInPlaceOf("file", job.file, common));
  if (!job.sets.empty()) return absl::InvalidArgumentError("--set changes a job file, and not a job of the cluster");
  if (RunsCommand(spec))
    return absl::InvalidArgumentError(absl::StrCat(job.file, " runs a `command`, and has no data"));
  return spec;
}

// Fills the keys that both requests have.
template <typename Request>
absl::Status DescribeData(const DataArguments& arguments, const CommonArguments& common, Request* request) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, LoadOrFetchJob(arguments.job, common));
  // The data needs no weights, which would be downloaded whole.
  spec.mutable_model()->clear_from();
  spec.mutable_model()->clear_base();
  ASSIGN_OR_RETURN(*request->mutable_spec(), FetchRemoteInputs(spec, FetchMirror));
  request->set_cache_dir(DefaultDataCacheDir().string());
  return absl::OkStatus();
}

void PrintCorpora(const v1::PrepareDataResult& result) {
  Table table = {{"USE", "DOCUMENTS", "TOKENS", "SUPERVISED", "ROWS", "TRUNCATED", "UNSUPERVISED", "FILES"}};
  for (const auto& corpus : result.corpora()) {
    std::string files = corpus.files().empty() ? "-" : corpus.files(0);
    if (corpus.files_size() > 1) absl::StrAppend(&files, " and ", corpus.files_size() - 1, " more");
    table.push_back({corpus.use(), FormatCount(corpus.documents()), FormatCount(corpus.tokens()),
                     FormatCount(corpus.supervised_tokens()), FormatCount(corpus.rows()),
                     FormatCount(corpus.truncated_rows()), FormatCount(corpus.unsupervised_rows()), files});
  }
  PrintTable(table);
  Print(
      absl::StrCat("\nThe job takes ", FormatCount(result.total_steps()), " steps. The cache is ", result.cache_dir()));
}

void PrintSamples(const v1::ShowDataResult& result) {
  for (const auto& sample : result.samples()) {
    const auto supervised = std::ranges::count_if(sample.labels(), [](int label) { return label >= 0; });
    Print(absl::StrFormat("== step %d, sample %d: epoch %d, record %d, from %s; %d of %d positions supervised\n%s\n",
                          result.step(), sample.sample(), sample.epoch(), sample.record(), Harmless(sample.file()),
                          supervised, sample.labels_size(),
                          sample.text().empty() ? absl::StrJoin(sample.tokens(), " ") : sample.text()));
  }
}

absl::Status PrepareData(const DataArguments& arguments, const CommonArguments& common) {
  v1::ToolRequest request;
  RETURN_IF_ERROR(DescribeData(arguments, common, request.mutable_prepare_data()));
  ASSIGN_OR_RETURN(v1::ToolResponse response, RunEngineTool(request));
  for (auto& corpus : *response.mutable_prepare_data()->mutable_corpora()) {
    for (std::string& file : *corpus.mutable_files()) file = WithRemoteNames(file);
  }
  common.json ? PrintJson(response.prepare_data()) : PrintCorpora(response.prepare_data());
  return absl::OkStatus();
}

absl::Status ShowData(const DataArguments& arguments, const CommonArguments& common) {
  v1::ToolRequest request;
  RETURN_IF_ERROR(DescribeData(arguments, common, request.mutable_show_data()));
  *request.mutable_show_data()->mutable_spec() = WithMirroredCheckpoints(request.show_data().spec());
  request.mutable_show_data()->set_step(arguments.step);
  ASSIGN_OR_RETURN(v1::ToolResponse response, RunEngineTool(request));
  for (auto& sample : *response.mutable_show_data()->mutable_samples()) sample.set_file(WithRemoteNames(sample.file()));
  common.json ? PrintJson(response.show_data()) : PrintSamples(response.show_data());
  return absl::OkStatus();
}

}  // namespace

void AddDataCommands(CLI::App& app) {
  const auto args = std::make_shared<DataArguments>();
  CLI::App& data = *app.add_subcommand("data");
  CLI::App* prepare = AddCommand(data, "prepare", "Tokenises a job's data into this machine's cache, and counts it",
                                 {"muster data prepare job.yaml"}, WithArguments(args, PrepareData));
  CLI::App* show = AddCommand(data, "show", "Prints the samples that one step trains on",
                              {"muster data show shakespeare --step 1230", "muster data show job.yaml --step 1"},
                              WithArguments(args, ShowData));
  for (CLI::App* command : {prepare, show}) {
    command->add_option("JOB", args->job.file, "A job file, or the id or name of a job on the cluster")->required();
    AddSetFlag(command, args->job.sets);
    AddCoordinatorFlags(command);
  }
  show->add_option("--step", args->step, "Counted from 1")->type_name("STEP")->transform(WholeNumber(1))->required();
}

}  // namespace muster::client
