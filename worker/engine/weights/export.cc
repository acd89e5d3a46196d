#include "worker/engine/weights/export.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/formats/safetensors.h"
#include "common/formats/weights_folder.h"
#include "common/job/resolve_model.h"
#include "worker/engine/weights/draft_folder.h"
#include "worker/engine/weights/export_adapter.h"
#include "worker/engine/weights/export_files.h"
#include "worker/engine/weights/float_types.h"
#include "worker/engine/weights/tensor_reader.h"

namespace muster {
namespace {

constexpr int64_t kDefaultFileBytes = 5'000'000'000;
constexpr int64_t kExportBlockElements = int64_t{1} << 23;

// One tensor of the new folder, and those of the model that it is made of, in order.
struct ExportedTensor {
  StoredTensor stored;
  std::vector<Slice> parts;
  bool transposed = false;
};

std::string StoredTypeOf(v1::Precision precision) {
  return precision == v1::PRECISION_BF16 ? "BF16" : precision == v1::PRECISION_FP16 ? "F16" : "F32";
}

std::vector<ExportedTensor> PlanTensors(const v1::ModelSpec& model, const OutsideFormat* format,
                                        v1::Precision precision) {
  const std::string type = StoredTypeOf(precision);
  std::vector<ExportedTensor> planned;
  absl::flat_hash_map<std::string, size_t> index_of;
  for (const ModelTensor& tensor : ModelTensors(model)) {
    const OutsideTensor outside = OutsideSpellings(format, tensor, model.moe().experts()).at(0);
    const auto [entry, added] = index_of.try_emplace(outside.name, planned.size());
    if (added) {
      // Rounding the selection bias would change the choice of experts.
      StoredTensor stored{.name = outside.name, .type = tensor.trained() ? type : "F32", .shape = outside.shape};
      stored.bytes = ElementCount(stored.shape) * BytesPerElement(stored.type);
      planned.push_back({std::move(stored), std::vector<Slice>(outside.packing.parts), outside.packing.transposed});
    }
    planned[entry->second].parts[outside.packing.part] = WholeTensor(tensor.name(), tensor.shape);
  }
  // Wider types first, which keeps every tensor aligned.
  std::ranges::stable_partition(planned, [](const ExportedTensor& tensor) { return tensor.stored.type == "F32"; });
  return planned;
}

// The header counts against the limit too, by a bound on what it takes for the file and for each tensor.
std::vector<std::span<const ExportedTensor>> PlanFiles(std::span<const ExportedTensor> tensors,
                                                       int64_t max_file_bytes) {
  constexpr int64_t kHeaderBytesEach = 128;
  std::vector<std::span<const ExportedTensor>> files;
  while (!tensors.empty()) {
    size_t count = 0;
    for (int64_t bytes = kHeaderBytesEach; count < tensors.size(); ++count) {
      bytes += tensors[count].stored.bytes + std::ssize(tensors[count].stored.name) + kHeaderBytesEach;
      if (count > 0 && bytes > max_file_bytes) break;
    }
    files.push_back(tensors.first(count));
    tensors = tensors.subspan(count);
  }
  return files;
}

// Turns the slices of a source, however they are cut, into the bytes of exported tensors.
class TensorStreamer {
 public:
  TensorStreamer(Source& source, bool stochastic) : reader_(source), stochastic_(stochastic) {}

  absl::Status Stream(const ExportedTensor& tensor, AppendBytes append) {
    if (tensor.transposed) return StreamTransposed(tensor, append);
    for (const Slice& part : tensor.parts) {
      for (int64_t start = 0; start < part.flat_size; start += kExportBlockElements) {
        RETURN_IF_ERROR(Gather(SubSlice(part, start, std::min(kExportBlockElements, part.flat_size - start))));
        RETURN_IF_ERROR(Append(tensor.stored, gathered_, append));
      }
    }
    return absl::OkStatus();
  }

 private:
  // A block of the file's rows is a range of columns of every part.
  absl::Status StreamTransposed(const ExportedTensor& tensor, AppendBytes append) {
    const int64_t inputs = tensor.stored.shape.front();
    const int64_t all_outputs = tensor.stored.shape.back();
    const int64_t block_rows = std::max<int64_t>(1, kExportBlockElements / all_outputs);
    std::vector<float> block;
    for (int64_t first = 0; first < inputs; first += block_rows) {
      const int64_t rows = std::min(block_rows, inputs - first);
      block.resize(rows * all_outputs);
      int64_t column = 0;
      for (Slice box : tensor.parts) {
        box.box_start.back() = first;
        box.box_size.back() = rows;
        box.flat_size = ElementCount(box.box_size);
        RETURN_IF_ERROR(Gather(box));
        for (int64_t output = 0; output < box.shape.front(); ++output, ++column) {
          for (int64_t row = 0; row < rows; ++row) block[row * all_outputs + column] = gathered_[output * rows + row];
        }
      }
      RETURN_IF_ERROR(Append(tensor.stored, block, append));
    }
    return absl::OkStatus();
  }

  absl::Status Append(const StoredTensor& tensor, std::span<float> values, AppendBytes append) {
    if (stochastic_) RoundStochastically(tensor.type, std::exchange(appended_, appended_ + values.size()), values);
    return AppendAs(tensor.type, tensor.name, values, append);
  }

  absl::Status Gather(const Slice& need) {
    gathered_.resize(need.flat_size);
    try {
      reader_.Read(need, gathered_.data());
    } catch (const std::exception& error) {
      return absl::DataLossError(error.what());
    }
    return absl::OkStatus();
  }

  TensorReader reader_;
  bool stochastic_;
  uint64_t appended_ = 0;
  std::vector<float> gathered_;
};

// Weights that began in this type and moved by less than half of its step would round back to where they began, which
// can undo half of a short fine-tune. A run that computed in the type saw them rounded in just that way.
bool WouldRoundBack(const WeightsFolder& from, v1::Precision precision) {
  if (OriginOf(from).precision != precision) return false;
  if (from.adapter) return true;
  return from.manifest && (from.manifest->spec().has_lora() || from.manifest->spec().train().precision() != precision);
}

absl::Status WriteWeightFiles(const std::vector<std::span<const ExportedTensor>>& files, TensorStreamer streamer,
                              DraftFolder& folder) {
  std::map<std::string, std::string> file_of_tensor;
  int64_t all_bytes = 0;
  for (size_t index = 0; index < files.size(); ++index) {
    const std::string name = files.size() == 1
                                 ? std::string(kSingleWeightsFile)
                                 : absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, files.size());
    std::vector<StoredTensor> header;
    int64_t bytes = 0;
    for (const ExportedTensor& tensor : files[index]) {
      header.emplace_back(tensor.stored).byte_offset = bytes;
      bytes += tensor.stored.bytes;
      file_of_tensor[tensor.stored.name] = name;
    }
    all_bytes += bytes;
    spdlog::info("writing {} ({:.1f} MB)", name, static_cast<double>(bytes) / 1e6);
    RETURN_IF_ERROR(folder.Stream(name, [&](AppendBytes append) {
      absl::Status status = append(FormatSafetensorsHeader(header));
      for (const ExportedTensor& tensor : files[index]) {
        if (status.ok()) status = streamer.Stream(tensor, append);
      }
      return status;
    }));
  }
  return files.size() == 1 ? absl::OkStatus()
                           : folder.Write(kWeightsIndexFile, FormatWeightsIndex(file_of_tensor, all_bytes));
}

absl::Status CheckHasAdapter(const WeightsFolder& from, const OutsideFormat* format) {
  const char* why = !from.holds_adapter() ? " is no run of LoRA"
                    : format == nullptr   ? " holds a model that transformers does not have"
                    : from.base->empty()  ? " began with random weights, which PEFT could not load"
                                          : nullptr;
  if (why == nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("--adapter: ", from.path.string(), why, "; leave the flag out"));
}

}  // namespace

absl::StatusOr<v1::ExportResult> Export(const v1::ExportRequest& request, const SeededWeights& seeded) {
  if (request.max_file_bytes() < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the file size is ", request.max_file_bytes(), "; give one above 0"));
  }
  absl::StatusOr<WeightsFolder> from = DescribeWeights(request.checkpoint(), request.base());
  if (absl::IsNotFound(from.status())) return absl::InvalidArgumentError(from.status().message());
  RETURN_IF_ERROR(from.status());
  if (!request.base().empty() && !from->base) {
    return absl::InvalidArgumentError(
        absl::StrCat("--base: ", from->path.string(), " holds whole weights; leave the flag out"));
  }
  if (!request.tokenizer().empty()) from->config.data.set_tokenizer(request.tokenizer());
  const v1::ModelSpec& model = from->config.model;
  const OutsideFormat* format = ChooseOutsideFormat(model);
  if (request.adapter()) RETURN_IF_ERROR(CheckHasAdapter(*from, format));
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source,
                   OpenWeights(*from, model, request.adapter() ? Adapters::kApart : Adapters::kMerged, seeded));
  const v1::Precision precision =
      request.precision() == v1::PRECISION_UNSPECIFIED ? OriginOf(*from).precision : request.precision();
  ASSIGN_OR_RETURN(const NamedTexts small_files, DescribingFiles(*from, format, precision));

  ASSIGN_OR_RETURN(const std::unique_ptr<DraftFolder> folder, DraftFolder::Start(request.to()));
  int64_t parameters = CountParameters(model);
  if (request.adapter()) {
    for (const auto& [name, text] : small_files) {
      RETURN_IF_ERROR(folder->Write(name == kConfigFile ? kMergedConfigFile : name, text));
    }
    ASSIGN_OR_RETURN(parameters, WriteAdapter(*from, *format, *source, StoredTypeOf(request.precision()), *folder));
  } else {
    const std::vector<ExportedTensor> tensors = PlanTensors(model, format, precision);
    const int64_t max_file_bytes = request.max_file_bytes() == 0 ? kDefaultFileBytes : request.max_file_bytes();
    RETURN_IF_ERROR(
        WriteWeightFiles(PlanFiles(tensors, max_file_bytes), {*source, WouldRoundBack(*from, precision)}, *folder));
    for (const auto& [name, text] : small_files) RETURN_IF_ERROR(folder->Write(name, text));
  }
  RETURN_IF_ERROR(folder->Publish());

  v1::ExportResult result;
  result.set_path(folder->target().string());
  result.set_step(from->manifest ? from->manifest->point().step() : 0);
  result.set_parameters(parameters);
  result.set_bytes(folder->bytes());
  result.mutable_files()->Assign(folder->files().begin(), folder->files().end());
  result.set_loads_in_transformers(format != nullptr);
  return result;
}

}  // namespace muster
