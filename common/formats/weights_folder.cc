#include "common/formats/weights_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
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
#include "common/formats/chat_format.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/lora_targets.h"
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

absl::StatusOr<StoredWeight> FindStoredHead(const FolderTensors& stored, const ModelTensor& embedding) {
  return stored.Find({{.pattern = "head.weight", .shape = embedding.shape}});
}

// A tied table may be stored under either of its names, or both.
absl::StatusOr<StoredWeight> FindTiedTable(const FolderTensors& stored, const ModelTensor& embedding) {
  absl::StatusOr<StoredWeight> table = stored.Find(embedding);
  absl::StatusOr<StoredWeight> head = FindStoredHead(stored, embedding);
  if (!head.ok() || !absl::IsNotFound(table.status())) return table;
  head->name = embedding.name();
  return head;
}

ModelTensor EmbeddingTableOf(const v1::ModelSpec& model) {
  return {{.pattern = "embedding.weight", .shape = {model.vocab(), model.hidden()}}};
}

absl::StatusOr<std::string> ReadStoredElements(const StoredWeight& weight, int64_t first, int64_t count) {
  ASSIGN_OR_RETURN(const Fd fd, OpenFile(weight.file, O_RDONLY));
  std::string bytes(count * BytesPerElement(weight.type), '\0');
  RETURN_IF_ERROR(ReadAt(fd, weight.byte_offset + first * BytesPerElement(weight.type), bytes, weight.file));
  return bytes;
}

float StoredElement(std::string_view type, const std::string& bytes, int64_t index) {
  uint32_t bits = 0;
  std::memcpy(&bits, &bytes[index * BytesPerElement(type)], BytesPerElement(type));
  if (type == "F16") return static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)));
  return std::bit_cast<float>(type == "BF16" ? bits << 16 : bits);
}

// Two of different types may differ by the rounding of either 16-bit type.
absl::StatusOr<bool> HoldSameValues(const StoredWeight& one, const StoredWeight& other) {
  constexpr int64_t kBlockElements = int64_t{1} << 20;
  const int64_t elements = one.shape.front() * one.shape.back();
  for (int64_t first = 0; first < elements; first += kBlockElements) {
    const int64_t count = std::min(kBlockElements, elements - first);
    ASSIGN_OR_RETURN(const std::string ones, ReadStoredElements(one, first, count));
    ASSIGN_OR_RETURN(const std::string others, ReadStoredElements(other, first, count));
    if (one.type == other.type && ones != others) return false;
    for (int64_t at = 0; one.type != other.type && at < count; ++at) {
      const float value = StoredElement(one.type, ones, at);
      if (std::abs(value - StoredElement(other.type, others, at)) > std::abs(value) * 0x1p-7F + 0x1p-24F) return false;
    }
  }
  return true;
}

// Every job has a chat format written out. It says nothing of the weights if it is only the default that went unused.
v1::DataSpec DataKeysOfWeights(const v1::DataSpec& trained, bool chats) {
  v1::DataSpec data;
  if (trained.has_tokenizer()) data.set_tokenizer(trained.tokenizer());
  if (trained.has_eod_id()) data.set_eod_id(trained.eod_id());
  if (trained.has_bos_id()) data.set_bos_id(trained.bos_id());
  *data.mutable_added_tokens() = trained.added_tokens();
  v1::ChatSpec chat = trained.chat();
  if (!chats && !chat.has_jinja() && !HasChatParts(chat) && chat.template_() == v1::CHAT_TEMPLATE_CHATML) return data;
  if (!NamesChatFormat(chat)) return data;
  chat.set_add_markers(chat.add_markers());
  *data.mutable_chat() = std::move(chat);
  return data;
}

// A base that is gone is looked for where it would be had it moved together with the run.
std::optional<std::string> BaseOfCheckpoint(const fs::path& checkpoint, const v1::JobSpec& spec) {
  if (!FreezesWeights(spec)) return std::nullopt;
  const std::string& base = spec.model().has_base() ? spec.model().base() : spec.model().from();
  if (!base.starts_with('/') || PathExists(base)) return base;
  const fs::path run = RunOfCheckpoint(checkpoint);
  const fs::path moved = (run / fs::path(base).lexically_relative(spec.output_dir())).lexically_normal();
  return !run.empty() && spec.output_dir().starts_with('/') && PathExists(moved) ? moved.string() : base;
}

bool IsAdapterFolder(const fs::path& path) {
  return PathExists(path / kAdapterConfigFile) && !PathExists(path / kSingleWeightsFile) &&
         !PathExists(path / kWeightsIndexFile);
}

absl::Status DescribeAdapter(const std::string& base, WeightsFolder& folder) {
  folder.base = base;
  if (base.empty()) {
    ASSIGN_OR_RETURN(folder.base, BaseOfPeftAdapter(folder.path));
  }
  if (PathExists(folder.path / kMergedConfigFile)) {
    ASSIGN_OR_RETURN(folder.config, ReadModelConfig(folder.path / kMergedConfigFile));
  } else {
    ASSIGN_OR_RETURN(const WeightsFolder whole, DescribeBase(folder));
    folder.config = whole.config;
    if (FindTokenizerFile(folder.path)) folder.config.data.clear_tokenizer();
  }
  ASSIGN_OR_RETURN(folder.adapter, ReadPeftAdapter(folder.path, folder.config));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<std::string>> RecordedBase(const fs::path& path) {
  if (IsAdapterFolder(path)) return BaseOfPeftAdapter(path);
  if (PathExists(path / kConfigFile)) return std::nullopt;
  ASSIGN_OR_RETURN(const fs::path checkpoint, FindCheckpoint(path));
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(checkpoint));
  return BaseOfCheckpoint(checkpoint, manifest.spec());
}

absl::StatusOr<WeightsFolder> DescribeBase(const WeightsFolder& folder) {
  const std::string& place = folder.base.value();
  const auto refuse = [&](std::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat(folder.path.string(), " holds only the weights that trained, and ",
                                                   why, "; name its base with --base, or in a job with model.base"));
  };
  if (place.empty()) return refuse("does not say where the others are");
  if (!PathExists(place)) return refuse(absl::StrCat("its base ", place, " is not there"));
  if (RecordedBase(place).value_or(std::nullopt)) return refuse(absl::StrCat("so does ", place));
  return DescribeWeights(place);
}

bool NamesChatFormat(const v1::ChatSpec& chat) {
  return chat.has_template_() || chat.has_jinja() || HasChatParts(chat);
}

absl::StatusOr<WeightsFolder> DescribeWeights(const fs::path& path, const std::string& base) {
  WeightsFolder folder{.path = path};
  const absl::StatusOr<fs::path> checkpoint = FindCheckpoint(path);
  if (checkpoint.ok()) {
    folder.path = *checkpoint;
    ASSIGN_OR_RETURN(folder.manifest, ReadManifest(folder.path));
    const v1::JobSpec& spec = folder.manifest->spec();
    if (!spec.command().empty()) {
      return absl::InvalidArgumentError(absl::StrCat(
          folder.path.string(), " holds the state of a job's own program; load it with torch.distributed.checkpoint"));
    }
    folder.config.model = spec.model();
    folder.config.model.clear_preset();
    folder.config.model.clear_from();
    folder.config.model.clear_base();
    folder.config.model.clear_freeze();
    folder.base = BaseOfCheckpoint(folder.path, spec);
    if (folder.base && !base.empty()) folder.base = base;
    RETURN_IF_ERROR(WithContext(CheckStoredModel(folder.config.model), (folder.path / kManifestFile).string()));
    folder.assets = FindAssets(folder.path);
    folder.config.data = DataKeysOfWeights(spec.data(), OriginOf(folder).chats);
    if (!folder.assets.empty()) PointAtAssets(folder.assets, &folder.config.data);
    return folder;
  }
  if (IsAdapterFolder(path)) {
    RETURN_IF_ERROR(DescribeAdapter(base, folder));
  } else if (PathExists(path / kConfigFile)) {
    ASSIGN_OR_RETURN(folder.config, ReadModelConfig(path / kConfigFile));
  } else {
    return absl::Status(
        checkpoint.status().code(),
        absl::StrCat(checkpoint.status().message(),
                     "; give a checkpoint, an output_dir, or a Hugging Face folder with its config.json"));
  }
  if (const auto tokenizer = FindTokenizerFile(path); tokenizer && !folder.config.data.has_tokenizer()) {
    folder.config.data.set_tokenizer(tokenizer->string());
  }
  // `bytes` has no folder for a template to come with.
  v1::DataSpec& data = folder.config.data;
  if (data.tokenizer() == kBytesTokenizer && !NamesChatFormat(data.chat()) && PathExists(path / kDefaultTemplateFile)) {
    data.mutable_chat()->set_jinja((path / kDefaultTemplateFile).string());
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

RunOrigin OriginOf(const WeightsFolder& folder) {
  if (folder.manifest) {
    return folder.assets.empty() ? RunOrigin() : ParseRunOrigin(ReadJsonText(folder.assets / kConfigFile).value_or(""));
  }
  RunOrigin origin{.chats = NamesChatFormat(folder.config.data.chat())};
  if (folder.adapter) {
    if (const auto base = DescribeBase(folder); base.ok()) origin.precision = OriginOf(*base).precision;
    return origin;
  }
  // Norms and routers, and sometimes the tables, are kept wider than the rest.
  std::map<std::string, int64_t> elements_of_type;
  for (const StoredWeight& weight : LocateWeights(folder, folder.config.model).value_or(std::vector<StoredWeight>())) {
    elements_of_type[weight.type] +=
        std::reduce(weight.shape.begin(), weight.shape.end(), int64_t{1}, std::multiplies());
  }
  const auto most = std::ranges::max_element(elements_of_type, {}, [](const auto& entry) { return entry.second; });
  if (most != elements_of_type.end() && most->first != "F32") {
    origin.precision = most->first == "BF16" ? v1::PRECISION_BF16 : v1::PRECISION_FP16;
  }
  return origin;
}

v1::ModelSpec ModelAsStored(const WeightsFolder& folder, v1::ModelSpec model) {
  model.set_vocab(std::min(model.vocab(), folder.config.model.vocab()));
  return model;
}

absl::Status CheckTiedHead(const WeightsFolder& folder, const v1::ModelSpec& model) {
  if (!model.tie_embeddings() || !folder.config.model.tie_embeddings()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const FolderTensors stored, FolderTensors::Read(folder, model.moe().experts()));
  const ModelTensor embedding = EmbeddingTableOf(ModelAsStored(folder, model));
  const absl::StatusOr<StoredWeight> table = stored.Find(embedding);
  const absl::StatusOr<StoredWeight> head = FindStoredHead(stored, embedding);
  if (!table.ok() || !head.ok()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const bool same, HoldSameValues(*table, *head));
  if (same) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      folder.path.string(),
      ": its head differs from its embedding table, so tie_word_embeddings in config.json should be false; change it "
      "there, or set model.tie_embeddings to false"));
}

absl::StatusOr<std::vector<StoredWeight>> LocateWeights(const WeightsFolder& folder, const v1::ModelSpec& model) {
  ASSIGN_OR_RETURN(const FolderTensors stored, FolderTensors::Read(folder, model.moe().experts()));
  std::vector<StoredWeight> weights;
  std::vector<std::string> problems;
  for (const ModelTensor& tensor : ModelTensors(ModelAsStored(folder, model))) {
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
  for (const ModelTensor& tensor : ModelTensors(ModelAsStored(folder, model))) {
    const std::string name = tensor.name();
    const auto found = tensors.find(name);
    if (found == tensors.end()) {
      if (!folder.base) problems.push_back(name + " is missing");
    } else if (found->second.shape != tensor.shape) {
      problems.push_back(WrongShape(name, found->second.shape, tensor.shape));
    } else if (found->second.elements < tensor.elements()) {
      problems.push_back("a part of " + name + " is missing");
    }
  }
  return RefuseTensors(folder.path, std::move(problems));
}

}  // namespace muster
