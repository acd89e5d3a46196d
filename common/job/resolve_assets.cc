#include "common/job/resolve_assets.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/files.h"
#include "common/formats/chat_format.h"
#include "common/formats/data_files.h"
#include "common/formats/run_assets.h"
#include "common/formats/tokenizer_files.h"
#include "common/job/remote_keys.h"

namespace muster {
namespace {

bool HasOnlyTokenFiles(const v1::DataSpec& data) {
  const auto holds_ids = [](const std::string& entry) {
    const absl::StatusOr<std::vector<DataFile>> files = MatchDataFiles(entry);
    return files.ok() && std::ranges::count(*files, DataFile::Kind::kMegatron, &DataFile::kind) == std::ssize(*files);
  };
  return data.train_size() + data.eval_size() > 0 && std::ranges::all_of(data.train(), holds_ids) &&
         std::ranges::all_of(data.eval(), holds_ids);
}

std::string TokenizerFileAt(const std::string& path) {
  return path == kBytesTokenizer ? path : FindTokenizerFile(path).value_or(path).string();
}

void InheritChatFormat(v1::ChatSpec format, v1::ChatSpec* chat) {
  // Parts of its own change a format of parts, and replace any other.
  const bool is_of_parts =
      format.has_template_() && format.template_() != v1::CHAT_TEMPLATE_MODEL && !format.has_jinja();
  if (chat->has_template_() || chat->has_jinja() || (HasChatParts(*chat) && !is_of_parts)) return;
  if (format.has_jinja()) format.clear_template_();
  // These belong to one stage of training.
  format.set_train_on(chat->train_on());
  format.clear_truncate();
  format.clear_date();
  format.MergeFrom(*chat);
  *chat = std::move(format);
}

// Of one key's files. Empty if they cannot be read.
std::string DigestOfKey(const std::string& path, bool is_tokenizer) {
  v1::DataSpec data;
  is_tokenizer ? data.set_tokenizer(TokenizerFileAt(path)) : data.mutable_chat()->set_jinja(path);
  const absl::StatusOr<Assets> assets = CollectAssets(data);
  return assets.ok() ? DigestOfAssets(*assets) : "";
}

}  // namespace

void InheritTokenizer(const WeightsFolder& folder, v1::DataSpec* data, Diagnostics* diagnostics) {
  const v1::DataSpec& inherited = folder.config.data;
  if (!data->has_tokenizer()) {
    if (const absl::Status there = CheckTokenizerIsThere(folder); !there.ok()) {
      return diagnostics->Add("data.tokenizer", absl::StrCat(there.message(), ", or set data.tokenizer"));
    }
    if (inherited.has_tokenizer()) {
      data->set_tokenizer(inherited.tokenizer());
    } else if (!HasOnlyTokenFiles(*data)) {
      return diagnostics->Add("data.tokenizer", absl::StrCat("is missing, and ", folder.path.string(),
                                                             " holds no tokenizer; set it to the one that these "
                                                             "weights were trained with, or to `bytes`"));
    }
  }
  const std::string file = TokenizerFileAt(data->tokenizer());
  const bool has_copy = !folder.assets.empty() && inherited.has_tokenizer();
  if (file != inherited.tokenizer() &&
      !(has_copy && DigestOfKey(file, true) == DigestOfKey(inherited.tokenizer(), true))) {
    return;
  }
  if (!data->has_eod_id() && inherited.has_eod_id()) data->set_eod_id(inherited.eod_id());
  if (!data->has_bos_id() && inherited.has_bos_id()) data->set_bos_id(inherited.bos_id());
  // The inherited ones come first, to keep their ids.
  auto added = inherited.added_tokens();
  for (const std::string& token : data->added_tokens()) {
    if (std::ranges::count(inherited.added_tokens(), token) == 0) *added.Add() = token;
  }
  *data->mutable_added_tokens() = std::move(added);
  if (inherited.has_chat()) InheritChatFormat(inherited.chat(), data->mutable_chat());
}

v1::DataSpec StandInRunAssets(const std::string& checkpoint, bool continues, ParsedJob* job, MirrorFetcher fetch) {
  v1::DataSpec replaced;
  const absl::StatusOr<WeightsFolder> folder = DescribeWeights(checkpoint);
  if (!folder.ok() || folder->assets.empty()) return replaced;
  const v1::DataSpec& trained = folder->manifest->spec().data();
  v1::DataSpec copy = trained;
  PointAtAssets(folder->assets, &copy);

  const auto needs_copy = [&](bool is_tokenizer, const std::string& given, const std::string& recorded,
                              const std::string& copied) {
    const char* key = is_tokenizer ? "data.tokenizer" : "data.chat.jinja";
    if (given == kBytesTokenizer || recorded == copied || job->diagnostics.Doubts(key)) return false;
    const RemoteInput input = is_tokenizer ? RemoteInput::kTokenizer : RemoteInput::kData;
    const std::string local =
        IsRemote(given) ? fetch(given, input, MirrorExtent::kForCheck, HubTokenOf(job->spec)).value_or(given) : given;
    if (DigestOfKey(local, is_tokenizer) == DigestOfKey(copied, is_tokenizer)) return false;
    const bool is_the_runs = given == recorded || given == std::filesystem::path(recorded).parent_path();
    if (is_the_runs || !continues) return is_the_runs;
    if (!PathExists(local)) return true;
    job->diagnostics.Add(key,
                         absl::StrCat(given, " differs from what the run in output_dir began with; remove the key ",
                                      "to continue that run, or choose another output_dir"));
    return false;
  };
  v1::DataSpec* data = job->spec.mutable_data();
  if (!data->has_tokenizer() && trained.has_tokenizer()) data->set_tokenizer(trained.tokenizer());
  if (needs_copy(true, data->tokenizer(), trained.tokenizer(), copy.tokenizer())) {
    data->set_tokenizer(copy.tokenizer());
    replaced.set_tokenizer(trained.tokenizer());
  }
  if (data->chat().has_jinja() &&
      needs_copy(false, data->chat().jinja(), trained.chat().jinja(), copy.chat().jinja())) {
    data->mutable_chat()->set_jinja(copy.chat().jinja());
    replaced.mutable_chat()->set_jinja(trained.chat().jinja());
  }
  return replaced;
}

}  // namespace muster
