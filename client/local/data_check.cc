#include "client/local/data_check.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/local/engine_tool.h"
#include "client/local/mirrors.h"
#include "client/ui/terminal.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/data_files.h"
#include "common/formats/tokenizer_files.h"
#include "common/job/check_launch.h"
#include "common/job/job_file.h"

namespace muster::client {
namespace {

constexpr size_t kMaxListedFiles = 20;
constexpr absl::Duration kDataCheckTimeout = absl::Minutes(5);

// Calls `use` with the key, the entry and its listing. The job's resolver has reported those that cannot be listed.
void ForEachListing(const v1::DataSpec& data,
                    absl::FunctionRef<void(const std::string&, const std::string&, const DataListing&)> use) {
  for (const bool train : {true, false}) {
    const auto& entries = train ? data.train() : data.eval();
    for (int i = 0; i < entries.size(); ++i) {
      const absl::StatusOr<DataListing> listing = ListDataEntry(entries[i], data, train);
      if (listing.ok()) use(absl::StrCat(train ? "data.train[" : "data.eval[", i, "]"), entries[i], *listing);
    }
  }
}

absl::StatusOr<v1::JobSpec> WithMirroredData(v1::JobSpec spec) {
  spec.mutable_model()->clear_from();
  return FetchRemoteInputs(std::move(spec), FetchMirror, MirrorExtent::kForCheck);
}

bool ContinuesARun(const v1::JobSpec& spec) { return FindCheckpoint(WithMirroredCheckpoints(spec).output_dir()).ok(); }

absl::StatusOr<v1::JobSpec> WithAddedMarkers(v1::JobSpec spec, const v1::JobSpec& local,
                                             const v1::CheckDataResult& found) {
  v1::DataSpec data = local.data();
  data.mutable_added_tokens()->MergeFrom(found.lacking_markers());
  ASSIGN_OR_RETURN(const TokenizerDescription tokenizer, DescribeTokenizer(data));
  *spec.mutable_data()->mutable_added_tokens() = data.added_tokens();
  // Tensor ranks need not divide the vocabulary, so it grows by no more than it must.
  spec.mutable_model()->set_vocab(std::max(spec.model().vocab(), tokenizer.size));
  Note(absl::StrCat("The tokenizer lacks ", absl::StrJoin(found.lacking_markers(), " "),
                    " of the chat format, so they are added as tokens; data.chat.add_markers: false keeps them as "
                    "ordinary text."));
  return ResolveJob(std::move(spec), FetchMirror);
}

}  // namespace

absl::StatusOr<v1::JobSpec> CheckFirstRows(v1::JobSpec spec) {
  // A run keeps the files and the tokens that it began with, whatever its folders hold now.
  if (RunsCommand(spec) || ContinuesARun(spec)) return spec;
  v1::ToolRequest request;
  v1::JobSpec& local = *request.mutable_check_data()->mutable_spec();
  ASSIGN_OR_RETURN(local, WithMirroredData(spec));
  bool has_rows = spec.has_dpo();
  ForEachListing(local.data(), [&](const std::string&, const std::string&, const DataListing& listing) {
    has_rows = has_rows || std::ranges::any_of(listing.files, &DataFile::holds_rows);
  });
  if (!has_rows) return spec;

  const absl::StatusOr<v1::ToolResponse> response = RunEngineTool(request, absl::Now() + kDataCheckTimeout);
  if (absl::IsInvalidArgument(response.status()) || absl::IsCancelled(response.status())) return response.status();
  if (!response.ok()) {
    Note(absl::StrCat("The data is not checked here: ", response.status().message()), Colour::kYellow);
    return spec;
  }
  const v1::CheckDataResult& found = response->check_data();
  for (const std::string& name : found.unread_variables()) {
    Note(absl::StrCat("data.chat.variables.", name, " has no effect, since the chat template never reads it."),
         Colour::kYellow);
  }
  // A fork keeps its parent's vocabulary.
  if (found.lacking_markers().empty() || spec.has_fork_from()) return spec;
  return WithAddedMarkers(std::move(spec), local, found);
}

std::string DescribeDataFolders(const v1::JobSpec& spec) {
  std::string comments;
  const auto describe = [&](const std::string& key, const std::string& entry, const DataListing& listing) {
    if (listing.files.size() == 1 && listing.files[0].path == entry) return;
    const auto list = [&](std::string_view verb, const std::vector<std::string>& lines) {
      if (lines.empty()) return;
      absl::StrAppend(&comments, "# ", key, " ", verb, " ", lines.size(), lines.size() == 1 ? " file:\n" : " files:\n");
      for (size_t i = 0; i < std::min(lines.size(), kMaxListedFiles); ++i) {
        absl::StrAppend(&comments, "#   ", Harmless(WithRemoteNames(lines[i])), "\n");
      }
      if (lines.size() > kMaxListedFiles)
        absl::StrAppend(&comments, "#   and ", lines.size() - kMaxListedFiles, " more\n");
    };
    std::vector<std::string> given;
    std::vector<std::string> left;
    for (const DataFile& file : listing.files) given.push_back(file.path.string());
    for (const auto& [path, reason] : listing.left_out) left.push_back(absl::StrCat(path.string(), ", ", reason));
    list("gives", given);
    list("leaves out", left);
  };
  if (const absl::StatusOr<v1::JobSpec> local = WithMirroredData(spec); local.ok() && !RunsCommand(spec)) {
    ForEachListing(local->data(), describe);
  }
  return comments;
}

}  // namespace muster::client
