#include "worker/engine/weights/open_weights.h"

#include <fcntl.h>
#include <xxhash.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/lora_targets.h"
#include "common/formats/remote.h"
#include "common/formats/safetensors.h"
#include "common/formats/weights_folder.h"
#include "common/model/tuning.h"
#include "worker/engine/weights/float_types.h"
#include "worker/engine/weights/grown_tables.h"
#include "worker/engine/weights/peft_source.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

// No buffer here holds more elements, whatever is asked for.
constexpr int64_t kReadBlockElements = int64_t{1} << 20;

template <typename T>
std::span<char> WritableBytes(std::span<T> values) {
  return {reinterpret_cast<char*>(values.data()), values.size_bytes()};
}

// A source of slices in files. It keeps only the file that it read last open.
class FileSource : public Source {
 public:
  const std::vector<Slice>& slices() const final { return slices_; }

  void Read(size_t index, int64_t start, std::span<float> out) final {
    const Slice& slice = slices_.at(index);
    if (start < 0 || start + std::ssize(out) > slice.flat_size) {
      throw std::out_of_range(absl::StrCat("a read goes beyond the slice of ", slice.name));
    }
    if (!out.empty()) ReadElements(index, start, out);
  }

 protected:
  virtual void ReadElements(size_t index, int64_t start, std::span<float> out) = 0;

  void AddSlice(Slice slice) { slices_.push_back(std::move(slice)); }

  void ReadBytes(const fs::path& file, int64_t offset, std::span<char> out) {
    if (file.native() != open_path_) {
      absl::StatusOr<Fd> fd = OpenFile(file, O_RDONLY);
      if (!fd.ok()) throw std::runtime_error(std::string(fd.status().message()));
      open_file_ = *std::move(fd);
      open_path_ = file.native();
    }
    const absl::Status read = ReadAt(open_file_, offset, out, file);
    if (!read.ok()) throw std::runtime_error(std::string(read.message()));
  }

 private:
  std::vector<Slice> slices_;
  std::string open_path_;
  Fd open_file_;
};

class ShardSource final : public FileSource {
 public:
  ShardSource(const fs::path& folder, const v1::Manifest& manifest, Fd hold,
              absl::FunctionRef<bool(const std::string& name)> wanted)
      : hold_(std::move(hold)) {
    for (const v1::Shard& shard : manifest.shards()) {
      for (const v1::Slice& slice : shard.slices()) {
        if (!wanted(slice.name())) continue;
        AddSlice(FromProto(slice));
        places_.push_back({.file = files_.size(),
                           .byte_offset = shard.header_bytes() + slice.byte_offset(),
                           .checksum = slice.checksum()});
      }
      files_.push_back(folder / shard.file());
    }
  }

 private:
  struct Place {
    size_t file = 0;
    int64_t byte_offset = 0;
    std::string checksum;
    bool verified = false;
  };

  // The checksum covers a whole slice, so the first read of one also passes over what lies before and after `out`.
  void ReadElements(size_t index, int64_t start, std::span<float> out) override {
    Place& place = places_[index];
    const auto read = [&](int64_t first, std::span<float> values) {
      ReadBytes(files_[place.file], place.byte_offset + first * int64_t{sizeof(float)}, WritableBytes(values));
    };
    if (place.verified) return read(start, out);

    const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(), &XXH3_freeState);
    XXH3_64bits_reset(hash.get());
    std::vector<float> unwanted;
    // With a null `to`, the elements are only hashed.
    const auto hash_range = [&](int64_t first, int64_t end, float* to) {
      for (int64_t at = first; at < end; at += kReadBlockElements) {
        const auto count = static_cast<size_t>(std::min(kReadBlockElements, end - at));
        if (to == nullptr) unwanted.resize(count);
        const std::span<float> block(to == nullptr ? unwanted.data() : to + (at - first), count);
        read(at, block);
        XXH3_64bits_update(hash.get(), block.data(), block.size_bytes());
      }
    };
    const Slice& slice = slices()[index];
    hash_range(0, start, nullptr);
    hash_range(start, start + std::ssize(out), out.data());
    hash_range(start + std::ssize(out), slice.flat_size, nullptr);
    if (FormatChecksum(XXH3_64bits_digest(hash.get())) != place.checksum) {
      throw ChecksumError(
          absl::StrCat(files_[place.file].string(), " is damaged: the checksum of ", slice.name, " does not match"));
    }
    place.verified = true;
  }

  Fd hold_;
  std::vector<fs::path> files_;
  std::vector<Place> places_;
};

// A Hugging Face folder, which holds each tensor whole.
class ImportSource final : public FileSource {
 public:
  explicit ImportSource(std::vector<StoredWeight> weights) : weights_(std::move(weights)) {
    for (const StoredWeight& weight : weights_) AddSlice(WholeTensor(weight.name, weight.shape));
  }

 private:
  void ReadElements(size_t index, int64_t start, std::span<float> out) override {
    const StoredWeight& weight = weights_[index];
    for (int64_t done = 0; done < std::ssize(out); done += kReadBlockElements) {
      const std::span<float> block = out.subspan(done, std::min(kReadBlockElements, std::ssize(out) - done));
      if (weight.column_stride == 0) {
        ReadInOrder(weight, start + done, block);
      } else {
        ReadByColumn(weight, start + done, block);
      }
    }
  }

  void ReadInOrder(const StoredWeight& weight, int64_t first, std::span<float> out) {
    const int64_t offset = weight.byte_offset + first * BytesPerElement(weight.type);
    if (weight.type == "F32") return ReadBytes(weight.file, offset, WritableBytes(out));
    narrow_.resize(out.size());
    ReadBytes(weight.file, offset, WritableBytes(std::span(narrow_)));
    WidenToFloat(weight.type, narrow_, out);
  }

  void ReadByColumn(const StoredWeight& weight, int64_t start, std::span<float> out) {
    const int64_t columns = weight.shape.back();
    const int64_t size = std::ssize(out);
    std::vector<float> column;
    for (int64_t at = 0; at < std::min(columns, size); ++at) {
      const int64_t element = start + at;
      column.resize((size - at + columns - 1) / columns);
      ReadInOrder(weight, element % columns * weight.column_stride + element / columns, column);
      for (size_t row = 0; row < column.size(); ++row) out[at + row * columns] = column[row];
    }
  }

  std::vector<StoredWeight> weights_;
  std::vector<uint16_t> narrow_;
};

// A checkpoint's tensors of that model, and its adapters.
absl::StatusOr<std::unique_ptr<Source>> OpenShards(const WeightsFolder& folder, const v1::ModelSpec& model) {
  ASSIGN_OR_RETURN(Fd hold, HoldCheckpoint(folder.path));
  RETURN_IF_ERROR(CheckCheckpointHolds(folder, model));
  absl::flat_hash_set<std::string> names;
  for (const ModelTensor& tensor : ModelTensors(model)) names.insert(tensor.name());
  const auto wanted = [&](const std::string& name) {
    return names.contains(IsAdapter(name) ? StemOf(name) + ".weight" : name);
  };
  return std::make_unique<ShardSource>(folder.path, *folder.manifest, std::move(hold), wanted);
}

std::vector<Slice> WholeTensorsOf(const v1::ModelSpec& model) {
  std::vector<Slice> whole;
  for (const ModelTensor& tensor : ModelTensors(model)) whole.push_back(WholeTensor(tensor.name(), tensor.shape));
  return whole;
}

absl::StatusOr<std::unique_ptr<Source>> OpenBase(const WeightsFolder& folder, const v1::ModelSpec& model,
                                                 const SeededWeights& seeded) {
  if (folder.manifest && folder.base->empty() && seeded) return seeded(folder.manifest->spec());
  ASSIGN_OR_RETURN(const WeightsFolder base, DescribeBase(folder));
  return OpenWeights(base, model);
}

absl::Status CheckBaseIsTheRuns(const WeightsFolder& folder, const SeededWeights& seeded) {
  const v1::ModelSpec& model = folder.config.model;
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> trained, OpenShards(folder, model));
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> base, OpenBase(folder, model, seeded));
  const uint64_t checksum = ChecksumOfBase(*trained, *base, WholeTensorsOf(model));
  if (FormatChecksum(checksum) == folder.manifest->state().base_checksum()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(WithRemoteNames(*folder.base), " does not hold the frozen weights that ", folder.path.string(),
                   " was trained on; name those with --base, or in a job with model.base"));
}

absl::StatusOr<std::unique_ptr<Source>> OpenTuned(const WeightsFolder& folder, const v1::ModelSpec& model,
                                                  Adapters adapters, const SeededWeights& seeded) {
  ASSIGN_OR_RETURN(std::unique_ptr<Source> base, OpenBase(folder, model, seeded));
  std::unique_ptr<Source> trained;
  try {
    if (folder.adapter) {
      trained = OpenPeftAdapter(*folder.adapter, *base);
    } else {
      RETURN_IF_ERROR(CheckBaseIsTheRuns(folder, seeded));
      ASSIGN_OR_RETURN(trained, OpenShards(folder, model));
    }
  } catch (const std::runtime_error& error) {
    return absl::DataLossError(error.what());
  }
  const v1::LoraSpec& lora = folder.adapter ? folder.adapter->lora : folder.manifest->spec().lora();
  return LayOverBase(std::move(trained), std::move(base), WholeTensorsOf(model), lora.new_tokens_from(),
                     AdapterScale(lora.alpha(), lora.rank(), lora.rslora()), adapters);
}

}  // namespace

absl::StatusOr<OpenedCheckpoint> OpenCheckpoint(const fs::path& folder) {
  ASSIGN_OR_RETURN(Fd hold, HoldCheckpoint(folder));
  OpenedCheckpoint opened;
  ASSIGN_OR_RETURN(opened.manifest, ReadManifest(folder));
  for (const v1::Shard& shard : opened.manifest.shards()) RETURN_IF_ERROR(CheckShardFile(folder, shard));
  opened.source =
      std::make_unique<ShardSource>(folder, opened.manifest, std::move(hold), [](const std::string&) { return true; });
  return opened;
}

std::unique_ptr<Source> OpenSnapshot(const v1::Snapshot& snapshot, const fs::path& file) {
  // It is a shard with no header.
  v1::Manifest manifest;
  v1::Shard& shard = *manifest.add_shards();
  shard.set_file(file.filename().string());
  *shard.mutable_slices() = snapshot.slices();
  return std::make_unique<ShardSource>(file.parent_path(), manifest, Fd(), [](const std::string&) { return true; });
}

absl::StatusOr<std::unique_ptr<Source>> OpenWeights(const v1::ModelSpec& model, Adapters adapters,
                                                    const SeededWeights& seeded) {
  ASSIGN_OR_RETURN(const WeightsFolder folder, DescribeWeights(model.from(), model.base()));
  return OpenWeights(folder, model, adapters, seeded);
}

absl::StatusOr<std::unique_ptr<Source>> OpenWeights(const WeightsFolder& folder, const v1::ModelSpec& model,
                                                    Adapters adapters, const SeededWeights& seeded) {
  if (folder.base && adapters == Adapters::kApart) return OpenTuned(folder, model, adapters, seeded);
  const v1::ModelSpec as_stored = ModelAsStored(folder, model);
  std::unique_ptr<Source> stored;
  if (folder.base) {
    ASSIGN_OR_RETURN(stored, OpenTuned(folder, as_stored, adapters, seeded));
  } else if (folder.manifest) {
    ASSIGN_OR_RETURN(stored, OpenShards(folder, model));
  } else {
    ASSIGN_OR_RETURN(std::vector<StoredWeight> weights, LocateWeights(folder, model));
    RETURN_IF_ERROR(CheckTiedHead(folder, model));
    stored = std::make_unique<ImportSource>(std::move(weights));
  }
  return GrowTables(std::move(stored), as_stored, model);
}

Slice FromProto(const v1::Slice& slice) {
  return {.name = slice.name(),
          .shape = {slice.shape().begin(), slice.shape().end()},
          .box_start = {slice.box_start().begin(), slice.box_start().end()},
          .box_size = {slice.box_size().begin(), slice.box_size().end()},
          .flat_start = slice.flat_start(),
          .flat_size = slice.flat_size()};
}

v1::Slice ToProto(const Slice& slice) {
  v1::Slice message;
  message.set_name(slice.name);
  message.mutable_shape()->Assign(slice.shape.begin(), slice.shape.end());
  message.mutable_box_start()->Assign(slice.box_start.begin(), slice.box_start.end());
  message.mutable_box_size()->Assign(slice.box_size.begin(), slice.box_size.end());
  message.set_flat_start(slice.flat_start);
  message.set_flat_size(slice.flat_size);
  return message;
}

}  // namespace muster
