#include "worker/engine/weights/peft_source.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/base/files.h"
#include "common/formats/lora_targets.h"
#include "common/model/tuning.h"
#include "worker/engine/weights/float_types.h"
#include "worker/engine/weights/tensor_reader.h"

namespace muster {
namespace {

// An adapter is small beside its base, so all of it is held.
class PeftSource final : public Source {
 public:
  PeftSource(const PeftAdapter& adapter, Source& base) : file_(adapter.file), lora_(adapter.lora) {
    for (const StoredAdapter& stored : adapter.matrices) AddMatrix(stored);
    TensorReader tables(base);
    for (const auto& [table, stored] : adapter.new_rows) {
      std::vector<float> rows = Load(stored);
      std::vector<float> old(rows.size());
      const Slice whole = WholeTensor(table, *tables.ShapeOf(table));
      tables.Read(SubSlice(whole, lora_.new_tokens_from() * stored.shape[1], std::ssize(old)), old.data());
      std::ranges::transform(rows, old, rows.begin(), std::minus());
      Add(StemOf(table) + std::string(kNewRows), stored.shape, std::move(rows));
    }
    loaded_.clear();
  }

  const std::vector<Slice>& slices() const override { return slices_; }

  void Read(size_t index, int64_t start, std::span<float> out) override {
    std::ranges::copy(std::span(values_.at(index)).subspan(start, out.size()), out.begin());
  }

 private:
  void Add(std::string name, Shape shape, std::vector<float> values) {
    slices_.push_back(WholeTensor(std::move(name), std::move(shape)));
    values_.push_back(std::move(values));
  }

  const std::vector<float>& Load(const StoredTensor& tensor) {
    const auto [entry, is_new] = loaded_.try_emplace(tensor.name, ElementCount(tensor.shape));
    std::vector<float>& values = entry->second;
    if (!is_new) return values;
    std::vector<uint16_t> narrow(tensor.type == "F32" ? 0 : values.size());
    char* bytes = narrow.empty() ? reinterpret_cast<char*>(values.data()) : reinterpret_cast<char*>(narrow.data());
    const absl::StatusOr<Fd> fd = OpenFile(file_, O_RDONLY);
    const absl::Status read =
        fd.ok() ? ReadAt(*fd, tensor.byte_offset, std::span(bytes, tensor.bytes), file_) : fd.status();
    if (!read.ok()) throw std::runtime_error(std::string(read.message()));
    if (!narrow.empty()) WidenToFloat(tensor.type, narrow, values);
    return values;
  }

  void AddMatrix(const StoredAdapter& stored) {
    if (stored.matrix.block != std::exchange(block_, stored.matrix.block)) loaded_.clear();
    const std::vector<float>& all_a = Load(stored.in);
    const std::vector<float>& all_b = Load(stored.out);
    const int64_t rows = stored.matrix.shape[0], width = stored.matrix.shape[1];
    const int64_t copies = std::max(stored.place.experts, 1),
                  expert = stored.place.experts > 0 ? stored.matrix.expert : 0;
    const auto b_at = [&](int64_t row, int64_t inner) {
      return all_b[((stored.place.first_output + row) * stored.rank + inner) * copies + expert];
    };
    // An export stacks the adapters of joined matrices, each with its own range of the rank. The rest is zero for it.
    std::set<int64_t> ranges;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t inner = 0; inner < stored.rank; ++inner) {
        if (b_at(row, inner) != 0) ranges.insert(inner / lora_.rank());
      }
    }
    const bool stacked = stored.rank % lora_.rank() == 0 && ranges.size() <= 1;
    const int64_t rank = stacked ? lora_.rank() : stored.rank;
    const int64_t own_range = std::min<int64_t>(stored.place.part, stored.rank / rank - 1);
    const int64_t first = rank * (stacked && !ranges.empty() ? *ranges.begin() : own_range);

    const auto a = all_a.begin() + (expert * stored.rank + first) * width;
    const auto factor = static_cast<float>(stored.scale / AdapterScale(lora_.alpha(), lora_.rank(), lora_.rslora()));
    std::vector<float> b;
    for (int64_t at = 0; at < rows * rank; ++at) b.push_back(factor * b_at(at / rank, first + at % rank));
    const std::string stem = StemOf(stored.matrix.name());
    Add(stem + std::string(kAdapterIn), {rank, width}, {a, a + rank * width});
    Add(stem + std::string(kAdapterOut), {rows, rank}, std::move(b));
  }

  std::filesystem::path file_;
  v1::LoraSpec lora_;
  // The file's tensors of one block, which several matrices may share.
  int block_ = 0;
  std::map<std::string, std::vector<float>> loaded_;
  std::vector<Slice> slices_;
  std::vector<std::vector<float>> values_;
};

}  // namespace

std::unique_ptr<Source> OpenPeftAdapter(const PeftAdapter& adapter, Source& base) {
  return std::make_unique<PeftSource>(adapter, base);
}

}  // namespace muster
