// data prepare and data show.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/command.h"
#include "client/engine_tool.h"
#include "client/terminal.h"
#include "proto/channel.h"
#include "proto/remote.h"
#include "proto/status.h"

namespace muster::client {
namespace {

struct DataArguments {
  JobFileArguments job;
  std::optional<int64_t> step;
};

// Fills the keys that both requests have.
template <typename Request>
absl::Status DescribeData(const DataArguments& arguments, Request* request) {
  ASSIGN_OR_RETURN(*request->mutable_spec(), LoadJobForTool(arguments.job));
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
  RETURN_IF_ERROR(DescribeData(arguments, request.mutable_prepare_data()));
  ASSIGN_OR_RETURN(v1::ToolResponse response, RunEngineTool(request));
  for (auto& corpus : *response.mutable_prepare_data()->mutable_corpora()) {
    for (std::string& file : *corpus.mutable_files()) file = WithRemoteNames(file);
  }
  common.json ? PrintJson(response.prepare_data()) : PrintCorpora(response.prepare_data());
  return absl::OkStatus();
}

absl::Status ShowData(const DataArguments& arguments, const CommonArguments& common) {
  v1::ToolRequest request;
  RETURN_IF_ERROR(DescribeData(arguments, request.mutable_show_data()));
  request.mutable_show_data()->set_step(*arguments.step);
  ASSIGN_OR_RETURN(v1::ToolResponse response, RunEngineTool(request));
  for (auto& sample : *response.mutable_show_data()->mutable_samples()) sample.set_file(WithRemoteNames(sample.file()));
  common.json ? PrintJson(response.show_data()) : PrintSamples(response.show_data());
  return absl::OkStatus();
}

}  // namespace

std::vector<Command> DataCommands() {
  const auto arguments = std::make_shared<DataArguments>();
  const Flag step =
      Required(IntegerFlag("--step", "Counted from 1", 1, std::numeric_limits<int64_t>::max(), &arguments->step));
  return {
      {.name = "data prepare",
       .summary = "Tokenises a job's data into this machine's cache, and counts it",
       .examples = {"muster data prepare job.yaml"},
       .flags = arguments->job.Flags(),
       .run = WithArguments(arguments, PrepareData)},
      {.name = "data show",
       .summary = "Prints the samples that one step trains on",
       .examples = {"muster data show job.yaml --step 1200"},
       .flags = arguments->job.Flags({step}),
       .run = WithArguments(arguments, ShowData)},
  };
}

}  // namespace muster::client
