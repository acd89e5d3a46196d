#include "worker/engine/data/check_data.h"

#include <fcntl.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "common/base/status.h"
#include "worker/engine/data/chunk_tokens.h"
#include "worker/engine/data/dataset.h"

namespace muster {
namespace {

// Of data.train, and again of data.eval.
constexpr size_t kMaxCheckedFiles = 16;

// The mirror that a check makes of a large remote file has only its start.
bool HasHole(const std::filesystem::path& path) {
  const absl::StatusOr<Fd> fd = OpenFile(path, O_RDONLY);
  const off_t hole = fd.ok() ? lseek(fd->get(), 0, SEEK_HOLE) : -1;
  return hole >= 0 && hole < lseek(fd->get(), 0, SEEK_END);
}

absl::Status CheckFirstRows(const v1::JobSpec& spec, bool train, const Tokenizer& tokenizer, ChunkTokenizer& chunks,
                            const std::vector<std::string>& lacking) {
  std::vector<DataFile> files;
  for (const std::string& entry : train ? spec.data().train() : spec.data().eval()) {
    ASSIGN_OR_RETURN(const DataListing listing, ListDataEntry(entry, spec.data(), train));
    for (const DataFile& file : listing.files) {
      if (file.kind == DataFile::Kind::kMegatron && spec.has_dpo()) {
        return absl::InvalidArgumentError(file.path.string() +
                                          R"( holds token ids, but `dpo` needs rows with "chosen" and "rejected")");
      }
      if (file.holds_rows() || spec.has_dpo()) files.push_back(file);
    }
  }
  const size_t stride = (files.size() + kMaxCheckedFiles - 1) / kMaxCheckedFiles;
  for (size_t i = 0; i < files.size(); i += stride) {
    if (HasHole(files[i].path)) continue;
    const std::span<const DataFile> one(&files[i], 1);
    ChunkReader reader(one, tokenizer, PrepareOptions().chunk_bytes, spec.data());
    ASSIGN_OR_RETURN(const std::optional<Chunk> first, reader.Next());
    ASSIGN_OR_RETURN(const ChunkTokens tokens, chunks.Tokenize(first.value(), files[i]));
    // Otherwise it will be shorter once its markers are tokens.
    if (lacking.empty()) RETURN_IF_ERROR(tokens.longest.CheckFits(spec, one));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::CheckDataResult> CheckData(const v1::CheckDataRequest& request) {
  const v1::JobSpec& spec = request.spec();
  ASSIGN_OR_RETURN(const auto tokenizer, LoadTokenizer(spec.data()));
  std::vector<std::string> lacking;
  ChunkTokenizer chunks(spec, *tokenizer, {}, &lacking);
  RETURN_IF_ERROR(WithContext(CheckFirstRows(spec, /*train=*/true, *tokenizer, chunks, lacking), "data.train"));
  RETURN_IF_ERROR(WithContext(CheckFirstRows(spec, /*train=*/false, *tokenizer, chunks, lacking), "data.eval"));
  v1::CheckDataResult result;
  result.mutable_lacking_markers()->Assign(lacking.begin(), lacking.end());
  if (const std::optional<ChatRenderer>& renderer = chunks.renderer()) {
    for (const std::string& name : renderer->unread_variables()) result.add_unread_variables(name);
  }
  return result;
}

}  // namespace muster
