#include "common/formats/weights_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/base/files.h"
#include "common/base/json_file.h"
#include "common/base/outside_files.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/safetensors.h"
#include "common/formats/tokenizer_files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

std::string WrongShape(std::string_view name, const std::vector<int64_t>& held, const std::vector<int64_t>& needed) {
  return absl::StrCat(name, " has the shape [", absl::StrJoin(held, ", "), "], but the model needs [",
                      absl::StrJoin(needed, ", "), "]");
}

absl::Status RefuseTensors(const fs::path& folder, std::vector<std::string> problems) {
  if (problems.empty()) return absl::OkStatus();
  constexpr size_t kMaxShown = 3;
  problems.erase(std::unique(problems.begin(), problems.end()), problems.end());
  if (problems.size() > kMaxShown) {
    const size_t hidden = problems.size() - kMaxShown;
    problems.resize(kMaxShown);
    problems.push_back(absl::StrCat("and ", hidden, " more"));
  }
  return absl::InvalidArgumentError(absl::StrCat(folder.string(),
                                                 " does not fit the model: ", absl::StrJoin(problems, "; "),
                                                 ". Check that the folder is whole, and remove any `model` key that "
                                                 "changes its sizes"));
}

absl::StatusOr<std::set<std::string>> ListWeightFiles(const fs::path& folder) {
  if (PathExists(folder / kSingleWeightsFile)) return std::set{std::string(kSingleWeightsFile)};
  const fs::path index_file = folder / kWeightsIndexFile;
  if (!PathExists(index_file)) {
    return absl::NotFoundError(
        absl::StrCat(folder.string(), " has neither ", kSingleWeightsFile, " nor ", kWeightsIndexFile,
                     "; Muster reads only safetensors, which transformers' save_pretrained writes"));
  }
  ASSIGN_OR_RETURN(const nlohmann::json index, ReadJsonObject(index_file));
  const nlohmann::json& weight_map = JsonAt(index, "weight_map");
  if (!weight_map.is_object())
    return absl::InvalidArgumentError(absl::StrCat(index_file.string(), " has no weight_map"));
  std::set<std::string> files;
  for (const nlohmann::json& file : weight_map) {
    if (!file.is_string() || !IsPlainFileName(file.get<std::string>())) {
      return absl::InvalidArgumentError(absl::StrCat(index_file.string(), " names ", file.dump(-1, ' ', true),
                                                     ", which is not a file of its own folder"));
    }
    files.insert(file.get<std::string>());
  }
  return files;
}

// Every tensor of a folder's safetensors files.
class FolderTensors {
 public:
  struct Entry {
    // Its byte_offset counts from the start of the file.
    StoredTensor tensor;
    fs::path file;
  };

  static absl::StatusOr<FolderTensors> Read(const WeightsFolder& folder, int experts) {
    FolderTensors result;
    result.format_ = folder.config.format;
    result.experts_ = experts;
    ASSIGN_OR_RETURN(const std::set<std::string> files, ListWeightFiles(folder.path));
    for (const std::string& name : files) {
      const fs::path file = folder.path / name;
      ASSIGN_OR_RETURN(SafetensorsHeader header, ReadSafetensorsHeader(file));
      for (StoredTensor& tensor : header.tensors) {
        tensor.byte_offset += header.bytes;
        const auto [entry, added] = result.entries_.try_emplace(result.Key(tensor.name), Entry{tensor, file});
        if (added) continue;
        return absl::InvalidArgumentError(absl::StrCat(absl::CHexEscape(tensor.name), " is in both ",
                                                       entry->second.file.string(), " and ", file.string()));
      }
    }
    return result;
  }

  // NOT_FOUND if no spelling is there, and INVALID_ARGUMENT if one is but cannot serve.
  absl::StatusOr<StoredWeight> Find(const ModelTensor& tensor) const {
    const std::vector<OutsideTensor> spellings = OutsideSpellings(format_, tensor, experts_);
    for (const OutsideTensor& outside : spellings) {
      const auto found = entries_.find(Key(outside.name));
      if (found != entries_.end()) return Unpack(tensor, outside, found->second);
    }
    return absl::NotFoundError(absl::StrCat(spellings.empty() ? tensor.name() : spellings.front().name, " is missing"));
  }

 private:
  std::string Key(std::string_view name) const {
    return std::string(format_ == nullptr ? name : absl::StripPrefix(name, format_->optional_prefix));
  }

  static absl::StatusOr<StoredWeight> Unpack(const ModelTensor& tensor, const OutsideTensor& outside,
                                             const Entry& entry) {
    const StoredTensor& stored = entry.tensor;
    if (stored.shape != outside.shape) {
      return absl::InvalidArgumentError(WrongShape(stored.name, stored.shape, outside.shape));
    }
    if (stored.type != "F32" && stored.type != "BF16" && stored.type != "F16") {
      return absl::InvalidArgumentError(
          absl::StrCat(stored.name, " has the type ", absl::CHexEscape(stored.type), ", not F32, BF16 or F16"));
    }
    const Packing& packing = outside.packing;
    const auto elements = static_cast<int64_t>(tensor.elements());
    int64_t first = outside.first_output * (packing.transposed ? 1 : elements / tensor.shape.front());
    if (packing.stacked) first += tensor.expert * packing.parts * elements;
    return StoredWeight{.name = tensor.name(),
                        .shape = tensor.shape,
                        .file = entry.file,
                        .type = stored.type,
                        .byte_offset = stored.byte_offset + first * BytesPerElement(stored.type),
                        .column_stride = packing.transposed ? stored.shape.back() : 0};
  }

  const OutsideFormat* format_ = nullptr;
  int experts_ = 0;
  absl::flat_hash_map<std::string, Entry> entries_;
};

absl::StatusOr<std::string> FirstRowBytes(const StoredWeight& weight) {
  ASSIGN_OR_RETURN(const Fd fd, OpenFile(weight.file, O_RDONLY));
  std::string bytes(weight.shape.back() * BytesPerElement(weight.type), '\0');
  RETURN_IF_ERROR(ReadAt(fd, weight.byte_offset, bytes, weight.file));
  return bytes;
}

// A tied table may be stored under either of its names, or both. Two that differ are not one table.
absl::StatusOr<StoredWeight> FindTiedTable(const FolderTensors& stored, const ModelTensor& embedding) {
  absl::StatusOr<StoredWeight> table = stored.Find(embedding);
  absl::StatusOr<StoredWeight> head = stored.Find({{.pattern = "head.weight", .shape = embedding.shape}});
  if (!head.ok()) return table;
  head->name = embedding.name();
  if (absl::IsNotFound(table.status())) return head;
  if (!table.ok() || table->type != head->type) return table;
  ASSIGN_OR_RETURN(const std::string table_row, FirstRowBytes(*table));
  ASSIGN_OR_RETURN(const std::string head_row, FirstRowBytes(*head));
  if (table_row == head_row) return table;
  return absl::InvalidArgumentError(
      "its head differs from its embedding table, so tie_word_embeddings in config.json should be false");
}

}  // namespace

absl::StatusOr<WeightsFolder> DescribeWeights(const fs::path& path) {
  WeightsFolder folder{.path = path};
  const absl::StatusOr<fs::path> checkpoint = FindCheckpoint(path);
  if (checkpoint.ok()) {
    folder.path = *checkpoint;
    ASSIGN_OR_RETURN(folder.manifest, ReadManifest(folder.path));
    const v1::JobSpec& spec = folder.manifest->spec();
    folder.config.model = spec.model();
    folder.config.model.clear_preset();
    folder.config.model.clear_from();
    RETURN_IF_ERROR(WithContext(CheckStoredModel(folder.config.model), (folder.path / kManifestFile).string()));
    if (spec.data().has_tokenizer()) folder.config.data.set_tokenizer(spec.data().tokenizer());
    if (spec.data().has_eod_id()) folder.config.data.set_eod_id(spec.data().eod_id());
    return folder;
  }
  if (!PathExists(path / kConfigFile)) {
    return absl::Status(
        checkpoint.status().code(),
        absl::StrCat(checkpoint.status().message(),
                     "; give a checkpoint, an output_dir, or a Hugging Face folder with its config.json"));
  }
  ASSIGN_OR_RETURN(folder.config, ReadModelConfig(path / kConfigFile));
  if (const auto tokenizer = FindTokenizerFile(path); tokenizer && !folder.config.data.has_tokenizer()) {
    folder.config.data.set_tokenizer(tokenizer->string());
  }
  return folder;
}

absl::Status CheckTokenizerIsThere(const WeightsFolder& folder) {
  const std::string& tokenizer = folder.config.data.tokenizer();
  if (tokenizer.empty() &&
      (PathExists(folder.path / "tokenizer_config.json") || PathExists(folder.path / "vocab.json"))) {
    return absl::NotFoundError(absl::StrCat(folder.path.string(),
                                            " has a tokenizer, but not as a tokenizer.json or a SentencePiece model; "
                                            "load it in transformers and save it there with save_pretrained"));
  }
  if (tokenizer.empty() || tokenizer == kBytesTokenizer || PathExists(tokenizer)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat(folder.path.string(), " was trained with the tokenizer ", tokenizer,
                                          ", which is no longer there; put a copy of it at that path"));
}

absl::StatusOr<std::vector<StoredWeight>> LocateWeights(const WeightsFolder& folder, const v1::ModelSpec& model) {
  ASSIGN_OR_RETURN(const FolderTensors stored, FolderTensors::Read(folder, model.moe().experts()));
  std::vector<StoredWeight> weights;
  std::vector<std::string> problems;
  for (const ModelTensor& tensor : ModelTensors(model)) {
    const bool tied =
        tensor.pattern == "embedding.weight" && model.tie_embeddings() && folder.config.model.tie_embeddings();
    absl::StatusOr<StoredWeight> weight = tied ? FindTiedTable(stored, tensor) : stored.Find(tensor);
    if (weight.ok()) {
      weights.push_back(*std::move(weight));
    } else {
      problems.emplace_back(weight.status().message());
    }
  }
  RETURN_IF_ERROR(RefuseTensors(folder.path, std::move(problems)));
  return weights;
}

absl::Status CheckCheckpointHolds(const WeightsFolder& folder, const v1::ModelSpec& model) {
  struct Held {
    std::vector<int64_t> shape;
    int64_t elements = 0;
  };
  absl::flat_hash_map<std::string_view, Held> tensors;
  for (const v1::Shard& shard : folder.manifest->shards()) {
    RETURN_IF_ERROR(CheckShardFile(folder.path, shard));
    for (const v1::Slice& slice : shard.slices()) {
      Held& held = tensors[slice.name()];
      held.shape.assign(slice.shape().begin(), slice.shape().end());
      held.elements += slice.flat_size();
    }
  }
  std::vector<std::string> problems;
  for (const ModelTensor& tensor : ModelTensors(model)) {
    const std::string name = tensor.name();
    const auto found = tensors.find(name);
    if (found == tensors.end()) {
      problems.push_back(name + " is missing");
    } else if (found->second.shape != tensor.shape) {
      problems.push_back(WrongShape(name, found->second.shape, tensor.shape));
    } else if (found->second.elements < tensor.elements()) {
      problems.push_back("a part of " + name + " is missing");
    }
  }
  return RefuseTensors(folder.path, std::move(problems));
}

}  // namespace muster
